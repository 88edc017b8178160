"""Chooses a fused attention kernel for a model, after checking its numbers on the device."""

import functools
import logging
import textwrap
from collections.abc import Callable

import numpy as np

from pegasus import terminal
from pegasus.backend import ops
from pegasus.backend.attention import AttentionCall, AttentionKernel, AttentionNeeds
from pegasus.backend.device import Device
from pegasus.backend.ops import Tensor
from pegasus.data import packing
from pegasus.data.packing import Example
from pegasus.models import attention
from pegasus.models.dropout import Dropout
from pegasus.models.interface import Rows
from pegasus.params.schema import dtype_of

_log = logging.getLogger(__name__)

_MOST_ERROR = 0.03  # Rounding to bfloat16 alone gives a few thousandths.
_KINDS = ("self-attention", "causal attention", "cross-attention")
_RESULTS = ("values", "query gradients", "key gradients", "value gradients", "bias gradients")
# The lengths of each row's inputs and targets. Each side has a row with no padding where the other
# has some, and an example that is longer than a kernel's block.
_WIDTHS = 200, 71
_ROWS = [[(200, 9)], [(101, 40), (1, 30), (66, 1)], [(9, 3), (30, 7), (2, 2), (70, 20)], []]


def choose_kernel(device: Device, needs: AttentionNeeds, by_all_hosts: bool) -> AttentionKernel | str:
    """Returns the first of the device's kernels that serves, or else the reason why none does."""
    reason = "it needs JAX, on a GPU from Ampere on or a TPU from v4 on"
    for kernel in device.attention_kernels:
        if reason := kernel.obstacle(needs):
            continue
        if device.is_simulated:
            return kernel
        with terminal.busy("checking fused attention"):
            reason = failure(kernel, needs, device)
        # Hosts with different programs would wait for each other for ever.
        if by_all_hosts and device.hosts.any(bool(reason)):
            reason = reason or "fails on another host"
        if not reason:
            return kernel
        reason = f"{kernel.name} {reason}"
        _log.warning("%s, so it is not used.", reason)
    return reason


def failure(kernel: AttentionKernel, needs: AttentionNeeds, device: Device) -> str:
    """Compares a kernel with plain attention on a small packed batch. Returns "" if they agree."""
    try:
        for name, error in errors(kernel.for_rows(max(map(len, _ROWS))), needs, device).items():
            if not error <= _MOST_ERROR:
                return f"differs from plain attention by {error:.2g} in the {name}"
    except Exception as error:  # Each library on the way has types of its own.
        return f"does not compile or run ({textwrap.shorten(repr(error), 400)})"
    return ""


def errors(kernel: AttentionKernel, needs: AttentionNeeds, device: Device) -> dict[str, float]:
    """Returns the size of each result's error, as a share of the result's."""
    rng, found = np.random.default_rng(0), {}
    rows = [[Example(*(np.ones(n, np.int32) for n in pair)) for pair in row] for row in _ROWS]
    inputs, targets = (Rows(*side) for side in packing.to_arrays(rows, len(rows), *_WIDTHS))
    sides = (inputs, inputs), (targets, targets), (targets, inputs)
    for kind, (queries, keys) in zip(_KINDS, sides, strict=True):
        of_queries, of_keys = (
            (len(rows), needs.num_heads, side.ids.shape[1], needs.head_width)
            for side in (queries, keys)
        )
        tensors = [rng.standard_normal(s, np.float32) for s in (of_queries, of_keys, of_keys)]
        tensors[0] *= needs.head_width**-0.5
        if needs.bias_width and keys is queries:
            tensors.append(rng.standard_normal((needs.num_heads, 2 * of_keys[2]), np.float32))
        upstream = rng.standard_normal((queries.ids.size, of_queries[1] * of_queries[3]), np.float32)
        arguments = tensors, queries, None if keys is queries else keys, upstream
        attend = functools.partial(_with_gradients, kind == _KINDS[1])

        def compiled(kernel: AttentionKernel | None, rate: float = 0.0) -> Callable[[], list[Tensor]]:
            precision = needs.precision if kernel else "float32"
            function = functools.partial(attend, kernel, dtype_of(precision), rate)  # noqa: B023
            program = device.compile(function, precision=precision)
            return lambda: [np.asarray(x, np.float64) for x in program(*arguments)]  # noqa: B023

        plain = compiled(None)()
        for result, ours, right in zip(_RESULTS, compiled(kernel)(), plain, strict=False):
            found[f"{result} of {kind}"] = _error(ours, right)
        if needs.dropout_rate:
            dropping = compiled(kernel, needs.dropout_rate)
            for name, error in _dropout_errors(dropping, plain[0], tensors[2], upstream).items():
                found[f"{name} of {kind}"] = error
    return found


def _with_gradients(
    causal: bool,
    kernel: AttentionKernel | None,
    dtype: str,
    rate: float,
    tensors: list[Tensor],
    queries: Rows,
    keys: Rows | None,
    upstream: Tensor,
) -> list[Tensor]:
    def attended(tensors: list[Tensor]) -> Tensor:
        width = queries.ids.shape[1]
        biases = [attention.diagonals(table, width, width) for table in tensors[3:]]
        mask: attention.Mask = attention.attention_bias(queries, keys or queries, causal)
        if kernel:
            call = AttentionCall(queries.segments, keys and keys.segments, causal, *biases)
            mask = attention.Fused(kernel, call)
        elif biases:
            mask += biases[0]
        queries_, keys_, values = (ops.cast(x, dtype) for x in tensors[:3])
        mixed = attention.attend(queries_, keys_, values, mask, Dropout(rate), "")
        # A product, so that a NaN on padding shows.
        return ops.cast(mixed, "float32") * (ops.reshape(queries.segments, [-1, 1]) > 0)

    # The gradient by the upstream is the output, from the same call as the other gradients.
    _, (mixed, gradients) = ops.value_and_gradient(
        lambda both: ops.sum(both[0] * attended(both[1])), (upstream, tensors)
    )
    return [mixed, *gradients]


def _dropout_errors(
    run: Callable[[], list[np.ndarray]], plain: np.ndarray, values: np.ndarray, upstream: np.ndarray
) -> dict[str, float]:
    """A kernel draws masks of its own, so this checks what must hold for any masks."""
    calls = [run() for _ in range(3)]
    noises = [mixed - plain for mixed, *_ in calls]
    # Independent noise is at right angles. Noise that repeats, or no noise, is not.
    repeated = np.vdot(*noises[1:]) / np.prod([np.linalg.norm(noise) for noise in noises[1:]])
    # The output is linear in the values, so both sums are equal if both passes had one mask.
    mixed, _, _, of_values, *_ = calls[-1]
    forward = (mixed * upstream).reshape(len(values), -1, *values.shape[1::2]).sum(1)
    return {
        "change of dropout's masks between steps": float(repeated > 0.5 or np.isnan(repeated)),
        "mean under dropout": abs(np.vdot(noises[0], plain)) / np.vdot(plain, plain) / 3,
        "gradients under dropout": _error((of_values * values).sum(2), forward)
        + float(not all(np.isfinite(x).all() for x in calls[-1])),
    }


def _error(ours: np.ndarray, right: np.ndarray) -> float:
    return float(np.linalg.norm(ours - right) / np.linalg.norm(right))

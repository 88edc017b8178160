"""Chooses a fused attention kernel for a model, after checking its numbers on the device."""

import logging
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pegasus import terminal
from pegasus.backend import ops
from pegasus.backend.attention import AttentionCall, AttentionKernel, AttentionNeeds
from pegasus.backend.device import Device
from pegasus.backend.ops import Tensor
from pegasus.data import packing
from pegasus.data.packing import Example
from pegasus.errors import in_brief
from pegasus.models import attention
from pegasus.models.dropout import Dropout
from pegasus.models.interface import Rows
from pegasus.params.schema import dtype_of

_log = logging.getLogger(__name__)

_MOST_ERROR = 0.03  # Rounding to bfloat16 alone gives a few thousandths.
_RATE = 0.25  # Of dropout, so that its effects stand out from those of rounding.
_OWN, _CAUSAL, _ACROSS = _KINDS = ("self-attention", "causal attention", "cross-attention")
_RESULTS = ("values", "query gradients", "key gradients", "value gradients", "bias gradients")
# The lengths of each row's inputs and targets. Each side has a row with no padding where the other
# has some, and an example that is longer than a kernel's block.
_WIDTHS = 200, 71
_ROWS = [[(200, 9)], [(101, 40), (1, 30), (66, 1)], [(9, 3), (30, 7), (2, 2), (70, 20)], []]


def choose_kernel(
    device: Device, needs: AttentionNeeds, by_all_hosts: bool
) -> AttentionKernel | str:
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
    kernel = kernel.for_rows(max(map(len, _ROWS)))
    try:
        for kind in _KINDS:
            case = _Case(kind, needs, device)
            if fault := next(case.faults(kernel), ""):
                return f"{fault}, in {kind}"
    except Exception as error:  # Each library on the way has types of its own.
        return f"does not compile or run ({in_brief(error)})"
    return ""


class _Case:
    """Random inputs for one kind of attention."""

    def __init__(self, kind: str, needs: AttentionNeeds, device: Device) -> None:
        self._needs, self._device, self._causal = needs, device, kind == _CAUSAL
        rows = [[Example(*(np.ones(n, np.int32) for n in pair)) for pair in row] for row in _ROWS]
        inputs, targets = (Rows(*side) for side in packing.to_arrays(rows, len(rows), *_WIDTHS))
        self._queries = inputs if kind == _OWN else targets
        self._keys = inputs if kind == _ACROSS else None
        heads, depth, width = needs.num_heads, needs.head_width, self._queries.ids.shape[1]
        of_keys = len(rows), heads, (self._keys or self._queries).ids.shape[1], depth
        shapes: list[tuple[int, ...]] = [(len(rows), heads, width, depth), of_keys, of_keys]
        if needs.bias_width and kind != _ACROSS:
            shapes.append((heads, 2 * width))
        rng = np.random.default_rng(0)
        self._tensors = [rng.standard_normal(shape, np.float32) for shape in shapes]
        self._upstream = rng.standard_normal((len(rows) * width, heads * depth), np.float32)

    def faults(self, kernel: AttentionKernel) -> Iterator[str]:
        plain = self._compiled(None)()
        for name, ours, right in zip(_RESULTS, self._compiled(kernel)(), plain, strict=False):
            if not (error := _error(ours, right)) <= _MOST_ERROR:
                yield f"differs from plain attention by {error:.2g} in the {name}"
        if self._needs.dropout_rate:
            yield from self._dropout_faults(self._compiled(kernel, _RATE), plain[0])

    def _dropout_faults(
        self, run: Callable[[], list[np.ndarray]], plain: np.ndarray
    ) -> Iterator[str]:
        """The kernel draws masks of its own, so this checks what must hold for any masks."""
        # XLA may run a program in another way after its first call.
        _, (before, *_), (mixed, *gradients) = (run() for _ in range(3))
        if not all(np.isfinite(x).all() for x in (mixed, *gradients)):
            yield "gives numbers that are not finite under dropout"
        if _error(mixed, before) < _RATE:
            yield "drops the same weights in every step"
        if abs(np.vdot(mixed + before, plain) / np.vdot(plain, plain) / 2 - 1) > _RATE / 2:
            yield "changes the mean by its dropout"
        # The output is linear in the values, so these are equal if both passes have one mask.
        rows, heads, _, depth = (values := self._tensors[2]).shape
        forward = (mixed * self._upstream).reshape(rows, -1, heads, depth).sum(1)
        if _error((gradients[2] * values).sum(2), forward) > _MOST_ERROR:
            yield "drops other weights for the gradient than for the values"

    def _compiled(
        self, kernel: AttentionKernel | None, rate: float = 0.0
    ) -> Callable[[], list[np.ndarray]]:
        """Returns a function that gives the `_RESULTS`. No kernel is plain attention in float32."""
        precision, scale = (
            self._needs.precision if kernel else "float32",
            self._needs.head_width**-0.5,
        )

        def attended(tensors: list[Tensor], queries: Rows, keys: Rows | None) -> Tensor:
            q, k, v = (ops.cast(x, dtype_of(precision)) for x in tensors[:3])
            biases = [attention.diagonals(table, q.shape[2], q.shape[2]) for table in tensors[3:]]
            if kernel:
                call = AttentionCall(
                    queries.segments, keys and keys.segments, self._causal, *biases
                )
                mask: attention.Mask = attention.Fused(kernel, call._replace(scale=scale))
            else:
                q, mask = (
                    q * scale,
                    attention.attention_bias(queries, keys or queries, self._causal),
                )
                mask = sum(biases, mask)
            mixed = attention.attend(q, k, v, mask, Dropout(rate), "")
            # A product, so that a NaN on padding shows.
            return ops.cast(mixed, "float32") * (ops.reshape(queries.segments, [-1, 1]) > 0)

        def results(upstream: Tensor, tensors: list[Tensor], *rows: Any) -> list[Tensor]:
            # The gradient by the upstream is the output, from the call that the others are of.
            _, (mixed, gradients) = ops.value_and_gradient(
                lambda both: ops.sum(both[0] * attended(both[1], *rows)), (upstream, tensors)
            )
            return [mixed, *gradients]

        program = self._device.compile(results, precision=precision)
        arguments = self._upstream, self._tensors, self._queries, self._keys
        return lambda: [np.asarray(x, np.float64) for x in program(*arguments)]


def _error(ours: np.ndarray, right: np.ndarray) -> float:
    return float(np.linalg.norm(ours - right) / np.linalg.norm(right))

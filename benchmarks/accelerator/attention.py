"""Checks the device's fused attention against plain attention in float32, on packed rows."""

import functools
import sys
from collections.abc import Callable

import numpy as np

from benchmarks.accelerator import ours
from benchmarks.accelerator.job import Figures, Job, serve
from pegasus.backend import ops
from pegasus.backend.device import AttentionKernel
from pegasus.backend.jax import jax, jnp
from pegasus.data import packing
from pegasus.data.packing import Example
from pegasus.models import attention
from pegasus.models.dropout import Dropout
from pegasus.models.interface import Rows
from pegasus.params.schema import Params

# Rounding to bfloat16 alone gives a few thousandths.
MOST_ERROR = 0.02
_RESULTS = ("values", "query gradients", "key gradients", "value gradients")


def measure(job: Job, _: Callable[[], None]) -> Figures:
    """Nothing is timed, so it takes no turn."""
    params, device = Params(**job.values), ours.open_device(job)
    kernel, errors = device.attention_kernel, {}
    if not kernel:
        return {"attention": "plain", "errors": {}}
    # Rows of targets are seldom a whole number of the kernel's blocks.
    for width in (72,) if job.tiny else (params.max_input_len, 72):
        for causal in (False, True):
            for result, error in zip(
                _RESULTS, errors_of(kernel, params, width, causal), strict=True
            ):
                errors[f"{result}, {width} wide" + ", causal" * causal] = error
    if wrong := [f"{name}: {e:.2g}" for name, e in errors.items() if not e <= MOST_ERROR]:
        sys.exit(f"{kernel.name} differs from plain attention in " + "; ".join(wrong))
    return {"attention": kernel.name, "errors": errors}


def errors_of(kernel: AttentionKernel, params: Params, width: int, causal: bool) -> list[float]:
    """Returns the norm of each result's error, over the norm of the result."""
    rng, rows = np.random.default_rng(params.seed), _packed_rows(width)
    depth = params.hidden_size // params.num_heads
    shape = len(rows.ids), params.num_heads, width, depth
    heads = [
        (scale * rng.standard_normal(shape, np.float32)).astype(jnp.dtype(params.compute_type))
        for scale in (depth**-0.5, 1, 1)
    ]
    upstream = rng.standard_normal((rows.ids.size, params.hidden_size), np.float32)

    @functools.partial(jax.jit, static_argnums=0)
    @ops.using("jax")
    def results(fused: bool, rows: Rows, upstream: jax.Array, *heads: jax.Array) -> list[jax.Array]:
        bias = attention.attention_bias(rows, rows, causal)
        if fused:
            bias = attention.Fused(kernel, (rows.segments, rows.segments), causal)

        def attend(queries: jax.Array, keys: jax.Array, values: jax.Array) -> jax.Array:
            mixed = attention.attend(queries, keys, values, bias, Dropout(), "")
            # Padding may hold anything that is finite.
            return mixed.astype(jnp.float32) * (rows.segments.reshape(-1, 1) > 0)

        values, gradients = jax.vjp(attend, *heads)
        return [x.astype(jnp.float32) for x in (values, *gradients(upstream))]

    found = results(True, rows, upstream, *heads)
    with jax.default_matmul_precision("highest"):
        right = results(False, rows, upstream, *(x.astype(np.float32) for x in heads))
    pairs = zip(jax.device_get(found), jax.device_get(right), strict=True)
    return [float(np.linalg.norm(a - b) / np.linalg.norm(b)) for a, b in pairs]


def _packed_rows(width: int) -> Rows:
    """One full example, a few uneven ones and padding, many short ones, and only padding."""
    lengths = [[width], [width // 2 + 1, 1, width // 3], [7] * (width // 7), []]
    rows = [[Example(*[np.ones(length, np.int32)] * 2) for length in row] for row in lengths]
    return Rows(*packing.to_arrays(rows, len(rows), width, width).inputs)


if __name__ == "__main__":
    serve(measure)

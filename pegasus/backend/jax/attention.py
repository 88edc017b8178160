"""Fused attention over packed rows, by JAX's own kernels: Pallas on a GPU, and splash on a TPU.

Neither holds the scores of all pairs, so memory is linear in the width. `interpret` runs a kernel's
code on a CPU, for tests. Shapes are [rows, heads, width, d].
"""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

from pegasus.backend.device import AMPERE, AttentionKernel
from pegasus.backend.jax import jax, jnp
from pegasus.backend.jax.sharding import MODEL, REPLICA, PartitionSpec, mesh_in_use

_TPU_LANES = 128


def kernel_for(device: Any) -> AttentionKernel | None:
    if device.platform == "tpu":
        # Splash has no code for the matrix units of v2 and v3.
        return None if device.device_kind in ("TPU v2", "TPU v3") else Splash()
    # Triton's matrix products need an Ampere GPU or a later one.
    if device.platform == "gpu" and float(device.compute_capability) >= AMPERE:
        return Pallas()
    return None


def _on_each_shard(attend: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """The compiler cannot split a kernel, so each device is given its own rows and heads."""

    def call(kernel: object, *arguments: Any) -> jax.Array:
        *heads, segments, causal = arguments
        own = functools.partial(attend, kernel, causal=causal)
        if mesh := mesh_in_use():
            sizes = zip((REPLICA, MODEL), heads[0].shape, strict=False)
            names = [None if size % mesh.shape[name] else name for name, size in sizes]
            spec = PartitionSpec(*names)
            inputs = spec, spec, spec, PartitionSpec(names[0])
            own = jax.shard_map(own, in_specs=inputs, out_specs=spec, check_vma=False)
        return own(*heads, segments)

    return call


@dataclasses.dataclass(frozen=True)
class Pallas:
    interpret: bool = False
    name = "Pallas"
    attends_across = False  # It takes one row of segments for queries and keys alike.

    def obstacle(self, head_size: int) -> str:
        fits = head_size in (16, 32, 64, 128)
        return "" if fits else f"Pallas takes heads 16, 32, 64 or 128 wide, not {head_size}"

    @_on_each_shard
    def __call__(
        self,
        queries: jax.Array,
        keys: jax.Array,
        values: jax.Array,
        segments: tuple[jax.Array, jax.Array],
        causal: bool,
    ) -> jax.Array:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            from jax.experimental.pallas.ops.gpu import attention  # noqa: TID251

        _, _, width, depth = queries.shape
        # Blocks are smaller where a head takes more bytes, to fit every GPU's shared memory.
        block = 64 if depth * queries.dtype.itemsize <= 256 else 32
        sizes = attention.BlockSizes(block, block, block // 2, block, block, block // 2)
        heads = (_padded(x, 2, block).swapaxes(1, 2) for x in (queries, keys, values))
        own = _padded(segments[0], 1, block)
        mixed = attention.mha(
            *heads, own, causal=causal, block_sizes=sizes, interpret=self.interpret
        )
        return mixed.swapaxes(1, 2)[:, :, :width]


@dataclasses.dataclass(frozen=True)
class Splash:
    interpret: bool = False
    name = "splash"
    attends_across = True

    def obstacle(self, head_size: int) -> str:
        fits = head_size % 64 == 0
        return "" if fits else f"splash takes heads a multiple of 64 wide, not {head_size}"

    @_on_each_shard
    def __call__(
        self,
        queries: jax.Array,
        keys: jax.Array,
        values: jax.Array,
        segments: tuple[jax.Array, jax.Array],
        causal: bool,
    ) -> jax.Array:
        from jax.experimental.pallas.ops.tpu import splash_attention as splash  # noqa: TID251

        _, heads, width, _ = queries.shape
        queries, keys, values = (_padded(x, 2, _TPU_LANES) for x in (queries, keys, values))
        widths = queries.shape[2], keys.shape[2]
        of_queries, of_keys = (next(b for b in (512, 256, 128) if w % b == 0) for w in widths)
        sizes = splash.BlockSizes(
            block_q=of_queries,
            block_kv=of_keys,
            block_q_dkv=of_queries,
            block_kv_dkv=of_keys,
            block_q_dq=of_queries,
            block_kv_dq=of_keys,
        )
        mask = (splash.CausalMask if causal else splash.FullMask)(widths)
        kernel = splash.make_splash_mha_single_device(
            splash.MultiHeadMask([mask] * heads), block_sizes=sizes, interpret=self.interpret
        )
        ids = splash.SegmentIds(*(_padded(side, 1, _TPU_LANES) for side in segments))
        return jax.vmap(kernel)(queries, keys, values, ids)[:, :, :width]


def _padded(x: jax.Array, axis: int, multiple: int) -> jax.Array:
    """Pads an axis with zeros. Segment 0 is padding, so no real token attends to the new slots."""
    return jnp.pad(x, [(0, -size % multiple * (at == axis)) for at, size in enumerate(x.shape)])

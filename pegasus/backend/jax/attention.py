"""Fused attention over packed rows: by cuDNN on a GPU, and by JAX's splash kernel on a TPU.

Shapes in names: R rows, W width, H heads, d features of a head, M examples in a row.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self, cast

from pegasus.backend.attention import AttentionCall, AttentionKernel, AttentionNeeds
from pegasus.backend.device import AMPERE, HOPPER
from pegasus.backend.jax import jax, jnp
from pegasus.backend.jax.sharding import MODEL, REPLICA, PartitionSpec, mesh_in_use

_WIDEST_BIAS = 2048  # The kernel takes it for all pairs of slots, and returns its gradient so.
# Far from both ends of float16's range, which is 6e-5 to 65,504.
_LARGEST_IN_FLOAT16 = 16
_TPU_LANES = 128
# Splash's fused backward pass keeps a gradient of the queries for each block of keys.
_MOST_FUSED_BLOCKS = 4


def kernels_for(device: Any) -> list[AttentionKernel]:
    """Lists those that the device has, the fastest first."""
    if device.platform == "tpu":
        # Splash has no code for the matrix units of v2 and v3.
        return [] if device.device_kind in ("TPU v2", "TPU v3") else [Splash()]
    if device.platform != "gpu" or float(device.compute_capability) < AMPERE:
        return []
    masked = Cudnn(by_offsets=False)
    return [Cudnn(), masked] if float(device.compute_capability) >= HOPPER else [masked]


def _on_each_shard(attend: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """The compiler cannot split a kernel, so each device is given its own rows and heads."""

    def on_shards(
        kernel: object, queries: jax.Array, keys: jax.Array, values: jax.Array, call: AttentionCall
    ) -> jax.Array:
        def own(heads: Any, segments: Any, bias: Any) -> jax.Array:
            part = call._replace(segments=segments[0], key_segments=segments[1], bias_HxQxK=bias)
            return attend(kernel, *heads, part)

        if mesh := mesh_in_use():
            sizes = zip((REPLICA, MODEL), queries.shape, strict=False)
            rows, heads = (None if size % mesh.shape[name] else name for name, size in sizes)
            specs = PartitionSpec(rows, heads), PartitionSpec(rows), PartitionSpec(heads)
            own = jax.shard_map(own, in_specs=specs, out_specs=specs[0], check_vma=False)
        return own((queries, keys, values), (call.segments, call.key_segments), call.bias_HxQxK)

    return on_shards


@dataclasses.dataclass(frozen=True)
class Cudnn:
    """cuDNN's flash attention.

    Given each example's offset, it skips the pairs from different examples. That needs Hopper or a
    later GPU. Otherwise it reads a mask of all pairs, which every layer and head shares.
    """

    by_offsets: bool = True
    examples_a_row: int = 0

    @property
    def name(self) -> str:
        return "cuDNN with offsets" if self.by_offsets else "cuDNN with a mask"

    def obstacle(self, needs: AttentionNeeds) -> str:
        if needs.precision == "float32":
            return "cuDNN has no kernel for precision=float32"
        if needs.head_width % 8 or needs.head_width > 128:
            return f"cuDNN takes heads a multiple of 8 wide, up to 128, not {needs.head_width}"
        if needs.bias_width > _WIDEST_BIAS:
            return f"T5's bias would take too much memory above {_WIDEST_BIAS:,} ids"
        return ""

    def for_rows(self, examples_a_row: int) -> Self:
        return dataclasses.replace(self, examples_a_row=examples_a_row)

    @_on_each_shard
    def __call__(
        self, queries: jax.Array, keys: jax.Array, values: jax.Array, call: AttentionCall
    ) -> jax.Array:
        # The kernel takes even widths only, and the heads after the slots.
        inputs = [_padded(x, 2, 2).swapaxes(1, 2) for x in (queries, keys, values)]
        if call.bias_HxQxK is not None:
            inputs.append(_padded(_padded(call.bias_HxQxK, 1, 2), 2, 2)[None].astype(keys.dtype))
        segments = [x if x is None else _padded(x, 1, 2) for x in call[:2]]

        def attend(segments: list[jax.Array], *inputs: jax.Array) -> jax.Array:
            own = call._replace(segments=segments[0], key_segments=segments[1])
            return (self._by_offsets if self.by_offsets else self._by_mask)(own, *inputs)

        mixed = (_in_float16(attend) if queries.dtype == "float32" else attend)(segments, *inputs)
        return mixed.swapaxes(1, 2)[:, :, : queries.shape[2]]

    def _by_mask(self, call: AttentionCall, *inputs: jax.Array) -> jax.Array:
        own_RxQx1 = call.segments[:, :, None]
        of_keys = call.segments if call.key_segments is None else call.key_segments
        # Padding sees every key, since a query that saw none could give NaN.
        allowed_RxQxK = (own_RxQx1 == of_keys[:, None]) | (own_RxQx1 == 0)
        kind = "CAUSAL" if call.causal else "NO_MASK"
        return _cudnn(call, kind, *inputs, mask=allowed_RxQxK[:, None])

    def _by_offsets(self, call: AttentionCall, *inputs: jax.Array) -> jax.Array:
        """The kernel writes nothing to a slot outside its segments, which may then hold NaN."""
        assert self.examples_a_row, "Call `for_rows` first."
        segments, kind = call.segments, "PADDING_CAUSAL" if call.causal else "PADDING"
        if call.key_segments is None:
            # The padding at a row's end is one more segment, so every slot is written.
            following = segments.max(1, keepdims=True) + 1
            numbers_RxM = jnp.maximum(segments[:, :1], 1) + jnp.arange(self.examples_a_row + 1)
            spans = _spans(jnp.where(segments, segments, following), numbers_RxM)
            return _cudnn(call, kind, *inputs, **_named(spans, spans))
        # With a bound of one, JAX would leave the offsets out.
        numbers_RxM = segments[:, :1] + jnp.arange(max(self.examples_a_row, 2))
        sides = segments, call.key_segments, call.key_segments
        named = _named(*(_spans(side, numbers_RxM) for side in sides[:2]))
        cleaned = map(_without_gradient_on_padding, inputs, sides)
        return _zero_on_padding(_cudnn(call, kind, *cleaned, **named), segments)


def _cudnn(call: AttentionCall, kind: str, *inputs: jax.Array, **masking: jax.Array) -> jax.Array:
    # The public `jax.nn.dot_product_attention` calls this, but passes no offsets or dropout on.
    from jax._src.cudnn import fused_attention_stablehlo as cudnn  # noqa: TID251

    dropout = {"dropout_rate": call.dropout_rate, "seed": call.dropout_seed}
    return cudnn.dot_product_attention(
        *inputs,
        **masking,
        scale=call.scale,
        mask_type=cudnn.MaskType[kind],
        **dropout if call.dropout_rate else {},
    )


def _spans(segments_RxW: jax.Array, numbers_RxM: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns each segment's length [R, M] and first slot [R, M + 1], or -1 where there is none."""
    member_RxMxW = (segments_RxW[:, None] == numbers_RxM[:, :, None]) & (segments_RxW[:, None] > 0)
    lengths, offsets = (
        jnp.where(member_RxMxW.any(2), x.astype(jnp.int32), -1)
        for x in (member_RxMxW.sum(2), member_RxMxW.argmax(2))
    )
    return lengths, jnp.pad(offsets, [(0, 0), (0, 1)], constant_values=-1)


def _named(of_queries: tuple[jax.Array, ...], of_keys: tuple[jax.Array, ...]) -> dict[str, Any]:
    names = "q_seqlen", "q_offsets", "kv_seqlen", "kv_offsets"
    return dict(zip(names, (*of_queries, *of_keys), strict=True))


def _zero_on_padding(x_RxWxHxd: jax.Array, segments_RxW: jax.Array) -> jax.Array:
    return jnp.where(segments_RxW[:, :, None, None] > 0, x_RxWxHxd, 0)


def _gradient_without_padding(segments: jax.Array, dy: jax.Array) -> tuple[jax.Array, None]:
    # Otherwise XLA makes one kernel of this for all layers, and keeps their gradients until then.
    return _zero_on_padding(*jax.lax.optimization_barrier((dy, segments))), None


_without_gradient_on_padding = jax.custom_vjp(lambda x, segments: x)
_without_gradient_on_padding.defvjp(lambda x, segments: (x, segments), _gradient_without_padding)


def _in_float16(attend: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Serves TensorFloat-32, which rounds to the same 10 bits as float16 but has a wider range.

    So the gradient is scaled into float16's range, and back.
    """

    @jax.custom_gradient
    def narrow(segments: Any, *inputs: jax.Array) -> tuple[jax.Array, Callable[..., object]]:
        rounded = (x.astype(jnp.float16) for x in inputs)
        mixed, of_inputs = jax.vjp(functools.partial(attend, segments), *rounded)

        def gradient(dy: jax.Array) -> tuple[jax.Array | None, ...]:
            unit = jnp.maximum(jnp.abs(dy).max() / _LARGEST_IN_FLOAT16, 1e-30)
            each = of_inputs((dy / unit).astype(jnp.float16))
            return None, *(x.astype(jnp.float32) * unit for x in each)

        return mixed.astype(jnp.float32), gradient

    return cast(Callable[..., jax.Array], narrow)


@dataclasses.dataclass(frozen=True)
class Splash:
    interpret: bool = False  # Runs the kernel's code on a CPU, for tests.
    name = "splash"

    def obstacle(self, needs: AttentionNeeds) -> str:
        if needs.bias_width:
            return "splash takes no bias, and T5 has one for distances"
        if needs.dropout_rate:
            return "splash drops no attention weights, so set attention_dropout=0"
        if needs.head_width % 64:
            return f"splash takes heads a multiple of 64 wide, not {needs.head_width}"
        return ""

    def for_rows(self, examples_a_row: int) -> Self:
        return self

    @_on_each_shard
    def __call__(
        self, queries: jax.Array, keys: jax.Array, values: jax.Array, call: AttentionCall
    ) -> jax.Array:
        from jax.experimental.pallas.ops.tpu import splash_attention as splash  # noqa: TID251

        _, heads, width, _ = queries.shape
        queries, keys, values = (
            _padded(x, 2, _TPU_LANES) for x in (queries * call.scale, keys, values)
        )
        widths = queries.shape[2], keys.shape[2]
        of_queries, of_keys = (next(b for b in (512, 256, 128) if w % b == 0) for w in widths)
        backward: dict[str, Any] = {"use_fused_bwd_kernel": True}
        if widths[1] > _MOST_FUSED_BLOCKS * of_keys:
            backward = {"block_q_dq": of_queries, "block_kv_dq": of_keys}
        sizes = splash.BlockSizes(
            of_queries, of_keys, block_q_dkv=of_queries, block_kv_dkv=of_keys, **backward
        )
        mask = (splash.CausalMask if call.causal else splash.FullMask)(widths)
        kernel = splash.make_splash_mha_single_device(
            splash.MultiHeadMask([mask] * heads), block_sizes=sizes, interpret=self.interpret
        )
        sides = call.segments, call.segments if call.key_segments is None else call.key_segments
        ids = splash.SegmentIds(*(_padded(side, 1, _TPU_LANES) for side in sides))
        return jax.vmap(kernel)(queries, keys, values, ids)[:, :, :width]


def _padded(x: jax.Array, axis: int, multiple: int) -> jax.Array:
    """Pads an axis with zeros. Segment 0 is padding, so no real token attends to the new slots."""
    return jnp.pad(x, [(0, -size % multiple * (at == axis)) for at, size in enumerate(x.shape)])

"""A Transformer layer, for the encoder and the decoder, in training and in the search.

Shapes in names: N tokens, D features, F the feed-forward width.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pegasus.backend import ops
from pegasus.backend.ops import DType, Tensor
from pegasus.models import attention, layers, rotary
from pegasus.models.attention import AttentionSpec, Mask
from pegasus.models.dropout import Dropout
from pegasus.models.interface import Rows, Weights
from pegasus.models.trainable import KERNEL, LORA_A, LORA_B

# Each is looked up when it is called, since only then is the engine known.
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": lambda x: ops.relu(x),
    "gelu": lambda x: ops.gelu(x),
    "gelu_tanh": lambda x: ops.gelu(x, approximate=True),
    "silu": lambda x: x * ops.sigmoid(x),
}


class Memory(NamedTuple):
    """What a layer of the decoder sees of the input."""

    keys_and_values: Sequence[Tensor]
    mask: Mask


@dataclasses.dataclass(frozen=True)
class Sublayers:
    """The sublayers take the residual stream, and return its next value.

    A bias, a gate, a further norm or LoRA's matrices are used if the weights hold them.
    """

    weights: Weights
    rows: Rows
    dropout: Dropout
    spec: AttentionSpec
    activation: str
    epsilon: float
    dtype: DType  # Within a sublayer. The residual stream and the norms are float32.
    post_norm: bool  # The norm follows the sum, and not the sublayer's input.
    has_narrow_norms: bool = False
    has_wide_ffn: bool = False  # The feed-forward layer is float32 from its activation on.
    rotation: rotary.Rotation | None = None  # Of self-attention's queries and keys.

    def layer(
        self,
        x_NxD: Tensor,
        name: str,
        mask: Mask,
        memory: Memory | None = None,
        past: Sequence[Tensor] = (),
    ) -> tuple[Tensor, list[Tensor]]:
        """Returns the new stream, and the keys and values that its self-attention saw.

        The search passes those of the `past`, and this position's are written into them.
        """
        input_NxD = self._input(x_NxD, scope := f"{name}/self_attention")
        own = self.keys_and_values(input_NxD, scope)
        if past:
            pairs = zip(past, own, strict=True)
            own = [ops.write_slots(old, new, self.rows.positions) for old, new in pairs]
        if memory and f"{name}/memory_attention/q_proj{KERNEL}" not in self.weights:
            # A decoder-only model sees its prompt as the start of its own past.
            queries = self._queries(input_NxD, scope, self.spec.query_scale)
            x_NxD = self._output(
                x_NxD, attention.attend_to_parts(queries, memory, (own, mask)), scope
            )
            return self._feed_forward(x_NxD, f"{name}/ffn"), own
        x_NxD = self._attention(x_NxD, input_NxD, own, mask, scope)
        if memory:
            input_NxD = self._input(x_NxD, scope := f"{name}/memory_attention")
            x_NxD = self._attention(x_NxD, input_NxD, *memory, scope)
        return self._feed_forward(x_NxD, f"{name}/ffn"), own

    def keys_and_values(self, source_NxD: Tensor, scope: str) -> list[Tensor]:
        source_NxD = ops.cast(source_NxD, self.dtype)
        heads = self.spec.num_kv_heads or self.spec.num_heads
        keys_NxD, values_NxD = (self._dense(source_NxD, f"{scope}/{name}_proj") for name in "kv")
        keys_NxD = self._normed_and_rotated(keys_NxD, scope, "k_norm", heads)
        return [self._heads(x_NxD, heads) for x_NxD in (keys_NxD, values_NxD)]

    def drop(self, x_NxD: Tensor, site: str) -> Tensor:
        return self.dropout.per_example(x_NxD, self.rows.segments, site)

    def norm(self, x_NxD: Tensor, scope: str) -> Tensor:
        gamma = self.weights[f"{scope}/LayerNorm/gamma"]
        beta = self.weights.get(f"{scope}/LayerNorm/beta")
        if self.has_narrow_norms:
            return layers.narrow_norm(x_NxD, gamma, beta, self.epsilon, self.dtype)
        if beta is None:
            return layers.rms_norm(x_NxD, gamma, self.epsilon)
        return layers.layer_norm(x_NxD, gamma, beta, self.epsilon)

    def _input(self, x_NxD: Tensor, scope: str) -> Tensor:
        input_NxD = x_NxD if self.post_norm else self.norm(x_NxD, scope)
        if f"{scope}/global/LayerNorm/gamma" in self.weights:  # Global tokens have their own norm.
            is_global_Nx1 = ops.reshape(self.rows.positions, [-1, 1]) < self.spec.global_tokens
            input_NxD = ops.where(is_global_Nx1, self.norm(x_NxD, f"{scope}/global"), input_NxD)
        return ops.cast(input_NxD, self.dtype)

    def _attention(
        self, x_NxD: Tensor, input_NxD: Tensor, seen: Sequence[Tensor], mask: Mask, scope: str
    ) -> Tensor:
        scale, (keys, values) = self.spec.query_scale, seen
        if isinstance(mask, attention.Fused):  # The kernel scales them without another pass.
            mask, scale = mask._replace(call=mask.call._replace(scale=scale)), 1
        queries, site = self._queries(input_NxD, scope, scale), f"{scope}/weights"
        mixed_NxD = attention.attend(
            queries, keys, values, mask, self.dropout, site, self.spec.soft_cap
        )
        return self._output(x_NxD, mixed_NxD, scope)

    def _queries(self, input_NxD: Tensor, scope: str, scale: float) -> Tensor:
        heads, queries_NxD = self.spec.num_heads, self._dense(input_NxD, f"{scope}/q_proj")
        queries_NxD = self._normed_and_rotated(queries_NxD, scope, "q_norm", heads)
        return self._heads(queries_NxD * scale if scale != 1 else queries_NxD, heads)

    def _normed_and_rotated(self, x_NxD: Tensor, scope: str, norm: str, heads: int) -> Tensor:
        width = x_NxD.shape[1]
        if f"{scope}/{norm}/LayerNorm/gamma" in self.weights:  # Each head is normalized alone.
            each = ops.cast(ops.reshape(x_NxD, [-1, width // heads]), "float32")
            x_NxD = ops.reshape(
                ops.cast(self.norm(each, f"{scope}/{norm}"), self.dtype), [-1, width]
            )
        if self.rotation and scope.endswith("/self_attention"):
            return rotary.rotated(x_NxD, self.rotation)
        return x_NxD

    def _output(self, x_NxD: Tensor, mixed_NxD: Tensor, scope: str) -> Tensor:
        return self._added(x_NxD, self._dense(mixed_NxD, f"{scope}/output_proj"), scope)

    def _feed_forward(self, stream_NxD: Tensor, scope: str) -> Tensor:
        x_NxD, site = self._input(stream_NxD, scope), f"{scope}/relu"
        activate = _ACTIVATIONS[self.activation]
        rest = dataclasses.replace(self, dtype="float32") if self.has_wide_ffn else self

        def inner(name: str) -> Tensor:
            return ops.cast(self._dense(x_NxD, f"{scope}/{name}"), rest.dtype)

        inner_NxF = inner("dense")
        if f"{scope}/gate/kernel" in self.weights:
            inner_NxF, gate_NxF = self.drop(inner_NxF, site), inner("gate")
            is_swiglu = self.activation == "silu"
            inner_NxF = (
                layers.swiglu(inner_NxF, gate_NxF) if is_swiglu else inner_NxF * activate(gate_NxF)
            )
        elif self.activation == "relu":
            # Dropout commutes with it, and this order keeps one wide tensor less for the gradient.
            inner_NxF = activate(self.drop(inner_NxF, site))
        else:
            inner_NxF = self.drop(activate(inner_NxF), site)
        return self._added(stream_NxD, rest._dense(inner_NxF, f"{scope}/dense_1"), scope)

    def _added(self, x_NxD: Tensor, output_NxD: Tensor, scope: str) -> Tensor:
        if f"{scope}/output/LayerNorm/gamma" in self.weights:
            output_NxD = self.norm(ops.cast(output_NxD, "float32"), f"{scope}/output")
        x_NxD += ops.cast(self.drop(output_NxD, scope), "float32")
        return self.norm(x_NxD, scope) if self.post_norm else x_NxD

    def _dense(self, x_NxI: Tensor, scope: str) -> Tensor:
        def times(x: Tensor, matrix: str) -> Tensor:
            return ops.dense(x, ops.cast(self.weights[scope + matrix], self.dtype))

        x_NxI = ops.cast(x_NxI, self.dtype)
        y_NxO = times(x_NxI, KERNEL)
        if scope + LORA_A in self.weights:
            y_NxO += times(times(x_NxI, LORA_A), LORA_B)
        bias = self.weights.get(f"{scope}/bias")
        return y_NxO if bias is None else ops.bias_add(y_NxO, ops.cast(bias, self.dtype))

    def _heads(self, x_NxD: Tensor, heads: int) -> Tensor:
        return attention.split_heads(x_NxD, ops.shape(self.rows.segments)[0], heads)

"""The pre-norm encoder-decoder Transformer that PEGASUS and T5 are both built on."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import ClassVar, Self

import numpy as np

from pegasus.backend import ops
from pegasus.backend.device import AttentionKernel
from pegasus.backend.ops import DType, Tensor
from pegasus.models import layers
from pegasus.models.dropout import Dropout
from pegasus.models.interface import Cache, Rows, Weights, WeightSpec
from pegasus.params.schema import ARCHITECTURE, Params

# Each is looked up when it is called, since only then is the engine known.
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": lambda x: ops.relu(x),
    "gelu": lambda x: ops.gelu(x),
    "gelu_tanh": lambda x: ops.gelu(x, approximate=True),
    "silu": lambda x: x * ops.sigmoid(x),
}


@dataclasses.dataclass(frozen=True)
class Sublayers:
    """The sublayers of one stack. Each returns what is added to the residual stream.

    A bias or a gate is used if the weights hold one.
    """

    weights: Weights
    segments: Tensor
    dropout: Dropout
    num_heads: int
    query_scale: float
    activation: str
    epsilon: float
    dtype: DType  # Within a sublayer. The residual stream and the norms are float32.

    def drop(self, x_NxD: Tensor, site: str) -> Tensor:
        return self.dropout.per_example(x_NxD, self.segments, site)

    def norm(self, x_NxD: Tensor, scope: str) -> Tensor:
        gamma = self.weights[f"{scope}/LayerNorm/gamma"]
        if (beta := self.weights.get(f"{scope}/LayerNorm/beta")) is None:
            return layers.rms_norm(x_NxD, gamma, self.epsilon)
        return layers.layer_norm(x_NxD, gamma, beta, self.epsilon)

    def attention(self, x_NxD: Tensor, memory: Tensor | None, bias: Tensor, scope: str) -> Tensor:
        x_NxD = self.norm(x_NxD, scope)
        source = x_NxD if memory is None else memory
        return self.attend(x_NxD, self.keys_and_values(source, scope), bias, scope)

    def keys_and_values(self, source_NxD: Tensor, scope: str) -> list[Tensor]:
        return [self._heads(self._dense(source_NxD, f"{scope}/{name}_proj")) for name in "kv"]

    def attend(
        self, normed_NxD: Tensor, keys_and_values: list[Tensor], bias: Tensor, scope: str
    ) -> Tensor:
        queries_NxD = self._dense(normed_NxD, f"{scope}/q_proj")
        if self.query_scale != 1:
            queries_NxD *= self.query_scale
        keys, values = keys_and_values
        mixed_NxD = layers.attend(
            self._heads(queries_NxD), keys, values, bias, self.dropout, f"{scope}/weights"
        )
        return ops.cast(self.drop(self._dense(mixed_NxD, f"{scope}/output_proj"), scope), "float32")

    def feed_forward(self, x_NxD: Tensor, scope: str) -> Tensor:
        x_NxD, site = self.norm(x_NxD, scope), f"{scope}/relu"
        inner_NxF, activate = self._dense(x_NxD, f"{scope}/dense"), _ACTIVATIONS[self.activation]
        if f"{scope}/gate/kernel" in self.weights:
            inner_NxF = self.drop(inner_NxF, site) * activate(self._dense(x_NxD, f"{scope}/gate"))
        elif self.activation == "relu":
            # Dropout commutes with it, and this order keeps one wide tensor less for the gradient.
            inner_NxF = activate(self.drop(inner_NxF, site))
        else:
            inner_NxF = self.drop(activate(inner_NxF), site)
        return ops.cast(self.drop(self._dense(inner_NxF, f"{scope}/dense_1"), scope), "float32")

    def _dense(self, x_NxI: Tensor, scope: str) -> Tensor:
        kernel_IxO = ops.cast(self.weights[f"{scope}/kernel"], self.dtype)
        y_NxO = ops.dense(ops.cast(x_NxI, self.dtype), kernel_IxO)
        bias = self.weights.get(f"{scope}/bias")
        return y_NxO if bias is None else ops.bias_add(y_NxO, ops.cast(bias, self.dtype))

    def _heads(self, x_NxD: Tensor) -> Tensor:
        return layers.split_heads(x_NxD, ops.shape(self.segments)[0], self.num_heads)


EMBEDDING = "embeddings/weights"
STACKS = ("encoder", "decoder")
_ATTENTIONS = {"encoder": ["self_attention"], "decoder": ["self_attention", "memory_attention"]}
_OF_THE_MEMORY = ("memory_attention/k_proj/kernel", "memory_attention/v_proj/kernel")


@dataclasses.dataclass(frozen=True)
class EncoderDecoder(abc.ABC):
    """Implements `interface.Model`. A subclass adds its weights, embedding and logits."""

    has_attention_bias: ClassVar[bool] = False  # Whether attention adds more than the mask.

    num_ids: int
    hidden_size: int
    filter_size: int
    num_heads: int
    num_encoder_layers: int
    num_decoder_layers: int
    _: dataclasses.KW_ONLY
    activation: str = Params.activation
    layer_norm_epsilon: float = Params.layer_norm_epsilon
    dtype: DType = "float32"
    remat: bool = False
    attention_kernel: AttentionKernel | None = None  # See `architectures.for_device`.

    @classmethod
    def from_params(cls, params: Params, num_ids: int) -> Self:
        names = (field.name for field in dataclasses.fields(cls) if field.name in ARCHITECTURE)
        return cls(num_ids, **{name: getattr(params, name) for name in names})

    def for_training(self, dtype: DType, remat: bool) -> Self:
        return dataclasses.replace(self, dtype=dtype, remat=remat)

    @abc.abstractmethod
    def weight_specs(self) -> dict[str, WeightSpec]: ...

    def encode(self, weights: Weights, inputs: Rows, dropout: Dropout) -> Tensor:
        sublayers = self._make_sublayers(weights, inputs.segments, dropout)
        fused = self._fused(inputs)
        bias = None if fused else self._self_bias(weights, "encoder", inputs)
        x_NxD = sublayers.drop(
            self._embed(weights, "encoder", inputs.ids, inputs.positions), "encoder"
        )

        def one_layer(sublayers: Sublayers, layer: str, x_NxD: Tensor, bias: Tensor) -> Tensor:
            x_NxD += sublayers.attention(x_NxD, None, fused or bias, f"{layer}/self_attention")
            return x_NxD + sublayers.feed_forward(x_NxD, f"{layer}/ffn")

        for layer in self._layers("encoder"):
            x_NxD = self._apply(one_layer, sublayers, layer, x_NxD, bias)
        return self._finish(sublayers, "encoder", x_NxD)

    def decode(
        self, weights: Weights, memory: Tensor, inputs: Rows, targets: Rows, dropout: Dropout
    ) -> Tensor:
        sublayers = self._make_sublayers(weights, targets.segments, dropout)
        fused = self._fused(targets, causal=True)
        self_bias = None if fused else self._self_bias(weights, "decoder", targets)
        memory_bias = self._fused(targets, inputs) or layers.attention_bias(targets, inputs)
        # Each example starts from the pad id, not from its neighbour's last one.
        previous_ids = ops.pad(targets.ids[:, :-1], [[0, 0], [1, 0]])
        previous_ids *= ops.cast(targets.positions > 0, "int32")
        x_NxD = self._embed(weights, "decoder", previous_ids, targets.positions)
        x_NxD = sublayers.drop(x_NxD, "decoder")

        def one_layer(
            sublayers: Sublayers, layer: str, x_NxD: Tensor, self_bias: Tensor, memory: Tensor
        ) -> Tensor:
            x_NxD += sublayers.attention(x_NxD, None, fused or self_bias, f"{layer}/self_attention")
            x_NxD += sublayers.attention(x_NxD, memory, memory_bias, f"{layer}/memory_attention")
            return x_NxD + sublayers.feed_forward(x_NxD, f"{layer}/ffn")

        for layer in self._layers("decoder"):
            x_NxD = self._apply(one_layer, sublayers, layer, x_NxD, self_bias, memory)
        return self._finish(sublayers, "decoder", x_NxD)

    def project_memory(self, weights: Weights, memory: Tensor, inputs: Rows) -> list[Tensor]:
        sublayers = self._make_sublayers(weights, inputs.segments, Dropout())
        return [
            projection
            for layer in self._layers("decoder")
            for projection in sublayers.keys_and_values(memory, f"{layer}/memory_attention")
        ]

    def decode_next(
        self,
        weights: Weights,
        memory: Cache,
        past: Cache,
        previous_ids_BxM: Tensor,
        position: Tensor,
    ) -> tuple[Tensor, list[Tensor]]:
        # An input's beams are one row of queries, so they share its keys without a copy.
        sublayers = self._make_sublayers(weights, ops.ones_like(previous_ids_BxM), Dropout())
        past_bias = self._past_bias(weights, past.visible, position)
        memory_bias = layers.bias_from(memory.visible)
        x_NxD = self._embed(weights, "decoder", previous_ids_BxM, position)
        written: list[Tensor] = []
        for number, layer in enumerate(self._layers("decoder")):
            own, scope = slice(2 * number, 2 * number + 2), f"{layer}/self_attention"
            normed_NxD = sublayers.norm(x_NxD, scope)
            pairs = zip(
                past.projections[own], sublayers.keys_and_values(normed_NxD, scope), strict=True
            )
            written += [ops.write_slots(old, new, position) for old, new in pairs]
            x_NxD += sublayers.attend(normed_NxD, written[own], past_bias, scope)
            scope = f"{layer}/memory_attention"
            normed_NxD = sublayers.norm(x_NxD, scope)
            x_NxD += sublayers.attend(normed_NxD, memory.projections[own], memory_bias, scope)
            x_NxD += sublayers.feed_forward(x_NxD, f"{layer}/ffn")
        return self._finish(sublayers, "decoder", x_NxD), written

    def forward_flops(self, input_lengths: np.ndarray, target_lengths: np.ndarray) -> float:
        inputs, targets = input_lengths, target_lengths
        of_an_input, of_a_target = self._products_a_token
        pairs = self.num_encoder_layers * inputs**2
        pairs += self.num_decoder_layers * targets * (targets + inputs)
        dense = inputs * of_an_input + targets * of_a_target
        return float(2 * (dense + 2 * pairs * self._attention_size).sum())

    @functools.cached_property
    def _products_a_token(self) -> tuple[int, int]:
        """The multiplications in the dense layers, for an input token and for a target token."""
        products = [0, self.num_ids * self.hidden_size]
        for name, spec in self.weight_specs().items():
            if name.endswith("/kernel"):
                of_targets = name.startswith("decoder") and not name.endswith(_OF_THE_MEMORY)
                products[of_targets] += math.prod(spec.shape)
        return products[0], products[1]

    @abc.abstractmethod
    def _embed(self, weights: Weights, stack: str, ids: Tensor, positions: Tensor) -> Tensor:
        """Returns a stack's input. `positions` has the shape of `ids`, or is one for them all."""

    @property
    def _attention_size(self) -> int:
        """The width of all the heads together."""
        return self.hidden_size

    @property
    def head_width(self) -> int:
        return self._attention_size // self.num_heads

    @property
    def _query_scale(self) -> float:
        return float(self.head_width**-0.5)

    def _fused(
        self, queries: Rows, keys: Rows | None = None, causal: bool = False
    ) -> layers.Fused | None:
        """Returns the fused kernel's arguments, if it applies. No `keys` means self-attention."""
        kernel = self.attention_kernel
        if kernel and (keys is None or kernel.attends_across):
            return layers.Fused(kernel, (queries.segments, (keys or queries).segments), causal)
        return None

    def _self_bias(self, weights: Weights, stack: str, rows: Rows) -> Tensor:
        return layers.attention_bias(rows, rows, causal=stack == "decoder")

    def _past_bias(self, weights: Weights, visible: Tensor, position: Tensor) -> Tensor:
        return layers.bias_from(visible)

    def _finish(self, sublayers: Sublayers, stack: str, x_NxD: Tensor) -> Tensor:
        return sublayers.norm(x_NxD, stack)

    def _scores(self, states_NxD: Tensor, table_VxD: Tensor) -> Tensor:
        factors = (ops.cast(x, self.dtype) for x in (states_NxD, table_VxD))
        return ops.cast(ops.einsum("nd,vd->nv", *factors), "float32")

    def _sublayer_scopes(self, stack: str) -> Iterator[str]:
        for layer in self._layers(stack):
            yield from (f"{layer}/{name}" for name in (*_ATTENTIONS[stack], "ffn"))

    def _layers(self, stack: str) -> list[str]:
        count = self.num_encoder_layers if stack == "encoder" else self.num_decoder_layers
        return [f"{stack}/layer_{n}" for n in range(count)]

    def _make_sublayers(self, weights: Weights, segments: Tensor, dropout: Dropout) -> Sublayers:
        form = self.num_heads, self._query_scale, self.activation, self.layer_norm_epsilon
        return Sublayers(weights, segments, dropout, *form, self.dtype)

    def _apply(
        self, one_layer: Callable[..., Tensor], sublayers: Sublayers, layer: str, *inputs: Tensor
    ) -> Tensor:
        if not self.remat:
            return one_layer(sublayers, layer, *inputs)

        def with_weights(weights: Weights, *inputs: Tensor) -> Tensor:
            return one_layer(dataclasses.replace(sublayers, weights=weights), layer, *inputs)

        own = {name: w for name, w in sublayers.weights.items() if name.startswith(f"{layer}/")}
        return ops.recomputed(with_weights, own, *inputs)

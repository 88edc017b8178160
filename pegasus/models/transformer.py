"""The PEGASUS architecture: a pre-norm Transformer with one shared embedding."""

import dataclasses
import math
from collections.abc import Callable
from typing import Self

import numpy as np

from pegasus.backend import tf
from pegasus.models import layers, remat
from pegasus.models.dropout import Dropout
from pegasus.models.interface import Axis, Cache, Rows, Weights, WeightSpec
from pegasus.params.schema import Params

_EMBEDDING = "embeddings/weights"
_NORM_EPSILON = 1e-12
_ATTENTIONS = {"encoder": ["self_attention"], "decoder": ["self_attention", "memory_attention"]}


@dataclasses.dataclass(frozen=True)
class Transformer:
    """Implements `interface.Model`, under the weight names of TF1 PEGASUS checkpoints."""

    num_ids: int
    hidden_size: int
    filter_size: int
    num_heads: int
    num_encoder_layers: int
    num_decoder_layers: int
    dtype: tf.DType = tf.float32
    remat: bool = False

    @classmethod
    def from_params(cls, params: Params, num_ids: int) -> Self:
        return cls(
            num_ids,
            params.hidden_size,
            params.filter_size,
            params.num_heads,
            params.num_encoder_layers,
            params.num_decoder_layers,
        )

    def for_training(self, dtype: tf.DType, remat: bool) -> Self:
        return dataclasses.replace(self, dtype=dtype, remat=remat)

    def weight_specs(self) -> dict[str, WeightSpec]:
        hidden = Axis(self.hidden_size, "hidden_size")
        inner = Axis(self.filter_size, "filter_size")
        specs = {_EMBEDDING: WeightSpec((Axis(self.num_ids, "vocab_filename"), hidden), _normal)}

        def add_norm(scope: str) -> None:
            specs[f"{scope}/LayerNorm/gamma"] = WeightSpec((hidden,), _ones)
            specs[f"{scope}/LayerNorm/beta"] = WeightSpec((hidden,), _zeros)

        for stack, attentions in _ATTENTIONS.items():
            for layer in self._layers(stack):
                for attention in attentions:
                    add_norm(f"{layer}/{attention}")
                    for projection in ("q_proj", "k_proj", "v_proj", "output_proj"):
                        name = f"{layer}/{attention}/{projection}/kernel"
                        specs[name] = WeightSpec((hidden, hidden), _glorot)
                add_norm(f"{layer}/ffn")
                for dense, axes in {"dense": (hidden, inner), "dense_1": (inner, hidden)}.items():
                    specs[f"{layer}/ffn/{dense}/kernel"] = WeightSpec(axes, _glorot)
                    specs[f"{layer}/ffn/{dense}/bias"] = WeightSpec(axes[1:], _zeros)
            add_norm(stack)
        return specs

    def encode(self, weights: Weights, inputs: Rows, dropout: Dropout) -> tf.Tensor:
        blocks = self._blocks(weights, inputs.segments, dropout)
        bias = layers.attention_bias(inputs, inputs)
        x_NxD = self._embed(weights, inputs.ids) + self._position_signal(inputs)
        x_NxD = blocks.drop(x_NxD, "encoder")

        def one_layer(blocks: _Blocks, layer: str, x_NxD: tf.Tensor) -> tf.Tensor:
            x_NxD += blocks.attention(x_NxD, None, bias, f"{layer}/self_attention")
            return x_NxD + blocks.feed_forward(x_NxD, f"{layer}/ffn")

        for layer in self._layers("encoder"):
            x_NxD = self._apply(one_layer, blocks, layer, x_NxD)
        return blocks.norm(x_NxD, "encoder")

    def decode(
        self, weights: Weights, memory: tf.Tensor, inputs: Rows, targets: Rows, dropout: Dropout
    ) -> tf.Tensor:
        blocks = self._blocks(weights, targets.segments, dropout)
        self_bias = layers.attention_bias(targets, targets, causal=True)
        memory_bias = layers.attention_bias(targets, inputs)
        # Each example starts from a zero vector, not from its neighbour's last id.
        previous_ids = tf.pad(targets.ids[:, :-1], [[0, 0], [1, 0]])
        has_previous_Nx1 = tf.reshape(tf.cast(targets.positions > 0, tf.float32), [-1, 1])
        x_NxD = self._embed(weights, previous_ids) * has_previous_Nx1
        x_NxD = blocks.drop(x_NxD + self._position_signal(targets), "decoder")

        def one_layer(
            blocks: _Blocks, layer: str, x_NxD: tf.Tensor, memory: tf.Tensor
        ) -> tf.Tensor:
            x_NxD += blocks.attention(x_NxD, None, self_bias, f"{layer}/self_attention")
            x_NxD += blocks.attention(x_NxD, memory, memory_bias, f"{layer}/memory_attention")
            return x_NxD + blocks.feed_forward(x_NxD, f"{layer}/ffn")

        for layer in self._layers("decoder"):
            x_NxD = self._apply(one_layer, blocks, layer, x_NxD, memory)
        return blocks.norm(x_NxD, "decoder")

    def project_memory(self, weights: Weights, memory: tf.Tensor, inputs: Rows) -> list[tf.Tensor]:
        blocks = self._blocks(weights, inputs.segments, Dropout())
        return [
            projection
            for layer in self._layers("decoder")
            for projection in blocks.keys_and_values(memory, f"{layer}/memory_attention")
        ]

    def decode_next(
        self,
        weights: Weights,
        memory: Cache,
        past: Cache,
        previous_ids_BxM: tf.Tensor,
        position: tf.Tensor,
    ) -> tuple[tf.Tensor, list[tf.Tensor]]:
        # An input's beams are one row of queries, so they share its keys without a copy.
        blocks = self._blocks(weights, tf.ones_like(previous_ids_BxM), Dropout())
        past_bias, memory_bias = layers.bias_from(past.visible), layers.bias_from(memory.visible)
        x_NxD = self._embed(weights, previous_ids_BxM) * tf.cast(position > 0, tf.float32)
        x_NxD += layers.position_signal(position, self.hidden_size)
        written: list[tf.Tensor] = []
        for number, layer in enumerate(self._layers("decoder")):
            own, scope = slice(2 * number, 2 * number + 2), f"{layer}/self_attention"
            normed_NxD = blocks.norm(x_NxD, scope)
            pairs = zip(
                past.projections[own], blocks.keys_and_values(normed_NxD, scope), strict=True
            )
            written += [layers.write_slots(old, new, position) for old, new in pairs]
            x_NxD += blocks.attend(normed_NxD, written[own], past_bias, scope)
            scope = f"{layer}/memory_attention"
            normed_NxD = blocks.norm(x_NxD, scope)
            x_NxD += blocks.attend(normed_NxD, memory.projections[own], memory_bias, scope)
            x_NxD += blocks.feed_forward(x_NxD, f"{layer}/ffn")
        return blocks.norm(x_NxD, "decoder"), written

    def logits(self, weights: Weights, states: tf.Tensor) -> tf.Tensor:
        factors = (tf.cast(x, self.dtype) for x in (states, weights[_EMBEDDING]))
        return tf.cast(tf.einsum("nd,vd->nv", *factors), tf.float32)

    def logits_weights(self) -> list[str]:
        return [_EMBEDDING]

    def forward_flops(self, input_lengths: np.ndarray, target_lengths: np.ndarray) -> float:
        inputs, targets, width = input_lengths, target_lengths, self.hidden_size
        dense = 4 * width + 2 * self.filter_size
        encoder = inputs * (dense + 2 * inputs)
        # Its second attention projects queries and outputs, and the memory's keys and values.
        decoder = targets * (dense + 2 * width + 2 * targets + 2 * inputs) + inputs * 2 * width
        stacks = self.num_encoder_layers * encoder + self.num_decoder_layers * decoder
        return float(2 * width * (stacks + targets * self.num_ids).sum())

    def _blocks(self, weights: Weights, segments: tf.Tensor, dropout: Dropout) -> "_Blocks":
        return _Blocks(weights, self.num_heads, self.dtype, segments, dropout)

    def _apply(
        self, one_layer: Callable[..., tf.Tensor], blocks: "_Blocks", layer: str, *inputs: tf.Tensor
    ) -> tf.Tensor:
        if not self.remat:
            return one_layer(blocks, layer, *inputs)

        def with_weights(weights: Weights, *inputs: tf.Tensor) -> tf.Tensor:
            return one_layer(dataclasses.replace(blocks, weights=weights), layer, *inputs)

        own = {name: w for name, w in blocks.weights.items() if name.startswith(f"{layer}/")}
        return remat.recomputed(with_weights, own, *inputs)

    def _layers(self, stack: str) -> list[str]:
        count = self.num_encoder_layers if stack == "encoder" else self.num_decoder_layers
        return [f"{stack}/layer_{n}" for n in range(count)]

    def _embed(self, weights: Weights, ids: tf.Tensor) -> tf.Tensor:
        return layers.embed(weights[_EMBEDDING], tf.reshape(ids, [-1])) * self.hidden_size**0.5

    def _position_signal(self, rows: Rows) -> tf.Tensor:
        return layers.position_signal(rows.positions, self.hidden_size)


@dataclasses.dataclass(frozen=True)
class _Blocks:
    """The sublayers of one stack. Each returns what is added to the residual stream."""

    weights: Weights
    num_heads: int
    dtype: tf.DType  # Within a sublayer. The residual stream and the norms are float32.
    segments: tf.Tensor
    dropout: Dropout

    def drop(self, x_NxD: tf.Tensor, site: str) -> tf.Tensor:
        return self.dropout.per_example(x_NxD, self.segments, site)

    def norm(self, x_NxD: tf.Tensor, scope: str) -> tf.Tensor:
        gamma, beta = (self.weights[f"{scope}/LayerNorm/{name}"] for name in ("gamma", "beta"))
        return layers.layer_norm(x_NxD, gamma, beta, _NORM_EPSILON)

    def attention(
        self, x_NxD: tf.Tensor, memory: tf.Tensor | None, bias: tf.Tensor, scope: str
    ) -> tf.Tensor:
        x_NxD = self.norm(x_NxD, scope)
        source = x_NxD if memory is None else memory
        return self.attend(x_NxD, self.keys_and_values(source, scope), bias, scope)

    def keys_and_values(self, source_NxD: tf.Tensor, scope: str) -> list[tf.Tensor]:
        return [self._heads(self._project(source_NxD, scope, name)) for name in ("k", "v")]

    def attend(
        self, normed_NxD: tf.Tensor, keys_and_values: list[tf.Tensor], bias: tf.Tensor, scope: str
    ) -> tf.Tensor:
        scale = (normed_NxD.shape[-1] // self.num_heads) ** -0.5
        queries = self._heads(self._project(normed_NxD, scope, "q") * scale)
        keys, values = keys_and_values
        mixed_NxD = layers.attend(queries, keys, values, bias, self.dropout, f"{scope}/weights")
        return tf.cast(self.drop(self._project(mixed_NxD, scope, "output"), scope), tf.float32)

    def feed_forward(self, x_NxD: tf.Tensor, scope: str) -> tf.Tensor:
        def dense(x: tf.Tensor, name: str) -> tf.Tensor:
            kernel, bias = (self.weights[f"{scope}/{name}/{part}"] for part in ("kernel", "bias"))
            return tf.nn.bias_add(
                layers.project(tf.cast(x, self.dtype), kernel), tf.cast(bias, self.dtype)
            )

        # Dropout commutes with ReLU, and this order keeps one wide tensor less for the gradient.
        inner_NxF = tf.nn.relu(self.drop(dense(self.norm(x_NxD, scope), "dense"), f"{scope}/relu"))
        return tf.cast(self.drop(dense(inner_NxF, "dense_1"), scope), tf.float32)

    def _project(self, x_NxD: tf.Tensor, scope: str, name: str) -> tf.Tensor:
        return layers.project(
            tf.cast(x_NxD, self.dtype), self.weights[f"{scope}/{name}_proj/kernel"]
        )

    def _heads(self, x_NxD: tf.Tensor) -> tf.Tensor:
        return layers.split_heads(x_NxD, tf.shape(self.segments)[0], self.num_heads)


def _normal(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return rng.standard_normal(shape, np.float32) / math.sqrt(shape[-1])


def _glorot(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return (2 * rng.random(shape, np.float32) - 1) * math.sqrt(6 / sum(shape))


def _ones(_: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return np.ones(shape, np.float32)


def _zeros(_: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return np.zeros(shape, np.float32)

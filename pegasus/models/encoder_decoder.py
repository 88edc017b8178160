"""The encoder-decoder Transformer that every built-in architecture is built on."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import ClassVar, NamedTuple, Self

import numpy as np

from pegasus.backend import ops
from pegasus.backend.attention import AttentionCall, AttentionKernel
from pegasus.backend.ops import DType, Tensor
from pegasus.models import attention, layers
from pegasus.models.attention import Mask
from pegasus.models.dropout import Dropout
from pegasus.models.interface import Cache, Rows, Weights, WeightSpec
from pegasus.models.trainable import KERNEL, LORA_A, LORA_B
from pegasus.params.schema import ARCHITECTURE, Params, reads

# Each is looked up when it is called, since only then is the engine known.
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": lambda x: ops.relu(x),
    "gelu": lambda x: ops.gelu(x),
    "gelu_tanh": lambda x: ops.gelu(x, approximate=True),
    "silu": lambda x: x * ops.sigmoid(x),
}


@dataclasses.dataclass(frozen=True)
class Sublayers:
    """The sublayers of one stack. They take the residual stream, and return its next value.

    A bias, a gate or LoRA's matrices are used if the weights hold them.
    """

    weights: Weights
    segments: Tensor
    dropout: Dropout
    num_heads: int
    query_scale: float
    activation: str
    epsilon: float
    dtype: DType  # Within a sublayer. The residual stream and the norms are float32.
    post_norm: bool  # The norm follows the sum, and not the sublayer's input.
    has_narrow_norms: bool = False
    has_wide_ffn: bool = False  # The feed-forward layer is float32 from its activation on.

    def drop(self, x_NxD: Tensor, site: str) -> Tensor:
        return self.dropout.per_example(x_NxD, self.segments, site)

    def norm(self, x_NxD: Tensor, scope: str) -> Tensor:
        gamma = self.weights[f"{scope}/LayerNorm/gamma"]
        beta = self.weights.get(f"{scope}/LayerNorm/beta")
        if self.has_narrow_norms:
            return layers.narrow_norm(x_NxD, gamma, beta, self.epsilon, self.dtype)
        if beta is None:
            return layers.rms_norm(x_NxD, gamma, self.epsilon)
        return layers.layer_norm(x_NxD, gamma, beta, self.epsilon)

    def input(self, x_NxD: Tensor, scope: str) -> Tensor:
        return ops.cast(x_NxD if self.post_norm else self.norm(x_NxD, scope), self.dtype)

    def attention(self, x_NxD: Tensor, memory: Tensor | None, mask: Mask, scope: str) -> Tensor:
        input_NxD = self.input(x_NxD, scope)
        source = input_NxD if memory is None else ops.cast(memory, self.dtype)
        return self.attend(x_NxD, input_NxD, self.keys_and_values(source, scope), mask, scope)

    def absorbed_attention(self, x_NxD: Tensor, memory: Tensor, mask: Mask, scope: str) -> Tensor:
        """Gives what `attention` does, without projecting the memory to keys and values.

        By associativity those two kernels can go to the queries and the output instead. That is
        less work while a row has fewer queries than a head has features.
        """
        kernels = [f"{scope}/{name}_proj{KERNEL}" for name in "kv"]
        parts = [n for n in self.weights if n.startswith((f"{scope}/k_proj/", f"{scope}/v_proj/"))]
        if len(parts) > len(kernels) or isinstance(mask, list):  # A bias, LoRA, or blocks.
            return self.attention(x_NxD, memory, mask, scope)
        mixed_NxD = attention.attend_absorbed(
            self._queries(self.input(x_NxD, scope), scope, self.query_scale),
            ops.cast(memory, self.dtype),
            [ops.cast(self.weights[kernel], self.dtype) for kernel in kernels],
            mask,
            self.dropout,
            f"{scope}/weights",
        )
        return self._added(x_NxD, self._dense(mixed_NxD, f"{scope}/output_proj"), scope)

    def keys_and_values(self, source_NxD: Tensor, scope: str) -> list[Tensor]:
        return [self._heads(self._dense(source_NxD, f"{scope}/{name}_proj")) for name in "kv"]

    def attend(
        self,
        x_NxD: Tensor,
        input_NxD: Tensor,
        keys_and_values: list[Tensor],
        mask: Mask,
        scope: str,
    ) -> Tensor:
        scale, (keys, values) = self.query_scale, keys_and_values
        if isinstance(mask, attention.Fused):  # The kernel scales them without another pass.
            mask, scale = mask._replace(call=mask.call._replace(scale=scale)), 1
        queries = self._queries(input_NxD, scope, scale)
        mixed_NxD = attention.attend(queries, keys, values, mask, self.dropout, f"{scope}/weights")
        return self._added(x_NxD, self._dense(mixed_NxD, f"{scope}/output_proj"), scope)

    def feed_forward(self, stream_NxD: Tensor, scope: str) -> Tensor:
        x_NxD, site = self.input(stream_NxD, scope), f"{scope}/relu"
        activate = _ACTIVATIONS[self.activation]
        rest = dataclasses.replace(self, dtype="float32") if self.has_wide_ffn else self

        def inner(name: str) -> Tensor:
            return ops.cast(self._dense(x_NxD, f"{scope}/{name}"), rest.dtype)

        inner_NxF = inner("dense")
        if f"{scope}/gate/kernel" in self.weights:
            inner_NxF = self.drop(inner_NxF, site) * activate(inner("gate"))
        elif self.activation == "relu":
            # Dropout commutes with it, and this order keeps one wide tensor less for the gradient.
            inner_NxF = activate(self.drop(inner_NxF, site))
        else:
            inner_NxF = self.drop(activate(inner_NxF), site)
        return self._added(stream_NxD, rest._dense(inner_NxF, f"{scope}/dense_1"), scope)

    def _queries(self, input_NxD: Tensor, scope: str, scale: float) -> Tensor:
        queries_NxD = self._dense(input_NxD, f"{scope}/q_proj")
        return self._heads(queries_NxD * scale if scale != 1 else queries_NxD)

    def _added(self, x_NxD: Tensor, output_NxD: Tensor, scope: str) -> Tensor:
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

    def _heads(self, x_NxD: Tensor) -> Tensor:
        return attention.split_heads(x_NxD, ops.shape(self.segments)[0], self.num_heads)


EMBEDDING = "embeddings/weights"
STACKS = ("encoder", "decoder")
LAYER = "layer"  # What a layer calls itself. See `EncoderDecoder._as_layer`.
_ATTENTIONS = {"encoder": ["self_attention"], "decoder": ["self_attention", "memory_attention"]}
_OF_THE_MEMORY = ("memory_attention/k_proj/kernel", "memory_attention/v_proj/kernel")
# Up to this length all of a row's scores are kept for the gradient, which is faster.
_LONGEST_WHOLE = 1024
_QUERIES_AT_ONCE = 256
_ALIGNED_IDS = 64


class Derived(NamedTuple):
    """How a warm start makes a weight that the checkpoint lacks from one that it has."""

    name: str
    change: Callable[[np.ndarray, np.random.Generator], np.ndarray] = lambda value, _: value


@dataclasses.dataclass(frozen=True)
class EncoderDecoder(abc.ABC):
    """Implements `interface.Model`. A subclass adds its weights, embedding and logits."""

    has_attention_bias: ClassVar[bool] = False  # Whether attention adds more than the mask.
    post_norm: ClassVar[bool] = False
    built_in_name: ClassVar[str]  # Which decides the params that it is given.

    num_ids: int
    hidden_size: int
    filter_size: int
    num_heads: int
    num_encoder_layers: int
    num_decoder_layers: int
    _: dataclasses.KW_ONLY
    activation: str = Params.activation
    layer_norm_epsilon: float = Params.layer_norm_epsilon
    start_id: int = Params.start_id
    queries_at_once: int = 0  # Above 0, plain attention works in blocks of this many.
    dtype: DType = "float32"
    remat: bool = False
    has_short_targets: bool = False  # Short enough for `Sublayers.absorbed_attention` to pay.
    # `architectures.for_device` sets these four.
    attention_kernel: AttentionKernel | None = None
    without_xla: bool = False
    has_bfloat16_kernels: bool = False
    on_gpu: bool = False  # With XLA.

    @classmethod
    def from_params(cls, params: Params, num_ids: int) -> Self:
        names = (field.name for field in dataclasses.fields(cls) if field.name in ARCHITECTURE)
        values = {name: getattr(params, name) for name in names if reads(cls.built_in_name, name)}
        if max(params.max_input_len, params.max_target_len) > _LONGEST_WHOLE:
            values["queries_at_once"] = _QUERIES_AT_ONCE
        # A row holds several targets, so the longest gets half of what would break even.
        head_width = params.head_size or params.hidden_size // params.num_heads
        return cls(num_ids, **values, has_short_targets=2 * params.max_target_len <= head_width)

    def for_training(self, dtype: DType, remat: bool) -> Self:
        return dataclasses.replace(self, dtype=dtype, remat=remat)

    @abc.abstractmethod
    def weight_specs(self) -> dict[str, WeightSpec]: ...

    def logits_weights(self) -> list[str]:
        """The first is the table that has a row for each id."""
        return [EMBEDDING]

    def has_wide_ffn(self, dtype: DType) -> bool:
        """Tells whether the output of a feed-forward layer would overflow `dtype`."""
        return False

    def derived_weights(self) -> dict[str, Derived]:
        return {}

    def encode(self, weights: Weights, inputs: Rows, dropout: Dropout) -> Tensor:
        sublayers = self._make_sublayers(weights, inputs.segments, dropout)
        mask, bias = self._mask(inputs, by_offset=self._relative_bias(weights, "encoder", inputs))
        x_NxD = sublayers.drop(
            self._embed(weights, "encoder", inputs.ids, inputs.positions), "encoder"
        )

        def one_layer(sublayers: Sublayers, x_NxD: Tensor, *bias: Tensor) -> Tensor:
            x_NxD = sublayers.attention(x_NxD, None, mask(*bias), f"{LAYER}/self_attention")
            return sublayers.feed_forward(x_NxD, f"{LAYER}/ffn")

        layer = self._as_layer(one_layer, sublayers)
        for name in self._layers("encoder"):
            x_NxD = layer(name, x_NxD, *bias)
        return self._finish(sublayers, "encoder", x_NxD)

    def decode(
        self, weights: Weights, memory: Tensor, inputs: Rows, targets: Rows, dropout: Dropout
    ) -> Tensor:
        sublayers = self._make_sublayers(weights, targets.segments, dropout)
        by_offset = self._relative_bias(weights, "decoder", targets)
        mask, bias = self._mask(targets, causal=True, by_offset=by_offset)
        across, across_bias = self._mask(targets, inputs)
        # Each example begins with the start id, not with its neighbour's last one.
        shifted = ops.pad(targets.ids[:, :-1], [[0, 0], [1, 0]])
        previous_ids = ops.where(targets.positions > 0, shifted, self.start_id)
        x_NxD = self._embed(weights, "decoder", previous_ids, targets.positions)
        x_NxD = sublayers.drop(x_NxD, "decoder")

        absorbs = self.without_xla and self.has_short_targets

        def one_layer(sublayers: Sublayers, x_NxD: Tensor, memory: Tensor, *both: Tensor) -> Tensor:
            own, of_memory = mask(*both[: len(bias)]), across(*both[len(bias) :])
            x_NxD = sublayers.attention(x_NxD, None, own, f"{LAYER}/self_attention")
            attend = sublayers.absorbed_attention if absorbs else sublayers.attention
            x_NxD = attend(x_NxD, memory, of_memory, f"{LAYER}/memory_attention")
            return sublayers.feed_forward(x_NxD, f"{LAYER}/ffn")

        layer = self._as_layer(one_layer, sublayers)
        for name in self._layers("decoder"):
            x_NxD = layer(name, x_NxD, memory, *bias, *across_bias)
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
        past_bias = self._as_scores(self._past_bias(weights, past.visible, position))
        memory_bias = self._as_scores(attention.bias_from(memory.visible))
        x_NxD = self._embed(weights, "decoder", previous_ids_BxM, position)
        written: list[Tensor] = []
        for number, layer in enumerate(self._layers("decoder")):
            own, scope = slice(2 * number, 2 * number + 2), f"{layer}/self_attention"
            input_NxD = sublayers.input(x_NxD, scope)
            pairs = zip(
                past.projections[own], sublayers.keys_and_values(input_NxD, scope), strict=True
            )
            written += [ops.write_slots(old, new, position) for old, new in pairs]
            x_NxD = sublayers.attend(x_NxD, input_NxD, written[own], past_bias, scope)
            scope = f"{layer}/memory_attention"
            input_NxD = sublayers.input(x_NxD, scope)
            x_NxD = sublayers.attend(x_NxD, input_NxD, memory.projections[own], memory_bias, scope)
            x_NxD = sublayers.feed_forward(x_NxD, f"{layer}/ffn")
        return self._finish(sublayers, "decoder", x_NxD), written

    def forward_flops(self, input_lengths: np.ndarray, target_lengths: np.ndarray) -> float:
        inputs, targets = input_lengths, target_lengths
        of_an_input, of_a_target = self._products_a_token
        pairs = self.num_encoder_layers * self._encoder_pairs(inputs)
        pairs += self.num_decoder_layers * targets * (targets + inputs)
        dense = inputs * of_an_input + targets * of_a_target
        return float(2 * (dense + 2 * pairs * self._attention_size).sum())

    def padded_table(self, table_VxD: Tensor) -> Tensor:
        """Adds rows of zeros, since a GPU's fastest products need each row of logits aligned."""
        missing = -table_VxD.shape[0] % _ALIGNED_IDS
        return ops.pad(table_VxD, [[0, missing], [0, 0]]) if self.on_gpu and missing else table_VxD

    def _encoder_pairs(self, lengths: np.ndarray) -> np.ndarray:
        """Counts the scores that a head of the encoder has."""
        return np.asarray(np.square(lengths))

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

    def _mask(
        self,
        queries: Rows,
        keys: Rows | None = None,
        causal: bool = False,
        by_offset: tuple[Tensor, ...] = (),
    ) -> tuple[Callable[..., Mask], tuple[Tensor, ...]]:
        """Returns a function that gives the mask, and its arguments. No `keys` is self-attention.

        The arguments are apart because a layer must be passed whatever needs a gradient.
        """
        width = ops.shape(queries.ids)[1]
        if kernel := self.attention_kernel:
            call = functools.partial(
                AttentionCall, queries.segments, keys and keys.segments, causal
            )
            biases = tuple(attention.diagonals(table, width, width) for table in by_offset)
            return lambda *bias: attention.Fused(kernel, call(*bias)), biases
        keys = keys or queries
        if size := self.queries_at_once:
            return functools.partial(attention.blocks_of, size, queries, keys, causal), by_offset
        bias = attention.attention_bias(queries, keys, causal)
        for table in by_offset:
            bias += attention.diagonals(table, width, width)
        return lambda bias: bias, (self._as_scores(bias),)

    def _as_scores(self, bias: Tensor) -> Tensor:
        """Keeps the scores in bfloat16, since without XLA each cast is a pass over them all.

        A device's own kernel for the softmax sums in float32. A mask would overflow float16.
        """
        is_narrow = self.has_bfloat16_kernels and self.dtype == "bfloat16"
        return ops.cast(bias, self.dtype) if is_narrow else bias

    def _relative_bias(self, weights: Weights, stack: str, rows: Rows) -> tuple[Tensor, ...]:
        """Returns nothing, or [H, 2 * width] for keys 1 - width to width after their query."""
        return ()

    def _past_bias(self, weights: Weights, visible: Tensor, position: Tensor) -> Tensor:
        return attention.bias_from(visible)

    def _finish(self, sublayers: Sublayers, stack: str, x_NxD: Tensor) -> Tensor:
        return sublayers.norm(x_NxD, stack)

    def _embedded(self, weights: Weights, ids: Tensor) -> Tensor:
        return ops.by_rows(
            ops.cast(ops.embed(weights[EMBEDDING], ops.reshape(ids, [-1])), "float32")
        )

    def _scores(self, states_NxD: Tensor, table_VxD: Tensor) -> Tensor:
        states_NxD, table_VxD = (
            ops.cast(x, self.dtype) for x in (ops.by_rows(states_NxD), table_VxD)
        )
        scores_NxV = ops.einsum("nd,vd->nv", states_NxD, self.padded_table(table_VxD))
        scores_NxV = ops.by_rows(scores_NxV, model_axis=True)
        return ops.cast(scores_NxV[:, : self.num_ids] if self.on_gpu else scores_NxV, "float32")

    def _sublayer_scopes(self, stack: str) -> Iterator[str]:
        for layer in self._layers(stack):
            yield from (f"{layer}/{name}" for name in (*_ATTENTIONS[stack], "ffn"))

    def _layers(self, stack: str) -> list[str]:
        count = self.num_encoder_layers if stack == "encoder" else self.num_decoder_layers
        return [f"{stack}/layer_{n}" for n in range(count)]

    def _make_sublayers(self, weights: Weights, segments: Tensor, dropout: Dropout) -> Sublayers:
        form = self.num_heads, self._query_scale, self.activation, self.layer_norm_epsilon
        is_narrow = self.on_gpu and self.dtype != "float32"
        widths = is_narrow, self.has_wide_ffn(self.dtype)
        return Sublayers(weights, segments, dropout, *form, self.dtype, self.post_norm, *widths)

    def _as_layer(
        self, one_layer: Callable[..., Tensor], sublayers: Sublayers
    ) -> Callable[..., Tensor]:
        """Returns a function of a layer's name and inputs, which gives `one_layer` its weights.

        It names them all as `LAYER`'s, so that one trace can serve every layer of a stack.
        """

        def run(dropout: Dropout, weights: Weights, key: list[Tensor], *inputs: Tensor) -> Tensor:
            dropout = dataclasses.replace(dropout, key=key[0] if key else None)
            own = dataclasses.replace(sublayers, dropout=dropout)

            def with_weights(weights: Weights, *inputs: Tensor) -> Tensor:
                return one_layer(dataclasses.replace(own, weights=weights), *inputs)

            if self.remat:
                return ops.recomputed(with_weights, weights, *inputs)
            return with_weights(weights, *inputs)

        shared = None
        if self.without_xla and not self.remat:
            shared = ops.subroutine(functools.partial(run, sublayers.dropout), inlined=True)

        def layer(name: str, *inputs: Tensor) -> Tensor:
            weights = {
                LAYER + full.removeprefix(name): weight
                for full, weight in sublayers.weights.items()
                if full.startswith(f"{name}/")
            }
            dropout = sublayers.dropout.for_layer(name)
            traced = shared or functools.partial(run, dropout)
            return traced(weights, [] if dropout.key is None else [dropout.key], *inputs)

        return layer

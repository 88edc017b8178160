"""The Transformer that every built-in architecture is built on. A subclass may lack the encoder."""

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
from pegasus.errors import UserError
from pegasus.models import attention
from pegasus.models.attention import AttentionSpec, Mask, Slots
from pegasus.models.dropout import Dropout
from pegasus.models.interface import Cache, Rows, Weights, WeightSpec, target_numbers
from pegasus.models.rotary import Rotation
from pegasus.models.sublayers import Memory, Sublayers
from pegasus.params.extensions import MODELS
from pegasus.params.fields import Value, declared
from pegasus.params.groups import Architecture
from pegasus.params.schema import Params

EMBEDDING = "embeddings/weights"
STACKS = ("encoder", "decoder")
_LAYER = "layer"  # What a layer calls itself. See `EncoderDecoder._as_layer`.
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
    """Implements `interface.Model`. A subclass adds its params, weights, embedding and logits."""

    has_attention_bias: ClassVar[bool] = False  # Whether attention adds more than the mask.
    post_norm: ClassVar[bool] = False
    is_prompted: ClassVar[bool] = False  # Published ones read a prompt, with no EOS after it.
    stacks: ClassVar[tuple[str, ...]] = STACKS
    extends: ClassVar[str] = ""  # Another model, whose checkpoints can warm-start this one.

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
    several_targets: bool = False  # An example may have them.
    # `architectures.for_device` sets these four.
    attention_kernel: AttentionKernel | None = None
    without_xla: bool = False
    has_bfloat16_kernels: bool = False
    on_gpu: bool = False  # With XLA.

    @classmethod
    def from_params(cls, params: Params, num_ids: int) -> Self:
        known = declared(Architecture, "architecture") | declared(cls, "architecture")
        values = {f.name: params[f.name] for f in dataclasses.fields(cls) if f.name in known}
        if max(params.max_input_len, params.target_width) > _LONGEST_WHOLE:
            values["queries_at_once"] = _QUERIES_AT_ONCE
        return cls(num_ids, **values)

    @classmethod
    def check(cls, params: Params) -> None:
        """Refuses params that do not go together. It is called whichever model is chosen."""
        width, heads = params.hidden_size, params.num_heads
        if not params["head_size"] and (width % 2 or width % heads):
            raise UserError(
                f"hidden_size={width} must be even and a multiple of num_heads={heads}. Change one."
            )
        if (chosen := MODELS.built_in().get(params.model_name)) and not MODELS.is_a_users(
            params.model_name
        ):
            has_encoder = "encoder" in chosen.function.stacks
            if has_encoder == params.is_decoder_only:
                raise UserError(
                    f"model_name={params.model_name} has {'an' if has_encoder else 'no'} encoder. "
                    f"Set num_encoder_layers to {'1 or more' if has_encoder else '0'}."
                )

    @classmethod
    def fine_tuning(cls, params: Params) -> dict[str, Value]:
        """Returns what the fine_tune preset should have for a published model of this kind."""
        return {}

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

    def attention_spec(self, stack: str, layer: int = 0) -> AttentionSpec:
        return AttentionSpec(self.num_heads, self.head_width**-0.5, causal=stack == "decoder")

    def encode(self, weights: Weights, inputs: Rows, dropout: Dropout) -> Tensor:
        return self._stack(weights, "encoder", inputs, dropout)

    def decode(
        self, weights: Weights, memory: Tensor, inputs: Rows, targets: Rows, dropout: Dropout
    ) -> Tensor:
        # Each example begins with the start id, not with its neighbour's last one.
        shifted = ops.pad(targets.ids[:, :-1], [[0, 0], [1, 0]])
        previous = targets._replace(ids=ops.where(targets.positions > 0, shifted, self.start_id))
        own = targets._replace(segments=target_numbers(targets)) if self.several_targets else None
        return self._stack(weights, "decoder", previous, dropout, inputs, memory, masked_as=own)

    def _stack(
        self,
        weights: Weights,
        stack: str,
        rows: Rows,
        dropout: Dropout,
        inputs: Rows | None = None,
        *memory: Tensor,
        masked_as: Slots | None = None,
    ) -> Tensor:
        """Runs whole rows through the layers. The decoder also gets the inputs and their memory.

        `masked_as` takes the place of the rows in the mask of their self-attention.
        """
        sublayers = self._make_sublayers(weights, stack, rows, dropout)
        by_offset = self._relative_bias(weights, stack, rows)
        across, across_bias = self._mask(sublayers.spec, rows, inputs) if inputs else (None, ())

        @functools.cache  # Layers that attend alike share their mask and their trace.
        def layer_for(spec: AttentionSpec) -> Callable[[str, Tensor], Tensor]:
            mask, bias = self._mask(spec, masked_as or rows, by_offset=by_offset)

            def one_layer(own: Sublayers, x_NxD: Tensor, *tensors: Tensor) -> Tensor:
                seen, rest = None, tensors[len(bias) :]
                if across:
                    projections = own.keys_and_values(rest[0], f"{_LAYER}/memory_attention")
                    seen = Memory(projections, across(*rest[1:]))
                return own.layer(x_NxD, _LAYER, mask(*tensors[: len(bias)]), seen)[0]

            layer = self._as_layer(one_layer, dataclasses.replace(sublayers, spec=spec))
            return lambda name, x_NxD: layer(name, x_NxD, *bias, *memory, *across_bias)

        x_NxD = self._begin(sublayers, stack)
        for number, name in enumerate(self._layers(stack)):
            x_NxD = layer_for(self.attention_spec(stack, number))(name, x_NxD)
        return self._finish(sublayers, stack, x_NxD)

    def project_memory(self, weights: Weights, memory: Tensor, inputs: Rows) -> list[Tensor]:
        sublayers = self._make_sublayers(weights, "decoder", inputs, Dropout())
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
        rows = Rows(previous_ids_BxM, ops.ones_like(previous_ids_BxM), position)
        offset = self._first_position(memory)
        sublayers = self._make_sublayers(weights, "decoder", rows, Dropout(), offset)
        memory_bias = self._as_scores(attention.bias_from(memory.visible))

        @functools.cache
        def past_bias(window: int) -> Tensor:
            visible, (_, beams, slots) = past.visible, ops.shape(past.visible)
            if window:
                visible &= position - ops.arange(slots) // beams < window
            return self._as_scores(self._past_bias(weights, visible, position))

        x_NxD, written = self._begin(sublayers, "decoder"), []
        for number, name in enumerate(self._layers("decoder")):
            own = slice(2 * number, 2 * number + 2)
            seen = Memory(memory.projections[own], memory_bias)
            spec = self.attention_spec("decoder", number)
            x_NxD, projections = dataclasses.replace(sublayers, spec=spec).layer(
                x_NxD, name, past_bias(spec.window), seen, past.projections[own]
            )
            written += projections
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

    def fusing_obstacle(self) -> str:
        """Says why no fused kernel can serve this model, or returns ""."""
        return ""

    def _first_position(self, memory: Cache) -> Tensor:
        """Returns the position of each summary's first id."""
        return 0

    def _rotation(self, rows: Rows, offset: Tensor) -> Rotation | None:
        return None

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

    def _mask(
        self,
        spec: AttentionSpec,
        queries: Slots,
        keys: Slots | None = None,
        by_offset: tuple[Tensor, ...] = (),
    ) -> tuple[Callable[..., Mask], tuple[Tensor, ...]]:
        """Returns a function that gives the mask, and its arguments. No `keys` is self-attention.

        The arguments are apart because a layer must be passed whatever needs a gradient.
        """
        width, causal = ops.shape(queries.ids)[1], spec.causal and not keys
        if spec.block_size and not keys:
            blocks = attention.local_and_global(queries, spec)
            return lambda: blocks, ()
        if kernel := self.attention_kernel:
            call = functools.partial(
                AttentionCall, queries.segments, keys and keys.segments, causal
            )
            biases = tuple(attention.diagonals(table, width, width) for table in by_offset)
            return lambda *bias: attention.Fused(kernel, call(*bias)), biases
        window, keys = 0 if keys else spec.window, keys or queries
        if size := self.queries_at_once:
            arguments = size, queries, keys, causal
            return functools.partial(attention.blocks_of, *arguments, window=window), by_offset
        bias = attention.attention_bias(queries, keys, causal, window)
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

    def _begin(self, sublayers: Sublayers, stack: str) -> Tensor:
        ids, _, positions = sublayers.rows
        return sublayers.drop(self._embed(sublayers.weights, stack, ids, positions), stack)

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
        across = ["memory_attention"] * (stack == "decoder" and "encoder" in self.stacks)
        for layer in self._layers(stack):
            yield from (f"{layer}/{name}" for name in ("self_attention", *across, "ffn"))

    def _layers(self, stack: str) -> list[str]:
        count = self.num_encoder_layers if stack == "encoder" else self.num_decoder_layers
        return [f"{stack}/layer_{n}" for n in range(count)]

    def _make_sublayers(
        self, weights: Weights, stack: str, rows: Rows, dropout: Dropout, offset: Tensor = 0
    ) -> Sublayers:
        form = self.attention_spec(stack), self.activation, self.layer_norm_epsilon
        is_narrow = self.on_gpu and self.dtype != "float32"
        rest = is_narrow, self.has_wide_ffn(self.dtype), self._rotation(rows, offset)
        return Sublayers(weights, rows, dropout, *form, self.dtype, self.post_norm, *rest)

    def _as_layer(
        self, one_layer: Callable[..., Tensor], sublayers: Sublayers
    ) -> Callable[..., Tensor]:
        """Returns a function of a layer's name and inputs, which gives `one_layer` its weights.

        It names them all as `_LAYER`'s, so that one trace can serve every layer of a stack.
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
                _LAYER + full.removeprefix(name): weight
                for full, weight in sublayers.weights.items()
                if full.startswith(f"{name}/")
            }
            dropout = sublayers.dropout.for_layer(name)
            traced = shared or functools.partial(run, dropout)
            return traced(weights, [] if dropout.key is None else [dropout.key], *inputs)

        return layer

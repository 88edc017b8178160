"""The Llama family (Touvron et al., 2023), which Qwen2, Qwen3 and SmolLM2 belong to.

It has no encoder. Its prompt is an example's input, and the rest of its text is the target.
Shapes in names: R rows, I input slots, T target slots, W = I + T, N tokens, D features.
"""

import dataclasses

import numpy as np

from pegasus.backend import ops
from pegasus.backend.ops import Tensor
from pegasus.errors import UserError
from pegasus.models import attention as attention
from pegasus.models import layers
from pegasus.models.attention import AttentionSpec, Branching
from pegasus.models.dropout import Dropout
from pegasus.models.encoder_decoder import EMBEDDING, EncoderDecoder
from pegasus.models.interface import (
    Axis,
    Cache,
    ModelAxis,
    Rows,
    Weights,
    WeightSpec,
    target_numbers,
)
from pegasus.models.rotary import Frequencies, Rotation
from pegasus.models.t5 import T5
from pegasus.params.extensions import MODELS
from pegasus.params.fields import NO_LIMIT, Value, param, param_of
from pegasus.params.schema import Params

OUTPUT = "logits/weights"
_RATE_TIMES_WIDTH = 0.06  # With Adam, a wider model needs a lower rate.
_NARROWEST, _LORA_FACTOR = 512, 10


@dataclasses.dataclass(frozen=True, kw_only=True)
class LlamaLayers(EncoderDecoder):
    """Stacks with rotary positions, grouped heads, RMS norms and gated feed-forward layers."""

    is_prompted = True

    head_size: int = param_of(T5, "head_size")
    tie_embeddings: bool = param_of(T5, "tie_embeddings")
    num_kv_heads: int = param(0, "Heads of keys and values. 0 means num_heads.", at_least=0)
    rope_theta: float = param(
        10_000.0, "The base of the rotary positions.", above=1, limit=NO_LIMIT
    )
    rope_scaling: str = param("", "Their scaling, as JSON in transformers' terms.")
    max_positions: int = param(0, "Above 0, the longest context.", at_least=0, limit=NO_LIMIT)
    attention_biases: str = param(
        "none", "Which of attention's projections have a bias.", choices=("none", "qkv", "all")
    )

    @classmethod
    def check(cls, params: Params) -> None:
        if not params.reads("rope_theta"):
            return
        heads, groups = params.num_heads, params["num_kv_heads"]
        if groups and heads % groups:
            raise UserError(f"num_kv_heads={groups} must divide num_heads={heads}. Change one.")
        if (width := params["head_size"] or params.hidden_size // heads) % 2:
            raise UserError(
                f"Rotary positions need heads of even width, not {width}. Set head_size."
            )
        Frequencies.of(width, params["rope_theta"], params["rope_scaling"])

    @classmethod
    def fine_tuning(cls, params: Params) -> dict[str, Value]:
        rate = (
            _RATE_TIMES_WIDTH
            / max(params.hidden_size, _NARROWEST)
            * (_LORA_FACTOR if params.lora_rank else 1)
        )
        # These models were trained by Adam, with clipping and without dropout.
        return {
            "optimizer_name": "adamw",
            "learning_rate": float(f"{rate:.1g}"),
            "max_gradient_norm": 1.0,
            "dropout": 0.0,
        }

    def weight_specs(self) -> dict[str, WeightSpec]:
        hidden, ids = (
            Axis(self.hidden_size, "hidden_size"),
            ModelAxis(self.num_ids, "vocab_filename"),
        )
        inner = ModelAxis(self.filter_size, "filter_size")
        queries = ModelAxis(self._attention_size, "head_size")
        keys = ModelAxis((self.num_kv_heads or self.num_heads) * self.head_width, "num_kv_heads")
        of_ffn = {"dense": (hidden, inner), "gate": (hidden, inner), "dense_1": (inner, hidden)}
        of_attention: dict[str, tuple[Axis, Axis]] = {
            "q_proj": (hidden, queries),
            "k_proj": (hidden, keys),
        }
        of_attention |= {"v_proj": (hidden, keys), "output_proj": (queries, hidden)}
        biased = list(of_attention)[: {"none": 0, "qkv": 3, "all": 4}[self.attention_biases]]
        table = WeightSpec((ids, hidden), layers.normal_init(hidden.size**-0.5))
        specs = dict.fromkeys([EMBEDDING, *self.logits_weights()], table)
        for stack in self.stacks:
            for scope in self._sublayer_scopes(stack):
                for name, axis in self._norms(scope, hidden).items():
                    specs[f"{name}/LayerNorm/gamma"] = WeightSpec((axis,), layers.ones_init)
                for name, axes in (of_ffn if scope.endswith("ffn") else of_attention).items():
                    first = layers.normal_init(axes[0].size ** -0.5)
                    specs[f"{scope}/{name}/kernel"] = WeightSpec(axes, first)
                    if name in biased:
                        specs[f"{scope}/{name}/bias"] = WeightSpec(axes[1:], layers.zeros_init)
            specs[f"{stack}/LayerNorm/gamma"] = WeightSpec((hidden,), layers.ones_init)
        return specs

    def logits(self, weights: Weights, states: Tensor) -> Tensor:
        return self._scores(states, weights[self.logits_weights()[0]])

    def logits_weights(self) -> list[str]:
        return [EMBEDDING if self.tie_embeddings else OUTPUT]

    def attention_spec(self, stack: str, layer: int = 0) -> AttentionSpec:
        return super().attention_spec(stack)._replace(num_kv_heads=self.num_kv_heads)

    def _norms(self, scope: str, hidden: Axis) -> dict[str, Axis]:
        """Names a sublayer's norms, each with its width."""
        return {scope: hidden}

    @property
    def _attention_size(self) -> int:
        return self.head_size * self.num_heads or self.hidden_size

    def _rotation(self, rows: Rows, offset: Tensor) -> Rotation:
        positions_N = ops.reshape(ops.zeros_like(rows.ids) + rows.positions + offset, [-1])
        frequencies = Frequencies.of(self.head_width, self.rope_theta, self.rope_scaling)
        return Rotation.at(positions_N, frequencies, self.dtype)


@MODELS.add("llama")
@dataclasses.dataclass(frozen=True, kw_only=True)
class Llama(LlamaLayers):
    stacks = ("decoder",)

    qk_norm: bool = param(False, "Each head's queries and keys are normalized, as in Qwen3.")

    def encode(self, weights: Weights, inputs: Rows, dropout: Dropout) -> Tensor:
        """Leaves the prompt to `decode` and `project_memory`, which need different things of it."""
        return inputs.ids

    def decode(
        self, weights: Weights, memory: Tensor, inputs: Rows, targets: Rows, dropout: Dropout
    ) -> Tensor:
        """Runs each prompt and its target as one text, which any causal kernel can attend to."""
        texts, previous_RxT = _joined(inputs, targets)
        own = texts if self.several_targets else None
        x_NxD = self._stack(weights, "decoder", Rows(*texts[:3]), dropout, masked_as=own)
        x_RxWxD = ops.reshape(x_NxD, [*ops.shape(texts.ids), self.hidden_size])
        return ops.reshape(ops.take_in_rows(x_RxWxD, previous_RxT), [-1, self.hidden_size])

    def project_memory(self, weights: Weights, memory: Tensor, inputs: Rows) -> list[Tensor]:
        sublayers = self._make_sublayers(weights, "decoder", inputs, Dropout())
        mask, bias = self._mask(sublayers.spec, inputs)
        x_NxD, projections = self._begin(sublayers, "decoder"), []
        for name in self._layers("decoder"):
            x_NxD, own = sublayers.layer(x_NxD, name, mask(*bias))
            projections += own
        return projections

    def forward_flops(self, input_lengths: np.ndarray, target_lengths: np.ndarray) -> float:
        lengths, of_logits = input_lengths + target_lengths, self.num_ids * self.hidden_size
        dense = lengths * self._products_a_token[1] - input_lengths * of_logits
        pairs = self.num_decoder_layers * np.square(lengths)
        return float(2 * (dense + 2 * pairs * self._attention_size).sum())

    def _first_position(self, memory: Cache) -> Tensor:
        return ops.sum(ops.cast(memory.visible, "int32"), 2)

    def _norms(self, scope: str, hidden: Axis) -> dict[str, Axis]:
        own = ("q_norm", "k_norm") if self.qk_norm and scope.endswith("attention") else ()
        return {scope: hidden} | {f"{scope}/{n}": Axis(self.head_width, "head_size") for n in own}

    def _embed(self, weights: Weights, stack: str, ids: Tensor, positions: Tensor) -> Tensor:
        return self._embedded(weights, ids)


def _joined(inputs: Rows, targets: Rows) -> tuple[Branching, Tensor]:
    """Returns rows in which the targets follow their input, and the slot before each target id."""
    own_RxTx1, of_inputs_Rx1xI = targets.segments[:, :, None], inputs.segments[:, None]

    def count(are_RxTxI: Tensor) -> Tensor:
        return ops.sum(ops.cast(are_RxTxI & (of_inputs_Rx1xI > 0), "int32"), 2)

    later = targets._replace(positions=targets.positions + count(of_inputs_Rx1xI == own_RxTx1))
    each = zip(
        (*inputs, ops.zeros_like(inputs.ids)), (*later, target_numbers(targets)), strict=True
    )
    both = Branching(*(ops.concatenate(sides, 1) for sides in each))
    # This sorts by segment with padding last, since `top_k` keeps equal values in their order.
    ranks_RxW = ops.where(both.segments > 0, -ops.cast(both.segments, "float32"), -np.inf)
    order_RxW = ops.top_k(ranks_RxW, ops.shape(ranks_RxW)[1])[1]
    inputs_before_RxT = count(of_inputs_Rx1xI <= own_RxTx1)
    slots_RxT = inputs_before_RxT + ops.arange(ops.shape(targets.ids)[1])
    # Every target's first id follows the prompt's last, which lies before all of them.
    earlier_RxTxT = (targets.segments[:, None] < own_RxTx1) & (targets.segments[:, None] > 0)
    firsts_RxT = inputs_before_RxT + ops.sum(ops.cast(earlier_RxTxT, "int32"), 2)
    previous_RxT = ops.maximum(ops.where(targets.positions > 0, slots_RxT, firsts_RxT) - 1, 0)
    return Branching(*(ops.take_in_rows(x, order_RxW) for x in both)), previous_RxT

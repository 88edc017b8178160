"""The PEGASUS architecture: a pre-norm Transformer with one shared embedding."""

import dataclasses

import numpy as np

from pegasus.backend import ops
from pegasus.backend.ops import Tensor
from pegasus.errors import UserError
from pegasus.models import layers
from pegasus.models.attention import AttentionSpec as AttentionSpec
from pegasus.models.encoder_decoder import EMBEDDING, STACKS, EncoderDecoder
from pegasus.models.interface import Axis, ModelAxis, Weights, WeightSpec
from pegasus.models.sublayers import Sublayers as Sublayers
from pegasus.params.extensions import MODELS
from pegasus.params.fields import Value as Value
from pegasus.params.fields import param
from pegasus.params.schema import LENGTHS, Params

_LOGITS_BIAS = "logits/bias"


@MODELS.add("transformer")
@dataclasses.dataclass(frozen=True, kw_only=True)
class Transformer(EncoderDecoder):
    """PEGASUS. Its weights are named as in the original's checkpoints."""

    scale_embeddings: bool = param(True, "Multiply embeddings by the root of the width.")
    sinusoid_form: str = param(
        "pegasus", "Whose sinusoids to use.", choices=("pegasus", "transformers")
    )
    learned_positions: int = param(
        0,
        "Above 0, this many positions are learned, which limits all lengths.",
        at_least=0,
        limit=2**20,
    )
    decoder_start: str = param(
        "zeros", "The decoder starts from zeros, or from start_id (pad).", choices=("zeros", "pad")
    )
    extra_biases: bool = param(False, "Attention and the logits have biases.")

    @classmethod
    def check(cls, params: Params) -> None:
        super().check(params)
        for name in LENGTHS:
            if 0 < (most := params["learned_positions"]) < params[name]:
                raise UserError(
                    f"The model has learned {most} positions. Set {name} to that or less."
                )

    def weight_specs(self) -> dict[str, WeightSpec]:
        hidden = Axis(self.hidden_size, "hidden_size")
        heads, inner = ModelAxis(*hidden), ModelAxis(self.filter_size, "filter_size")
        ids = ModelAxis(self.num_ids, "vocab_filename")
        specs = {EMBEDDING: WeightSpec((ids, hidden), layers.normal_init(hidden.size**-0.5))}

        def add_norm(scope: str) -> None:
            specs[f"{scope}/LayerNorm/gamma"] = WeightSpec((hidden,), layers.ones_init)
            specs[f"{scope}/LayerNorm/beta"] = WeightSpec((hidden,), layers.zeros_init)

        def add_dense(scope: str, axes: tuple[Axis, Axis], has_bias: bool = True) -> None:
            specs[f"{scope}/kernel"] = WeightSpec(axes, layers.glorot_init)
            if has_bias:
                specs[f"{scope}/bias"] = WeightSpec(axes[1:], layers.zeros_init)

        for stack in STACKS:
            for scope in self._sublayer_scopes(stack):
                add_norm(scope)
                if scope.endswith("ffn"):
                    add_dense(f"{scope}/dense", (hidden, inner))
                    add_dense(f"{scope}/dense_1", (inner, hidden))
                    continue
                for name in "qkv":
                    add_dense(f"{scope}/{name}_proj", (hidden, heads), self.extra_biases)
                add_dense(f"{scope}/output_proj", (heads, hidden), self.extra_biases)
            add_norm(stack)
            if self.learned_positions:
                specs[f"{stack}/positions"] = WeightSpec(
                    (Axis(self.learned_positions, "learned_positions"), hidden),
                    lambda _, shape: sinusoid_table(shape[0], shape[1], self.sinusoid_form),
                )
        if self.extra_biases:
            specs[_LOGITS_BIAS] = WeightSpec((ids,), layers.zeros_init)
        return specs

    def logits(self, weights: Weights, states: Tensor) -> Tensor:
        logits_NxV = self._scores(states, weights[EMBEDDING])
        return logits_NxV + weights[_LOGITS_BIAS] if self.extra_biases else logits_NxV

    def logits_weights(self) -> list[str]:
        return [EMBEDDING, _LOGITS_BIAS] if self.extra_biases else [EMBEDDING]

    def _embed(self, weights: Weights, stack: str, ids: Tensor, positions: Tensor) -> Tensor:
        positions_N = ops.reshape(positions, [-1])
        scale = self.hidden_size**0.5 if self.scale_embeddings else 1.0
        if stack == "decoder" and self.decoder_start == "zeros":
            scale *= ops.cast(positions_N[:, None] > 0, "float32")
        x_NxD = self._embedded(weights, ids) * scale
        if self.learned_positions:
            # The slots after an input's end, which nothing attends to, may lie beyond the table.
            positions_N = ops.minimum(positions_N, self.learned_positions - 1)
            return x_NxD + ops.embed(weights[f"{stack}/positions"], positions_N)
        frequencies = _frequencies(self.hidden_size, self.sinusoid_form)
        return x_NxD + layers.position_signal(positions_N, frequencies)


_USUAL_ROWS = 1024


def _frequencies(depth: int, form: str) -> np.ndarray:
    half = depth // 2
    span = max(half - 1, 1) if form == "pegasus" else half
    return np.power(10000.0, -np.arange(half) / span)


def sinusoid_table(positions: int, depth: int, form: str) -> np.ndarray:
    """Returns [positions, depth]: all the sines, then all the cosines."""
    angles = np.arange(positions)[:, None] * _frequencies(depth, form)
    return np.concatenate([np.sin(angles), np.cos(angles)], axis=1).astype(np.float32)


def stored_positions(params: Params) -> int:
    """Returns the rows of an exported position table, with one for the decoder's start."""
    longest = max(params.max_input_len, params.max_target_len, params.max_decode_len + 1)
    return params["learned_positions"] or max(longest, _USUAL_ROWS)

"""The PEGASUS architecture: a pre-norm Transformer with one shared embedding."""

import dataclasses

from pegasus.backend import ops
from pegasus.backend.ops import Tensor
from pegasus.models import initializers, layers, sinusoids
from pegasus.models.encoder_decoder import EMBEDDING, STACKS, EncoderDecoder
from pegasus.models.interface import Axis, Weights, WeightSpec
from pegasus.params.schema import Params

_LOGITS_BIAS = "logits/bias"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Transformer(EncoderDecoder):
    """Its weights have the names of TF1 PEGASUS checkpoints, and its fields those of params."""

    scale_embeddings: bool = Params.scale_embeddings
    sinusoid_form: str = Params.sinusoid_form
    learned_positions: int = Params.learned_positions
    decoder_start: str = Params.decoder_start
    extra_biases: bool = Params.extra_biases

    def weight_specs(self) -> dict[str, WeightSpec]:
        hidden, ids = Axis(self.hidden_size, "hidden_size"), Axis(self.num_ids, "vocab_filename")
        inner = Axis(self.filter_size, "filter_size")
        specs = {EMBEDDING: WeightSpec((ids, hidden), initializers.normal(hidden.size**-0.5))}

        def add_norm(scope: str) -> None:
            specs[f"{scope}/LayerNorm/gamma"] = WeightSpec((hidden,), initializers.ones)
            specs[f"{scope}/LayerNorm/beta"] = WeightSpec((hidden,), initializers.zeros)

        def add_dense(scope: str, axes: tuple[Axis, Axis], has_bias: bool = True) -> None:
            specs[f"{scope}/kernel"] = WeightSpec(axes, initializers.glorot)
            if has_bias:
                specs[f"{scope}/bias"] = WeightSpec(axes[1:], initializers.zeros)

        for stack in STACKS:
            for scope in self._sublayers(stack):
                add_norm(scope)
                if scope.endswith("ffn"):
                    add_dense(f"{scope}/dense", (hidden, inner))
                    add_dense(f"{scope}/dense_1", (inner, hidden))
                    continue
                for name in ("q", "k", "v", "output"):
                    add_dense(f"{scope}/{name}_proj", (hidden, hidden), self.extra_biases)
            add_norm(stack)
            if self.learned_positions:
                specs[f"{stack}/positions"] = WeightSpec(
                    (Axis(self.learned_positions, "learned_positions"), hidden),
                    lambda _, shape: sinusoids.table(shape[0], shape[1], self.sinusoid_form),
                )
        if self.extra_biases:
            specs[_LOGITS_BIAS] = WeightSpec((ids,), initializers.zeros)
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
        x_NxD = ops.embed(weights[EMBEDDING], ops.reshape(ids, [-1])) * scale
        if self.learned_positions:
            # The slots after an input's end, which nothing attends to, may lie beyond the table.
            positions_N = ops.minimum(positions_N, self.learned_positions - 1)
            return x_NxD + ops.embed(weights[f"{stack}/positions"], positions_N)
        frequencies = sinusoids.frequencies(self.hidden_size, self.sinusoid_form)
        return x_NxD + layers.position_signal(positions_N, frequencies)

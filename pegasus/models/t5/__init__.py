"""T5 (Raffel et al., 2020), and its version 1.1, which mT5 and FLAN-T5 have.

It has no biases, its norms do not centre, and attention learns a bias for each distance.
"""

import dataclasses
import math

import numpy as np

from pegasus.backend import ops
from pegasus.backend.ops import DType, Tensor
from pegasus.errors import UserError
from pegasus.models import layers
from pegasus.models.attention import AttentionSpec
from pegasus.models.encoder_decoder import EMBEDDING, STACKS, EncoderDecoder
from pegasus.models.interface import Axis, ModelAxis, Rows, Weights, WeightSpec
from pegasus.models.sublayers import Sublayers
from pegasus.params.extensions import MODELS
from pegasus.params.fields import Value as Value
from pegasus.params.fields import param
from pegasus.params.schema import LENGTHS as LENGTHS
from pegasus.params.schema import Params

_OUTPUT = "logits/weights"


@MODELS.add("t5")
@dataclasses.dataclass(frozen=True, kw_only=True)
class T5(EncoderDecoder):
    has_attention_bias = True

    head_size: int = param(0, "A head's width. 0 divides hidden_size.", at_least=0, limit=2**16)
    gated_ffn: bool = param(False, "Feed-forward layers have a gate.")
    tie_embeddings: bool = param(True, "The embedding is also the output projection.")
    relative_buckets: int = param(32, "Buckets of the position bias.", at_least=4, limit=2**16)
    relative_max_distance: int = param(128, "Longer distances share one bucket.", at_least=1)

    @classmethod
    def check(cls, params: Params) -> None:
        if params["relative_max_distance"] <= params["relative_buckets"] // 2:
            raise UserError(
                "relative_max_distance must be above half of relative_buckets. Raise it."
            )

    def weight_specs(self) -> dict[str, WeightSpec]:
        hidden = Axis(self.hidden_size, "hidden_size")
        ids = ModelAxis(self.num_ids, "vocab_filename")
        inner = ModelAxis(self.filter_size, "filter_size")
        joined = ModelAxis(self._attention_size, "head_size")
        heads = Axis(self.num_heads, "num_heads")
        norm = WeightSpec((hidden,), layers.ones_init)
        small = layers.normal_init(hidden.size**-0.5)
        specs = {EMBEDDING: WeightSpec((ids, hidden), layers.normal_init(1.0))}

        def add_dense(scope: str, axes: tuple[Axis, Axis], shrink: int = 1) -> None:
            deviation = (axes[0].size * shrink) ** -0.5
            specs[f"{scope}/kernel"] = WeightSpec(axes, layers.normal_init(deviation))

        for stack in STACKS:
            for scope in self._sublayer_scopes(stack):
                specs[f"{scope}/LayerNorm/gamma"] = norm
                if scope.endswith("ffn"):
                    for name in ("dense", "gate") if self.gated_ffn else ("dense",):
                        add_dense(f"{scope}/{name}", (hidden, inner))
                    add_dense(f"{scope}/dense_1", (inner, hidden))
                    continue
                # Queries start small, since nothing scales them later.
                add_dense(f"{scope}/q_proj", (hidden, joined), joined.size // heads.size)
                add_dense(f"{scope}/k_proj", (hidden, joined))
                add_dense(f"{scope}/v_proj", (hidden, joined))
                add_dense(f"{scope}/output_proj", (joined, hidden))
            specs[f"{stack}/LayerNorm/gamma"] = norm
            buckets = Axis(self.relative_buckets, "relative_buckets")
            specs[f"{stack}/relative_bias"] = WeightSpec((buckets, heads), small)
        if not self.tie_embeddings:
            specs[_OUTPUT] = WeightSpec((ids, hidden), small)
        return specs

    def logits(self, weights: Weights, states: Tensor) -> Tensor:
        if self.tie_embeddings:
            return self._scores(states * self.hidden_size**-0.5, weights[EMBEDDING])
        return self._scores(states, weights[_OUTPUT])

    def logits_weights(self) -> list[str]:
        return [EMBEDDING if self.tie_embeddings else _OUTPUT]

    def has_wide_ffn(self, dtype: DType) -> bool:
        # The published models were trained in bfloat16, and reach values far above 65,504 there.
        return bool(dtype == "float16")

    def _embed(self, weights: Weights, stack: str, ids: Tensor, positions: Tensor) -> Tensor:
        return self._embedded(weights, ids)

    @property
    def _attention_size(self) -> int:
        return self.head_size * self.num_heads or self.hidden_size

    def attention_spec(self, stack: str, layer: int = 0) -> AttentionSpec:
        return super().attention_spec(stack)._replace(query_scale=1.0)

    def _relative_bias(self, weights: Weights, stack: str, rows: Rows) -> tuple[Tensor, ...]:
        # An example's slots lie side by side, so one table of distances serves every row.
        width = ops.shape(rows.ids)[1]
        return (self._by_offset(weights, stack, ops.arange(1 - width, width + 1)),)

    def _past_bias(self, weights: Weights, visible: Tensor, position: Tensor) -> Tensor:
        _, beams, slots = ops.shape(visible)
        by_slot = self._by_offset(weights, "decoder", ops.arange(slots) // beams - position)
        return super()._past_bias(weights, visible, position) + by_slot[:, None]

    def _finish(self, sublayers: Sublayers, stack: str, x_NxD: Tensor) -> Tensor:
        return sublayers.drop(sublayers.norm(x_NxD, stack), f"{stack}/output")

    def _by_offset(self, weights: Weights, stack: str, offsets_K: Tensor) -> Tensor:
        """Returns [H, K], for keys that lie so far after their query."""
        far = self.relative_max_distance
        buckets = _buckets(self.relative_buckets, far, looks_ahead=stack == "encoder")
        buckets_K = ops.take(buckets, ops.clip(offsets_K, -far, far) + far, 0)
        return ops.transpose(ops.embed(weights[f"{stack}/relative_bias"], buckets_K))


def _buckets(count: int, far: int, looks_ahead: bool) -> np.ndarray:
    """Returns the bucket of each offset from -far to far.

    Half of a side's buckets hold one distance each, and the others grow logarithmically.
    """
    side = count // 2 if looks_ahead else count
    exact, distances = side // 2, np.arange(far + 1)
    growth = np.log(np.maximum(distances, exact) / exact) / math.log(far / exact)
    # The nudge keeps a distance that is exactly on a boundary from being rounded below it.
    wide = exact + (growth * (side - exact) + 1e-9).astype(int)
    behind = np.where(distances < exact, distances, np.minimum(wide, side - 1))
    ahead = side + behind[1:] if looks_ahead else np.zeros(far, int)
    return np.concatenate([behind[::-1], ahead]).astype(np.int32)

"""BRIO (Liu et al., 2022): a hinge on scores that are fair to any length, and cross-entropy."""

import dataclasses

from pegasus.backend import ops
from pegasus.backend.ops import Tensor
from pegasus.objectives.ranking import Pairs, Ranking, differences
from pegasus.params.extensions import OBJECTIVES
from pegasus.params.fields import param


@OBJECTIVES.add("brio")
@dataclasses.dataclass(frozen=True)
class Brio(Ranking):
    rate_factor = 0.3
    suits_dropout = False

    # At 1, a model learns to write shorter summaries than its references.
    brio_alpha: float = param(
        0.5, "A score is a log-probability over the length to this power.", at_least=0, limit=10
    )
    brio_scale: float = param(0.002, "Multiplies that score.", above=0)
    brio_margin: float = param(0.001, "The margin for each rank between two scores.", at_least=0)
    brio_weight: float = param(500.0, "Weight of the hinge. The cross-entropy has 1.", above=0)

    def loss(self, pairs: Pairs) -> Tensor:
        scores = self.brio_scale * pairs.log_probs / pairs.lengths**self.brio_alpha
        hinges = ops.relu(self.brio_margin * pairs.rank_gaps - differences(scores))
        # As its authors do, this sums a mean for each distance between two ranks.
        equally_far = ops.maximum(pairs.ranked[:, :, None] - pairs.rank_gaps, 1.0)
        return self.brio_weight * pairs.total(hinges / equally_far) + pairs.cross_entropy

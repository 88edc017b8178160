"""The label-smoothed cross-entropy of each target token."""

import dataclasses

from pegasus.models.loss import Forward, cross_entropy
from pegasus.objectives import Objective, Sums
from pegasus.params.extensions import OBJECTIVES
from pegasus.params.schema import Params


@OBJECTIVES.add("likelihood")
@dataclasses.dataclass(frozen=True)
class Likelihood(Objective):
    def sums(self, forward: Forward, params: Params) -> Sums:
        smoothing = params.label_smoothing
        sums = forward.token_sums(lambda t: [cross_entropy(t.logits_NxV, t.ids_N, smoothing)])
        return Sums(sums[0], forward.token_count)

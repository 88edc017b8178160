"""SLiC (Zhao et al., 2022): a hinge on whole log-probabilities, and cross-entropy."""

import dataclasses

from pegasus.backend import ops
from pegasus.backend.ops import Tensor
from pegasus.objectives.ranking import Pairs, Ranking, differences
from pegasus.params.extensions import OBJECTIVES
from pegasus.params.fields import param


@OBJECTIVES.add("slic")
@dataclasses.dataclass(frozen=True)
class Slic(Ranking):
    slic_margin: float = param(1.0, "The margin between two log-probabilities.", at_least=0)
    slic_weight: float = param(
        10.0, "Weight of the hinge. The whole reference's cross-entropy has 1.", above=0
    )

    def loss(self, pairs: Pairs) -> Tensor:
        hinges = ops.relu(self.slic_margin - differences(pairs.log_probs))
        return self.slic_weight * pairs.sum_of_means(hinges) + ops.sum(pairs.reference_losses)

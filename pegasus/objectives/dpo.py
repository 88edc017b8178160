"""Direct preference optimization (Rafailov et al., 2023), and cross-entropy."""

import dataclasses

from pegasus.backend import ops
from pegasus.backend.ops import Tensor
from pegasus.objectives.ranking import Pairs, Ranking, differences
from pegasus.params.extensions import OBJECTIVES
from pegasus.params.fields import param


@OBJECTIVES.add("dpo")
@dataclasses.dataclass(frozen=True)
class Dpo(Ranking):
    needs_start_log_probs = True
    suits_dropout = False  # Those were computed without it.

    dpo_beta: float = param(0.1, "Higher keeps the model nearer to where it started.", above=0)
    # Alone, DPO lowers the better summary's probability too, until the model writes other things.
    dpo_sft_weight: float = param(
        0.2, "Weight of the target's cross-entropy. 0 gives the original DPO.", at_least=0
    )

    def loss(self, pairs: Pairs) -> Tensor:
        margins = self.dpo_beta * differences(pairs.log_probs - pairs.start_log_probs)
        # This is -log(sigmoid(margins)), in a form that cannot overflow.
        losses = ops.logsumexp(ops.stack([ops.zeros_like(margins), -margins]), axis=0)
        return pairs.sum_of_means(losses) + self.dpo_sft_weight * pairs.cross_entropy

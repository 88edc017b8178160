"""Cross-entropy, plus the divergence from a teacher's distribution (Hinton et al., 2015)."""

import dataclasses

from pegasus.backend import ops
from pegasus.backend.ops import Tensor
from pegasus.errors import UserError
from pegasus.models.loss import Forward, Tokens, cross_entropy
from pegasus.objectives import Objective, Sums
from pegasus.params.extensions import OBJECTIVES
from pegasus.params.fields import param
from pegasus.params.schema import Params


@OBJECTIVES.add("distillation")
@dataclasses.dataclass(frozen=True)
class Distillation(Objective):
    figures = ("cross_entropy", "divergence")

    teacher_weight: float = param(1.0, "Weight of the divergence from the teacher.", above=0)
    teacher_temperature: float = param(2.0, "Divides both models' logits in that.", above=0)

    @classmethod
    def check(cls, params: Params) -> None:
        if (params.choice(OBJECTIVES) == "distillation") != bool(params.teacher):
            raise UserError("teacher and objective=distillation go together. Set both or neither.")

    def sums(self, forward: Forward, params: Params) -> Sums:
        temperature = self.teacher_temperature

        def of_tokens(tokens: Tokens) -> list[Tensor]:
            logits = tokens.logits_NxV, tokens.teacher_logits_NxV
            ours_NxV, its_NxV = (ops.log_softmax(x / temperature) for x in logits)
            divergence_N = ops.sum(ops.exp(its_NxV) * (its_NxV - ours_NxV), 1)
            entropy_N = cross_entropy(tokens.logits_NxV, tokens.ids_N, params.label_smoothing)
            # The square keeps the gradient's size from falling as the temperature rises.
            weight = self.teacher_weight * temperature**2
            return [entropy_N + weight * divergence_N, entropy_N, divergence_N]

        sums = forward.token_sums(of_tokens)
        return Sums(sums[0], forward.token_count, [sums[1], sums[2]])

    def loss_of_guessing(self, num_ids: int) -> float:
        return super().loss_of_guessing(num_ids) * (
            1 + self.teacher_weight * self.teacher_temperature
        )

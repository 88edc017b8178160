"""Adam (Kingma and Ba, 2015) as pure functions. The step adds the decoupled weight decay."""

import dataclasses
import math
from collections.abc import Mapping

from pegasus.backend import ops
from pegasus.backend.ops import Tensor

_MEAN, _SQUARE = "/Adam", "/Adam_1"
# Not the run's step, since a step that is skipped adds nothing to the means.
_UPDATES = "Adam/updates"


@dataclasses.dataclass(frozen=True)
class AdamW:
    beta1: float
    beta2: float
    epsilon: float

    def slot_shapes(self, weights: Mapping[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
        slots = {name + slot: shape for name, shape in weights.items() for slot in (_MEAN, _SQUARE)}
        return slots | {_UPDATES: ()}

    def update(
        self,
        state: Mapping[str, Tensor],
        gradients: Mapping[str, Tensor],
        step: Tensor,
        learning_rate: Tensor,
    ) -> dict[str, Tensor]:
        new_state = {_UPDATES: state[_UPDATES] + 1}
        mean_mass, square_mass = (
            -ops.expm1(new_state[_UPDATES] * math.log(beta)) if beta else 1.0
            for beta in (self.beta1, self.beta2)
        )
        for name, gradient in gradients.items():
            mean = self.beta1 * state[name + _MEAN] + (1 - self.beta1) * gradient
            square = self.beta2 * state[name + _SQUARE] + (1 - self.beta2) * ops.square(gradient)
            direction = mean / (ops.sqrt(square / square_mass) + self.epsilon)
            new_state[name] = state[name] - direction * (learning_rate / mean_mass)
            new_state |= {name + _MEAN: mean, name + _SQUARE: square}
        return new_state

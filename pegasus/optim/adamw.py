"""Adam (Kingma and Ba, 2015), whose weight decay is decoupled."""

import dataclasses
import math

from pegasus.backend import ops
from pegasus.backend.ops import Tensor
from pegasus.optim import Optimizer, Shapes, State
from pegasus.params.extensions import OPTIMIZERS
from pegasus.params.fields import param

_MEAN, _SQUARE = "/Adam", "/Adam_1"
# AdamW counts its own updates, since a skipped step adds nothing to its means.
_UPDATES = "Adam/updates"


@OPTIMIZERS.add("adamw")
@dataclasses.dataclass(frozen=True)
class AdamW(Optimizer):
    slots = (_MEAN, _SQUARE, _UPDATES)
    highest_usual_rate = 3e-3  # Its rate is absolute, and the presets' are meant for Adafactor.

    adam_beta1: float = param(0.9, "Decay of the gradient's mean.", at_least=0, below=1)
    adam_beta2: float = param(0.999, "Decay of the squared gradient's mean.", at_least=0, below=1)
    adam_epsilon: float = param(1e-8, "Added to the denominator.", above=0)

    def slot_shapes(self, weights: Shapes) -> dict[str, tuple[int, ...]]:
        slots = {name + slot: shape for name, shape in weights.items() for slot in (_MEAN, _SQUARE)}
        return slots | {_UPDATES: ()}

    def update(
        self,
        state: State,
        gradients: State,
        step: Tensor,
        learning_rate: Tensor,
        scale: Tensor = 1.0,
    ) -> dict[str, Tensor]:
        new_state = {_UPDATES: state[_UPDATES] + 1}
        mean_mass, square_mass = (
            -ops.expm1(new_state[_UPDATES] * math.log(beta)) if beta else 1.0
            for beta in (self.adam_beta1, self.adam_beta2)
        )
        for name, unscaled in gradients.items():
            gradient = unscaled * scale
            mean = self.adam_beta1 * state[name + _MEAN] + (1 - self.adam_beta1) * gradient
            square = self.adam_beta2 * state[name + _SQUARE] + (1 - self.adam_beta2) * ops.square(
                gradient
            )
            direction = mean / (ops.sqrt(square / square_mass) + self.adam_epsilon)
            new_state[name] = state[name] - direction * (learning_rate / mean_mass)
            new_state |= {name + _MEAN: mean, name + _SQUARE: square}
        return new_state

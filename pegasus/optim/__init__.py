"""What an optimizer provides, weight averaging and loss scaling, as pure functions of the state."""

import abc
import math
from collections.abc import Iterable, Mapping
from typing import ClassVar, Self

from pegasus.backend import ops
from pegasus.backend.checkpoints import AVERAGE
from pegasus.backend.ops import Tensor

Shapes = Mapping[str, tuple[int, ...]]
State = Mapping[str, Tensor]


class Optimizer(abc.ABC):
    """To add one, put a dataclass into a module here, and decorate it with `OPTIMIZERS.add`."""

    slots: ClassVar[tuple[str, ...]]  # How the names of its state end, in a checkpoint.
    highest_usual_rate: ClassVar[float] = math.inf

    @abc.abstractmethod
    def slot_shapes(self, weights: Shapes) -> dict[str, tuple[int, ...]]:
        """Describes its state for these weights, which starts as zeros."""

    @abc.abstractmethod
    def update(
        self,
        state: State,
        gradients: State,
        step: Tensor,
        learning_rate: Tensor,
        scale: Tensor = 1.0,
    ) -> dict[str, Tensor]:
        """Returns new weights and slots, for `scale` times gradients of one shape.

        `step` counts the updates made before this one. `Step` adds the weight decay.
        """

    def for_lora(self) -> Self:
        return self


def stack(tensors: Iterable[Tensor]) -> Tensor:
    return ops.stack(list(tensors))


def update_averages(
    state: Mapping[str, Tensor], weight_names: Iterable[str], step: Tensor, decay: float
) -> dict[str, Tensor]:
    """Returns the averages after an update that `step` others came before.

    The shares are normalised over the steps taken, so the random first weights have none.
    """
    share = (1 - decay) / -ops.expm1(ops.cast(step + 1, "float32") * math.log(decay))
    return {
        name + AVERAGE: state[name + AVERAGE] + share * (state[name] - state[name + AVERAGE])
        for name in weight_names
    }


# Dynamic loss scaling keeps float16 gradients from vanishing.
LOSS_SCALE, _FINITE_STEPS = "loss_scale/value", "loss_scale/steps_since_change"
# Lower than is usual, because the loss is a sum over tokens and not their mean.
INITIAL_LOSS_SCALE = {LOSS_SCALE: 256.0, _FINITE_STEPS: 0.0}
_MIN_SCALE, _MAX_SCALE = 2.0**-8, 2.0**15
_STEPS_TO_DOUBLE = 1000


def update_loss_scale(state: Mapping[str, Tensor], finite: Tensor) -> dict[str, Tensor]:
    """Halves the scale after an overflow, and doubles it after a long time without one."""
    calm = ops.where(finite, state[_FINITE_STEPS] + 1, 0.0)
    doubles = calm >= _STEPS_TO_DOUBLE
    scale = state[LOSS_SCALE] * ops.where(finite, ops.where(doubles, 2.0, 1.0), 0.5)
    return {
        LOSS_SCALE: ops.clip(scale, _MIN_SCALE, _MAX_SCALE),
        _FINITE_STEPS: ops.where(doubles, 0.0, calm),
    }

"""Adafactor, AdamW, weight averaging and loss scaling, as pure functions of the state."""

import dataclasses
import math
from collections.abc import Iterable, Mapping

import numpy as np

from pegasus.backend import ops
from pegasus.backend.ops import Tensor
from pegasus.checkpoints.store import AVERAGE

_DECAY_POWER = -0.8
_SQUARE_FLOOR = 1e-30
_WEIGHT_SIZE_FLOOR = 1e-3
_ACCUMULATORS = ("/Adafactor", "/Adafactor_1")


@dataclasses.dataclass(frozen=True)
class Adafactor:
    """Shazeer and Stern (2018), as PEGASUS has it: no momentum, and every matrix factored."""

    relative_rate: bool = True  # Steps are in proportion to the weight's size.

    def slot_shapes(self, weights: Mapping[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
        """Names the accumulators as checkpoints do: a matrix has one for each axis."""
        slots: dict[str, tuple[int, ...]] = {}
        for name, shape in weights.items():
            shapes = [shape[:1], shape[1:]] if len(shape) == 2 else [shape]
            slots |= {name + suffix: x for suffix, x in zip(_ACCUMULATORS, shapes, strict=False)}
        return slots

    def update(
        self,
        state: Mapping[str, Tensor],
        gradients: Mapping[str, Tensor],
        step: Tensor,
        learning_rate: Tensor,
        scale: Tensor | float = 1.0,
    ) -> dict[str, Tensor]:
        """Returns new weights and accumulators, for `scale` times gradients of one shape.

        `step` counts the updates made before this one. The statistics of all K weights are
        computed together, since each alone is too little work for a GPU.
        """
        decay = 1 - ops.cast(step + 1, "float32") ** _DECAY_POWER
        stacked = stack(gradients.values())
        square, factored = ops.square(stacked), stacked.ndim == 3
        means = [ops.mean(square, 2), ops.mean(square, 1)] if factored else [square]
        slots, new_state = [], {}
        for suffix, mean in zip(_ACCUMULATORS, means, strict=False):
            old = stack(state[name + suffix] for name in gradients)
            slots.append(decay * old + (1 - decay) * (mean * scale * scale + _SQUARE_FLOOR))
        if factored:
            rows_KxR = scale * ops.rsqrt(slots[0] / ops.mean(slots[0], 1, keepdims=True))
            factors = [rows_KxR[:, :, None], ops.rsqrt(slots[1])[:, None]]
        else:
            factors = [scale * ops.rsqrt(slots[0])]
        size_K = learning_rate / ops.maximum(1.0, _rms(math.prod(factors, start=stacked)))
        if self.relative_rate:
            # A matrix's rows are summed first, which spares a copy of the weights.
            squares = (ops.square(state[name]) for name in gradients)
            of_each = stack(ops.mean(x, 1) if factored else x for x in squares)
            size_K *= ops.maximum(ops.sqrt(_mean_of_each(of_each)), _WEIGHT_SIZE_FLOOR)
        factors[-1] *= ops.reshape(size_K, [-1] + [1] * (stacked.ndim - 1))
        # After this, the kernel that writes a value in place is the last one that reads it.
        factors, slots = ops.barrier((factors, slots))
        for at, (name, gradient) in enumerate(gradients.items()):
            of_factors, of_slots = _unstacked([factors, slots], at)
            new_state[name] = state[name] - math.prod(of_factors, start=gradient)
            new_state |= {name + s: x for s, x in zip(_ACCUMULATORS, of_slots, strict=False)}
        return new_state


def stack(tensors: Iterable[Tensor]) -> Tensor:
    return ops.stack(list(tensors))


def _unstacked(lists: list[list[Tensor]], at: int) -> list[list[Tensor]]:
    if lists[0][0].shape[0] == 1:
        return [[x[0] for x in stacks] for stacks in lists]
    # With the index as its input, one kernel serves every weight. Otherwise XLA tunes one for each.
    index = ops.barrier(np.int32(at))
    return [[ops.take(x, index, 0) for x in stacks] for stacks in lists]


def _rms(stacked: Tensor) -> Tensor:
    return ops.sqrt(_mean_of_each(ops.square(stacked)))


def _mean_of_each(stacked: Tensor) -> Tensor:
    return ops.mean(stacked, tuple(range(1, stacked.ndim)))


_MEAN, _SQUARE = "/Adam", "/Adam_1"
# AdamW counts its own updates, since a skipped step adds nothing to its means.
_UPDATES = "Adam/updates"


@dataclasses.dataclass(frozen=True)
class AdamW:
    """Adam (Kingma and Ba, 2015). `Step` adds the decoupled weight decay."""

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
        scale: Tensor | float = 1.0,
    ) -> dict[str, Tensor]:
        new_state = {_UPDATES: state[_UPDATES] + 1}
        mean_mass, square_mass = (
            -ops.expm1(new_state[_UPDATES] * math.log(beta)) if beta else 1.0
            for beta in (self.beta1, self.beta2)
        )
        for name, unscaled in gradients.items():
            gradient = unscaled * scale
            mean = self.beta1 * state[name + _MEAN] + (1 - self.beta1) * gradient
            square = self.beta2 * state[name + _SQUARE] + (1 - self.beta2) * ops.square(gradient)
            direction = mean / (ops.sqrt(square / square_mass) + self.epsilon)
            new_state[name] = state[name] - direction * (learning_rate / mean_mass)
            new_state |= {name + _MEAN: mean, name + _SQUARE: square}
        return new_state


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

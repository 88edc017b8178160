"""Adafactor (Shazeer and Stern, 2018) as PEGASUS has it: no momentum, and every matrix factored."""

import dataclasses
import math
from typing import Self

import numpy as np

from pegasus.backend import ops
from pegasus.backend.ops import Tensor
from pegasus.optim import Optimizer, Shapes, State, stack
from pegasus.params.extensions import OPTIMIZERS
from pegasus.params.fields import param

_DECAY_POWER = -0.8
_SQUARE_FLOOR = 1e-30
_WEIGHT_SIZE_FLOOR = 1e-3


@OPTIMIZERS.add("adafactor")
@dataclasses.dataclass(frozen=True)
class Adafactor(Optimizer):
    slots = ("/Adafactor", "/Adafactor_1")

    adafactor_relative_rate: bool = param(
        True, "Steps scale with each weight's size, except for LoRA's."
    )

    def for_lora(self) -> Self:
        # Half of LoRA's matrices start as zeros, which relative steps would hardly move.
        return dataclasses.replace(self, adafactor_relative_rate=False)

    def slot_shapes(self, weights: Shapes) -> dict[str, tuple[int, ...]]:
        """Names the accumulators as checkpoints do: a matrix has one for each axis."""
        slots: dict[str, tuple[int, ...]] = {}
        for name, shape in weights.items():
            shapes = [shape[:1], shape[1:]] if len(shape) == 2 else [shape]
            slots |= {name + suffix: x for suffix, x in zip(self.slots, shapes, strict=False)}
        return slots

    def update(
        self,
        state: State,
        gradients: State,
        step: Tensor,
        learning_rate: Tensor,
        scale: Tensor = 1.0,
    ) -> dict[str, Tensor]:
        """Computes the statistics of all K weights together, since one is too little for a GPU."""
        decay = 1 - ops.cast(step + 1, "float32") ** _DECAY_POWER
        stacked = stack(gradients.values())
        square, factored = ops.square(stacked), stacked.ndim == 3
        means = [ops.mean(square, 2), ops.mean(square, 1)] if factored else [square]
        slots, new_state = [], {}
        for suffix, mean in zip(self.slots, means, strict=False):
            old = stack(state[name + suffix] for name in gradients)
            slots.append(decay * old + (1 - decay) * (mean * scale * scale + _SQUARE_FLOOR))
        if factored:
            rows_KxR = scale * ops.rsqrt(slots[0] / ops.mean(slots[0], 1, keepdims=True))
            factors = [rows_KxR[:, :, None], ops.rsqrt(slots[1])[:, None]]
        else:
            factors = [scale * ops.rsqrt(slots[0])]
        size_K = learning_rate / ops.maximum(1.0, _rms(math.prod(factors, start=stacked)))
        if self.adafactor_relative_rate:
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
            new_state |= {name + s: x for s, x in zip(self.slots, of_slots, strict=False)}
        return new_state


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

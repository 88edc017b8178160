"""The learning rate at each step: a linear warm-up, and then a share of the peak."""

import dataclasses
import functools
import math
from collections.abc import Callable

from pegasus.errors import UserError
from pegasus.params import extensions
from pegasus.params.extensions import SCHEDULES
from pegasus.params.schema import Params

_FLAT_STEPS = 10_000


@dataclasses.dataclass(frozen=True)
class Schedule:
    params: Params
    warmup_steps: int
    last_step: int

    def __call__(self, step: int) -> float:
        """Returns the learning rate of the update that follows `step` others."""
        what = f'The schedule "{self.params.learning_rate_schedule}"'
        with extensions.blamed(what):
            share = float(self._share(step, self.warmup_steps, self.last_step))
        if not 0 <= share < math.inf:
            raise UserError(f"{what} gave {share} at step {step}. Return a number from 0 up.")
        if step < self.warmup_steps:
            share = min(share, (step + 1) / self.warmup_steps)
        return self.params.learning_rate * share

    @functools.cached_property
    def _share(self) -> Callable[[int, int, int], float]:
        return SCHEDULES.find(self.params.learning_rate_schedule).given(self.params.values())


@SCHEDULES.add("rsqrt")
def _rsqrt(step: int, warmup_steps: int, last_step: int) -> float:
    return math.sqrt(_FLAT_STEPS / max(step, _FLAT_STEPS))


@SCHEDULES.add("constant")
def _constant(step: int, warmup_steps: int, last_step: int) -> float:
    return 1.0


@SCHEDULES.add("linear")
def _linear(step: int, warmup_steps: int, last_step: int) -> float:
    return 1 - max(step - warmup_steps, 0) / max(last_step - warmup_steps, 1)


@SCHEDULES.add("cosine")
def _cosine(step: int, warmup_steps: int, last_step: int) -> float:
    return (1 - math.cos(math.pi * _linear(step, warmup_steps, last_step))) / 2

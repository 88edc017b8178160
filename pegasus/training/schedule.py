"""The learning rate at each step."""

import dataclasses
import math

_FLAT_STEPS = 10_000


@dataclasses.dataclass(frozen=True)
class Schedule:
    """A linear warm-up, `peak` until step 10,000, then an inverse square root."""

    peak: float
    warmup_steps: int

    def __call__(self, step: int) -> float:
        """`step` counts the updates made before this one."""
        decayed = math.sqrt(_FLAT_STEPS / max(step, _FLAT_STEPS))
        return self.peak * min(decayed, (step + 1) / max(self.warmup_steps, 1))

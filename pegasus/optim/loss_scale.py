"""Dynamic loss scaling, which keeps float16 gradients from vanishing, as pure functions."""

from collections.abc import Mapping

from pegasus.backend import ops
from pegasus.backend.ops import Tensor

SCALE, CALM_STEPS = "loss_scale/value", "loss_scale/steps_since_change"
# Lower than is usual, because the loss is a sum over tokens and not their mean.
FIRST_VALUES = {SCALE: 256.0, CALM_STEPS: 0.0}
_LEAST, _MOST = 2.0**-8, 2.0**15
_STEPS_TO_DOUBLE = 1000


def update(state: Mapping[str, Tensor], finite: Tensor) -> dict[str, Tensor]:
    """Halves the scale after an overflow, and doubles it after a long time without one."""
    calm = ops.where(finite, state[CALM_STEPS] + 1, 0.0)
    doubles = calm >= _STEPS_TO_DOUBLE
    scale = state[SCALE] * ops.where(finite, ops.where(doubles, 2.0, 1.0), 0.5)
    return {SCALE: ops.clip(scale, _LEAST, _MOST), CALM_STEPS: ops.where(doubles, 0.0, calm)}

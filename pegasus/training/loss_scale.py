"""Dynamic loss scaling, which keeps float16 gradients from vanishing, as pure functions."""

from collections.abc import Mapping

from pegasus.backend import tf

SCALE, CALM_STEPS = "loss_scale/value", "loss_scale/steps_since_change"
# Lower than is usual, because the loss is a sum over tokens and not their mean.
FIRST_VALUES = {SCALE: 256.0, CALM_STEPS: 0.0}
_LEAST, _MOST = 2.0**-8, 2.0**15
_STEPS_TO_DOUBLE = 1000


def update(state: Mapping[str, tf.Tensor], finite: tf.Tensor) -> dict[str, tf.Tensor]:
    """Halves the scale after an overflow, and doubles it after a long time without one."""
    calm = tf.where(finite, state[CALM_STEPS] + 1, 0)
    doubles = calm >= _STEPS_TO_DOUBLE
    scale = state[SCALE] * tf.where(finite, tf.where(doubles, 2.0, 1.0), 0.5)
    return {SCALE: tf.clip_by_value(scale, _LEAST, _MOST), CALM_STEPS: tf.where(doubles, 0.0, calm)}

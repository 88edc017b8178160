"""Adafactor (Shazeer and Stern, 2018) as PEGASUS configures it, as pure functions.

There is no momentum, and every matrix is factored.
"""

import dataclasses
from collections.abc import Mapping

from pegasus.backend import tf

_DECAY_POWER = -0.8
_SQUARE_FLOOR = 1e-30
_WEIGHT_SIZE_FLOOR = 1e-3


@dataclasses.dataclass(frozen=True)
class Adafactor:
    relative_rate: bool = True  # Steps are in proportion to the weight's size.

    def slot_shapes(self, weights: Mapping[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
        """Names the accumulators as checkpoints do: a matrix has one for each axis."""
        slots: dict[str, tuple[int, ...]] = {}
        for name, shape in weights.items():
            shapes = [shape[:1], shape[1:]] if len(shape) == 2 else [shape]
            slots |= dict(zip((f"{name}/Adafactor", f"{name}/Adafactor_1"), shapes, strict=False))
        return slots

    def update(
        self,
        state: Mapping[str, tf.Tensor],
        gradients: Mapping[str, tf.Tensor],
        step: tf.Tensor,
        learning_rate: tf.Tensor,
    ) -> dict[str, tf.Tensor]:
        """Returns new weights and accumulators. `step` counts the updates made before this one."""
        decay = 1 - tf.cast(step + 1, tf.float32) ** _DECAY_POWER
        new_state = {}
        for name, gradient in gradients.items():
            square = tf.square(gradient)
            factored = gradient.shape.rank == 2
            means = [tf.reduce_mean(square, 1), tf.reduce_mean(square, 0)] if factored else [square]
            slots = {
                slot: decay * state[slot] + (1 - decay) * (mean + _SQUARE_FLOOR)
                for slot, mean in zip(self.slot_shapes({name: gradient.shape}), means, strict=True)
            }
            if factored:
                rows, columns = slots.values()
                row_scale = tf.math.rsqrt(rows / tf.reduce_mean(rows))
                direction = gradient * row_scale[:, None] * tf.math.rsqrt(columns)
            else:
                (variances,) = slots.values()
                direction = gradient * tf.math.rsqrt(variances)
            size = learning_rate
            if self.relative_rate:
                size *= tf.maximum(_rms(state[name]), _WEIGHT_SIZE_FLOOR)
            new_state[name] = state[name] - direction * (size / tf.maximum(1.0, _rms(direction)))
            new_state.update(slots)
        return new_state


def _rms(x: tf.Tensor) -> tf.Tensor:
    # Axis by axis: one running float32 sum over 98 million values would lose accuracy.
    return tf.sqrt(tf.reduce_mean(tf.reduce_mean(tf.square(x), axis=-1 if x.shape.rank else None)))

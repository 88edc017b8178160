"""Adafactor (Shazeer and Stern, 2018) as PEGASUS configures it, as pure functions.

There is no momentum, and every matrix is factored.
"""

import dataclasses
from collections.abc import Mapping

from pegasus.backend import ops
from pegasus.backend.ops import Tensor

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
        state: Mapping[str, Tensor],
        gradients: Mapping[str, Tensor],
        step: Tensor,
        learning_rate: Tensor,
    ) -> dict[str, Tensor]:
        """Returns new weights and accumulators. `step` counts the updates made before this one."""
        decay = 1 - ops.cast(step + 1, "float32") ** _DECAY_POWER
        new_state = {}
        for name, gradient in gradients.items():
            square = ops.square(gradient)
            factored = gradient.ndim == 2
            means = [ops.mean(square, 1), ops.mean(square, 0)] if factored else [square]
            slots = {
                slot: decay * state[slot] + (1 - decay) * (mean + _SQUARE_FLOOR)
                for slot, mean in zip(self.slot_shapes({name: gradient.shape}), means, strict=True)
            }
            if factored:
                rows, columns = slots.values()
                row_scale = ops.rsqrt(rows / ops.mean(rows))
                direction = gradient * row_scale[:, None] * ops.rsqrt(columns)
            else:
                (variances,) = slots.values()
                direction = gradient * ops.rsqrt(variances)
            size = learning_rate
            if self.relative_rate:
                size *= ops.maximum(_rms(state[name]), _WEIGHT_SIZE_FLOOR)
            new_state[name] = state[name] - direction * (size / ops.maximum(1.0, _rms(direction)))
            new_state.update(slots)
        return new_state


def _rms(x: Tensor) -> Tensor:
    # Axis by axis: one running float32 sum over 98 million values would lose accuracy.
    return ops.sqrt(ops.mean(ops.mean(ops.square(x), axis=-1 if x.ndim else None)))

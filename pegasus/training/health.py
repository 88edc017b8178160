"""Watches for a run that has diverged, and remembers where it was last sound."""

import logging
import math

from pegasus.errors import UserError
from pegasus.training.device_loop import Outcome
from pegasus.training.feed import Call
from pegasus.training.plan import Plan

_log = logging.getLogger(__name__)

# Enough for the loss scale of float16 to fall all the way.
_MOST_SKIPPED_IN_A_ROW = 30
# Times the loss of a blind guess. New weights can be a few times worse than one.
_HOPELESS = 10


class Health:
    def __init__(self, plan: Plan, num_ids: int, skipped_in_a_row: int) -> None:
        self._plan, self._hopeless_loss = plan, _HOPELESS * math.log(num_ids)
        self.skipped_in_a_row = skipped_in_a_row
        self._is_sound, self._has_warned = True, False
        self._sound_checkpoint: int | None = None

    @property
    def checkpoint_to_keep(self) -> int | None:
        """Rotation must not leave only ruined ones."""
        return None if self._is_sound else self._sound_checkpoint

    def add(self, call: Call, outcome: Outcome, saved_step: int | None) -> None:
        """`saved_step` is that of the last checkpoint before these steps."""
        for loss, norm, tokens in zip(*outcome, call.feed.real_tokens[:, 1], strict=False):
            self.skipped_in_a_row = 0 if math.isfinite(norm) else self.skipped_in_a_row + 1
            self._is_sound = not self.skipped_in_a_row and loss / tokens < self._hopeless_loss
            if self._is_sound:
                self._sound_checkpoint = saved_step
            elif self.skipped_in_a_row >= _MOST_SKIPPED_IN_A_ROW:
                raise self.diverged(saved_step)
            elif not (self.skipped_in_a_row or self._has_warned):
                self._has_warned = True
                _log.warning(
                    f"A loss of {loss / tokens:.3g} is far worse than guessing. %s",
                    self._advice(None),
                )

    def diverged(self, saved_step: int | None) -> UserError:
        return UserError(
            f"The loss or the weights stopped being finite. {self._advice(saved_step)}"
        )

    def _advice(self, newest: int | None) -> str:
        other = " or turn use_float16 off," if self._plan.params.use_float16 else ""
        advice, sound = f"Lower learning_rate{other} and run again with", self._sound_checkpoint
        if sound is not None and sound == newest:
            return f"{advice} --overwrite_params, to go on from step {sound}."
        which = (
            "an earlier checkpoint"
            if sound is None
            else f'"model.ckpt-{sound}", the last sound one,'
        )
        return (
            f"{advice} --overwrite_params, after naming {which} as model_checkpoint_path in "
            f"{self._plan.origin.run.path / 'checkpoint'}. Or start afresh with --overwrite_output."
        )

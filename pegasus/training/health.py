"""Watches for a run that has diverged, and remembers where it was last sound."""

import logging
import math

from pegasus.backend.loop import Outcome
from pegasus.checkpoints import bundles
from pegasus.errors import UserError
from pegasus.training.feed import Call
from pegasus.training.plan import Plan

_log = logging.getLogger(__name__)

# Enough for the loss scale of float16 to fall all the way.
_MOST_SKIPPED_IN_A_ROW = 30
# Times the loss of a blind guess. New weights can be a few times worse than one.
_HOPELESS = 10
_STREAK, _AFTER_SOUND = "skipped_in_a_row", "step_after_sound_checkpoint"


class Health:
    def __init__(self, plan: Plan, num_ids: int) -> None:
        self._plan, self._hopeless_loss = plan, _HOPELESS * math.log(num_ids)
        self._skipped_in_a_row = plan.origin.counter(bundles.PROGRESS + _STREAK)
        sound = plan.origin.counter(bundles.PROGRESS + _AFTER_SOUND) - 1
        self._sound_checkpoint = sound if sound >= 0 else None
        self._is_sound, self._has_warned = sound < 0, False

    def counts(self) -> dict[str, int]:
        """For a checkpoint to hold. Both are 0 in a healthy run."""
        keep = self.checkpoint_to_keep
        return {_STREAK: self._skipped_in_a_row, _AFTER_SOUND: 0 if keep is None else keep + 1}

    @property
    def checkpoint_to_keep(self) -> int | None:
        """Rotation must not leave only ruined ones."""
        return None if self._is_sound else self._sound_checkpoint

    def add(self, call: Call, outcome: Outcome, saved_step: int | None) -> None:
        """`saved_step` is that of the last checkpoint before these steps."""
        for loss, norm, tokens in zip(*outcome, call.feed.real_tokens[:, 1], strict=False):
            self._skipped_in_a_row = 0 if math.isfinite(norm) else self._skipped_in_a_row + 1
            self._is_sound = not self._skipped_in_a_row and loss / tokens < self._hopeless_loss
            if self._is_sound:
                self._sound_checkpoint = saved_step
            elif self._skipped_in_a_row >= _MOST_SKIPPED_IN_A_ROW:
                raise self.diverged(saved_step)
            elif not (self._skipped_in_a_row or self._has_warned):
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
        run = self._plan.origin.run
        if sound is not None and not run.checkpoints.has(sound):
            sound = None
        which = (
            "an earlier checkpoint"
            if sound is None
            else f'"model.ckpt-{sound}", the last sound one,'
        )
        return (
            f"{advice} --overwrite_params, after naming {which} as model_checkpoint_path in "
            f"{run.path / 'checkpoint'}. Or start afresh with --overwrite_output."
        )

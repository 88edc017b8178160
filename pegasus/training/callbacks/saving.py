"""What keeps a run's work safe: saving, the guard against divergence, and deferred signals."""

import contextlib
import functools
import logging
import math
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NoReturn, Self

from pegasus import environment, files, terminal
from pegasus.backend.hosts import Hosts
from pegasus.backend.ops import Tensor
from pegasus.checkpoints.store import BASE, is_soon
from pegasus.errors import LostContact, UserError
from pegasus.training.callbacks import Callback, RunContext

_log = logging.getLogger(__name__)

# Enough for the loss scale of float16 to fall all the way.
_MOST_SKIPPED_IN_A_ROW = 30
# A loss is hopeless at this many times that of a blind guess. New weights can be a few times worse.
_HOPELESS = 10
# Names of counters in a checkpoint. Both are 0 in a healthy run.
_SKIPPED, _AFTER_SOUND = "skipped_in_a_row", "step_after_sound_checkpoint"
_MEMORY_FIX = "A save needs host memory for a copy of the state. Use more hosts, or larger ones."


class _Diverged(UserError):
    pass


class DivergenceGuard(Callback):
    """Stops a run whose loss is no longer finite, and remembers its last sound checkpoint."""

    def __init__(self, context: RunContext) -> None:
        self._skipped_in_a_row = int(context.counters.get(_SKIPPED, 0))
        sound = int(context.counters.get(_AFTER_SOUND, 0)) - 1
        self._sound_checkpoint = sound if sound >= 0 else None
        self._is_sound, self._has_warned = sound < 0, False

    @property
    def checkpoint_to_keep(self) -> int | None:
        """While the run looks ruined, rotation must spare the last checkpoint from before that."""
        return None if self._is_sound else self._sound_checkpoint

    def on_step_end(self, context: RunContext) -> None:
        assert context.last_steps and context.state
        _, outcome = context.last_steps
        hopeless_loss = _HOPELESS * context.state.objective.loss_of_guessing(
            context.state.model.num_ids
        )
        for norm, summed, divisor, _ in zip(*outcome, strict=True):
            self._skipped_in_a_row = 0 if math.isfinite(norm) else self._skipped_in_a_row + 1
            self._is_sound = not self._skipped_in_a_row and summed / divisor < hopeless_loss
            if self._is_sound:
                self._sound_checkpoint = context.saved_step
            elif self._skipped_in_a_row >= _MOST_SKIPPED_IN_A_ROW:
                raise self.diverged(context)
            elif not (self._skipped_in_a_row or self._has_warned):
                self._has_warned = True
                _log.warning(
                    f"A loss of {summed / divisor:.3g} is far worse than guessing. %s",
                    self._advice(context, None),
                )
        keep = self.checkpoint_to_keep
        context.counters[_SKIPPED] = self._skipped_in_a_row
        context.counters[_AFTER_SOUND] = 0 if keep is None else keep + 1

    def diverged(self, context: RunContext) -> UserError:
        advice = self._advice(context, context.saved_step)
        return _Diverged(f"The loss or the weights stopped being finite. {advice}")

    def _advice(self, context: RunContext, newest: int | None) -> str:
        other = " or set precision=float32," if context.params.compute_type == "float16" else ""
        advice, sound = f"Lower learning_rate{other} and run again with", self._sound_checkpoint
        if sound is not None and sound == newest:
            return f"{advice} --overwrite_params, to go on from step {sound}."
        is_known = sound is not None and context.run.checkpoints.has(sound)
        which = (
            f'"model.ckpt-{sound}", the last sound one,' if is_known else "an earlier checkpoint"
        )
        return (
            f"{advice} --overwrite_params, after naming {which} as model_checkpoint_path in "
            f"{context.run.path / 'checkpoint'}. Or start afresh with --overwrite_output."
        )


class Saving(Callback):
    """Writes checkpoints in the background. One at a time, so it holds one copy of the state."""

    def __init__(self, every_steps: int, guard: DivergenceGuard) -> None:
        self.every_steps, self._guard = every_steps, guard
        self._writing: Future[None] | None = None

    @contextlib.contextmanager
    def around_loop(self, context: RunContext) -> Iterator[None]:
        with ThreadPoolExecutor(1, "pegasus-saver") as self._thread:
            try:
                with context.paused():
                    self._check_that_hosts_share_the_run(context)
                    self._save_on_all_hosts(context)
                try:
                    yield
                except Exception as error:
                    # While the devices work, the weights belong to no step that is known.
                    if not (
                        context.is_stepping
                        or isinstance(error, _Diverged)
                        or _is_alone(error, context)
                    ):
                        self._save_after_an_error(context)
                    raise
                self._save_on_all_hosts(context)
            finally:
                self.wait()

    def on_step_end(self, context: RunContext) -> None:
        if self._writing and self._writing.done():
            self.wait()  # Raises the error of a write that has failed.
        if context.step % self.every_steps == 0 or context.step in context.plan.segment_ends:
            self.save(context)

    def save(self, context: RunContext) -> None:
        """Does nothing if this step has been saved."""
        assert context.state
        if context.step != context.saved_step and context.device.saves:
            if context.device.options.is_sharded:  # All hosts take part, or none.
                context.device.hosts.check()
                with context.device.hosts.together():
                    self.wait()
                    context.run.check_lock()  # The others write under the chief's lock.
            self.wait()
            # A finite gradient can still make an update that is not finite.
            if context.step and not context.state.is_finite():
                raise self._guard.diverged(context)
            tensors, keep = context.state.snapshot(context.counters), self._guard.checkpoint_to_keep
            self._writing = self._thread.submit(_write, context, context.step, tensors, keep)
        context.saved_step = context.step

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _save_on_all_hosts(self, context: RunContext) -> None:
        with context.device.hosts.together():
            self.save(context)
            if len(context.device.hosts) > 1:  # So that the others learn of a failure.
                self.wait()

    def _save_after_an_error(self, context: RunContext) -> None:
        try:
            self.save(context)
            self.wait()
        except Exception as second:  # It must not hide the first error.
            _log.warning("Step %d could not be saved: %s", context.step, second)

    def _check_that_hosts_share_the_run(self, context: RunContext) -> None:
        """Otherwise the first sign of separate directories would be a restart that fails."""
        if len(hosts := context.device.hosts) > 1:

            def starts() -> int:  # The chief has just recorded this one.
                return len(files.named(context.run.path / "starts", "*"))

            own = starts()
            hosts.check()
            most = hosts.largest(own)
            sees_them, pieces = is_soon(lambda: starts() == most), context.get_vocabulary().pieces()
            hosts.check()
            hosts.require_same(
                {"what they see in --model_dir": sees_them, "their vocabulary": pieces},
                "Use a --model_dir and a vocab_filename that every host reaches, as on gs://.",
            )


def _is_alone(error: Exception, context: RunContext) -> bool:
    """Tells whether shards of the state have been lost with a host."""
    return isinstance(error, LostContact) and context.device.options.is_sharded


def _write(
    context: RunContext, step: int, tensors: Mapping[str, Tensor], also_keep: int | None
) -> None:
    write = functools.partial(context.device.write_checkpoint, tensors=tensors)
    run, is_chief = context.run, context.is_chief
    # The other hosts only add their shards. The chief lists, commits and rotates the checkpoints.
    with terminal.busy(f"saving step {step}"), context.device.failures_explained(_MEMORY_FIX):
        if context.state and (base := context.state.unsaved_base):
            with run.writing():
                if is_chief:
                    run.checkpoints.add_base(functools.partial(write, tensors=base))
                else:
                    write(run.path / BASE, tensors=base)
            base.clear()
        if not is_chief:
            with run.writing():
                return write(run.checkpoints.at(step))
        prefix = run.save(step, write, context.options.keep_checkpoint_max, also_keep)
    _log.info("Saved %s.", prefix)


class _Abandoned(BaseException):
    pass


class StopSignal:
    """Is true once a signal has come while it was entered."""

    def __init__(self) -> None:
        self._received: int | None = None
        self._abandons = False
        self._handlers: dict[int, Any] = {}

    def __bool__(self) -> bool:
        return self._received is not None

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            on_sigterm = signal.getsignal(signal.SIGTERM)
            for number in (*environment.STOP_SIGNALS, *environment.WARNING_SIGNALS):
                handler = signal.getsignal(number)
                # A calling program may have given a warning signal a meaning of its own.
                stops = number in environment.STOP_SIGNALS or handler in (
                    signal.SIG_DFL,
                    on_sigterm,
                )
                if stops and handler not in (signal.SIG_IGN, None):
                    self._handlers[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        while self._handlers:
            signal.signal(*self._handlers.popitem())

    def unless_received(self, work: Callable[[], None], hosts: Hosts) -> None:
        """Does long work that a signal may cut short: at once, or on several hosts at a `pause`."""
        with contextlib.suppress(_Abandoned):
            try:
                self._abandons = len(hosts) == 1
                self.pause(hosts)
                work()
            finally:
                self._abandons = False

    def pause(self, hosts: Hosts) -> None:
        """Leaves `unless_received` if any host has had a signal."""
        hosts.check()
        if self.agree(hosts):
            raise _Abandoned

    def agree(self, hosts: Hosts) -> bool:
        """Tells whether any host has had a signal, which then counts as this one's too."""
        number = hosts.largest(self._received or 0)
        self._received = number or self._received
        return bool(number)

    def deliver(self) -> NoReturn:
        """Passes the signal to its usual handler."""
        self.__exit__()
        if self._received is not None:
            signal.raise_signal(self._received)
        raise KeyboardInterrupt

    def _note(self, number: int, _: object) -> None:
        if self._received == number == signal.SIGINT:  # A second Ctrl-C does not wait.
            raise KeyboardInterrupt
        self._received = number
        if self._abandons:
            self._abandons = False
            raise _Abandoned

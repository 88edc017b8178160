"""The outer loop: decides when to call the devices, log, save and evaluate."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Iterator

from pegasus import files
from pegasus.checkpoints import bundles
from pegasus.checkpoints.saver import Saver
from pegasus.checkpoints.trained import TrainedModel
from pegasus.data import index_cache
from pegasus.data.infeed import InputFn
from pegasus.progress import Progress
from pegasus.provenance import start
from pegasus.provenance.log_file import LogFile
from pegasus.training.exports import Exports
from pegasus.training.feed import Feeder
from pegasus.training.health import Health
from pegasus.training.learner import Learner
from pegasus.training.metrics import MetricsLog
from pegasus.training.plan import Plan
from pegasus.training.speed import Speedometer
from pegasus.training.stop_request import StopRequest
from pegasus.training.sums import Sums
from pegasus.training.validation import Validation

_log = logging.getLogger(__name__)


class Trainer:
    """Carries one plan out."""

    def __init__(
        self, learner: Learner, plan: Plan, validation: Validation, exports: Exports
    ) -> None:
        self._exports = exports
        self._learner, self._plan, self._validation = learner, plan, validation
        self._state, self._hosts = learner.state, learner.device.hosts
        self._options, self._run = plan.options, plan.origin.run
        self._saver = Saver(self._run, plan.options.keep_checkpoint_max, learner.device)
        self._saved_step = self._state.step if plan.origin.resumes else None
        self._health = Health(plan, learner.model.num_ids)

    def train(self, input_fn: InputFn, log: LogFile) -> None:
        every_steps = self._validation.every_steps
        call_end = functools.partial(self._options.call_end, eval_every_steps=every_steps)
        with self._learner.fed(input_fn, self._plan, call_end) as feeder:
            # The saver is left first, so that no signal cuts its last write short.
            with StopRequest() as stop, self._saver:
                self._begin(log)
                stopped = self._take_steps(feeder, stop)
            if stopped or stop:
                _log.info("Stopped at step %d. Run the same command to go on.", self._state.step)
                self._hosts.part()
                stop.honour()

    def _begin(self, log: LogFile) -> None:
        plan, run, step = self._plan, self._run, self._state.step
        vocabulary = self._learner.vocabulary
        if self._hosts.is_chief:
            if plan.origin.replaces and run.facts():
                self._exports.clear()
            plan.origin.tidy(vocabulary)
            run.record(plan.params, vocabulary, **plan.facts())
            run.forget_after(step)
            self._exports.forget_after(step)
            with run.writing():
                index_cache.write(run.data_index_file, plan.source)
            start.record(run, step, self._learner.device, dataclasses.asdict(self._options), log)
        self._save(Sums())
        if len(self._hosts) > 1:
            self._saver.wait()
            self._hosts.any(False)  # Waits for the chief.
            self._hosts.require_same(
                {
                    # Or the first sign of it would be a restart that cannot go on.
                    "what they see in --model_dir": run.checkpoints.shows(step),
                    "their vocabulary": vocabulary.pieces(),
                },
                "Use a --model_dir and a vocab_filename that every host reaches, as on gs://.",
            )

    def _take_steps(self, feeder: Feeder, stop: StopRequest) -> bool:
        """Returns whether any host was told to stop."""
        options, plan, validation = self._options, self._plan, self._validation
        with (
            contextlib.closing(self._metrics()) as metrics,
            Progress("step", plan.end, self._state.step) as progress,
        ):
            # One of several hosts cannot leave between two calls, since the others would not.
            for call in feeder.calls(gives_up=lambda: bool(stop) and len(self._hosts) == 1):
                with self._profiled(metrics.speed):
                    outcome = self._learner.take(call, progress.reach, lambda: bool(stop))
                step = self._state.step
                self._saver.check()
                self._health.add(call, outcome, self._saved_step)
                metrics.add(call, outcome)
                progress.reach(step)
                if step % options.save_summary_steps == 0 or step == plan.end:
                    metrics.write(step, progress)
                due = step % options.save_checkpoints_steps == 0 or step in plan.segment_ends
                if due or validation.is_due(step):
                    self._save(metrics.sums)
                if validation.is_due(step):
                    self._evaluate(metrics.speed, stop)
                if self._hosts.any(bool(stop)):
                    self._save(metrics.sums)
                    return True
                if self._hosts.any(validation.out_of_patience):
                    if metrics.sums.steps:
                        metrics.write(step, progress)
                    break
            self._save(metrics.sums)
        return False

    def _metrics(self) -> MetricsLog:
        plan, step = self._plan, self._state.step
        names = [field.name for field in dataclasses.fields(Sums)]
        sums = Sums(**{name: plan.origin.total(bundles.PROGRESS + name) for name in names})
        # An early stop ends its interval after its checkpoint has been saved.
        if sums.steps and any(line["step"] == step for line in self._run.metrics.read()):
            sums = Sums()
        peak = self._learner.device.peak_flops_per_sec(plan.params)
        speedometer = functools.partial(Speedometer, plan.global_batch_size, peak)
        return MetricsLog(self._run if self._hosts.is_chief else None, sums, speedometer)

    @contextlib.contextmanager
    def _profiled(self, speed: Speedometer) -> Iterator[None]:
        every, step = self._options.save_profiling_steps, self._state.step + 1
        if not (every and step % every == 0 and self._hosts.is_chief):
            yield
            return
        device = self._learner.device
        with speed.paused():
            stop = device.start_profile(self._run.path)
        try:
            with device.step_marked(step):
                yield
        finally:
            with speed.paused(), self._run.writing():
                stop()
        _log.info("Traced step %d, in %s.", step, self._run.path / "plugins/profile")

    def _evaluate(self, speed: Speedometer, stop: StopRequest) -> None:
        self._saver.wait()  # Only weights that have been saved can become the best.
        learner, state = self._learner, self._state
        trained = TrainedModel(
            self._plan.params.for_evaluation(),
            learner.vocabulary,
            learner.model,
            state.weights_to_evaluate(),
            state.averaged,
            self._run.checkpoints.at(state.step),
            state.step,
        )

        def open_model(prefix: files.Path) -> TrainedModel:
            is_now = prefix == trained.place
            return trained if is_now else TrainedModel.open(prefix, trained.params, state.averaged)

        with speed.paused():
            stop.unless_received(lambda: self._validation.evaluate(trained))
            stop.unless_received(lambda: self._exports.of_the_best(open_model))

    def _save(self, sums: Sums) -> None:
        step = self._state.step
        if step != self._saved_step and self._hosts.is_chief:
            # A finite gradient can still make an update that is not.
            if step and not self._state.is_finite():
                raise self._health.diverged(self._saved_step)
            unlogged = dataclasses.asdict(sums) | self._health.counts()
            self._saver.save(
                step, lambda: self._state.snapshot(unlogged), self._health.checkpoint_to_keep
            )
        self._saved_step = step

"""Sets a run up: its params, data, callbacks and state. `loop.py` then takes the steps."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Sequence

from pegasus import files, terminal
from pegasus.backend.engines import open_device
from pegasus.checkpoints.hub.model import HubModel
from pegasus.checkpoints.initial import InitialCheckpoint
from pegasus.checkpoints.resume import ResumeState
from pegasus.checkpoints.run_directory import RunDirectory
from pegasus.checkpoints.trained import TrainedModel
from pegasus.data.infeed import InputFn
from pegasus.data.inspection import check_data
from pegasus.data.overlap import TrainingData
from pegasus.data.sources.blocks import Source
from pegasus.data.tokenizing import new_vocabulary
from pegasus.errors import UserError
from pegasus.export import load_writer
from pegasus.models.architectures import build_model, for_device
from pegasus.models.trainable import count
from pegasus.params import extensions
from pegasus.params.schema import Params
from pegasus.training import candidates
from pegasus.training.callbacks import Callback, CallbackError, RunContext, mlflow  # noqa: F401
from pegasus.training.callbacks.evaluation import (
    CollapseGuard,
    EarlyStopping,
    Validation,
    ValidationSets,
    model_at,
)
from pegasus.training.callbacks.export import Exporting
from pegasus.training.callbacks.logs import Logging, Profiling, Timing
from pegasus.training.callbacks.provenance import LogFile, Recording
from pegasus.training.callbacks.saving import DivergenceGuard, Saving, StopSignal
from pegasus.training.candidates import Candidates, Examples
from pegasus.training.loop import take_steps
from pegasus.training.options import RunOptions
from pegasus.training.plan import MOST_SUMMARY_STEPS, RunPlan, check_resume
from pegasus.training.start import Start, find_checkpoints, open_data
from pegasus.training.state import TrainState
from pegasus.training.step import Step
from pegasus.training.teacher import open_teacher, teacher_for_device

_log = logging.getLogger(__name__)

_MEMORY_FIX = (
    "Set micro_batch_size lower, precision=bfloat16 or remat=true, which keep the batch as it is; "
    "pass --sharding=fsdp on several devices; or lower max_input_len or the model's size. "
    "`pegasus preflight` finds what fits."
)


class Trainer:
    """Keeps the data, the weights and the compiled step from one call of `train` to the next."""

    def __init__(self, params: Params, options: RunOptions) -> None:
        self.params, self._options = params, options
        self._registered = _make_callbacks(options.callbacks, params)
        self.run = RunDirectory(files.user_path(options.model_dir))
        self.device = open_device(options.device, options.hosts)
        with self.device.hosts.together():
            for name in options.exports.export_format if self.device.hosts.is_chief else ():
                load_writer(name)  # A library that is missing is reported before any work.
        self._data: dict[str, TrainingData] = {}
        self._validation_sets: ValidationSets | None = None
        self._state: TrainState | None = None

    def train(self, input_fn: InputFn, segment_ends: list[int]) -> None:
        hosts, signal = self.device.hosts, StopSignal()
        log = LogFile(self.run, self._options.store_samples)
        with contextlib.ExitStack() as stack:
            with hosts.together():
                if hosts.is_chief:
                    stack.enter_context(self.run.locked())
                stack.enter_context(log.listening())
                initial, resume = find_checkpoints(self.run, self._options)
                context, source = self._plan(input_fn, segment_ends, initial, resume)
                check_resume(context.plan, self._options, self.run)
                self._add_callbacks(context, source, log, signal)
            self._check_that_hosts_agree(context)
            try:
                # Registered callbacks come first here, so that they miss none of the events.
                with hosts.together():
                    context.notify_registered("on_train_begin")
                    context.notify_built_in("on_train_begin")
                if context.step >= context.plan.end:
                    _log.info(
                        f"%s is at step {context.step} already: nothing to do.", self.run.path
                    )
                elif not context.agree_to_stop():
                    _announce(context.plan, input_fn.pattern)
                    with self.device.failures_explained(_MEMORY_FIX):
                        with hosts.together():
                            context.get_vocabulary()
                            self._check_new_data(context, source)
                        context.state = self._build_state(context, initial)
                        data = _examples(context, source)
                        take_steps(context, data, input_fn.parallelism, signal)
                    self._state = context.state
                context.notify_on_all_hosts("on_train_end")
                hosts.part()
            except BaseException as error:
                try:
                    context.notify("on_exception", error)
                except CallbackError as second:  # It must not hide the first error.
                    _log.warning("%s", second)
                raise
            finally:
                context.built_in = ()  # They refer back to it, which would keep the weights alive.
        # These two options are about what was in the directory before the first call.
        self._options = dataclasses.replace(
            self._options, overwrite_output=False, continue_learning=None
        )

    def benchmark(self, input_fn: InputFn, untimed_steps: int, steps: int) -> dict[str, float]:
        """Times the steps of a new run, and writes nothing."""
        location, ends = self._options.train_init_checkpoint, [untimed_steps, untimed_steps + steps]
        with self.device.hosts.together():
            initial = InitialCheckpoint.open(location) if location else None
            context, source = self._plan(input_fn, ends, initial, None)
        context.built_in = [
            timing := Timing(self._options.save_summary_steps or MOST_SUMMARY_STEPS)
        ]
        with self.device.failures_explained(_MEMORY_FIX):
            context.state = self._build_state(context, initial)
            context.state.unsaved_base.clear()  # As a run does once it has saved them.
            data = Examples(source)
            if initial and context.params.ranks:
                place = initial.prefix or HubModel(location)
                start = functools.partial(
                    TrainedModel.open, place, context.params, False, self.device
                )
                # Ranking takes long, so it covers only the steps that are timed.
                rows = min(context.plan.ranked_rows, ends[-1] * context.plan.global_batch_size)
                context.plan = dataclasses.replace(context.plan, ranked_rows=rows)
                data = Candidates(context, source, start, keeps=False).ranked()
            take_steps(context, data, input_fn.parallelism, StopSignal())
        self.device.hosts.part()
        return timing.results

    def _add_callbacks(
        self, context: RunContext, source: Source, log: LogFile, signal: StopSignal
    ) -> None:
        options = context.options
        self._validation_sets = self._validation_sets or ValidationSets(context)
        guard = DivergenceGuard(context)
        saving = Saving(options.save_checkpoints_steps, guard)
        validation = Validation(context, self._validation_sets, saving, signal)
        # In the order that they are called. Logging updates counters that Saving then saves.
        context.built_in = [
            Recording(source, log),
            Profiling(options.save_profiling_steps),
            guard,
            Logging(options.save_summary_steps or context.plan.summary_steps),
            saving,
            validation,
            *([CollapseGuard(validation)] if context.params.ranks else []),
            EarlyStopping(options.validation.early_stopping_patience, validation),
            Exporting(context),
        ]
        context.registered = self._registered

    def _plan(
        self,
        input_fn: InputFn,
        ends: list[int],
        initial: InitialCheckpoint | None,
        resume: ResumeState | None,
    ) -> tuple[RunContext, Source]:
        """Resolves the params, checks them against the checkpoint, and opens the data."""
        options, pattern = self._options, input_fn.pattern
        run = None if options.overwrite_output else self.run
        start = Start.of(input_fn.applied_to(self.params), initial, resume, run)
        params = start.params
        if params.learning_rate != self.params.learning_rate:
            _log.info("Using learning_rate=%g, which suits this model.", params.learning_rate)
        for name in filter(params.__getitem__, () if initial else ("lora_rank", "shrink")):
            raise UserError(
                f"{name} needs a model to start from. Pass --train_init_checkpoint, or remove it."
            )
        if initial and not resume and "vocab_size" in params.assigned:
            _log.warning("vocab_size is for a new vocabulary, and this model has its own.")
        if initial and start.vocabulary:
            initial.check(params, start.vocabulary, strict=bool(resume))
        if pattern not in self._data:
            self._data = {pattern: open_data(pattern, start, options, self.run)}
        source = self._data[pattern].source
        start = start.fitted(source)
        if start.params.ranks:
            candidates.check(start.params, source, has_start=bool(initial))
            is_scored = not options.validation.is_turned_off(start.params)
            if start.params.rank_by and is_scored and not options.validation.best_metric:
                validation = dataclasses.replace(options.validation, best_metric=params.rank_by)
                options = dataclasses.replace(options, validation=validation)
        plan = RunPlan.make(start, options, self._data[pattern], ends)
        vocabulary = functools.cache(lambda: start.vocabulary or new_vocabulary(source, params))
        context = RunContext(options, plan, self.run, self.device, resume, vocabulary)
        if resume:
            context.saved_step, context.counters = resume.step, resume.counters()
        return context, source

    def _build_state(self, context: RunContext, initial: InitialCheckpoint | None) -> TrainState:
        # `train` puts it back on success. After a failure its weights may belong to no step.
        state, self._state = self._state, None
        if state and context.resume and state.step == context.resume.step:
            return state
        del state  # Frees the old weights before the new ones are made.
        params, resume = self.device.resolved(context.params), context.resume
        model = build_model(params, context.get_vocabulary().num_ids)
        size = count(model.weight_specs().values())
        _log.info(f"Building a model of {size:,} parameters in {params.matmul_precision}.")
        if initial and params.shrink and not resume:
            initial = initial.shrunk(params)
        with self.device.hosts.together():
            teacher = open_teacher(context) if params.teacher else None
        step = Step(
            for_device(model, params, self.device, training=True),
            params,
            context.plan.global_batch_size,
            teacher_for_device(teacher.model, teacher.params, params, self.device)
            if teacher
            else None,
            initial.new_rows(model, resumed=bool(resume)) if initial else None,
        )
        if step.trainable.frozen:
            trained = count(step.trainable.trained.values())
            _log.info(f"Training {trained:,} parameters, which is {trained / size:.2%} as many.")
            if not initial:
                _log.warning("The frozen weights stay random. Pass --train_init_checkpoint.")
        with terminal.busy("building the model"):
            of_teacher = teacher.weights if teacher else None
            state = TrainState(step, self.device, initial, resume, of_teacher)
        if initial and not initial.saved_params:
            _log.info("Taking num_heads=%d on trust: it was not recorded.", params.num_heads)
        if resume:
            _log.info("Resuming from %s, with its optimizer state.", resume.bundle)
        elif initial:
            initial.report_warm_start(model)
        return state

    def _check_that_hosts_agree(self, context: RunContext) -> None:
        options, device = context.options, context.options.device
        pauses = [c.next_pause(0) for c in (*context.built_in, *context.registered.values())]
        flags = device.iterations_per_loop, device.num_shards, device.xla, options.eager
        self.device.hosts.require_same(
            {
                "the step that they see in --model_dir": context.step,
                "their params": context.params.values(),
                "their precision": [
                    self.device.resolved(own).precision
                    for own in (context.params, context.params.for_evaluation())
                ],
                "their flags": (
                    context.plan.segment_ends,
                    context.plan.warmup_steps,
                    pauses,
                    flags,
                ),
                "their examples": context.plan.data,
                "their evaluation sets": self._validation_sets and self._validation_sets.marks,
            },
            "Give every host the same command, and the same files on storage that they share.",
        )

    def _check_new_data(self, context: RunContext, source: Source) -> None:
        if not context.step and context.is_chief and self._validation_sets:
            datasets = {s.name: s.source for s in self._validation_sets.datasets}
            check_data(source, datasets, context.params, context.get_vocabulary())


def _examples(context: RunContext, source: Source) -> Examples:
    if not context.params.ranks:
        return Examples(source)
    # Ranking takes long, so the run is recorded, and its first weights saved and scored, before it.
    with context.around_loop((Recording, Saving, Validation)):
        pass

    def start() -> TrainedModel:
        if not context.run.checkpoints.has(0) and context.step:
            raise UserError(
                f"{context.run.candidates} is not whole, and model.ckpt-0 is needed to mend it. "
                "Restore either, or start a new run from this one."
            )
        return model_at(context, 0, on_devices=True)

    return Candidates(context, source, start, keeps=True).ranked()


def _announce(plan: RunPlan, pattern: str) -> None:
    _log.info(
        f"Training from step {plan.first_step} to {plan.end} on {plan.data['examples']:,} "
        f"examples of %s, {plan.global_batch_size} a step.",
        pattern,
    )
    plan.warn_of_rates()


def _make_callbacks(names: Sequence[str], params: Params) -> dict[str, Callback]:
    callbacks = {}
    for name, entry in extensions.CALLBACKS.all().items():
        if name not in names and (idle := entry.params.keys() & params.values().keys()):
            raise UserError(f"{min(idle)} would do nothing. Pass --callbacks={name}.")
    for name in names:
        with extensions.blamed(f'The callback "{name}"'):
            callback = extensions.CALLBACKS.find(name).given(params.values())()
        if not isinstance(callback, Callback):
            raise UserError(f'The callback "{name}" gave {callback!r:.40}. Return a Callback.')
        if type(callback.every_steps) is not int or callback.every_steps < 0:
            raise UserError(
                f'Set every_steps of the callback "{name}" to a whole number from 0 up.'
            )
        callbacks[name] = callback
    return callbacks

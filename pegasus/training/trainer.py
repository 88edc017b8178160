"""The training loop. Everything around the steps, such as logging and saving, is a callback."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Iterator, Sequence

from pegasus import files, terminal
from pegasus.backend.engines import open_device
from pegasus.backend.loop import Loop
from pegasus.checkpoints.loading import InitialCheckpoint, ResumeState, find_vocabulary
from pegasus.checkpoints.run_directory import RunDirectory
from pegasus.data.infeed import InputFn
from pegasus.data.inspection import check_data
from pegasus.data.overlap import TrainingData
from pegasus.data.sources.blocks import Source
from pegasus.data.tokenizing import ExampleEncoder, ExampleReader, HostShare, new_vocabulary
from pegasus.errors import UserError
from pegasus.export import load_writer
from pegasus.models.architectures import build_model, failures_blamed, for_device
from pegasus.models.trainable import count
from pegasus.params import extensions, saved
from pegasus.params.schema import Params
from pegasus.training.batches import Prefetcher, most_steps_in_a_call, packed_steps
from pegasus.training.callbacks import Callback, CallbackError, RunContext, mlflow  # noqa: F401
from pegasus.training.callbacks.evaluation import EarlyStopping, Validation, ValidationSets
from pegasus.training.callbacks.export import Exporting
from pegasus.training.callbacks.logs import Logging, Profiling, Timing
from pegasus.training.callbacks.provenance import LogFile, Recording
from pegasus.training.callbacks.saving import DivergenceGuard, Saving, StopSignal
from pegasus.training.fitting import fit
from pegasus.training.options import RunOptions
from pegasus.training.plan import MOST_SUMMARY_STEPS, RunPlan, check_resume, find_start, open_data
from pegasus.training.step import Step, TrainState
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
                initial, resume = find_start(self.run, self._options)
                context, input_fn = self._plan(input_fn, segment_ends, initial, resume)
                check_resume(context.plan, self._options, self.run)
                self._add_callbacks(context, self._data[input_fn.pattern].source, log, signal)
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
                elif not hosts.any(context.should_stop):
                    self._announce(context.plan, input_fn)
                    with self.device.failures_explained(_MEMORY_FIX):
                        with hosts.together():
                            context.get_vocabulary()
                            self._check_new_data(context, input_fn)
                        context.state = self._build_state(context, initial)
                        self._take_steps(context, input_fn, signal)
                    self._state = context.state
                with hosts.together():
                    context.notify("on_train_end")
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
            context, input_fn = self._plan(input_fn, ends, initial, None)
        context.built_in = [
            timing := Timing(self._options.save_summary_steps or MOST_SUMMARY_STEPS)
        ]
        with self.device.failures_explained(_MEMORY_FIX):
            context.state = self._build_state(context, initial)
            self._take_steps(context, input_fn, StopSignal())
        self.device.hosts.part()
        return timing.results

    def _take_steps(self, context: RunContext, input_fn: InputFn, signal: StopSignal) -> None:
        assert context.state
        state, hosts = context.state, self.device.hosts
        with self._input(context, input_fn) as (prefetcher, loop):
            # The signal is held until the callbacks are left, so that it cuts no save short.
            with signal, contextlib.ExitStack() as callbacks:
                for callback in context.built_in:
                    # Saving speaks to the other hosts itself.
                    with (
                        contextlib.nullcontext()
                        if isinstance(callback, Saving)
                        else hosts.together()
                    ):
                        callbacks.enter_context(callback.around_loop(context))
                # One of several hosts cannot leave while it waits, since the others would not.
                calls = prefetcher.calls(gives_up=lambda: bool(signal) and len(hosts) == 1)
                while True:
                    with hosts.together():
                        if call := next(calls, None):
                            context.notify("on_step_begin")
                    if not call:
                        break
                    call = call.summed_over(hosts)
                    context.is_stepping = True
                    outcome = loop.run(
                        call.batches, state.step, context.on_progress, signal.__bool__
                    )
                    state.step += outcome.steps
                    state.examples_seen = call.positions[outcome.steps - 1]
                    context.last_steps, context.is_stepping = (call, outcome), False
                    with hosts.together():
                        context.notify("on_step_end")
                    if signal.agree(hosts):
                        break
                    if hosts.any(context.should_stop):
                        context.request_stop()  # For the hosts that did not know yet.
                        break
            if signal.agree(hosts):
                if context.saved_step is not None:
                    _log.info("Stopped at step %d. Run the same command to go on.", state.step)
                hosts.part()
                signal.deliver()

    def _add_callbacks(
        self, context: RunContext, source: Source, log: LogFile, signal: StopSignal
    ) -> None:
        options = self._options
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
    ) -> tuple[RunContext, InputFn]:
        """Checks the params against the checkpoint, and opens the data."""
        if initial and resume:
            self.params = saved.with_own_defaults(self.params, initial.saved_params)
            input_fn = input_fn.with_own_defaults(initial.saved_params)
        if initial:
            given, self.params = self.params, initial.adopt_architecture(self.params)
            if (rate := self.params.learning_rate) != given.learning_rate:
                _log.info("Using learning_rate=%g, since the preset's is too high for BART.", rate)
            adopted = initial.adopt_architecture(input_fn.params)
            input_fn = dataclasses.replace(input_fn, params=adopted)
        self.params.validate()
        params, options, pattern = self.params, self._options, input_fn.pattern
        for name in ("lora_rank", "shrink") if not initial else ():
            if getattr(params, name):
                raise UserError(
                    f"{name} needs a model to start from. Pass --train_init_checkpoint, or "
                    "remove it."
                )
        known = find_vocabulary(params, initial, None if options.overwrite_output else self.run)
        if initial and not resume and "vocab_size" in params.assigned:
            _log.warning("vocab_size is for a new vocabulary, and this model has its own.")
        if known and initial:
            initial.check(params, known, whole=bool(resume))
        if pattern not in self._data:
            earlier = initial.facts if initial and resume else None
            self._data = {pattern: open_data(input_fn, options, self.run, earlier)}
        source = self._data[pattern].source
        if params.fit_to_data and not resume:
            facts = initial.facts if initial else {}
            params, known = fit(params, source, known or new_vocabulary(source, params), facts)
            self.params, input_fn = params, input_fn.with_own_defaults(params.values())
        plan = RunPlan.make(params, options, self._data[pattern], ends, initial, resume)
        vocabulary = functools.cache(lambda: known or new_vocabulary(source, params))
        context = RunContext(options, plan, self.run, self.device, resume, vocabulary)
        if resume:
            context.saved_step, context.counters = resume.step, resume.counters()
        return context, input_fn

    def _build_state(self, context: RunContext, initial: InitialCheckpoint | None) -> TrainState:
        # `train` puts it back on success. After a failure its weights may belong to no step.
        state, self._state = self._state, None
        if state and context.resume and state.step == context.resume.step:
            return state
        del state  # Frees the old weights before the new ones are made.
        params, resume = self.device.resolved(context.params), context.resume
        model = build_model(params, context.get_vocabulary().num_ids)
        size = count(model.weight_specs().values())
        _log.info(f"Building a model of {size:,} parameters in {params.training_precision}.")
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

    @contextlib.contextmanager
    def _input(self, context: RunContext, input_fn: InputFn) -> Iterator[tuple[Prefetcher, Loop]]:
        """Starts the input pipeline, compiles the loop for its layout, and waits for a batch."""
        assert context.state
        state, plan, device, seed = context.state, context.plan, self.device, context.params.seed
        options, callbacks = context.options, [*context.built_in, *context.registered.values()]
        size, hosts = plan.global_batch_size, len(device.hosts)
        own, replicas = HostShare(device.hosts.index, hosts), len(device.own_replicas)
        fitting = most_steps_in_a_call(input_fn.params, -(-size // hosts))

        def call_end(step: int, segment_end: int) -> int:
            # The first step is taken alone, so that its loss is shown without a wait.
            is_alone = options.eager or step == plan.first_step
            most = 1 if is_alone else min(options.device.iterations_per_loop, fitting)
            return int(min(segment_end, step + most, *(c.next_pause(step) for c in callbacks)))

        encoder = ExampleEncoder.from_params(input_fn.params, context.get_vocabulary())
        source = self._data[input_fn.pattern].source
        with ExampleReader(source, encoder, input_fn.parallelism) as reader:
            # Every host, and every resume, must find the same shape, so all take the same sample.
            with device.hosts.together():
                sample = reader.shuffled(seed, 0, HostShare(0, hosts))
                layout = device.layout(input_fn.params, sample, replicas, hosts)
            examples = reader.with_positions(seed, state.examples_seen, own)
            steps = packed_steps(examples, size, layout, replicas, state.model)
            pauses = state.step, plan.segment_ends, call_end
            with Prefetcher(steps, *pauses, plan.schedule) as prefetcher:
                with failures_blamed(plan.params), terminal.busy("compiling the training step"):
                    loop = state.loop(layout, options.eager)
                with device.hosts.together():
                    prefetcher.wait()
                yield prefetcher, loop
            if hosts > 1:
                counts = reader.rows_encoded, reader.rows_read
                _log.info("This host tokenised {:,} of {:,} rows.".format(*counts))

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

    def _announce(self, plan: RunPlan, input_fn: InputFn) -> None:
        _log.info(
            f"Training from step {plan.first_step} to {plan.end} on {plan.data['examples']:,} "
            f"examples of %s, {plan.global_batch_size} a step.",
            input_fn.pattern,
        )
        plan.warn_of_rates()

    def _check_new_data(self, context: RunContext, input_fn: InputFn) -> None:
        if not context.step and context.is_chief and self._validation_sets:
            source = self._data[input_fn.pattern].source
            datasets = {s.name: s.source for s in self._validation_sets.datasets}
            check_data(source, datasets, input_fn.params, context.get_vocabulary())


def _make_callbacks(names: Sequence[str], params: Params) -> dict[str, Callback]:
    callbacks = {}
    for name, entry in extensions.CALLBACKS.all().items():
        if name not in names and (idle := entry.defaults.keys() & params.values().keys()):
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

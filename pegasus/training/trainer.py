"""The outer loop: decides when to call the device, log and save."""

import contextlib
import functools
import itertools
import logging
import math
from collections.abc import Iterator, Sequence

from pegasus.checkpoints.origin import Origin
from pegasus.checkpoints.trained import TrainedModel
from pegasus.data.blocks import Source
from pegasus.data.examples import ExampleEncoder
from pegasus.data.infeed import InputFn
from pegasus.data.packing import MicroBatch
from pegasus.data.stream import ExampleReader
from pegasus.devices.device import Device
from pegasus.errors import UserError
from pegasus.models.interface import Model
from pegasus.params.schema import Params
from pegasus.progress import Progress
from pegasus.text.vocabulary import Vocabulary
from pegasus.training import feed
from pegasus.training.device_loop import DeviceLoop
from pegasus.training.metrics import MetricsLog
from pegasus.training.options import RunOptions
from pegasus.training.schedule import Schedule
from pegasus.training.state import TrainState
from pegasus.training.step import Step
from pegasus.training.validation import Validation

_log = logging.getLogger(__name__)


class Trainer:
    """Holds a run's state and its traced loop, from one call of `train` to the next."""

    def __init__(
        self,
        params: Params,
        options: RunOptions,
        model: Model,
        vocabulary: Vocabulary,
        origin: Origin,
    ) -> None:
        self._params, self._options, self._vocabulary = params, options, vocabulary
        self._run, self._model = origin.run, model
        self._averaged = params.weight_averaging_decay > 0
        self._batch_size = params.batch_size * options.device.num_shards
        self._device = Device.detect(options.device.xla)
        specs = model.weight_specs()
        self._state = TrainState(specs, origin, params.seed, self._batch_size, self._averaged)
        self._saved_step = self.step if origin.resumes else None
        origin.report(params, specs)
        if origin.resumes and options.train_init_checkpoint:
            _log.warning("The run has its own checkpoint, so --train_init_checkpoint is not read.")
        size = sum(math.prod(spec.shape) for spec in specs.values())
        _log.info("Building a model of %s parameters for the %s.", f"{size:,}", self._device)
        step = Step(
            model,
            params.label_smoothing,
            params.dropout,
            self._batch_size,
            params.weight_averaging_decay,
        )
        self._loop = DeviceLoop(step, self._state, self._device, params.seed)

    @property
    def step(self) -> int:
        return int(self._state.step)

    def train(
        self,
        input_fn: InputFn,
        source: Source,
        segment_ends: Sequence[int],
        schedule: Schedule,
        validation: Validation,
        last_step: int,
    ) -> None:
        """`last_step` is where the whole run ends, which a later call may be the one to reach."""
        call_end = functools.partial(
            self._options.call_end, eval_every_steps=validation.every_steps
        )
        encoder = ExampleEncoder.from_params(input_fn.params, self._vocabulary)
        with contextlib.ExitStack() as stack:
            reader = stack.enter_context(ExampleReader(source, encoder, input_fn.parallelism))
            steps = self._packed_steps(reader, encoder)
            feeds = feed.feeds(steps, self.step, segment_ends, call_end, schedule)
            stack.callback(feeds.close)
            first_feed = next(feeds)  # Nothing is written until the data has proved readable.
            self._run.record(self._params, self._vocabulary, last_step)
            self._run.forget_after(self.step)
            self._save()
            self._take_steps(itertools.chain([first_feed], feeds), segment_ends, validation)

    def _packed_steps(
        self, reader: ExampleReader, encoder: ExampleEncoder
    ) -> Iterator[list[MicroBatch]]:
        seed = self._params.seed
        layout = self._device.layout(
            reader.shuffled(seed, position=0),  # From 0, so that a resume finds the same shape.
            (encoder.max_input_len, encoder.max_target_len),
            self._params.batch_size,
            self._options.device.num_shards,
        )
        examples = reader.shuffled(seed, self._state.examples_seen)
        size = self._batch_size
        return (layout.pack(list(itertools.islice(examples, size))) for _ in itertools.count())

    def _take_steps(
        self, feeds: Iterator[feed.Feed], segment_ends: Sequence[int], validation: Validation
    ) -> None:
        options, last_step = self._options, segment_ends[-1]
        with (
            contextlib.closing(MetricsLog(self._run, self._batch_size)) as metrics,
            Progress("step", last_step, self.step) as progress,
        ):
            for one_call in feeds:
                outcome = self._loop.run(one_call, progress.reach)
                self._state.examples_seen += outcome.steps * self._batch_size
                step = self.step
                if not math.isfinite(outcome.summed_loss):
                    raise self._diverged()
                metrics.add(one_call, outcome)
                progress.reach(step)
                if outcome.steps and (step % options.save_summary_steps == 0 or step == last_step):
                    _report(progress, metrics.write(step))
                due = step % options.save_checkpoints_steps == 0 or step in segment_ends
                if due or outcome.interrupted or validation.is_due(step):
                    self._save()
                if outcome.interrupted:
                    raise KeyboardInterrupt
                if validation.is_due(step):
                    with metrics.paused():
                        validation.evaluate(self._trained())
                    if validation.out_of_patience:
                        break
            if metrics.has_steps:
                _report(progress, metrics.write(self.step))

    def _trained(self) -> TrainedModel:
        weights, prefix = self._state.weights_to_evaluate(), self._run.checkpoint(self.step)
        return TrainedModel(
            self._params, self._vocabulary, self._model, weights, self._averaged, prefix, self.step
        )

    def _save(self) -> None:
        step = self.step
        if step != self._saved_step:
            # A loss is taken before its update, so it says nothing of the last one.
            if step and not self._state.is_finite():
                raise self._diverged()
            prefix = self._run.save(step, self._state.tensors(), self._options.keep_checkpoint_max)
            self._saved_step = step
            _log.info("Saved %s.", prefix)

    def _diverged(self) -> UserError:
        return UserError(
            f"The loss or the weights stopped being finite by step {self.step}. Lower "
            f"learning_rate and run again, to go on from step {self._saved_step}."
        )


def _report(progress: Progress, figures: dict[str, float]) -> None:
    loss, speed = f"loss {figures['loss']:.4f}", f"{figures['examples_per_sec']:.1f} examples/s"
    rate = f"learning rate {figures['learning_rate']:.3g}"
    progress.report([loss, speed], [loss, rate, speed, f"{figures['tokens_per_sec']:.0f} tokens/s"])

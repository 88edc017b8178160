"""The outer loop: decides when to call the devices, log, save and evaluate."""

import contextlib
import functools
import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pegasus.checkpoints.origin import Origin
from pegasus.checkpoints.trained import TrainedModel
from pegasus.data.blocks import Source
from pegasus.data.examples import ExampleEncoder
from pegasus.data.infeed import InputFn
from pegasus.data.packing import Layout
from pegasus.data.stream import ExampleReader
from pegasus.devices.device import Device
from pegasus.errors import UserError
from pegasus.models.interface import Model
from pegasus.params.schema import Params
from pegasus.progress import Progress
from pegasus.text.vocabulary import Vocabulary
from pegasus.training import feed
from pegasus.training.device_loop import DeviceLoop, Outcome
from pegasus.training.metrics import MetricsLog
from pegasus.training.options import RunOptions
from pegasus.training.schedule import Schedule
from pegasus.training.state import TrainState
from pegasus.training.step import Step
from pegasus.training.stop_request import StopRequest
from pegasus.training.validation import Validation

_log = logging.getLogger(__name__)

# Enough for the loss scale of float16 to fall all the way.
_MOST_SKIPPED_IN_A_ROW = 30


class Plan(NamedTuple):
    segment_ends: Sequence[int]
    schedule: Schedule
    last_step: int  # Of the whole run, which a later plan may be the one to reach.


class Trainer:
    """Holds a run's state and its traced loop, from one call of `train` to the next."""

    def __init__(
        self,
        params: Params,
        options: RunOptions,
        device: Device,
        model: Model,
        vocabulary: Vocabulary,
        origin: Origin,
    ) -> None:
        self._params, self._options, self._vocabulary = params, options, vocabulary
        self._run, self._device, self._hosts = origin.run, device, device.hosts
        self._step = Step(model, params, device.global_batch_size(params))
        specs = model.weight_specs()
        size = sum(math.prod(spec.shape) for spec in specs.values())
        _log.info("Building a model of %s parameters in %s.", f"{size:,}", params.compute_type)
        self._state = TrainState(self._step, origin, device.strategy)
        self._saved_step = self.step if origin.resumes else None
        self._skipped_in_a_row = 0
        origin.report(params, specs)
        if origin.resumes and options.train_init_checkpoint:
            _log.warning("The run has its own checkpoint, so --train_init_checkpoint is not read.")
        self._loop_for = functools.lru_cache(maxsize=1)(
            functools.partial(DeviceLoop, self._step, self._state, device)
        )

    @property
    def step(self) -> int:
        return self._state.step

    def train(self, input_fn: InputFn, source: Source, plan: Plan, validation: Validation) -> None:
        call_end = functools.partial(
            self._options.call_end, eval_every_steps=validation.every_steps
        )
        encoder = ExampleEncoder.from_params(input_fn.params, self._vocabulary)
        with contextlib.ExitStack() as stack:
            reader = stack.enter_context(ExampleReader(source, encoder, input_fn.parallelism))
            # From the start of the data, so that a resume finds the same shape.
            sample = reader.shuffled(self._params.seed, position=0)
            layout = self._device.layout(input_fn.params, sample, self._device.replicas)
            steps, own = self._packed_steps(reader, layout), self._device.own_replicas
            feeds = feed.feeds(steps, self.step, plan.segment_ends, call_end, plan.schedule, own)
            stack.callback(feeds.close)
            loop = self._loop_for(layout)
            first_feed = next(feeds)  # Nothing is written until the data has proved readable.
            self._begin(plan.last_step)
            self._take_steps(
                loop, itertools.chain([first_feed], feeds), plan.segment_ends, validation
            )

    def _packed_steps(self, reader: ExampleReader, layout: Layout) -> Iterator[feed.PackedStep]:
        examples = reader.shuffled(self._params.seed, self._state.examples_seen)
        while True:
            some = list(itertools.islice(examples, self._step.global_batch_size))
            yield layout.deal(some, self._device.replicas)

    def _begin(self, last_step: int) -> None:
        if self._hosts.is_chief:
            self._run.record(self._params, self._vocabulary, last_step)
            self._run.forget_after(self.step)
        self._save()
        if len(self._hosts) > 1:
            self._hosts.any(False)  # Waits for the chief.
            self._hosts.require_same(
                {
                    # Or the first sign of it would be a restart that cannot go on.
                    "what they see in --model_dir": self._run.shows_checkpoint(self.step),
                    "their vocabulary": self._vocabulary.pieces(),
                },
                "Use a --model_dir and a vocab_filename that every host reaches, as on gs://.",
            )

    def _take_steps(
        self,
        loop: DeviceLoop,
        feeds: Iterator[feed.Feed],
        segment_ends: Sequence[int],
        validation: Validation,
    ) -> None:
        options, last_step, size = self._options, segment_ends[-1], self._step.global_batch_size
        with (
            contextlib.closing(
                MetricsLog(self._run if self._hosts.is_chief else None, size)
            ) as metrics,
            Progress("step", last_step, self.step) as progress,
            StopRequest() as stop,
        ):
            for one_call in feeds:
                outcome = loop.run(one_call, progress.reach, lambda: bool(stop))
                self._state.examples_seen += outcome.steps * size
                step = self.step
                self._count_skipped(outcome)
                metrics.add(one_call, outcome)
                progress.reach(step)
                if step % options.save_summary_steps == 0 or step == last_step:
                    _report(progress, metrics.write(step))
                due = step % options.save_checkpoints_steps == 0 or step in segment_ends
                if due or validation.is_due(step):
                    self._save()
                if self._hosts.any(bool(stop)):
                    self._save()
                    self._hosts.part()
                    stop.honour()
                if validation.is_due(step):
                    with metrics.paused(), stop.lifted():
                        validation.evaluate(self._trained())
                if self._hosts.any(validation.out_of_patience):
                    break
            if metrics.has_steps:
                _report(progress, metrics.write(self.step))

    def _count_skipped(self, outcome: Outcome) -> None:
        for norm in outcome.gradient_norms:
            self._skipped_in_a_row = 0 if np.isfinite(norm) else self._skipped_in_a_row + 1
            if self._skipped_in_a_row >= _MOST_SKIPPED_IN_A_ROW:
                raise self._diverged()

    def _trained(self) -> TrainedModel:
        state, prefix = self._state, self._run.checkpoint(self.step)
        weights, model = state.weights_to_evaluate(), self._step.model
        return TrainedModel(
            self._params, self._vocabulary, model, weights, state.averaged, prefix, self.step
        )

    def _save(self) -> None:
        step = self.step
        if step != self._saved_step and self._hosts.is_chief:
            # A finite gradient can still make an update that is not.
            if step and not self._state.is_finite():
                raise self._diverged()
            prefix = self._run.save(step, self._state.tensors(), self._options.keep_checkpoint_max)
            _log.info("Saved %s.", prefix)
        self._saved_step = step

    def _diverged(self) -> UserError:
        other = " or turn use_float16 off," if self._params.use_float16 else ""
        return UserError(
            f"The loss or the weights stopped being finite by step {self.step}. Lower "
            f"learning_rate{other} and run again, to go on from step {self._saved_step}."
        )


def _report(progress: Progress, figures: dict[str, float]) -> None:
    loss = f"loss {figures.get('loss', math.nan):.4f}"
    speed = f"{figures['examples_per_sec']:.1f} examples/s"
    rate = f"learning rate {figures['learning_rate']:.3g}"
    progress.report([loss, speed], [loss, rate, speed, f"{figures['tokens_per_sec']:.0f} tokens/s"])
    if skipped := figures["skipped_steps"]:
        _log.warning(
            "Skipped %d of the last steps, whose loss or gradient was not finite.", skipped
        )

"""A model in training: its state, its traced loop, and the input that they take."""

import contextlib
import functools
import itertools
import logging
import math
from collections.abc import Callable, Iterator

from pegasus.data.examples import ExampleEncoder
from pegasus.data.infeed import InputFn
from pegasus.data.reader import ExampleReader
from pegasus.devices.device import Device
from pegasus.models.interface import Model
from pegasus.models.selection import failures_blamed
from pegasus.text.vocabulary import Vocabulary
from pegasus.training import feed
from pegasus.training.device_loop import DeviceLoop, Outcome
from pegasus.training.plan import Plan
from pegasus.training.state import TrainState
from pegasus.training.step import Step

_log = logging.getLogger(__name__)


class Learner:
    """Lasts from one plan to the next, so that nothing is read or traced twice."""

    def __init__(self, plan: Plan, device: Device, model: Model, vocabulary: Vocabulary) -> None:
        self.device, self.model, self.vocabulary = device, model, vocabulary
        params, specs = plan.params, model.weight_specs()
        size = sum(math.prod(spec.shape) for spec in specs.values())
        _log.info("Building a model of %s parameters in %s.", f"{size:,}", params.compute_type)
        step = Step(model, params, plan.global_batch_size)
        self.state = TrainState(step, plan.origin, device.strategy)
        plan.origin.report(params, specs)
        if plan.origin.resumes and plan.options.train_init_checkpoint:
            _log.warning("The run has its own checkpoint, so --train_init_checkpoint is not read.")
        self._loop_for = functools.lru_cache(maxsize=1)(
            functools.partial(DeviceLoop, step, self.state, device, eager=plan.options.eager)
        )

    @contextlib.contextmanager
    def fed(
        self, input_fn: InputFn, plan: Plan, call_end: Callable[[int, int], int]
    ) -> Iterator[feed.Feeder]:
        """Yields once the data has proved readable."""
        device, seed = self.device, plan.params.seed
        encoder = ExampleEncoder.from_params(input_fn.params, self.vocabulary)
        with ExampleReader(plan.source, encoder, input_fn.parallelism) as reader:
            # From the start of the data, so that a resume finds the same shape.
            sample = reader.shuffled(seed, position=0)
            layout = device.layout(input_fn.params, sample, device.replicas)
            examples = reader.with_positions(seed, self.state.examples_seen)

            def steps() -> Iterator[feed.PackedStep]:
                while True:
                    positions, some = zip(
                        *itertools.islice(examples, plan.global_batch_size), strict=True
                    )
                    shares = layout.deal(some, device.replicas)
                    yield feed.PackedStep(shares, feed.flops(self.model, some), positions[-1])

            stops = self.state.step, plan.segment_ends, call_end
            with feed.Feeder(steps(), *stops, plan.schedule, device.own_replicas) as feeder:
                with failures_blamed(plan.params):
                    self._loop = self._loop_for(layout)
                feeder.wait()
                yield feeder

    def take(
        self, call: feed.Call, on_progress: Callable[[int], None], wants_to_stop: Callable[[], bool]
    ) -> Outcome:
        """Is called while the learner is `fed`."""
        outcome = self._loop.run(call.feed, on_progress, wants_to_stop)
        self.state.examples_seen = call.positions[outcome.steps - 1]
        return outcome

"""A model in training: its state, its traced loop, and the input that they take."""

import contextlib
import functools
import itertools
import logging
import math
from collections.abc import Callable, Iterator

from pegasus.backend.device import Device
from pegasus.backend.loop import Loop, Outcome
from pegasus.data.examples import ExampleEncoder
from pegasus.data.infeed import InputFn
from pegasus.data.packing import Layout
from pegasus.data.reader import ExampleReader
from pegasus.models.interface import Model
from pegasus.models.selection import failures_blamed, for_device
from pegasus.text.vocabulary import Vocabulary
from pegasus.training import feed
from pegasus.training.plan import Plan
from pegasus.training.replica import Replica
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
        step = Step(
            for_device(model, params, device, training=True), params, plan.global_batch_size
        )
        self.state = TrainState(step, plan.origin, device)
        plan.origin.report(params, specs)
        if plan.origin.resumes and plan.options.train_init_checkpoint:
            _log.warning("The run has its own checkpoint, so --train_init_checkpoint is not read.")
        state, eager = self.state, plan.options.eager

        @functools.lru_cache(maxsize=1)
        def loop_for(layout: Layout) -> Loop:
            replica = Replica(step, layout, device.replicas, device.tasks_at_once)
            return state.variables.loop(replica, eager)

        self._loop_for = loop_for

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
        outcome = self._loop.run(call.feed, self.state.step, on_progress, wants_to_stop)
        self.state.step += outcome.steps
        self.state.examples_seen = call.positions[outcome.steps - 1]
        return outcome

"""Packs examples into steps, and gathers the steps of each call to the device into arrays."""

import itertools
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import NamedTuple, Self

import numpy as np

from pegasus.backend.hosts import Hosts
from pegasus.backend.loop import StepBatches
from pegasus.data.packing import Example, Layout, MicroBatch
from pegasus.data.tokenizing import is_here
from pegasus.models.interface import Model
from pegasus.params.schema import Params

_MOST_BYTES = 128 * 2**20
_POLL_SECONDS = 0.25

# The micro-batches of each of this host's replicas.
Shares = Sequence[Sequence[MicroBatch]]


class PackedStep(NamedTuple):
    shares: Shares
    flops: float
    position: int  # In the data, after this step.

    @property
    def slots(self) -> int:
        return sum(side[0].size for share in self.shares for batch in share for side in batch)


class LoopInput(NamedTuple):
    """The batches of one call to the device, and what the log needs to know of each step."""

    batches: StepBatches
    slots: list[int]
    flops: list[float]
    positions: list[int]
    seconds_waited: float = 0.0

    def summed_over(self, hosts: Hosts) -> "LoopInput":
        """Each host has counted only its own examples, and the loss is divided by all tokens."""
        if len(hosts) == 1:
            return self
        own = self.batches.most_rows.tolist(), self.batches.real_tokens.tolist()
        most, *counts = zip(*hosts.exchange([*own, self.slots, self.flops]), strict=True)
        tokens, slots, flops = (np.sum(each, axis=0) for each in counts)
        batches = self.batches._replace(
            real_tokens=tokens.astype(np.int32), most_rows=np.max(most, 0).astype(np.int32)
        )
        return self._replace(batches=batches, slots=slots.tolist(), flops=flops.tolist())


def most_steps_in_a_call(params: Params, examples: int) -> int:
    """Keeps a call's ids small. It goes by full lengths, so that all hosts come to one number."""
    return max(_MOST_BYTES // (12 * examples * (params.input_width + params.target_width)), 1)


def training_flops(model: Model, examples: Sequence[Example]) -> float:
    """Counts useful work only: no padding, and nothing recomputed."""
    inputs, targets = (np.array([len(e[side]) for e in examples], float) for side in (0, 1))
    return 3 * model.forward_flops(inputs, targets)  # The gradient costs two passes.


def packed_steps(
    examples: Iterator[tuple[int, Example]], size: int, layout: Layout, replicas: int, model: Model
) -> Iterator[PackedStep]:
    """Packs each `size` examples, which come with their positions in the data, into a step."""
    while True:
        positions, some = zip(*itertools.islice(examples, size), strict=True)
        own = list(filter(is_here, some))
        yield PackedStep(layout.deal(own, replicas), training_flops(model, own), positions[-1])


def make_batches(steps: Sequence[Shares], learning_rates: Iterable[float]) -> StepBatches:
    shares = [share for step in steps for share in step]
    batches = [batch for share in shares for batch in share]
    tokens = [
        [sum(np.count_nonzero(b[side][1]) for share in step for b in share) for side in (0, 1)]
        for step in steps
    ]
    shapes = [(*batch.inputs.shape[1:], batch.targets.shape[2]) for batch in batches]
    rows = [max(sum(b.inputs.shape[1] for b in share) for share in step) for step in steps]
    by_row = (np.hstack([*batch.inputs, *batch.targets]).ravel() for batch in batches)
    return StepBatches(
        data=np.concatenate([np.zeros(0, np.int32), *by_row]),
        starts=np.cumsum([0, *(b.inputs.size + b.targets.size for b in batches)], dtype=np.int32),
        shapes=np.array(shapes, np.int32).reshape(-1, 3),
        first_micro_batch=np.cumsum([0, *map(len, shares)], dtype=np.int32),
        real_tokens=np.array(tokens, np.int32),
        learning_rates=np.fromiter(learning_rates, np.float32),
        most_rows=np.array(rows, np.int32),
    )


class Prefetcher:
    """Builds the next call while the device works on this one."""

    def __init__(
        self,
        steps: Iterator[PackedStep],
        first_step: int,
        segment_ends: Iterable[int],
        call_end: Callable[[int, int], int],
        schedule: Callable[[int], float],
    ) -> None:
        self._abandoned = threading.Event()

        def build() -> Iterator[LoopInput]:
            step = first_step
            for segment_end in segment_ends:
                while step < segment_end:
                    some = self._up_to(call_end(step, segment_end) - step, steps)
                    rates = map(schedule, range(step, step + len(some)))
                    batches = make_batches([s.shares for s in some], rates)
                    yield LoopInput(
                        batches,
                        [s.slots for s in some],
                        [s.flops for s in some],
                        [s.position for s in some],
                    )
                    step += len(some)

        self._calls = build()
        self._thread = ThreadPoolExecutor(1, "pegasus-prefetch")
        self._upcoming = self._thread.submit(next, self._calls, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._abandoned.set()  # Otherwise leaving would wait for batches that nobody wants.
        self._thread.shutdown()

    def wait(self) -> None:
        self._upcoming.result()

    def calls(self, gives_up: Callable[[], bool] = lambda: False) -> Iterator[LoopInput]:
        """Yields the input of each call. It ends early if `gives_up` is true while it waits."""
        while True:
            began = time.perf_counter()
            while wait([self._upcoming], _POLL_SECONDS).not_done:
                if gives_up():
                    return
            if (call := self._upcoming.result()) is None:
                return
            waited = time.perf_counter() - began
            self._upcoming = self._thread.submit(next, self._calls, None)
            yield call._replace(seconds_waited=waited)

    def _up_to(self, count: int, steps: Iterator[PackedStep]) -> list[PackedStep]:
        some = []
        for step in itertools.islice(steps, count):
            some.append(step)
            if self._abandoned.is_set():
                break
        return some

"""Gathers the steps of one call to the device into a few flat arrays."""

import itertools
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from pegasus.data.packing import MicroBatch

# Ends a call early rather than hold a thousand very large steps in memory.
_MOST_BYTES = 128 * 2**20


# Each replica's micro-batches, for the replicas of all hosts.
PackedStep = Sequence[Sequence[MicroBatch]]


class Feed(NamedTuple):
    """For S steps on the R replicas of this process, with M micro-batches in all."""

    data: np.ndarray  # int32: each micro-batch's inputs and then its targets, flattened.
    starts: np.ndarray  # int32 [M + 1]: where each micro-batch begins in `data`.
    shapes: np.ndarray  # int32 [M, 3]: rows, input width and target width.
    first_micro_batch: np.ndarray  # int32 [S * R + 1]
    real_tokens: np.ndarray  # int32 [S, 2]: of the inputs and of the targets, on all hosts.
    learning_rates: np.ndarray  # float32 [S]


def make_feed(steps: Sequence[PackedStep], learning_rates: Iterable[float], own: range) -> Feed:
    shares = [step[replica] for step in steps for replica in own]
    batches = [batch for share in shares for batch in share]
    tokens = [
        [sum(np.count_nonzero(b[side][1]) for share in step for b in share) for side in (0, 1)]
        for step in steps
    ]
    shapes = [(*batch.inputs.shape[1:], batch.targets.shape[2]) for batch in batches]
    return Feed(
        data=np.concatenate(
            [np.zeros(0, np.int32), *(side.ravel() for b in batches for side in b)]
        ),
        starts=np.cumsum([0, *(b.inputs.size + b.targets.size for b in batches)], dtype=np.int32),
        shapes=np.array(shapes, np.int32).reshape(-1, 3),
        first_micro_batch=np.cumsum([0, *map(len, shares)], dtype=np.int32),
        real_tokens=np.array(tokens, np.int32),
        learning_rates=np.fromiter(learning_rates, np.float32),
    )


def feeds(
    packed_steps: Iterator[PackedStep],
    first_step: int,
    segment_ends: Iterable[int],
    call_end: Callable[[int, int], int],
    schedule: Callable[[int], float],
    own: range,
) -> Generator[Feed, None, None]:
    """Yields one feed for each call, and builds the next while the device works on this one."""
    abandoned = threading.Event()

    def build() -> Iterator[Feed]:
        step = first_step
        for segment_end in segment_ends:
            while step < segment_end:
                steps, size = [], 0
                for packed in itertools.islice(packed_steps, call_end(step, segment_end) - step):
                    steps.append(packed)
                    # Of all hosts, so that each ends the call at the same step.
                    size += sum(side.nbytes for share in packed for b in share for side in b)
                    if size > _MOST_BYTES or abandoned.is_set():
                        break
                yield make_feed(steps, map(schedule, range(step, step + len(steps))), own)
                step += len(steps)

    built = build()
    with ThreadPoolExecutor(1, "pegasus-feed") as thread:
        try:
            upcoming = thread.submit(next, built, None)
            while (feed := upcoming.result()) is not None:
                upcoming = thread.submit(next, built, None)
                yield feed
        finally:
            abandoned.set()  # Or leaving would wait for a whole feed that nobody wants.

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


class Feed(NamedTuple):
    """For S steps of M micro-batches in all."""

    data: np.ndarray  # int32: each micro-batch's inputs and then its targets, flattened.
    starts: np.ndarray  # int32 [M]: where each micro-batch begins in `data`.
    shapes: np.ndarray  # int32 [M, 3]: rows, input width and target width.
    first_micro_batch: np.ndarray  # int32 [S + 1]
    real_tokens: np.ndarray  # int32 [S, 2]: of the inputs and of the targets.
    learning_rates: np.ndarray  # float32 [S]


def make_feed(steps: Sequence[Sequence[MicroBatch]], learning_rates: Iterable[float]) -> Feed:
    batches = [batch for step in steps for batch in step]
    sizes = [batch.inputs.size + batch.targets.size for batch in batches]
    tokens = [
        [sum(np.count_nonzero(batch[side][1]) for batch in step) for side in (0, 1)]
        for step in steps
    ]
    return Feed(
        data=np.concatenate([side.ravel() for batch in batches for side in batch]),
        starts=np.cumsum([0, *sizes[:-1]], dtype=np.int32),
        shapes=np.array([(*b.inputs.shape[1:], b.targets.shape[2]) for b in batches], np.int32),
        first_micro_batch=np.cumsum([0, *map(len, steps)], dtype=np.int32),
        real_tokens=np.array(tokens, np.int32),
        learning_rates=np.fromiter(learning_rates, np.float32),
    )


def feeds(
    packed_steps: Iterator[list[MicroBatch]],
    first_step: int,
    segment_ends: Iterable[int],
    call_end: Callable[[int, int], int],
    schedule: Callable[[int], float],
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
                    size += sum(side.nbytes for batch in packed for side in batch)
                    if size > _MOST_BYTES or abandoned.is_set():
                        break
                yield make_feed(steps, map(schedule, range(step, step + len(steps))))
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

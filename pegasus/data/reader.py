"""Streams a source's examples, as ids, in bounded memory."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Self

from pegasus.data import mixing, shuffling
from pegasus.data.blocks import Block, RawBlock, Source
from pegasus.data.examples import Example, ExampleEncoder
from pegasus.data.workers import WorkerPool
from pegasus.errors import UserError

_MOST_FILTERED_IN_A_ROW = 10_000


class ExampleReader:
    """A context that parses and encodes blocks in worker processes."""

    def __init__(self, source: Source, encoder: ExampleEncoder, parallelism: int) -> None:
        self._source = source
        self._pool = WorkerPool(functools.partial(_encode_block, encoder), parallelism)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.close()

    def shuffled(self, seed: int, position: int) -> Iterator[Example]:
        """Repeats for ever, leaving out the first `position` rows without reading them."""
        return (example for _, example in self.with_positions(seed, position))

    def with_positions(self, seed: int, position: int) -> Iterator[tuple[int, Example]]:
        """Yields each example with the position after it. A row that is filtered has one too."""
        last = position
        for after, example in enumerate(self._rows(seed, position), position + 1):
            if example:
                last = after
                yield after, example
            elif after - last >= _MOST_FILTERED_IN_A_ROW:
                raise UserError(
                    f"{_MOST_FILTERED_IN_A_ROW:,} rows in a row gave no example. Lower "
                    "pretrain_target_filter_min, and check the data with `pegasus data`."
                )

    def _rows(self, seed: int, position: int) -> Iterator[Example | None]:
        if not (members := self._source.members):
            return self._of_task(self._source, 0, seed, position)
        given, turns = mixing.turns_from([member.weight for member in members], seed, position)
        streams = [
            self._of_task(member.source, task, seed, given[task])
            for task, member in enumerate(members)
        ]
        return (next(streams[task]) for task in turns)

    def _of_task(
        self, source: Source, task: int, seed: int, position: int
    ) -> Iterator[Example | None]:
        windows, upcoming = itertools.tee(shuffling.windows_from(source, seed, position))
        loaders = (
            functools.partial(_load, block, task, window.epoch)
            for window in upcoming
            for block in window.blocks
        )
        encoded = self._pool.map(loaders, ahead=shuffling.WINDOW_BLOCKS // 2)
        for window in windows:
            examples = [example for _ in window.blocks for example in next(encoded)]
            yield from (examples[number] for number in window.order)


def _load(block: Block, task: int, epoch: int) -> tuple[RawBlock, int, int]:
    return block.read(), task, epoch


def _encode_block(encoder: ExampleEncoder, work: tuple[RawBlock, int, int]) -> list[Example | None]:
    block, task, epoch = work
    encoder = dataclasses.replace(encoder, task_id=task)
    return [
        None if item.is_filtered else encoder(*item.sides) for item in encoder.items(block, epoch)
    ]

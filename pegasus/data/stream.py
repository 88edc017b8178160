"""Streams a source's examples, as ids or as text, in bounded memory."""

import functools
import itertools
from collections.abc import Iterator
from typing import Self

from pegasus.data import shuffling
from pegasus.data.blocks import RawBlock, Source
from pegasus.data.examples import Example, ExampleEncoder
from pegasus.data.workers import WorkerPool


class ExampleReader:
    """A context that parses and encodes blocks in worker processes."""

    def __init__(self, source: Source, encoder: ExampleEncoder, parallelism: int) -> None:
        self._source = source
        self._pool = WorkerPool(functools.partial(_encode_block, encoder), parallelism)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.close()

    def in_order(self) -> Iterator[Example]:
        """Yields each example once."""
        loaders = (block.read for part in self._source.parts for block in part.blocks())
        return itertools.chain.from_iterable(self._pool.map(loaders, shuffling.WINDOW_BLOCKS))

    def shuffled(self, seed: int, position: int) -> Iterator[Example]:
        """Repeats for ever, leaving out the first `position` examples without reading them."""
        windows, upcoming = itertools.tee(shuffling.windows_from(self._source, seed, position))
        loaders = (block.read for window in upcoming for block in window.blocks)
        encoded = self._pool.map(loaders, ahead=shuffling.WINDOW_BLOCKS // 2)
        for window in windows:
            examples = [example for _ in window.blocks for example in next(encoded)]
            yield from (examples[number] for number in window.order)


def sample_texts(source: Source, seed: int) -> Iterator[str]:
    """Yields inputs and targets from all over the source, each once."""
    for window in shuffling.epoch_windows(source, seed, epoch=0):
        for block in window:
            yield from itertools.chain.from_iterable(block.read().texts())


def _encode_block(encoder: ExampleEncoder, block: RawBlock) -> list[Example]:
    return [encoder(*pair) for pair in block.texts()]

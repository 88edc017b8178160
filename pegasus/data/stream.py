"""Streams a source's examples, as ids or as text, in bounded memory."""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Iterator
from typing import Self

from pegasus.data import mixing, shuffling
from pegasus.data.blocks import Block, RawBlock, Source
from pegasus.data.examples import Example, ExampleEncoder
from pegasus.data.records import TextPair
from pegasus.data.workers import WorkerPool
from pegasus.params.schema import Params
from pegasus.text.vocabulary import Vocabulary
from pegasus.text.vocabulary_training import train_vocabulary

_log = logging.getLogger(__name__)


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
        """Repeats for ever, leaving out the first `position` examples without reading them."""
        if not (members := self._source.members):
            return self._of_task(self._source, 0, seed, position)
        given, turns = mixing.turns_from([member.weight for member in members], seed, position)
        streams = [
            self._of_task(member.source, task, seed, given[task])
            for task, member in enumerate(members)
        ]
        return (next(streams[task]) for task in turns)

    def _of_task(self, source: Source, task: int, seed: int, position: int) -> Iterator[Example]:
        windows, upcoming = itertools.tee(shuffling.windows_from(source, seed, position))
        loaders = (functools.partial(_load, b, task) for window in upcoming for b in window.blocks)
        encoded = self._pool.map(loaders, ahead=shuffling.WINDOW_BLOCKS // 2)
        for window in windows:
            examples = [example for _ in window.blocks for example in next(encoded)]
            yield from (examples[number] for number in window.order)


def sample(source: Source, seed: int) -> Iterator[TextPair]:
    """Yields examples from all over the source, each once. The sets of a mixture take turns."""

    def blocks(source: Source) -> Iterator[Block]:
        return itertools.chain.from_iterable(shuffling.epoch_windows(source, seed, epoch=0))

    each = [member.source for member in source.members] or [source]
    for turn in itertools.zip_longest(*map(blocks, filter(None, each))):
        for block in filter(None, turn):
            yield from block.read().texts()


def new_vocabulary(source: Source, params: Params) -> Vocabulary:
    _log.info("Training a vocabulary of up to %d pieces.", params.vocab_size)
    texts = itertools.chain.from_iterable(sample(source, params.seed))
    return train_vocabulary(texts, params.vocab_size, params.encoder_type)


def _load(block: Block, task: int) -> tuple[RawBlock, int]:
    return block.read(), task


def _encode_block(encoder: ExampleEncoder, work: tuple[RawBlock, int]) -> list[Example]:
    block, task = work
    encoder = dataclasses.replace(encoder, task_id=task)
    return [encoder(*pair) for pair in block.texts()]

"""The order of training examples: a function of the seed and the position alone.

Each epoch permutes the blocks and then mixes the examples within windows of several blocks.
Any position is reached by counting, with nothing read.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pegasus.data.blocks import Block, Source

WINDOW_BLOCKS = 64


class Window(NamedTuple):
    blocks: list[Block]
    order: np.ndarray  # Indexes the blocks' examples, laid end to end.
    epoch: int


def windows_from(source: Source, seed: int, position: int) -> Iterator[Window]:
    """Goes on for ever, from where `position` examples have been used."""
    first_epoch, skip = divmod(position, len(source))
    for epoch in itertools.count(first_epoch):
        for number, blocks in enumerate(epoch_windows(source, seed, epoch)):
            size = sum(len(block.examples) for block in blocks)
            if skip < size:
                order = np.random.default_rng([seed, epoch, 1, number]).permutation(size)
                yield Window(blocks, order[skip:], epoch)
            skip = max(skip - size, 0)


def epoch_windows(source: Source, seed: int, epoch: int) -> Iterator[list[Block]]:
    rng = np.random.default_rng([seed, epoch, 0])
    for group in _shuffled_groups(rng, len(source.parts), source.files_at_once):
        blocks = [block for number in group for block in source.parts[number].blocks()]
        for window in _shuffled_groups(rng, len(blocks), WINDOW_BLOCKS):
            yield [blocks[number] for number in window]


def _shuffled_groups(rng: np.random.Generator, count: int, most: int | None) -> list[np.ndarray]:
    # Of even size, since a small last group would be poorly mixed.
    return np.array_split(rng.permutation(count), math.ceil(count / (most or count)))

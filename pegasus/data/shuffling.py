"""The order of training examples, which depends only on the seed and the position.

Each epoch permutes the blocks, and then shuffles the examples within windows of several blocks. In
a mixture the data sets take turns by weight. Any position is reached by counting, without reading.
"""

import bisect
import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from pegasus.data.sources.blocks import Block, RawBlock, Source

_log = logging.getLogger(__name__)

WINDOW_BLOCKS = 64


class Window(NamedTuple):
    blocks: list[Block]
    order: np.ndarray  # Indexes the blocks' examples, laid end to end.
    epoch: int


def windows_from(source: Source, seed: int, position: int) -> Iterator[Window]:
    """Yields windows for ever, starting after the first `position` examples."""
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
    # The groups are of even size, since a small last group would be poorly mixed.
    return np.array_split(rng.permutation(count), math.ceil(count / (most or count)))


_ROUND_EXAMPLES = 256


def mixture_order(
    weights: Sequence[float], seed: int, position: int
) -> tuple[list[int], Iterator[int]]:
    """Returns how many examples each set has given before `position`, and whose turns follow.

    In each round every set gets its share, rounded so that no error builds up, in a shuffled order.
    """
    exact = list(map(Fraction, weights))
    dues = [_ROUND_EXAMPLES * weight / sum(exact) for weight in exact]

    def given(rounds: int) -> np.ndarray:
        return np.array([int(rounds * due) for due in dues])

    def turns(number: int) -> np.ndarray:
        owners = np.repeat(np.arange(len(dues)), given(number + 1) - given(number))
        return np.random.default_rng([seed, number, 2]).permutation(owners)

    rounds = range(position + len(dues) + 1)
    first = bisect.bisect_right(rounds, position, key=lambda r: given(r).sum()) - 1
    past, rest = np.split(turns(first), [position - given(first).sum()])
    later = itertools.chain.from_iterable(map(turns, itertools.count(first + 1)))
    counts = given(first) + np.bincount(past, minlength=len(dues))
    return counts.tolist(), map(int, itertools.chain(rest, later))


def sample_blocks(source: Source, seed: int) -> Iterator[RawBlock]:
    """Yields blocks from all over the source, each once. The sets of a mixture take turns."""

    def blocks(source: Source) -> Iterator[Block]:
        return itertools.chain.from_iterable(epoch_windows(source, seed, epoch=0))

    each = [member.source for member in source.members] or [source]
    for turn in itertools.zip_longest(*map(blocks, filter(None, each))):
        yield from (block.read() for block in turn if block)

"""Lays a step's examples out in micro-batches with little padding.

Every example is placed exactly once: when they do not fit, there is one more micro-batch.
"""

import bisect
import dataclasses
import functools
import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np


class Example(NamedTuple):
    """int32 ids without padding. Neither side is ever empty."""

    inputs: np.ndarray
    targets: np.ndarray


Row = list[Example]

CPU_SLOTS = 1024  # Larger micro-batches make a CPU no faster.
# Fitting takes quadratic time, and more examples to choose from gain little.
_EXAMPLES_AT_ONCE = 64
_SAMPLE_STEPS = 32
_SAMPLE_EXAMPLES = 4096
_PACKED_STEPS, _DRAWN_STEPS = 8, 512
_LEAST_INPUT_WIDTH = 64
_LEAST_TARGET_WIDTH = 16
# Beyond this, padding costs more than the memory for more shapes does.
_LONGEST_COARSE_WIDTH = 2048
# The width, in hidden sizes, at which a row's attention costs about as much as its dense layers.
_ATTENTION_DOUBLES_AT = 5
_SMALL_HIDDEN_SIZE = 256
_TARGET_COST = 2  # A target slot also has its logits.
# Rows of short inputs hold more target tokens than the mean, and must not fill up on those first.
_TARGET_SLACK = 1.75
# What adding up one more micro-batch's gradients costs, as a share of the largest micro-batch.
_MICRO_BATCH_COST = 1 / 8


class MicroBatch(NamedTuple):
    """Each side is int32 [3, rows, width]: the ids, segments and positions of `Rows`."""

    inputs: np.ndarray
    targets: np.ndarray


class Layout(Hashable, Protocol):
    def pack(self, examples: Sequence[Example]) -> list[MicroBatch]: ...

    def deal(self, examples: Sequence[Example], replicas: int) -> list[list[MicroBatch]]:
        """Returns each replica's micro-batches."""

    def most_target_slots(self, max_target_len: int) -> int:
        """Returns the most target slots that one micro-batch can have."""


@dataclasses.dataclass(frozen=True)
class FixedLayout:
    """One shape for every micro-batch, for compilers that build a program for each shape."""

    rows: int
    input_width: int
    target_width: int

    @classmethod
    def for_steps(
        cls,
        steps: Sequence[Sequence[Example]],
        max_lengths: tuple[int, int],
        max_rows: int,
        replicas: int = 1,
        hidden_size: int = _SMALL_HIDDEN_SIZE,
        may_widen: bool = True,
    ) -> "FixedLayout":
        """Chooses the shape that is likely to be fastest, given a sample of steps.

        It has no more slots or attention scores than `max_rows` padded examples, so it fits where
        they do. Wider rows hold more targets each, and so leave fewer target slots empty.
        """
        lengths = np.array([_lengths(example) for step in steps for example in step])
        # An overflow is rare and costly, so its odds take more steps than the sample has.
        sums = np.random.default_rng(0).choice(lengths, (_DRAWN_STEPS, len(steps[0]))).sum(1)
        share = _TARGET_SLACK * lengths[:, 1].sum() / lengths[:, 0].sum()
        (narrowest, least), room = max_lengths, cls(max_rows, *max_lengths)._sizes()

        def rough(width: int) -> int:
            """Packing is slow, and wastes about as much in rows of nearly the same width."""
            return max(width - width % max(narrowest // 4, 1), narrowest)

        @functools.cache
        def wasted_rows(*widths: int) -> np.ndarray:
            one_row, some = cls(1, *widths), steps[:_PACKED_STEPS]
            wasted = [len(one_row._rows(step, 1)) - _least_rows(step, widths) for step in some]
            return np.resize(wasted, len(sums))

        def cost(layout: FixedLayout) -> float:
            rows, *widths = dataclasses.astuple(layout)
            needed = (sums / widths).max(1) + wasted_rows(rough(widths[0]), widths[1])
            # A step lasts as long as its busiest replica.
            rounds = np.ceil(needed / (rows * replicas) - 1e-9).mean()
            overhead = _MICRO_BATCH_COST * max_rows * sum(max_lengths)
            work = _work(rows, widths[0], widths[1], _tiled(widths[0]) / hidden_size)
            return float(rounds * (work + overhead))

        def layouts() -> Iterator[FixedLayout]:
            widest = narrowest * 3 // 2 if may_widen else narrowest
            for width in range(narrowest, widest + 1, 16 * math.ceil(narrowest / 512)):
                most = min(share * rough(width), len(steps[0]) * least, width)
                usual = {8 * math.ceil(most * part / 8) for part in (0.6, 0.7, 0.8, 1)}
                for rows, target_width in itertools.product(range(1, max_rows + 1), sorted(usual)):
                    yield cls(rows, width, max(target_width, least))
            yield cls(max_rows, narrowest, least)

        return min((each for each in layouts() if all(each._sizes() <= room)), key=cost)

    def deal(self, examples: Sequence[Example], replicas: int) -> list[list[MicroBatch]]:
        rows = self._rows(examples, self.rows * replicas)
        micro_batches = [
            to_arrays(rows[at : at + self.rows], self.rows, self.input_width, self.target_width)
            for at in range(0, len(rows), self.rows)
        ]
        return [micro_batches[replica::replicas] for replica in range(replicas)]

    def most_target_slots(self, max_target_len: int) -> int:
        return self.rows * self.target_width

    def pack(self, examples: Sequence[Example]) -> list[MicroBatch]:
        return self.deal(examples, 1)[0]

    def _sizes(self) -> np.ndarray:
        """What takes memory: the slots of each side, and the encoder's attention scores."""
        inputs = self.rows * self.input_width
        return np.array([inputs, self.rows * self.target_width, inputs * _tiled(self.input_width)])

    def _rows(self, examples: Sequence[Example], at_once: int) -> list[Row]:
        """Packs by first fit, or evenly if that saves every replica one micro-batch.

        First fit crowds short inputs into its last rows, whose targets then fill up first.
        """
        widths = self.input_width, self.target_width
        rows, _ = _fill(examples, *widths, len(examples))
        least = _least_rows(examples, widths)
        counts = range(at_once * math.ceil(least / at_once), len(rows), at_once)
        evenly = functools.cache(lambda count: _fill(examples, *widths, count, evenly=True))
        enough = bisect.bisect(counts, False, key=lambda count: not evenly(count)[1])
        return evenly(counts[enough])[0] if enough < len(counts) else rows


@dataclasses.dataclass(frozen=True)
class FittedLayout:
    """Groups by length and then packs, for one graph that takes any shape.

    A micro-batch is about as wide as its longest input, so short examples pay for narrow attention.
    Row counts and widths come from a short ladder, because oneDNN keeps 0.6 MB for each
    shape of matrix product that it has met.
    """

    slots: int  # On each side of a micro-batch, unless one example needs more.

    def pack(self, examples: Sequence[Example]) -> list[MicroBatch]:
        micro_batches = []
        for start in range(0, len(examples), _EXAMPLES_AT_ONCE):
            rest = examples[start : start + _EXAMPLES_AT_ONCE]
            while rest:
                rows, rest = min(self._options(rest), key=lambda option: self._cost(option[0]))
                micro_batches.append(to_arrays(rows, *_shape(rows)))
        return micro_batches

    def deal(self, examples: Sequence[Example], replicas: int) -> list[list[MicroBatch]]:
        # Dealt in order of length, so that each replica gets about the same work.
        ordered = sorted(examples, key=_lengths, reverse=True) if replicas > 1 else examples
        return [self.pack(ordered[replica::replicas]) for replica in range(replicas)]

    def most_target_slots(self, max_target_len: int) -> int:
        return max(self.slots, bucket_size(max_target_len, _LEAST_TARGET_WIDTH))

    def _options(self, examples: Sequence[Example]) -> Iterator[tuple[list[Row], list[Example]]]:
        """Yields ways to fill the next micro-batch, each with the examples that it leaves."""
        longest_input, longest_target = np.max([_lengths(e) for e in examples], axis=0)
        narrowest = bucket_size(longest_input, _LEAST_INPUT_WIDTH)
        for width in (narrowest, bucket_size(narrowest + 1, _LEAST_INPUT_WIDTH)):
            target_width = max(width, bucket_size(longest_target, _LEAST_TARGET_WIDTH))
            most_rows = max(self.slots // target_width, 1)
            rows, left_over = _fill(examples, width, target_width, most_rows)
            yield from (
                (rows[:count], [*itertools.chain(*rows[count:]), *left_over])
                for count in range(1, len(rows) + 1)
                if count == bucket_size(count, 1)
            )

    def _cost(self, rows: list[Row]) -> float:
        """Estimates the work for each real token."""
        real = sum(sum(_lengths(example)) for row in rows for example in row)
        shape = _shape(rows)
        return (
            _work(*shape, shape[1] / _SMALL_HIDDEN_SIZE) + _MICRO_BATCH_COST * self.slots
        ) / real


def sample_steps(examples: Iterator[Example], size: int) -> list[list[Example]]:
    """Reads as many steps as `FixedLayout.for_steps` needs."""
    count = min(max(_SAMPLE_EXAMPLES // size, 1), _SAMPLE_STEPS)
    return [list(itertools.islice(examples, size)) for _ in range(count)]


def to_arrays(rows: Sequence[Row], count: int, input_width: int, target_width: int) -> MicroBatch:
    """Writes rows into arrays of the given shape, numbering the examples from 1."""
    batch = MicroBatch(*(np.zeros((3, count, w), np.int32) for w in (input_width, target_width)))
    for side, (ids, segments, positions) in enumerate(batch):
        segment = 0
        for number, row in enumerate(rows):
            end = 0
            for example in row:
                start, end, segment = end, end + len(example[side]), segment + 1
                ids[number, start:end] = example[side]
                segments[number, start:end] = segment
                positions[number, start:end] = np.arange(end - start)
    return batch


def _fill(
    examples: Sequence[Example],
    input_width: int,
    target_width: int,
    max_rows: int,
    evenly: bool = False,
) -> tuple[list[Row], list[Example]]:
    """Packs the longest first, each into the first row with room or, `evenly`, the emptiest.

    That is the dot-product heuristic: a row's room on each side counts as the example needs it.
    Returns the rows used and the examples left over.
    """
    rows: list[Row] = [[] for _ in range(max_rows)]
    input_room, target_room = np.full(max_rows, input_width), np.full(max_rows, target_width)
    left_over = []

    def size(example: Example) -> float:
        return len(example.inputs) / input_width + len(example.targets) / target_width

    for example in sorted(examples, key=size if evenly else _lengths, reverse=True):
        inputs, targets = _lengths(example)
        fits = (input_room >= inputs) & (target_room >= targets)
        chosen = fits.argmax()
        if evenly:
            room = input_room * (inputs / input_width**2) + target_room * (
                targets / target_width**2
            )
            chosen = (fits * room).argmax()
        if fits[chosen]:
            rows[chosen].append(example)
            input_room[chosen] -= inputs
            target_room[chosen] -= targets
        else:
            left_over.append(example)
    return [row for row in rows if row], left_over


def _least_rows(examples: Sequence[Example], widths: Sequence[int]) -> float:
    return float(max(np.sum([_lengths(example) for example in examples], axis=0) / widths))


def _tiled(width: int) -> int:
    """A TPU stores a row of attention scores in tiles of 128."""
    return 128 * math.ceil(width / 128)


def _work(rows: int, input_width: int, target_width: int, keys_a_feature: float) -> float:
    """Estimates a micro-batch's time, in what the dense layers take for one input slot."""
    attention = keys_a_feature / _ATTENTION_DOUBLES_AT
    return rows * (input_width * (1 + attention) + _TARGET_COST * target_width)


def _shape(rows: Sequence[Row]) -> tuple[int, int, int]:
    inputs, targets = (max(sum(len(e[side]) for e in row) for row in rows) for side in (0, 1))
    return (
        len(rows),
        bucket_size(inputs, _LEAST_INPUT_WIDTH),
        bucket_size(targets, _LEAST_TARGET_WIDTH),
    )


def bucket_size(length: int, least: int) -> int:
    """Rounds up to a power of two or one and a half times one, and long inputs more finely."""
    power = max(1 << (int(length) - 1).bit_length(), least)
    if power > _LONGEST_COARSE_WIDTH:
        step = power // 32
        return step * math.ceil(length / step)
    return power * 3 // 4 if least < power and length <= power * 3 // 4 else power


def _lengths(example: Example) -> tuple[int, int]:
    return len(example.inputs), len(example.targets)

"""Lays a step's examples out in micro-batches with little padding.

Every example is placed exactly once: when they do not fit, there is one more micro-batch.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol, Self

import numpy as np

from pegasus.text.examples import Example

Row = list[Example]

# Widths are multiples of these, which bounds the kernels that a CPU generates and keeps.
_INPUT_GRAIN = 32
_TARGET_GRAIN = 8
# Rows differ in their share of target tokens, so the target side needs more than the mean.
_TARGET_SLACK = 1.5
# What one more micro-batch costs, in rows, for adding its gradients to the rest.
_MICRO_BATCH_COST = 0.5


class MicroBatch(NamedTuple):
    """Each side is int32 [3, rows, width]: the ids, segments and positions of `Rows`."""

    inputs: np.ndarray
    targets: np.ndarray


class Layout(Protocol):
    def pack(self, examples: Sequence[Example]) -> list[MicroBatch]: ...


@dataclasses.dataclass(frozen=True)
class FixedLayout:
    """One shape for every micro-batch, for compilers that build a program for each shape."""

    rows: int
    input_width: int
    target_width: int

    @classmethod
    def for_steps(
        cls, steps: Sequence[Sequence[Example]], max_lengths: tuple[int, int], max_rows: int
    ) -> Self:
        """Chooses the shape that wastes least on a sample of steps."""
        input_width, max_target_len = max_lengths
        inputs, targets = np.sum([_lengths(e) for step in steps for e in step], axis=0)
        usual_targets = min(
            _TARGET_SLACK * input_width * targets / inputs, len(steps[0]) * max_target_len
        )
        target_width = max(max_target_len, _round_up(usual_targets, _TARGET_GRAIN))
        needed = [len(_fill(step, input_width, target_width, len(step))[0]) for step in steps]

        def cost(rows: int) -> float:
            return sum(math.ceil(count / rows) for count in needed) * (rows + _MICRO_BATCH_COST)

        return cls(min(range(1, max_rows + 1), key=cost), input_width, target_width)

    def pack(self, examples: Sequence[Example]) -> list[MicroBatch]:
        rows, _ = _fill(examples, self.input_width, self.target_width, len(examples))
        return [
            to_arrays(rows[at : at + self.rows], self.rows, self.input_width, self.target_width)
            for at in range(0, len(rows), self.rows)
        ]


@dataclasses.dataclass(frozen=True)
class FittedLayout:
    """Groups by length and then packs, for kernels that take any shape.

    A micro-batch is about as wide as its longest input, so short examples pay for narrow attention.
    """

    slots: int  # On each side of a micro-batch, unless one example needs more.

    def pack(self, examples: Sequence[Example]) -> list[MicroBatch]:
        micro_batches = []
        while examples:
            rows, examples = self._first_rows(examples)
            micro_batches.append(to_arrays(rows, *_tight_shape(rows)))
        return micro_batches

    def _first_rows(self, examples: Sequence[Example]) -> tuple[list[Row], list[Example]]:
        longest_input, longest_target = np.max([_lengths(e) for e in examples], axis=0)
        narrowest = _round_up(longest_input, _INPUT_GRAIN)
        options = []
        # A little more width often lets the rows come out full.
        for width in range(narrowest, narrowest + 4 * _INPUT_GRAIN, _INPUT_GRAIN):
            target_width = max(width, longest_target)
            max_rows = max(self.slots // target_width, 1)
            options.append(_fill(examples, width, target_width, max_rows))
        return min(options, key=lambda option: self._cost_of_a_token(option[0]))

    def _cost_of_a_token(self, rows: list[Row]) -> float:
        count, input_width, target_width = _tight_shape(rows)
        real = sum(sum(_lengths(example)) for row in rows for example in row)
        # Attention grows with the width, and each micro-batch has a price of its own.
        cost = count * (input_width + target_width) * (1 + input_width / 1024)
        return (cost + self.slots / 8) / real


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
    examples: Sequence[Example], input_width: int, target_width: int, max_rows: int
) -> tuple[list[Row], list[Example]]:
    """First fit, longest input first. Returns the rows used and the examples left over."""
    rows: list[Row] = [[] for _ in range(max_rows)]
    input_room, target_room = np.full(max_rows, input_width), np.full(max_rows, target_width)
    left_over = []
    for example in sorted(examples, key=_lengths, reverse=True):
        inputs, targets = _lengths(example)
        fits = (input_room >= inputs) & (target_room >= targets)
        first = fits.argmax()
        if fits[first]:
            rows[first].append(example)
            input_room[first] -= inputs
            target_room[first] -= targets
        else:
            left_over.append(example)
    return [row for row in rows if row], left_over


def _tight_shape(rows: Sequence[Row]) -> tuple[int, int, int]:
    inputs, targets = (max(sum(len(e[side]) for e in row) for row in rows) for side in (0, 1))
    return len(rows), _round_up(inputs, _INPUT_GRAIN), _round_up(targets, _TARGET_GRAIN)


def _lengths(example: Example) -> tuple[int, int]:
    return len(example.inputs), len(example.targets)


def _round_up(value: float, grain: int) -> int:
    return math.ceil(value / grain) * grain

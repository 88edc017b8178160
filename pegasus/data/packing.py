"""Lays a step's examples out in micro-batches with little padding.

Every example is placed exactly once: when they do not fit, there is one more micro-batch.
"""

import bisect
import dataclasses
import functools
import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol, Self

import numpy as np


class Example(NamedTuple):
    """int32 ids without padding. Neither side is ever empty."""

    inputs: np.ndarray
    targets: np.ndarray


class SeveralTargets(Example):
    """An input with several targets, which lie end to end in `targets`."""

    # int32 [3, slots]: each slot's position in its target, and that target's two `Marks`.
    planes: np.ndarray

    @classmethod
    def of(
        cls,
        inputs: np.ndarray,
        targets: Sequence[np.ndarray],
        ranks: Iterable[int],
        start_log_probs: Sequence[float] = (),
    ) -> Self:
        example, lengths = cls(inputs, np.concatenate(targets)), list(map(len, targets))
        units = np.round(np.array(start_log_probs or [0] * len(targets)) / LOG_PROB_UNIT)
        marks = np.repeat([list(ranks), np.maximum(units, -(2**31))], lengths, axis=1)
        positions = np.concatenate([np.arange(length) for length in lengths])
        example.planes = np.array([positions, *marks], np.int32)
        return example


LOG_PROB_UNIT = 2**-16  # A micro-batch holds only whole numbers.
Row = list[Example]
LEAST_CPU_SLOTS = 512

# Fitting takes quadratic time, and more examples to choose from gain little.
_EXAMPLES_AT_ONCE = 64
_SAMPLE_STEPS = 32
_SAMPLE_EXAMPLES = 4096
_PACKED_STEPS, _DRAWN_STEPS = 8, 512
_LEAST_INPUT_WIDTH = 64
_LEAST_TARGET_WIDTH = 16
_LONGEST_FINE_WIDTH = 768
_WIDTHS_TRIED = 3
_ROWS_TRIED = 8
# Slots for each token, among the examples that a micro-batch leaves to the next.
_USUAL_INPUT_SLOTS, _USUAL_TARGET_SLOTS = 1.15, 1.5
# A micro-batch that runs alone still uses some of the other core.
_COST_OF_WORKING_ALONE = 0.3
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
_LEAST_SAVING = 0.03  # Of a run's rows, for which another program is worth compiling.


class MicroBatch(NamedTuple):
    """Each side is int32 [3, rows, width]: the ids, segments and positions of `Rows`.

    With `SeveralTargets`, the targets have the two planes of `Marks` too.
    """

    inputs: np.ndarray
    targets: np.ndarray


class Layout(Hashable, Protocol):
    @property
    def examples_a_row(self) -> int:
        """The most that a row holds, or 0 if there is no limit."""

    def pack(self, examples: Sequence[Example]) -> list[MicroBatch]: ...

    def deal(self, examples: Sequence[Example], replicas: int) -> list[list[MicroBatch]]:
        """Returns each replica's micro-batches."""

    def most_target_slots(self, max_target_len: int) -> int:
        """Returns the most target slots that one micro-batch can have."""


@dataclasses.dataclass(frozen=True)
class FixedLayout:
    """One shape or a few, for compilers that build a program for each shape."""

    rows: int
    input_width: int
    target_width: int
    examples_a_row: int = 0  # Above 0, the most that a row holds, which a fused kernel must know.
    overflow_share: float = 0.0  # Of the steps, those that give a replica several micro-batches.
    # Ascending. A step that fits in one micro-batch a replica has the first that is enough.
    fewer_rows: tuple[int, ...] = ()

    @classmethod
    def for_steps(
        cls,
        steps: Sequence[Sequence[Example]],
        max_lengths: tuple[int, int],
        max_rows: int,
        replicas: int = 1,
        hidden_size: int = _SMALL_HIDDEN_SIZE,
        fused: bool = False,
        most_shapes: int = 1,
    ) -> "FixedLayout":
        """Chooses the shape that is likely to be fastest, given a sample of steps.

        It has no more slots or attention scores than `max_rows` padded examples, so it fits where
        they do. Wider rows hold more targets each, and so leave fewer target slots empty. A
        `fused` attention kernel is at its best on the round widths that people choose.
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
        def wasted_rows(widths: tuple[int, int]) -> np.ndarray:
            one_row, some = cls(1, *widths), steps[:_PACKED_STEPS]
            wasted = [len(one_row._rows(step, 1)) - _least_rows(step, widths) for step in some]
            return np.resize(wasted, len(sums))

        def rows_a_replica(layout: FixedLayout) -> np.ndarray:
            widths = layout.input_width, layout.target_width
            needed = (sums / widths).max(1) + wasted_rows((rough(widths[0]), widths[1]))
            return np.asarray(np.ceil(np.minimum(needed, len(steps[0])) / replicas - 1e-9))

        def rounds(layout: FixedLayout) -> np.ndarray:
            """Counts the micro-batches of the busiest replica, for whom each step waits."""
            return np.asarray(np.ceil(rows_a_replica(layout) / layout.rows))

        def cost(layout: FixedLayout) -> float:
            rows, input_width, target_width, *_ = dataclasses.astuple(layout)
            overhead = _MICRO_BATCH_COST * max_rows * sum(max_lengths)
            work = _work(rows, input_width, target_width, _tiled(input_width) / hidden_size)
            return float(rounds(layout).mean() * (work + overhead))

        def layouts() -> Iterator[FixedLayout]:
            widest = narrowest if fused else narrowest * 3 // 2
            for width in range(narrowest, widest + 1, 16 * math.ceil(narrowest / 512)):
                most = min(share * rough(width), len(steps[0]) * least, width)
                usual = {8 * math.ceil(most * part / 8) for part in (0.6, 0.7, 0.8, 1)}
                for rows, target_width in itertools.product(range(1, max_rows + 1), sorted(usual)):
                    yield cls(rows, width, max(target_width, least))
            yield cls(max_rows, narrowest, least)

        best = min((each for each in layouts() if all(each._sizes() <= room)), key=cost)
        fewer = _fewer_rows(rows_a_replica(best), best.rows, most_shapes - 1)
        best = dataclasses.replace(best, fewer_rows=fewer)
        rows = (row for step in steps for row in best._fewest_rows(step, replicas)[0])
        return dataclasses.replace(
            best,
            examples_a_row=max(map(len, rows)) if fused else 0,
            overflow_share=float((rounds(best) > 1).mean()),
        )

    def deal(self, examples: Sequence[Example], replicas: int) -> list[list[MicroBatch]]:
        rows, count = self._fewest_rows(examples, replicas)
        micro_batches = [
            to_arrays(rows[at : at + count], count, self.input_width, self.target_width)
            for at in range(0, len(rows), count)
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

    def _fewest_rows(self, examples: Sequence[Example], replicas: int) -> tuple[list[Row], int]:
        """Returns a step's rows, and how many of them go into a micro-batch."""
        for count in self.fewer_rows:
            if len(rows := self._rows(examples, count * replicas)) <= count * replicas:
                return rows, count
        return self._rows(examples, self.rows * replicas), self.rows

    def _rows(self, examples: Sequence[Example], at_once: int) -> list[Row]:
        """Packs by first fit, or evenly if that saves every replica one micro-batch.

        First fit crowds short inputs into its last rows, whose targets then fill up first.
        """
        widths = self.input_width, self.target_width
        most = self.examples_a_row or len(examples)
        rows, _ = _first_fit(examples, *widths, len(examples), most)
        least = _least_rows(examples, widths)
        counts = range(at_once * math.ceil(least / at_once), len(rows), at_once)

        @functools.cache
        def spread(count: int) -> list[Row] | None:
            even = _spread(examples, widths, count)
            return even if even and max(map(len, even)) <= most else None

        enough = bisect.bisect(counts, False, key=lambda count: bool(spread(count)))
        return (enough < len(counts) and spread(counts[enough])) or rows


@dataclasses.dataclass(frozen=True)
class FittedLayout:
    """Groups by length and then packs, for one graph that takes any shape.

    A micro-batch is about as wide as its longest input, so short examples pay for narrow attention.
    Widths come from a short ladder, because oneDNN keeps 0.6 MB for each shape of matrix product
    that it has met.
    """

    slots: int  # On each side of a micro-batch, unless one example needs more.
    hidden_size: int = _SMALL_HIDDEN_SIZE
    in_pairs: bool = False  # Two micro-batches run at a time, and should end together.
    examples_a_row = 0

    def pack(self, examples: Sequence[Example]) -> list[MicroBatch]:
        micro_batches, lead = [], 0.0
        for start in range(0, len(examples), _EXAMPLES_AT_ONCE):
            rest = examples[start : start + _EXAMPLES_AT_ONCE]
            while rest:
                rows, rest = min(self._options(rest), key=functools.partial(self._cost, lead))
                micro_batches.append(to_arrays(rows, *_shape(rows)))
                lead = abs(lead - self._work(*_shape(rows)))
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
        width = _input_width(longest_input)
        for _ in range(_WIDTHS_TRIED):
            target_width = max(width, bucket_size(longest_target, _LEAST_TARGET_WIDTH))
            most_rows = max(self.slots // bucket_size(target_width, _LEAST_TARGET_WIDTH), 1)
            rows, left_over = _first_fit(examples, width, target_width, most_rows)
            for count in range(1, len(rows) + 1):
                yield rows[:count], [*itertools.chain(*rows[count:]), *left_over]
            if (width := _input_width(width + 1)) > self.slots:
                break

    def _cost(self, lead: float, option: tuple[list[Row], list[Example]]) -> float:
        """Estimates the work of an option, with that of the examples that it leaves.

        One of a pair of cores already has `lead` more work than the other.
        """
        rows, rest = option
        now, later, count = self._work(*_shape(rows)), 0.0, 0
        if rest:
            inputs, targets = zip(*map(_lengths, rest), strict=True)
            width, slots = _input_width(max(inputs)), _USUAL_INPUT_SLOTS * sum(inputs)
            more_rows = slots / width
            later = self._work(more_rows, width, _USUAL_TARGET_SLOTS * sum(targets) / more_rows)
            count = math.ceil(slots / self.slots)
        alone = abs(abs(lead - now) - later) if self.in_pairs and count < 2 else 0.0
        return now + later + _MICRO_BATCH_COST * self.slots * count + _COST_OF_WORKING_ALONE * alone

    def _work(self, rows: float, input_width: int, target_width: float) -> float:
        return _work(rows, input_width, target_width, input_width / self.hidden_size)


def cpu_slots(hidden_size: int, depth: int = 0) -> int:
    """Larger micro-batches make a CPU no faster, and a wide or deep model's take much memory."""
    return LEAST_CPU_SLOTS if depth > 24 else 1536 if hidden_size <= 512 else 1024


def sample_steps(examples: Iterator[Example], size: int) -> list[list[Example]]:
    """Reads as many steps as `FixedLayout.for_steps` needs."""
    count = min(max(_SAMPLE_EXAMPLES // size, 1), _SAMPLE_STEPS)
    return [list(itertools.islice(examples, size)) for _ in range(count)]


def to_arrays(rows: Sequence[Row], count: int, input_width: int, target_width: int) -> MicroBatch:
    """Writes rows into arrays of the given shape, numbering the examples from 1."""
    planes = target_planes(any(isinstance(each, SeveralTargets) for row in rows for each in row))
    shapes = (3, count, input_width), (planes, count, target_width)
    batch = MicroBatch(*(np.zeros(shape, np.int32) for shape in shapes))
    for side, (ids, segments, positions, *_) in enumerate(batch):
        segment = 0
        for number, row in enumerate(rows):
            end = 0
            for example in row:
                start, end, segment = end, end + len(example[side]), segment + 1
                ids[number, start:end] = example[side]
                segments[number, start:end] = segment
                positions[number, start:end] = np.arange(end - start)
                if side and isinstance(example, SeveralTargets):
                    batch.targets[2:, number, start:end] = example.planes
    return batch


def target_planes(several_targets: bool) -> int:
    return 5 if several_targets else 3


def _fewer_rows(needed: np.ndarray, rows: int, most: int) -> tuple[int, ...]:
    """Chooses up to `most` counts below `rows`, given the rows that sampled steps have needed."""

    def cost(counts: tuple[int, ...]) -> float:
        run = usual = rows * np.ceil(needed / rows)
        for count in reversed(counts):
            run = np.where(needed <= count, count, run)
        return float(run.sum() / usual.sum() + _LEAST_SAVING * len(counts))

    usable = sorted({int(count) for count in needed if count < rows})
    choices = (each for size in range(most + 1) for each in itertools.combinations(usable, size))
    return min(choices, key=cost)


def _first_fit(
    examples: Sequence[Example],
    input_width: int,
    target_width: int,
    max_rows: int,
    examples_a_row: int = 0,
) -> tuple[list[Row], list[Example]]:
    """Packs the longest first, each into the first row with room. Also returns what is left."""
    rows: list[Row] = [[] for _ in range(max_rows)]
    input_room, target_room = np.full(max_rows, input_width), np.full(max_rows, target_width)
    left_over = []
    for example in sorted(examples, key=_lengths, reverse=True):
        inputs, targets = _lengths(example)
        fits = (input_room >= inputs) & (target_room >= targets)
        if fits[chosen := fits.argmax()]:
            rows[chosen].append(example)
            input_room[chosen] -= inputs
            target_room[chosen] -= targets
            if len(rows[chosen]) == examples_a_row:
                input_room[chosen] = 0
        else:
            left_over.append(example)
    return [row for row in rows if row], left_over


def _spread(examples: Sequence[Example], widths: Sequence[int], count: int) -> list[Row] | None:
    """Packs into `count` rows if it can, the largest first and each into the emptiest row.

    That is the dot-product heuristic: a row's room on each side counts as the example needs it.
    It leaves a little room in every row, which swaps gather into one for an example that is stuck.
    """
    lengths_Nx2 = np.array([_lengths(example) for example in examples])
    room_Rx2, scale = np.tile(widths, (count, 1)), 1 / np.array(widths)
    row_of = np.full(len(examples), -1)

    def swap_for(need: np.ndarray, row: int) -> bool:
        """Makes the swap that brings `row` nearest to having room, unless none helps."""
        own, others = np.flatnonzero(row_of == row), np.flatnonzero((row_of != row) & (row_of >= 0))
        gains_AxBx2 = lengths_Nx2[own, None] - lengths_Nx2[others]
        fits = (gains_AxBx2 <= room_Rx2[row_of[others]]) & (-gains_AxBx2 <= room_Rx2[row])
        lack = np.maximum(need - room_Rx2[row], 0) @ scale
        lacks_AxB = np.maximum(need - room_Rx2[row] - gains_AxBx2, 0) @ scale
        lacks_AxB[~fits.all(2)] = lack
        if lacks_AxB.min(initial=lack) > lack - 1e-9:
            return False
        a, b = np.unravel_index(lacks_AxB.argmin(), lacks_AxB.shape)
        room_Rx2[row] += gains_AxBx2[a, b]
        room_Rx2[other := row_of[others[b]]] -= gains_AxBx2[a, b]
        row_of[own[a]], row_of[others[b]] = other, row
        return True

    for number in np.argsort(-lengths_Nx2 @ scale, kind="stable"):
        need = lengths_Nx2[number]
        fits = (room_Rx2[:, 0] >= need[0]) & (room_Rx2[:, 1] >= need[1])
        row = (fits * (room_Rx2 @ (need * scale**2))).argmax()
        if not fits[row]:
            lacks = np.maximum(need - room_Rx2, 0) @ scale
            for row in np.argsort(lacks, kind="stable")[:_ROWS_TRIED]:
                while swap_for(need, row):
                    pass
                if (need <= room_Rx2[row]).all():
                    break
            else:
                return None
        room_Rx2[row] -= need
        row_of[number] = row
    rows: list[Row] = [[] for _ in range(count)]
    for example, row in zip(examples, row_of, strict=True):
        rows[row].append(example)
    return [row for row in rows if row]


def _least_rows(examples: Sequence[Example], widths: Sequence[int]) -> float:
    return float(max(np.sum([_lengths(example) for example in examples], axis=0) / widths))


def _tiled(width: int) -> int:
    """A TPU stores a row of attention scores in tiles of 128."""
    return 128 * math.ceil(width / 128)


def _work(rows: float, input_width: int, target_width: float, keys_a_feature: float) -> float:
    """Estimates a micro-batch's time, in what the dense layers take for one input slot."""
    attention = keys_a_feature / _ATTENTION_DOUBLES_AT
    return rows * (input_width * (1 + attention) + _TARGET_COST * target_width)


def _shape(rows: Sequence[Row]) -> tuple[int, int, int]:
    inputs, targets = (max(sum(len(e[side]) for e in row) for row in rows) for side in (0, 1))
    return len(rows), _input_width(inputs), bucket_size(targets, _LEAST_TARGET_WIDTH)


def _input_width(length: int) -> int:
    if length > _LONGEST_FINE_WIDTH:
        return bucket_size(length, _LEAST_INPUT_WIDTH)
    return _LEAST_INPUT_WIDTH * math.ceil(length / _LEAST_INPUT_WIDTH)


def bucket_size(length: int, least: int) -> int:
    """Rounds up to a power of two or one and a half times one, and long inputs more finely."""
    power = max(1 << (int(length) - 1).bit_length(), least)
    if power > _LONGEST_COARSE_WIDTH:
        step = power // 32
        return step * math.ceil(length / step)
    return power * 3 // 4 if least < power and length <= power * 3 // 4 else power


def _lengths(example: Example) -> tuple[int, int]:
    return len(example.inputs), len(example.targets)

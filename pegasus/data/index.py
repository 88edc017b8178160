"""One pass over a file, which finds a bad record before training and not hours into it."""

import dataclasses
import zlib
from collections.abc import Callable, Iterable, Iterator

from pegasus.data.records import BadFile, BadRecord, Row, TextPair
from pegasus.data.selection import Fate, Selection
from pegasus.errors import UserError

BLOCK_EXAMPLES = 128
_HELD_OUT_BLOCK = 16  # They lie far apart, and an evaluation takes only some.
_BLOCK_CHARACTERS = 4 * 2**20
_MOST_SHOWN = 3


@dataclasses.dataclass
class Blocks:
    """The lists of bounds end with the end of the last block."""

    offsets: list[int]
    starts: list[int] = dataclasses.field(default_factory=lambda: [0])  # Numbers of examples.
    checksums: list[int] = dataclasses.field(default_factory=list)  # Of the texts.

    @property
    def examples(self) -> int:
        return self.starts[-1]


@dataclasses.dataclass
class Skipped:
    empty: int = 0
    bad: int = 0
    reasons: list[str] = dataclasses.field(default_factory=list)  # Of the first few bad ones.


@dataclasses.dataclass
class Index:
    kept: Blocks
    held_out: Blocks  # Its offsets count entries of `spans`.
    spans: list[int]  # The start and the end of each held-out record.
    skipped: Skipped
    fields: list[str] = dataclasses.field(default_factory=list)


def well_formed(
    name: str, rows: Iterable[Row], most_bad: int | None, skipped: Skipped
) -> Iterator[TextPair | None]:
    """Yields None for a bad record that is allowed. With no `most_bad`, none can be."""
    for unit, number, content in rows:
        if not isinstance(content, BadRecord):
            yield content
            continue
        reason = f"{name}, {unit} {number}: {content}"
        if isinstance(content, BadFile) or most_bad is None:
            raise UserError(reason)
        if skipped.bad >= most_bad:
            raise UserError(f"{reason} {over_the_limit(most_bad)}")
        skipped.bad += 1
        skipped.reasons = [*skipped.reasons, reason][:_MOST_SHOWN]
        yield None


def over_the_limit(most_bad: int) -> str:
    return "To skip such records, " + (
        "raise max_bad_records." if most_bad else "set max_bad_records."
    )


def build(
    pairs: Iterable[TextPair | None],
    tell: Callable[[], int],
    selection: Selection,
    skipped: Skipped,
    even_blocks: bool = False,
) -> Index:
    """`tell` gives the offset after the last pair. Blocks that are not even end early if large."""
    start, spans = tell(), list[int]()
    kept, held_out = _Cutter(start, BLOCK_EXAMPLES, even_blocks), _Cutter(0, _HELD_OUT_BLOCK, False)
    for pair in pairs:
        end, fate = tell(), pair and selection.fate(pair)
        if pair and fate is Fate.KEPT:
            kept.add(pair, end)
        elif pair and fate is Fate.HELD_OUT:
            spans += start, end
            held_out.add(pair, len(spans))
        skipped.empty += fate is Fate.EMPTY
        start = end
    return Index(kept.blocks, held_out.blocks, spans, skipped)


def checksum(so_far: int, pair: TextPair) -> int:
    return zlib.crc32(f"{pair.inputs}\0{pair.targets}\0".encode(), so_far)


class _Cutter:
    def __init__(self, offset: int, size: int, even_blocks: bool) -> None:
        self.blocks, self._size, self._even_blocks = Blocks([offset]), size, even_blocks
        self._examples_left = self._characters_left = 0

    def add(self, pair: TextPair, end: int) -> None:
        blocks = self.blocks
        if not self._examples_left or (self._characters_left <= 0 and not self._even_blocks):
            self._examples_left, self._characters_left = self._size, _BLOCK_CHARACTERS
            blocks.offsets.append(end)
            blocks.starts.append(blocks.examples)
            blocks.checksums.append(0)
        self._examples_left -= 1
        self._characters_left -= len(pair.inputs) + len(pair.targets)
        blocks.offsets[-1] = end
        blocks.starts[-1] += 1
        blocks.checksums[-1] = checksum(blocks.checksums[-1], pair)

"""One pass over a file builds its `Index`, which says where its blocks of examples are.

That pass also finds a bad record before training starts, and decides which rows are held out.
"""

import dataclasses
import enum
import hashlib
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from pegasus.data.formats import BadFile, BadRecord, Document, Row, TextPair
from pegasus.errors import UserError

# Inputs that agree this far are the same to a model, which cuts them.
_KEY_CHARACTERS = 4096


class RowUse(enum.Enum):
    KEPT = enum.auto()
    EMPTY = enum.auto()
    HELD_OUT = enum.auto()


@dataclasses.dataclass(frozen=True)
class RowFilter:
    skips_empty: bool = False
    held_out_share: float = 0.0

    def use_of(self, pair: TextPair) -> RowUse:
        texts = pair[:1] if isinstance(pair, Document) else pair
        if self.skips_empty and not all(text and not text.isspace() for text in texts):
            return RowUse.EMPTY
        deciding = getattr(pair, "group", "") or pair.inputs
        if self.held_out_share and content_key(deciding) < self.held_out_share * 2**64:
            return RowUse.HELD_OUT
        return RowUse.KEPT


def content_key(text: str) -> int:
    """Returns 64 bits that ignore case and spacing. Stored runs depend on them for their split."""
    plain = " ".join(text[: 4 * _KEY_CHARACTERS].casefold().split())[:_KEY_CHARACTERS]
    return int.from_bytes(hashlib.blake2b(plain.encode(), digest_size=8).digest())


BLOCK_EXAMPLES = 128
_HELD_OUT_BLOCK = 16  # Held-out rows lie far apart, and an evaluation reads only some.
_BLOCK_CHARACTERS = 4 * 2**20
_MOST_SHOWN = 3


@dataclasses.dataclass
class BlockTable:
    """Where a file's blocks are. `offsets` and `starts` have one more entry, for the end."""

    offsets: list[int]
    starts: list[int] = dataclasses.field(default_factory=lambda: [0])  # Numbers of examples.
    checksums: list[int] = dataclasses.field(default_factory=list)  # Of each block's texts.

    @property
    def examples(self) -> int:
        return self.starts[-1]


@dataclasses.dataclass
class Skipped:
    empty: int = 0
    bad: int = 0
    reasons: list[str] = dataclasses.field(default_factory=list)  # For the first few bad ones.


@dataclasses.dataclass
class Index:
    kept: BlockTable
    held_out: BlockTable  # Its offsets are positions in `spans`.
    spans: list[int]  # The start and the end of each held-out record.
    skipped: Skipped
    lists_of_targets: int = 0  # The number of rows whose target is a list of several texts.
    selection: list[Any] = dataclasses.field(default_factory=list)

    @classmethod
    def from_json(cls, entry: dict[str, Any]) -> "Index":
        kinds = {"kept": BlockTable, "held_out": BlockTable, "skipped": Skipped}
        return cls(**entry | {name: kind(**entry[name]) for name, kind in kinds.items()})

    @property
    def extent(self) -> range:
        """The offsets of the bytes that hold its examples, kept or held out."""
        return range(self.kept.offsets[0], max(self.kept.offsets[-1:] + self.spans[-1:]))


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


def build_index(
    pairs: Iterable[TextPair | None],
    tell: Callable[[], int],
    row_filter: RowFilter,
    skipped: Skipped,
    even_blocks: bool = False,
) -> Index:
    """Cuts a file's pairs into blocks. `tell` returns the offset after the latest pair.

    Unless `even_blocks` is set, a block of long documents ends early.
    """
    start, spans, lists = tell(), list[int](), 0
    kept, held_out = (
        _BlockBuilder(start, BLOCK_EXAMPLES, even_blocks),
        _BlockBuilder(0, _HELD_OUT_BLOCK, False),
    )
    for pair in pairs:
        end, use = tell(), pair and row_filter.use_of(pair)
        if pair and use is RowUse.KEPT:
            kept.add(pair, end)
        elif pair and use is RowUse.HELD_OUT:
            spans += start, end
            held_out.add(pair, len(spans))
        skipped.empty += use is RowUse.EMPTY
        lists += getattr(pair, "has_several_targets", False)
        start = end
    return Index(kept.blocks, held_out.blocks, spans, skipped, lists)


def checksum(so_far: int, pair: TextPair) -> int:
    return zlib.crc32(f"{pair.inputs}\0{pair.targets}\0".encode(), so_far)


class _BlockBuilder:
    def __init__(self, offset: int, size: int, even_blocks: bool) -> None:
        self.blocks, self._size, self._even_blocks = BlockTable([offset]), size, even_blocks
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

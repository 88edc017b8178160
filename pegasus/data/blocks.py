"""A source is a list of files, each cut into blocks that can be read in any order."""

import bisect
import dataclasses
import functools
import hashlib
import io
import itertools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from pegasus.data import index
from pegasus.data.index import BLOCK_EXAMPLES, Blocks, Index
from pegasus.data.records import Format, TextPair, rows_of
from pegasus.data.selection import Fate, Selection
from pegasus.errors import UserError


@dataclasses.dataclass(eq=False)
class DataFile:
    name: str
    format: Format
    selection: Selection
    read_spans: Callable[[Sequence[int]], bytes]  # Takes start, end, start, end and so on.
    make_index: Callable[[], Index]
    identity: str = ""  # If its index may be cached: changes whenever the file does.
    stamp: str = ""  # If it is indexed late, in even blocks: stands for its content.

    def __post_init__(self) -> None:
        self._index: Index | None = None
        self._lock = threading.Lock()

    @property
    def index(self) -> Index:
        """Made on first use, by whichever thread gets there first."""
        with self._lock:
            self._index = self._index or self.make_index()
            return self._index

    def block_at(self, example: int) -> tuple[int, range]:
        """Returns the number of the block that holds an example, and the examples that it holds."""
        if self.stamp:
            number = example // BLOCK_EXAMPLES
            return number, range(number * BLOCK_EXAMPLES, (number + 1) * BLOCK_EXAMPLES)
        starts = self.index.kept.starts
        number = bisect.bisect_right(starts, example) - 1
        return number, range(*starts[number : number + 2])

    def whole(self) -> "Part":
        return Part(self, range(self.index.kept.examples))

    def held_out(self) -> "DataFile":
        """Returns those records, as if they were a file of their own."""
        spans = self.index.spans

        def gather(bounds: Sequence[int]) -> bytes:
            return self.read_spans(spans[slice(*bounds)])

        own = Index(self.index.held_out, Blocks([0]), [], index.Skipped())
        return DataFile(self.name, self.format, Selection(), gather, lambda: own)


@dataclasses.dataclass(frozen=True)
class RawBlock:
    """A block's bytes, with all that another process needs to parse them."""

    file_name: str
    format: Format
    selection: Selection
    data: bytes
    checksum: int
    wanted: range
    first_number: int  # In the file.

    def texts(self) -> list[TextPair]:
        contents = (row.content for row in rows_of(io.BytesIO(self.data), self.format))
        pairs = [
            pair
            for pair in contents
            if isinstance(pair, TextPair) and self.selection.fate(pair) is Fate.KEPT
        ]
        if not pairs or functools.reduce(index.checksum, pairs, 0) != self.checksum:
            raise UserError(
                f"{self.file_name} changed while it was being read. Put it back, or start again "
                "to go on with it as it is."
            )
        return [pairs[number] for number in self.wanted]


@dataclasses.dataclass(frozen=True)
class Block:
    file: DataFile
    examples: range  # Their numbers in the file.

    def read(self) -> RawBlock:
        file, blocks, examples = self.file, self.file.index.kept, self.examples
        if examples[-1] >= blocks.examples:
            raise UserError(
                f"{file.name} holds only {blocks.examples:,} examples, fewer than its data "
                "set lists. Copy or prepare it again."
            )
        number, held = file.block_at(examples.start)
        data = file.read_spans(blocks.offsets[number : number + 2])
        wanted = range(examples.start - held.start, examples[-1] + 1 - held.start, examples.step)
        return RawBlock(
            file.name,
            file.format,
            file.selection,
            data,
            blocks.checksums[number],
            wanted,
            examples.start,
        )


@dataclasses.dataclass(frozen=True)
class Part:
    """The examples of one file that a source uses."""

    file: DataFile
    examples: range

    def blocks(self) -> Iterator[Block]:
        rest = self.examples
        while rest:
            count = bisect.bisect_left(rest, self.file.block_at(rest.start)[1].stop)
            yield Block(self.file, rest[:count])
            rest = rest[count:]


class Member(NamedTuple):
    source: "Source"
    weight: float


@dataclasses.dataclass(frozen=True)
class Source:
    parts: Sequence[Part]
    # How many files a shuffle draws on at a time, for sources too large to index up front.
    files_at_once: int | None = None
    members: Sequence[Member] = ()  # Of a mixture, whose `parts` are all of theirs.

    @classmethod
    def mixture(cls, members: Sequence[Member]) -> "Source":
        return cls([part for member in members for part in member.source.parts], None, members)

    def __len__(self) -> int:
        return sum(len(part.examples) for part in self.parts)

    def fingerprint(self) -> str:
        """Depends on the texts and their order, and not on where or how they are stored."""
        marks: list[object] = [
            (part.file.stamp or part.file.index.kept.checksums, part.examples)
            for part in self.parts
        ]
        marks += [(len(member.source), member.weight) for member in self.members]
        return hashlib.sha256(repr(marks).encode()).hexdigest()[:16]

    def blocks(self) -> Iterator[Block]:
        return itertools.chain.from_iterable(part.blocks() for part in self.parts)

    def texts(self) -> Iterator[TextPair]:
        """Yields each example once, in the order of the files."""
        for block in self.blocks():
            yield from block.read().texts()

    def first(self, count: int, spread: bool = False) -> "Source":
        """Of a mixture, takes from each member by its weight. `spread` takes every so-manyth."""
        if len(self) <= count:
            return self
        if not self.members:
            return self.subset(len(self) // max(count, 1) if spread else 1, count)
        taken, weight_left = {}, sum(member.weight for member in self.members)
        # Those that run out come first, so that the others make up for them.
        for at, (source, weight) in sorted(
            enumerate(self.members), key=lambda m: len(m[1][0]) / m[1][1]
        ):
            share = min(math.ceil(count * weight / weight_left - 1e-9), count)
            taken[at] = Member(source.first(share, spread), weight)
            count, weight_left = count - len(taken[at].source), weight_left - weight
        return Source.mixture([taken[at] for at in sorted(taken)])

    def subset(self, shard: int, take: int | None) -> "Source":
        """Keeps every `shard`-th example and then the first `take`, in the order of the files."""
        parts, seen, kept = [], 0, 0
        for part in self.parts:
            examples = part.examples[-seen % shard :: shard]
            if take is not None:
                examples = examples[: take - kept]
            if examples:
                parts.append(Part(part.file, examples))
            seen += len(part.examples)
            kept += len(examples)
        return dataclasses.replace(self, parts=parts)

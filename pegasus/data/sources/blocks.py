"""A `Source` is a list of files, each cut into blocks of examples that can be read in any order."""

import array
import bisect
import contextlib
import dataclasses
import functools
import hashlib
import io
import itertools
import json
import math
import re
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from pegasus import files
from pegasus.data.formats import Format, TextPair, rows_of
from pegasus.data.sources.index import (
    BLOCK_EXAMPLES,
    BlockTable,
    Index,
    RowFilter,
    RowUse,
    Skipped,
    checksum,
)
from pegasus.errors import UserError


@dataclasses.dataclass(eq=False)
class DataFile:
    name: str
    format: Format
    row_filter: RowFilter
    read_spans: Callable[[Sequence[int]], bytes]  # Takes start, end, start, end and so on.
    make_index: Callable[[], Index]
    identity: str = ""  # If its index may be cached: changes whenever the file does.
    stamp: str = ""  # Identifies the content of a TFDS shard, which is indexed only when read.
    copy: str = ""  # The file in the cache that its examples are read from, if there is one.

    def __post_init__(self) -> None:
        self._index: Index | None = None
        self._lock = threading.Lock()

    @property
    def index(self) -> Index:
        """The file's index, which the first thread that needs it builds."""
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

        own = Index(self.index.held_out, BlockTable([0]), [], Skipped())
        return DataFile(self.name, self.format, RowFilter(), gather, lambda: own, copy=self.copy)


@dataclasses.dataclass(frozen=True)
class RawBlock:
    """A block's bytes, with all that another process needs to parse them."""

    file_name: str
    format: Format
    row_filter: RowFilter
    data: bytes
    checksum: int
    wanted: Sequence[int]  # The numbers in the block of the examples to return.
    first_number: int  # The number of its first example in the file.
    copy: str

    def texts(self) -> list[TextPair]:
        contents = (row.content for row in rows_of(io.BytesIO(self.data), self.format))
        pairs = [
            pair
            for pair in contents
            if isinstance(pair, TextPair) and self.row_filter.use_of(pair) is RowUse.KEPT
        ]
        if not pairs or functools.reduce(checksum, pairs, 0) != self.checksum:
            if self.copy:
                raise UserError(
                    f"The cached copy of {self.file_name} in {self.copy} is damaged. Start again, "
                    "and it is rebuilt."
                )
            raise UserError(
                f"{self.file_name} changed while it was being read. Put it back, or start again "
                "to go on with it as it is."
            )
        return [pairs[number] for number in self.wanted]


@dataclasses.dataclass(frozen=True)
class Block:
    file: DataFile
    examples: Sequence[int]  # Their numbers in the file.

    def read(self) -> RawBlock:
        file, blocks, examples = self.file, self.file.index.kept, self.examples
        if examples[-1] >= blocks.examples:
            raise UserError(
                f"{file.name} holds only {blocks.examples:,} examples, fewer than its data "
                "set lists. Copy or prepare it again."
            )
        number, held = file.block_at(examples[0])
        data = file.read_spans(blocks.offsets[number : number + 2])
        wanted = [example - held.start for example in examples]
        return RawBlock(
            file.name,
            file.format,
            file.row_filter,
            data,
            blocks.checksums[number],
            wanted,
            examples[0],
            file.copy,
        )


@dataclasses.dataclass(frozen=True)
class Part:
    """The examples of one file that a source uses."""

    file: DataFile
    examples: Sequence[int]  # Their numbers in the file, in rising order.

    def blocks(self) -> Iterator[Block]:
        start, examples = 0, self.examples
        while start < len(examples):
            stop = bisect.bisect_left(examples, self.file.block_at(examples[start])[1].stop, start)
            yield Block(self.file, examples[start:stop])
            start = stop

    def at(self, places: np.ndarray) -> "Part":
        return Part(self.file, array.array("I", (self.examples[at] for at in places)))

    def without(self, places: np.ndarray) -> "Part":
        return Part(self.file, _WithGaps(self.examples, places)) if len(places) else self


class _WithGaps(Sequence[int]):
    """Some numbers but for those at certain places. It takes memory only for the gaps."""

    def __init__(self, whole: Sequence[int], gaps: np.ndarray) -> None:
        self._whole = whole
        self._kept_before = array.array("I", gaps - np.arange(len(gaps)))  # For each gap.

    def __len__(self) -> int:
        return len(self._whole) - len(self._kept_before)

    def __repr__(self) -> str:
        """Stored runs depend on this text, for their fingerprint."""
        return f"{self._whole!r} without {zlib.crc32(self._kept_before)}"

    def __getitem__(self, key: Any) -> Any:
        kept = range(len(self))[key]
        if isinstance(kept, int):
            return self._whole[self._place(kept)]
        if kept and (first := self._place(kept[0])) + len(kept) - 1 == self._place(kept[-1]):
            return self._whole[first : first + len(kept)]
        return array.array("I", (self._whole[self._place(at)] for at in kept))

    def _place(self, kept: int) -> int:
        return kept + bisect.bisect_right(self._kept_before, kept)


class Member(NamedTuple):
    source: "Source"
    weight: float


@dataclasses.dataclass(frozen=True)
class Source:
    parts: Sequence[Part]
    # How many files a shuffle draws on at a time, for sources too large to index in advance.
    files_at_once: int | None = None
    members: Sequence[Member] = ()  # The data sets of a mixture. `parts` joins all of theirs.

    @classmethod
    def mixture(cls, members: Sequence[Member]) -> "Source":
        return cls([part for member in members for part in member.source.parts], None, members)

    def __len__(self) -> int:
        return sum(len(part.examples) for part in self.parts)

    def fingerprint(self) -> str:
        """Returns a hash of the texts and their order, however and wherever they are stored."""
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

    def sample(self, count: int, seed: int) -> "Source":
        """Returns `count` examples that the seed chooses, in the order of the files."""
        return self if len(self) <= count else self.at(self.sample_numbers(count, seed))

    def sample_numbers(self, count: int, seed: int) -> np.ndarray:
        """Returns their numbers, rising. Each data set of a mixture contributes by its weight."""
        if len(self) <= count:
            return np.arange(len(self))
        if self.members:
            firsts = np.cumsum([0, *(len(member.source) for member in self.members)])
            each = zip(self.members, self._shares(count), firsts, strict=False)
            return np.concatenate([at + m.source.sample_numbers(n, seed) for m, n, at in each])
        rng = np.random.default_rng([seed, 3])
        sizes = np.array([len(part.examples) for part in self.parts])
        drawn_on = sizes.copy()
        if self.files_at_once:
            # TFDS shuffles as it writes, so a few files stand for all, and the rest need no index.
            order = rng.permutation(len(sizes))
            needed = int(np.searchsorted(np.cumsum(sizes[order]), count)) + 1
            drawn_on[order[max(needed, self.files_at_once) :]] = 0
        chosen = np.sort(rng.choice(drawn_on.sum(), count, replace=False))
        parts = np.searchsorted(np.cumsum(drawn_on), chosen, side="right")
        return np.asarray(chosen + np.cumsum(sizes - drawn_on)[parts])

    def at(self, numbers: Sequence[int] | np.ndarray) -> "Source":
        """Keeps the examples with these numbers, which must be in rising order."""
        if self.members:
            places = _split(numbers, [len(member.source) for member in self.members])
            each = zip(self.members, places, strict=True)
            return Source.mixture([Member(m.source.at(own), m.weight) for m, own in each])
        places = _split(numbers, [len(part.examples) for part in self.parts])
        return Source([p.at(own) for p, own in zip(self.parts, places, strict=True) if len(own)])

    def without(self, numbers: Sequence[int] | np.ndarray) -> "Source":
        """Leaves out the examples with these numbers, which must be in rising order.

        A file that loses no example is read as before, and one that loses all is dropped.
        """
        if not len(numbers):
            return self
        if self.members:
            places = _split(numbers, [len(member.source) for member in self.members])
            each = [m.source.without(own) for m, own in zip(self.members, places, strict=True)]
            weights = [member.weight for member in self.members]
            if weights == [len(member.source) for member in self.members]:
                weights = [max(len(source), 1) for source in each]  # They still count by size.
            return Source.mixture(list(map(Member, each, weights)))
        places = _split(numbers, [len(part.examples) for part in self.parts])
        parts = [
            part.without(own)
            for part, own in zip(self.parts, places, strict=True)
            if not 0 < len(own) == len(part.examples)
        ]
        return dataclasses.replace(self, parts=parts)

    def in_natural_order(self) -> "Source":
        """Puts part-2 before part-10. The files of TFDS keep the order of their split."""
        if self.members:
            return Source.mixture([Member(s.in_natural_order(), w) for s, w in self.members])
        if any(part.file.stamp for part in self.parts):
            return self

        def key(part: Part) -> list[int | str]:
            pieces = re.split(r"([0-9]+)", part.file.name)
            return [int(piece) if at % 2 else piece for at, piece in enumerate(pieces)]

        return dataclasses.replace(self, parts=sorted(self.parts, key=key))

    def _shares(self, count: int) -> list[int]:
        """Divides `count` examples among the members by their weights."""
        shares, weight_left = [0] * len(self.members), sum(m.weight for m in self.members)
        # The members that run out come first, so that the others make up for them.
        for at, (source, weight) in sorted(
            enumerate(self.members), key=lambda m: len(m[1][0]) / m[1][1]
        ):
            shares[at] = min(math.ceil(count * weight / weight_left - 1e-9), count, len(source))
            count, weight_left = count - shares[at], weight_left - weight
        return shares

    def between(self, start: int, stop: int) -> "Source":
        """Keeps the examples with these numbers, in the order of the files."""
        parts, seen = [], 0
        for part in self.parts:
            if examples := part.examples[max(start - seen, 0) : max(stop - seen, 0)]:
                parts.append(Part(part.file, examples))
            seen += len(part.examples)
        return Source(parts)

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


def _split(numbers: Sequence[int] | np.ndarray, sizes: Sequence[int]) -> list[np.ndarray]:
    """Returns the places of the numbered items in each of several runs, laid end to end."""
    rising, starts = np.asarray(numbers, np.int64), np.cumsum([0, *sizes])
    bounds = itertools.pairwise(np.searchsorted(rising, starts))
    return [rising[low:high] - start for (low, high), start in zip(bounds, starts, strict=False)]


def read_index_cache(path: files.Path) -> dict[str, Index]:
    """Returns indexes by `DataFile.identity`. A cache that is damaged counts as empty.

    Every block is checked against its index when it is read, so a stale entry is always noticed.
    """
    with contextlib.suppress(OSError, ValueError, TypeError, AttributeError, KeyError):
        stored = json.loads(path.read_bytes()) if path.exists() else {}
        if stored["checksum"] == zlib.crc32(_compact(stored["files"])):
            return {name: Index.from_json(entry) for name, entry in stored["files"].items()}
    return {}


def write_index_cache(path: files.Path, source: Source) -> None:
    entries = {part.file.identity: part.file.index for part in source.parts if part.file.identity}
    if entries and entries.keys() != read_index_cache(path).keys():
        stored = {"checksum": zlib.crc32(_compact(entries)), "files": entries}
        # The reasons for bad records may quote them.
        files.write_atomically(path, _compact(stored), private=True)


def _compact(value: object) -> bytes:
    return json.dumps(value, default=vars, separators=(",", ":")).encode()

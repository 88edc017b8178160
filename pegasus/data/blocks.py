"""A source is a list of files, each cut into blocks that can be read in any order."""

import bisect
import contextlib
import dataclasses
import functools
import hashlib
import io
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import IO, NamedTuple

from pegasus import files
from pegasus.data.records import BadRecord, Format, TextPair
from pegasus.errors import UserError

BLOCK_EXAMPLES = 128


class Index(NamedTuple):
    offsets: list[int]  # Where each block starts, and then where the last ends.
    checksums: list[int]  # Of each block's texts.
    examples: int


def scan(name: str, stream: IO[bytes], file_format: Format) -> Index:
    """Reads a whole file, so a bad record is found before training and not hours into it."""
    offsets, checksums, examples, records_read = [stream.tell()], [0], 0, 0
    try:
        for record in file_format.split(stream):
            if (pair := file_format.parse(record)) is not None:
                examples += 1
                checksums[-1] = _checksum(checksums[-1], pair)
                if examples % BLOCK_EXAMPLES == 0:
                    offsets.append(stream.tell())
                    checksums.append(0)
            records_read += 1
    except BadRecord as error:
        raise UserError(f"{name}, {file_format.unit} {records_read + 1}: {error}") from None
    return Index([*offsets, stream.tell()], checksums, examples)


def _checksum(so_far: int, pair: TextPair) -> int:
    return zlib.crc32(f"{pair.inputs}\0{pair.targets}\0".encode(), so_far)


def reading(path: files.Path) -> contextlib.AbstractContextManager[None]:
    return files.reported(f"read {path}", "Check the file and the pattern.")


class DataFile:
    """Indexed on first use, from whichever thread gets there first."""

    def __init__(
        self,
        name: str,
        file_format: Format,
        make_index: Callable[[], Index],
        read_range: Callable[[int, int], bytes],
    ) -> None:
        self.name = name
        self.identity = ""  # If its index may be cached: changes whenever the file does.
        self.stamp = ""  # If it is indexed late: stands for its content in a fingerprint.
        self.format = file_format
        self.read_range = read_range
        self._make_index = functools.cache(make_index)
        self._lock = threading.Lock()

    @classmethod
    def at(cls, path: files.Path, file_format: Format, known: Index | None = None) -> "DataFile":
        def make_index() -> Index:
            if known:
                return known
            with reading(path), path.open("rb") as stream:
                return scan(str(path), stream, file_format)

        def read_range(start: int, end: int) -> bytes:
            with reading(path), path.open("rb") as stream:
                stream.seek(start)
                data: bytes = stream.read(end - start)
            return data

        return cls(str(path), file_format, make_index, read_range)

    @property
    def index(self) -> Index:
        with self._lock:
            return self._make_index()


@dataclasses.dataclass(frozen=True)
class RawBlock:
    """A block's bytes, with all that another process needs to parse them."""

    file_name: str
    format: Format
    data: bytes
    checksum: int
    wanted: range

    def texts(self) -> list[TextPair]:
        with contextlib.suppress(BadRecord):
            parsed = map(self.format.parse, self.format.split(io.BytesIO(self.data)))
            pairs = [pair for pair in parsed if pair is not None]
            if functools.reduce(_checksum, pairs, 0) == self.checksum:
                return [pairs[number] for number in self.wanted]
        raise UserError(
            f"{self.file_name} changed while it was being read. Put it back, or start again to go "
            "on with it as it is."
        )


@dataclasses.dataclass(frozen=True)
class Block:
    file: DataFile
    examples: range  # Their numbers in the file.

    def read(self) -> RawBlock:
        index, examples = self.file.index, self.examples
        if examples[-1] >= index.examples:
            raise UserError(
                f"{self.file.name} holds only {index.examples:,} examples, fewer than its data "
                "set lists. Copy or prepare it again."
            )
        number, first = divmod(examples.start, BLOCK_EXAMPLES)
        data = self.file.read_range(*index.offsets[number : number + 2])
        wanted = range(first, first + len(examples) * examples.step, examples.step)
        return RawBlock(self.file.name, self.file.format, data, index.checksums[number], wanted)


@dataclasses.dataclass(frozen=True)
class Part:
    """The examples of one file that a source uses."""

    file: DataFile
    examples: range

    def blocks(self) -> Iterator[Block]:
        rest = self.examples
        while rest:
            block_end = (rest.start // BLOCK_EXAMPLES + 1) * BLOCK_EXAMPLES
            count = bisect.bisect_left(rest, block_end)
            yield Block(self.file, rest[:count])
            rest = rest[count:]


@dataclasses.dataclass(frozen=True)
class Source:
    parts: Sequence[Part]
    # How many files a shuffle draws on at a time, for sources too large to index up front.
    files_at_once: int | None = None

    def __len__(self) -> int:
        return sum(len(part.examples) for part in self.parts)

    def fingerprint(self) -> str:
        """Depends on the texts and their order, and not on where or how they are stored."""
        marks = [
            (part.file.stamp or part.file.index.checksums, part.examples) for part in self.parts
        ]
        return hashlib.sha256(repr(marks).encode()).hexdigest()[:16]

    def texts(self) -> Iterator[TextPair]:
        """Yields each example once, in the order of the files."""
        for part in self.parts:
            for block in part.blocks():
                yield from block.read().texts()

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

"""Copies examples to a temporary file, if their own file cannot be read from the middle."""

import contextlib
import dataclasses
import json
import os
import pickle
import struct
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, ClassVar

from pegasus import files
from pegasus.data.formats import BadRecord, Document, Record, TextPair
from pegasus.data.sources.blocks import DataFile
from pegasus.data.sources.index import RowFilter, Skipped, build_index

_BUFFER_BYTES = 2**20


class Spool:
    """A temporary file that holds a source's examples. It has no name, so a kill leaves nothing."""

    def __init__(self, is_private: bool = True) -> None:
        """Unless it `is_private`, its examples may be copied to the cache."""
        self._packed = Packed(is_private)
        with spooling():
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._size, self._unwritten = 0, bytearray()
        weakref.finalize(self, self._file.close)

    def add(
        self,
        name: str,
        pairs: Iterable[TextPair | None],
        row_filter: RowFilter,
        skipped: Skipped,
    ) -> DataFile:
        made = build_index(self._written(pairs), lambda: self._size, row_filter, skipped)
        return DataFile(name, self._packed, row_filter, self._read, lambda: made)

    def _written(self, pairs: Iterable[TextPair | None]) -> Iterator[TextPair]:
        for pair in filter(None, pairs):
            record = self._packed.write(pair)
            self._unwritten += record
            self._size += len(record)
            if len(self._unwritten) > _BUFFER_BYTES:
                self._flush()
            yield pair
        self._flush()

    def _flush(self) -> None:
        with spooling():
            while self._unwritten:
                del self._unwritten[: self._file.write(self._unwritten)]

    def _read(self, bounds: Sequence[int]) -> bytes:
        return read_spans(self._file, bounds)


def read_spans(file: IO[bytes], bounds: Sequence[int]) -> bytes:
    """Several threads may call it at once."""
    spans = zip(bounds[::2], bounds[1::2], strict=True)
    return b"".join(os.pread(file.fileno(), end - start, start) for start, end in spans)


# The lengths of the input, the target and the rest of the record, and whether there is a target.
_LENGTHS = struct.Struct("<III?")


@dataclasses.dataclass(frozen=True)
class Packed:
    """The format of the examples in a spool."""

    unit: ClassVar[str] = "example"
    # Kept fields may have any type, so they need a pickle. That is safe only in a file that no
    # other process can write.
    is_private: bool

    def write(self, pair: TextPair) -> bytes:
        rest = b""
        if others := getattr(pair, "__dict__", None):
            rest = pickle.dumps(others) if self.is_private else json.dumps(others).encode()
        texts = [*(text.encode() for text in pair), rest]
        return b"".join([_LENGTHS.pack(*map(len, texts), not isinstance(pair, Document)), *texts])

    def split(self, stream: IO[bytes]) -> Iterator[bytes]:
        while len(lengths := stream.read(_LENGTHS.size)) == _LENGTHS.size:
            yield lengths + stream.read(sum(_LENGTHS.unpack(lengths)[:3]))

    def parse(self, record: bytes) -> TextPair:
        inputs, targets, _, is_labelled = _LENGTHS.unpack_from(record)
        middle, kind = _LENGTHS.size + inputs, Record if is_labelled else Document
        end = middle + targets
        try:
            pair = kind(record[_LENGTHS.size : middle].decode(), record[middle:end].decode())
            if rest := record[end:]:
                vars(pair).update(pickle.loads(rest) if self.is_private else json.loads(rest))
        except (ValueError, TypeError):  # The block's checksum then fails, which names the file.
            raise BadRecord("damaged") from None
        return pair


def spooling() -> contextlib.AbstractContextManager[None]:
    return files.reported(f"keep data in {tempfile.gettempdir()}", "Point TMPDIR at more room.")

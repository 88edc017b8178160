"""Seekable room on disk for examples whose own file cannot be entered in the middle."""

import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence

from pegasus.data import index, streams
from pegasus.data.blocks import DataFile
from pegasus.data.formats.packed import Packed
from pegasus.data.records import TextPair
from pegasus.data.selection import Selection

_BUFFER_BYTES = 2**20


class Spool:
    """One nameless temporary file for all of a source's files. Even a kill leaves nothing."""

    def __init__(self) -> None:
        with streams.spooling():
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._size, self._unwritten = 0, bytearray()
        weakref.finalize(self, self._file.close)

    def add(
        self,
        name: str,
        pairs: Iterable[TextPair | None],
        selection: Selection,
        skipped: index.Skipped,
    ) -> DataFile:
        made = index.build(self._written(pairs), lambda: self._size, selection, skipped)
        return DataFile(name, Packed(), selection, self._read, lambda: made)

    def _written(self, pairs: Iterable[TextPair | None]) -> Iterator[TextPair]:
        packed = Packed()
        for pair in filter(None, pairs):
            record = packed.write(pair)
            self._unwritten += record
            self._size += len(record)
            if len(self._unwritten) > _BUFFER_BYTES:
                self._flush()
            yield pair
        self._flush()

    def _flush(self) -> None:
        with streams.spooling():
            while self._unwritten:
                del self._unwritten[: self._file.write(self._unwritten)]

    def _read(self, bounds: Sequence[int]) -> bytes:
        """Safe to call from several threads."""
        spans = zip(bounds[::2], bounds[1::2], strict=True)
        return b"".join(os.pread(self._file.fileno(), end - start, start) for start, end in spans)

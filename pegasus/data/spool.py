"""Seekable room on disk for data that cannot seek, such as gzip."""

import os
import shutil
import tempfile
import weakref
from typing import IO


class Spool:
    """One nameless temporary file for all of a source's files. Even a kill leaves nothing."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def add(self, stream: IO[bytes]) -> IO[bytes]:
        """Copies `stream` to the end, and returns the spool wound back to that copy's start."""
        start = self._file.seek(0, os.SEEK_END)
        shutil.copyfileobj(stream, self._file)
        self._file.flush()
        self._file.seek(start)
        return self._file

    def read(self, start: int, end: int) -> bytes:
        """Safe to call from several threads."""
        return os.pread(self._file.fileno(), end - start, start)

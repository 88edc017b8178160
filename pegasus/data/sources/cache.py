"""Keeps what reading a large corpus made, so that the next start need not read it again.

One file serves one pattern. It holds the spooled examples, then a table of contents in JSON after
its digest, then the offset of that digest. What is damaged is read again from the corpus.
"""

import contextlib
import dataclasses
import functools
import hashlib
import json
import logging
import os
import pathlib
import shutil
import struct
import time
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO

from pegasus import environment, text_files
from pegasus.data import formats
from pegasus.data.sources import spool
from pegasus.data.sources.blocks import DataFile
from pegasus.data.sources.index import Index, RowFilter

_log = logging.getLogger(__name__)

# A smaller corpus is read in about a second.
LEAST_BYTES = 16 * 2**20
_VARIABLE = "PEGASUS_DATA_CACHE"
_OFFSET = struct.Struct("<Q")
_DIGEST_BYTES = hashlib.sha256().digest_size
_COPIED_AT_ONCE = 8 * 2**20
# The seconds after which an unused file is removed, and one whose writer must have been killed.
_LIFETIMES = {".examples": 30 * 24 * 3600, ".partial": 600}


@dataclasses.dataclass(frozen=True)
class Cached:
    """What is known of one file of the corpus."""

    index: Index
    warnings: list[str]  # Those of reading it, which every later run must hear too.
    shift: int | None  # Added to the index's offsets. None if the file is read in place.
    checksum: int  # Of its spooled examples.


class Cache:
    def __init__(self, name: str, key: str) -> None:
        """`key` stays the same when the files change, so that a new copy replaces the old one."""
        self._name = name
        directory = os.environ.get(_VARIABLE) or str(environment.cache_directory() / "data")
        stem = hashlib.sha256(key.encode(errors="surrogateescape")).hexdigest()
        self._path = pathlib.Path(os.path.expanduser(directory), f"{stem}.examples")
        self._is_on = directory != "off"
        self.contents: dict[str, Cached] = {}  # By `DataFile.identity`.
        if self._is_on:
            with contextlib.suppress(OSError):
                self._load()

    def _load(self) -> None:
        # It stays open, so that deleting the cache does not disturb a run.
        self._file = file = self._path.open("rb")
        weakref.finalize(self, file.close)
        end = file.seek(-_OFFSET.size, os.SEEK_END)
        file.seek(min(*_OFFSET.unpack(file.read()), end))
        digest, text = file.read(_DIGEST_BYTES), file.read()[: -_OFFSET.size]
        if digest != _digest(text):
            return
        self.contents = {
            identity: Cached(**entry | {"index": Index.from_json(entry["index"])})
            for identity, entry in json.loads(text).items()
        }
        os.utime(self._path)

    def sound(self, identity: str) -> Cached | None:
        """Returns what is known of a file. A damaged copy is forgotten, so `save` replaces it."""
        if not (cached := self.contents.get(identity)) or cached.shift is None:
            return cached
        checksum = 0
        with contextlib.suppress(OSError):
            for piece in _pieces(functools.partial(self._read, cached), cached.index.extent):
                checksum = zlib.crc32(piece, checksum)
            if checksum == cached.checksum:
                return cached
        _log.info(f"The cached copy of {self._name} is damaged, so it is made again.")
        del self.contents[identity]
        return None

    def _read(self, cached: Cached, bounds: Sequence[int]) -> bytes:
        return spool.read_spans(self._file, [at + (cached.shift or 0) for at in bounds])

    def spooled(self, name: str, cached: Cached, row_filter: RowFilter) -> DataFile:
        read = functools.partial(self._read, cached)
        packed, copy = spool.Packed(is_private=False), str(self._path)
        return DataFile(name, packed, row_filter, read, lambda: cached.index, copy=copy)

    def save(self, corpus: Mapping[str, DataFile], warnings: Mapping[str, list[str]]) -> None:
        """Both are by identity. A failure is only a warning, since the run has what it needs."""
        # A file whose index came from the run was not read, so its warnings are not known.
        corpus = {identity: file for identity, file in corpus.items() if identity in warnings}
        size = sum(len(file.index.extent) for file in corpus.values())
        if not self._is_on or size < LEAST_BYTES or corpus.keys() <= self.contents.keys():
            return
        directory, partial = self._path.parent, self._path.with_suffix(".partial")
        try:
            directory.mkdir(0o700, parents=True, exist_ok=True)
            _remove_unused(directory)
            needed = sum(len(file.index.extent) for file in corpus.values() if _is_spooled(file))
            if needed > shutil.disk_usage(directory).free / 2:
                raise OSError("it would take over half of the free space")
            if _claim(partial):
                try:
                    with partial.open("wb") as stream:
                        _write(stream, corpus, warnings)
                    partial.replace(self._path)
                finally:
                    partial.unlink(missing_ok=True)
                _log.info(f"Cached {self._name} in {directory}, for the next start.")
        except OSError as error:
            _log.warning(
                f"Cannot cache {self._name} in {directory} ({error.strerror or error}), so the "
                f"next start reads it again. Set {_VARIABLE} to another directory, or to off."
            )


def _claim(partial: pathlib.Path) -> bool:
    """Tells whether this process is to write the file. Every host of a job may get here at once."""
    with contextlib.suppress(FileExistsError):
        partial.touch(0o600, exist_ok=False)  # Others may not be allowed to read the corpus.
        return True
    return False


def _write(
    stream: IO[bytes], corpus: Mapping[str, DataFile], warnings: Mapping[str, list[str]]
) -> None:
    contents = {}
    for identity, file in corpus.items():
        extent, shift, checksum = file.index.extent, None, 0
        if _is_spooled(file):
            shift = stream.tell() - extent.start
            for piece in _pieces(file.read_spans, extent):
                stream.write(piece)
                checksum = zlib.crc32(piece, checksum)
        contents[identity] = Cached(file.index, warnings[identity], shift, checksum)
    start, text = stream.tell(), json.dumps(contents, default=vars).encode()
    stream.write(_digest(text) + text + _OFFSET.pack(start))
    stream.flush()
    os.fsync(stream.fileno())


def _pieces(read: Callable[[Sequence[int]], bytes], extent: range) -> Iterator[bytes]:
    for start in extent[::_COPIED_AT_ONCE]:
        yield read([start, min(start + _COPIED_AT_ONCE, extent.stop)])


def _is_spooled(file: DataFile) -> bool:
    return isinstance(file.format, spool.Packed)


def _remove_unused(directory: pathlib.Path) -> None:
    for suffix, seconds in _LIFETIMES.items():
        for path in directory.glob("[0-9a-f]" * 64 + suffix):
            with contextlib.suppress(OSError):  # Another host may be removing it too.
                if time.time() - path.stat().st_mtime > seconds:
                    path.unlink()


def _digest(contents: bytes) -> bytes:
    """It covers the code that reads files too, since another release may read them otherwise."""
    return hashlib.sha256(_reading_code() + contents).digest()


@functools.cache
def _reading_code() -> bytes:
    packages = (pathlib.Path(path).parent for path in (formats.__file__, __file__))
    modules = [path for package in packages for path in sorted(package.glob("*.py"))]
    return b"".join(path.read_bytes() for path in (*modules, pathlib.Path(text_files.__file__)))


@contextlib.contextmanager
def recorded_warnings() -> Iterator[list[str]]:
    """Yields a list that gets the warnings of reading data. They are logged as usual too."""
    said: list[str] = []

    class Recorder(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            said.append(record.getMessage())

    logger, recorder = logging.getLogger("pegasus.data"), Recorder(logging.WARNING)
    logger.addHandler(recorder)
    try:
        yield said
    finally:
        logger.removeHandler(recorder)

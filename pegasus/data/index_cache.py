"""Keeps the indexes of a run's files, so that a resume need not read a large corpus again.

Every block is checked against its index when it is read, so a stale entry cannot go unnoticed.
"""

import contextlib
import json

from pegasus import files
from pegasus.data.blocks import Index, Source


def read(path: files.Path) -> dict[str, Index]:
    """Returns indexes by `DataFile.identity`. It is only a cache, so a bad one is an empty one."""
    with contextlib.suppress(OSError, ValueError, TypeError, AttributeError):
        if path.exists():
            return {key: Index(**entry) for key, entry in json.loads(path.read_bytes()).items()}
    return {}


def write(path: files.Path, source: Source) -> None:
    data_files = [part.file for part in source.parts if part.file.identity]
    entries = {file.identity: file.index._asdict() for file in data_files}
    if entries and entries.keys() != read(path).keys():
        files.write_atomically(path, json.dumps(entries, separators=(",", ":")).encode())

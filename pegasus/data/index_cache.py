"""Keeps the indexes of a run's files, so that a resume need not read a large corpus again.

Every block is checked against its index when it is read, so a stale entry cannot go unnoticed.
"""

import contextlib
import json

from pegasus import files
from pegasus.data.blocks import Source
from pegasus.data.index import Blocks, Index, Skipped


def read(path: files.Path) -> dict[str, Index]:
    """Returns indexes by `DataFile.identity`. It is only a cache, so a bad one is an empty one."""
    with contextlib.suppress(OSError, ValueError, TypeError, AttributeError, KeyError):
        entries = json.loads(path.read_bytes()) if path.exists() else {}
        kinds = {"kept": Blocks, "held_out": Blocks, "skipped": Skipped}
        return {
            identity: Index(**entry | {name: kind(**entry[name]) for name, kind in kinds.items()})
            for identity, entry in entries.items()
        }
    return {}


def write(path: files.Path, source: Source) -> None:
    entries = {part.file.identity: part.file.index for part in source.parts if part.file.identity}
    if entries and entries.keys() != read(path).keys():
        text = json.dumps(entries, default=vars, separators=(",", ":"))
        files.write_atomically(path, text.encode())

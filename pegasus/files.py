"""Paths, and files that are replaced whole or not at all."""

import contextlib
import os
from collections.abc import Iterator

from etils.epath import Path

from pegasus.errors import UserError

__all__ = ["Path", "glob", "reported", "user_path", "write_atomically"]


def user_path(text: str) -> Path:
    # A shell leaves ~ alone inside --flag=~/x and name=~/x.
    return Path(os.path.expanduser(text))


def glob(pattern: Path) -> list[Path]:
    """Searches from the last fixed directory, whose scheme decides the file system."""
    wild = (at for at, part in enumerate(pattern.parts) if set(part) & set("*?["))
    first = next(wild, len(pattern.parts) - 1)
    return sorted(Path(*pattern.parts[:first]).glob("/".join(pattern.parts[first:])))


@contextlib.contextmanager
def reported(action: str, fix: str) -> Iterator[None]:
    """Turns a failure of the file system into a user's error."""
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot {action}: {error.strerror or error}. {fix}") from error


def write_atomically(path: Path, data: bytes) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.write_bytes(data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)

"""Paths, and files that are replaced whole or not at all."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO

from etils.epath import Path as Path

from pegasus.errors import UserError


def user_path(text: str) -> Path:
    # A shell leaves ~ alone inside --flag=~/x and name=~/x.
    return Path(os.path.expanduser(text))


def glob(directory: Path, pattern: str) -> list[Path]:
    return sorted(directory.glob(pattern))


def matches(pattern: Path) -> list[Path]:
    """Searches from the last fixed directory, whose scheme decides the file system."""
    wild = (at for at, part in enumerate(pattern.parts) if set(part) & set("*?["))
    first = next(wild, len(pattern.parts) - 1)
    return glob(Path(*pattern.parts[:first]), "/".join(pattern.parts[first:]))


@contextlib.contextmanager
def reported(action: str, fix: str) -> Iterator[None]:
    """Turns a failure of the file system into a user's error."""
    try:
        yield
    except BrokenPipeError:
        raise  # The reader has had enough, which is no mistake.
    except OSError as error:
        raise UserError(f"Cannot {action}: {error.strerror or error}. {fix}") from error


def is_stream(path: Path) -> bool:
    """Tells a pipe or a device from a file, a directory and nothing."""
    return os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))


def check_writable(directory: Path) -> None:
    """Raises now, without making anything, the OSError that making a file there would."""
    if "://" not in str(directory):
        nearest = next(path for path in (directory, *directory.parents) if os.path.lexists(path))
        tempfile.TemporaryFile(dir=nearest).close()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Yields a file that takes the place of `path` only if the block succeeds."""
    if os.path.islink(path):
        path = Path(os.path.realpath(path))
    partial = path.with_name(f".{path.name[:200]}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            if os.path.isfile(path):
                shutil.copymode(path, partial)
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, data: bytes) -> None:
    with replacing(path) as file:
        file.write(data)


class Output:
    """A file that a flag names. It is checked before the work and replaced only after it."""

    def __init__(self, location: str, flag: str, inputs: Iterable[Path] = ()) -> None:
        self.path, self._flag = user_path(location), flag
        if is_stream(self.path):
            return
        if self.path.is_dir() or location.endswith("/"):
            raise UserError(f"{flag}={location} is a directory. Name a file in it.")
        if any(os.path.realpath(other) == os.path.realpath(self.path) for other in inputs):
            raise UserError(f"{flag}={location} would replace the input. Name another file.")
        with self._reported():
            check_writable(self.path.parent)
            if os.path.exists(self.path):
                open(self.path, "ab").close()  # Renaming over it would ignore its permissions.

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        with self._reported():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("ab") if is_stream(self.path) else replacing(self.path) as file:
                yield file

    def write(self, text: str) -> None:
        with self.open() as file:
            file.write(text.encode())

    def _reported(self) -> contextlib.AbstractContextManager[None]:
        return reported(f"write {self.path}", f"Set {self._flag} to a writable file with room.")

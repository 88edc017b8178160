"""Paths, and files that are replaced whole or not at all."""

import contextlib
import errno
import fnmatch
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO

from etils.epath import Path as Path

from pegasus.backend import tensorflow
from pegasus.errors import Failure, UserError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_DESCRIPTORS = ("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/self/fd/")


def user_path(text: str) -> Path:
    if "://" not in text:
        return Path(os.path.expanduser(text))  # A shell leaves ~ alone in --flag=~/x and name=~/x.
    if not text.startswith("gs://"):
        raise UserError(f"Cannot use {text}. Name a local path or one that begins with gs://.")
    if os.environ.get("EPATH_USE_TF") != "0" and tensorflow.is_installed():
        tensorflow.require("gs://")  # Before epath imports it, untuned and noisily.
    path = Path(text)
    with reported(f"reach {text}", "Check the bucket's name and your Google credentials."):
        path.exists()
    return path


def named(directory: Path, pattern: str) -> list[Path]:
    """Lists a directory's files by a glob for their names. Its own name may hold anything."""
    with reported(f"list {directory}", "Check its permissions."):
        found = list(directory.iterdir()) if directory.is_dir() else []
    return sorted(path for path in found if fnmatch.fnmatchcase(path.name, pattern))


def under(path: Path) -> list[Path]:
    """Lists the files in a directory and below it. A file lists itself."""
    if not is_own_directory(path):
        return [] if path.is_dir() else [path]
    return [file for child in named(path, "*") for file in under(child)]


def matches(pattern: Path) -> list[Path]:
    """Searches from the last fixed directory, whose scheme decides the file system."""
    wild = (at for at, part in enumerate(pattern.parts) if set(part) & set("*?["))
    first = next(wild, len(pattern.parts) - 1)
    return sorted(Path(*pattern.parts[:first]).glob("/".join(pattern.parts[first:])))


@contextlib.contextmanager
def reported(action: str, fix: str) -> Iterator[None]:
    """Turns a failure of the file system into a user's error, or the machine's."""
    try:
        yield
    except BrokenPipeError:
        raise  # The reader has had enough, which is no mistake.
    except OSError as error:
        kind = Failure if error.errno in (*_NO_ROOM, errno.EIO) else UserError
        raise kind(f"Cannot {action}: {error.strerror or error}. {fix}") from error
    except Exception as error:
        # TensorFlow, which also serves gs://, has errors of its own. It may not be imported yet.
        errors = getattr(sys.modules.get("tensorflow"), "errors", None)
        if not (errors and isinstance(error, errors.OpError)):
            raise
        cause = str(error).rpartition("}} ")[2].partition(" [Op:")[0]
        no_room = any(os.strerror(number) in cause for number in _NO_ROOM)
        passing = no_room or isinstance(
            error, errors.DeadlineExceededError | errors.UnavailableError
        )
        kind = Failure if passing else UserError
        raise kind(f"Cannot {action}: {' '.join(cause.split())}. {fix}") from error


def is_remote(path: Path | str) -> bool:
    return "://" in str(path)


def version(path: Path) -> str:
    """Returns a text that changes when the file does."""
    if is_remote(path):
        about = path.stat()
        return f"{path} {about.length} {about.mtime}"
    status = os.stat(path)
    return f"{os.path.realpath(path)} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def is_own_directory(path: Path) -> bool:
    """Not one that a link leads to."""
    return bool(path.is_dir()) and not os.path.islink(path)


def remove(path: Path) -> None:
    if is_own_directory(path):
        path.rmtree()
    else:
        path.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Makes a local file, or a directory's list of names, outlast a loss of power."""
    if os.path.exists(path):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Not every file system can.
                raise
        finally:
            os.close(descriptor)


def is_stream(path: Path) -> bool:
    """Tells a pipe or a device from a file, a directory and nothing."""
    return os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))


def check_writable(directory: Path) -> None:
    """Raises now, without making anything, the OSError that making a file there would."""
    if not is_remote(directory):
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
        sync(partial)
        partial.replace(path)
        sync(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def replaced_by(partial: Path) -> Path:
    """Returns the file that `replacing` was writing when it left this one."""
    return partial.with_name(partial.name[1:].rsplit(".", 2)[0] or partial.name)


def json_text(record: object) -> str:
    return json.dumps(record, indent=2) + "\n"


def write_atomically(path: Path, data: bytes) -> None:
    with replacing(path) as file:
        file.write(data)


def append(path: Path, data: bytes) -> None:
    if is_remote(path):  # An object can only be written whole.
        path.write_bytes((path.read_bytes() if path.exists() else b"") + data)
    else:
        with path.open("ab") as file:
            file.write(data)


class Output:
    """A file that a flag names. It is checked before the work and replaced only after it."""

    def __init__(self, location: str, flag: str, precious: Iterable[Path] = ()) -> None:
        if not location:
            raise UserError(f"{flag} is empty. Name a file, or remove the flag.")
        self.path, self._flag = user_path(location), flag
        # /dev/stdout may lead to a file that the shell has opened, and perhaps for appending.
        self.is_stream = is_stream(self.path) or location.startswith(_DESCRIPTORS)
        if self.is_stream:
            return
        if self.path.is_dir() or location.endswith("/"):
            raise UserError(f"{flag}={location} is a directory. Name a file in it.")
        if any(os.path.realpath(other) == os.path.realpath(self.path) for other in precious):
            raise UserError(f"{flag}={location} would replace a file that is in use. Name another.")
        with self._reported():
            check_writable(self.path.parent)
            if os.path.exists(self.path):
                open(self.path, "ab").close()  # Renaming over it would ignore its permissions.

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        with self._reported():
            if not self.is_stream:
                self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("ab") if self.is_stream else replacing(self.path) as file:
                yield file

    def write(self, text: str) -> None:
        with self.open() as file:
            file.write(text.encode())

    def _reported(self) -> contextlib.AbstractContextManager[None]:
        return reported(f"write {self.path}", f"Set {self._flag} to a writable file with room.")

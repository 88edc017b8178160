"""Paths, and files that are replaced whole or not at all."""

import contextlib
import errno
import fnmatch
import importlib.util
import json
import logging
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterable, Iterator
from traceback import walk_tb
from typing import IO, Any

from etils.epath.gpath import PosixGPath

from pegasus import environment, quiet_tensorflow
from pegasus.errors import Failure, Outage, UserError

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_TOO_BUSY = (errno.ENOMEM, errno.ENFILE)
# Faults of a disk or of a network.
_DOWN = (
    *(errno.EIO, errno.ESTALE, errno.ENOTCONN),
    *(errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH),
)
_NOT_FOUND = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP)
_DESCRIPTORS = ("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/self/fd/")
_GCSFS_OPTIONS = {
    "use_listings_cache": False,  # The cache would miss what other clients write.
    # Shuffling reads small pieces of many files, so it pays to read only a little ahead.
    "block_size": 2**20,
    "cache_type": "readahead",
}


class _StrictPath(PosixGPath):
    """A path that counts as absent only if its file system says "not found".

    os.path, gcsfs and TensorFlow each answer False to some question that they could not ask.
    """

    def exists(self) -> bool:
        return self._is_directory() is not None

    def is_dir(self) -> bool:
        return self._is_bucket() or self._is_directory() is True

    def is_file(self) -> bool:
        return self._is_directory() is False

    def iterdir(self) -> Iterator["Path"]:
        # TensorFlow lists a bucket only with leave to read its settings, which a writer may lack.
        is_refused = self._is_bucket() and not super().is_dir()
        yield from self.glob("*") if is_refused else super().iterdir()

    def _is_bucket(self) -> bool:
        return is_remote(self) and "/" not in str(self).removeprefix("gs://")

    def _is_directory(self) -> bool | None:
        """Returns None if nothing is there."""
        if "\0" in str(self):
            return None
        with reported(f"reach {self}", access_fix(self)):
            try:
                if is_remote(self):
                    return bool(self.stat().is_directory)
                return stat.S_ISDIR(os.stat(self).st_mode)
            except OSError as error:
                if isinstance(error, FileNotFoundError) or error.errno in _NOT_FOUND:
                    return None
                raise


Path: Any = _StrictPath  # Any, since etils gives mypy no types for what its methods return.


def access_fix(path: Path) -> str:
    if is_remote(path):
        return "Check the bucket's name, your connection and your Google credentials."
    return "Check its permissions."


def user_path(text: str) -> Path:
    if "://" not in text:
        return Path(os.path.expanduser(text))  # A shell leaves ~ alone in --flag=~/x and name=~/x.
    if not text.startswith("gs://"):
        raise UserError(f"Cannot use {text}. Name a local path or one that begins with gs://.")
    if not _uses_gcsfs():
        quiet_tensorflow.load("gs://")  # Before epath imports it, untuned and noisily.
    else:
        _set_up_gcsfs(text)
    path = Path(text)
    path.exists()  # Reports now a bucket that cannot be reached.
    return path


def _uses_gcsfs() -> bool:
    return os.environ.get("EPATH_USE_TF") == "0" or not environment.has_tensorflow()


def _set_up_gcsfs(location: str) -> None:
    """Makes our options fsspec's defaults, since epath passes none. A user's own are kept."""
    if not importlib.util.find_spec("gcsfs"):
        raise UserError(f"{location} needs gcsfs, which is not installed. Run `pip install gcsfs`.")
    defaults = importlib.import_module("fsspec.config").conf
    defaults["gcs"] = _GCSFS_OPTIONS | defaults.get("gs", {}) | defaults.get("gcs", {})
    # It logs a traceback for each error that it goes on to raise.
    logging.getLogger("gcsfs").addFilter(_has_no_traceback)


def _has_no_traceback(record: logging.LogRecord) -> bool:
    return not record.exc_info


def named(directory: Path, pattern: str) -> list[Path]:
    """Lists a directory's files by a glob for their names. Its own name may hold anything."""
    with reported(f"list {directory}", access_fix(directory)):
        found = list(directory.iterdir()) if directory.is_dir() else []
        # gcsfs takes the object that marks a folder for a child with the folder's own name.
        if is_remote(directory) and (namesake := directory / directory.name) in found:
            found = [path for path in set(found) if path != namesake or path.exists()]
    return sorted(path for path in found if fnmatch.fnmatchcase(path.name, pattern))


def under(path: Path) -> list[Path]:
    """Lists the files in a directory and below it. A file lists itself."""
    if not is_own_directory(path):
        return [] if path.is_dir() else [path]
    return [file for child in named(path, "*") for file in under(child)]


def matches(pattern: Path) -> list[Path]:
    """Returns the paths that match a glob, searching from its last directory without wildcards."""
    wild = (at for at, part in enumerate(pattern.parts) if set(part) & set("*?["))
    first = next(wild, len(pattern.parts) - 1)
    found, rest = [Path(*pattern.parts[:first])], pattern.parts[first:]
    if is_remote(pattern):
        with reported(f"list {pattern}", access_fix(pattern)):
            return sorted(found[0].glob("/".join(rest)))
    for part in rest:  # Python's glob would pass over a directory that it cannot read.
        found = [match for directory in found for match in _matches_in(directory, part)]
    return sorted(found)


def _matches_in(directory: Path, pattern: str) -> list[Path]:
    if not set(pattern) & set("*?["):
        path = directory / pattern
        return [path] if path.exists() or os.path.islink(path) else []
    with reported(f"list {directory}", access_fix(directory)):
        names = fnmatch.filter(os.listdir(directory), pattern) if directory.is_dir() else []
    # The top of a mounted disk has a lost+found, which only root can read.
    names = [name for name in names if name != "lost+found"]
    return [directory / name for name in names if name[0] != "." or pattern[0] == "."]


@contextlib.contextmanager
def reported(action: str, fix: str) -> Iterator[None]:
    """Turns an error of the file system into a `UserError`, a `Failure` or an `Outage`."""
    try:
        yield
    except BrokenPipeError:
        raise  # The reader has had enough, which is no mistake.
    except Exception as error:
        if not (found := _diagnosis(error)):
            raise
        cause, kind = found
        raise kind(f"Cannot {action}: {' '.join(cause.split()).rstrip('.')}. {fix}") from error


def may_pass(error: Exception) -> bool:
    """Tells an outage or a full disk from a mistake."""
    found = _diagnosis(error)
    return issubclass(found[1] if found else type(error), Failure)


def _diagnosis(error: Exception) -> tuple[str, type[Exception]] | None:
    """Returns the cause of a file system's error, and the kind of error to report it as."""
    return _of_gcsfs(error) or _of_the_system(error) or _of_tensorflow(error)


def _of_the_system(error: Exception) -> tuple[str, type[Exception]] | None:
    if not isinstance(error, OSError):
        return None
    is_down = isinstance(error, ConnectionError | TimeoutError) or error.errno in _DOWN
    is_full = error.errno in (*NO_ROOM, *_TOO_BUSY)
    return error.strerror or str(error), Outage if is_down else Failure if is_full else UserError


def _of_tensorflow(error: Exception) -> tuple[str, type[Exception]] | None:
    errors = getattr(sys.modules.get("tensorflow"), "errors", None)  # It may not be imported.
    if not (errors and isinstance(error, errors.OpError)):
        return None
    cause = str(error).rpartition("}} ")[2].partition(" [Op:")[0]
    no_room = any(os.strerror(number) in cause for number in NO_ROOM)
    # It is aborted after its last retry. A host's name that does not resolve is not retried.
    outages = errors.AbortedError | errors.DeadlineExceededError | errors.UnavailableError
    is_down = isinstance(error, outages) or "resolve host" in cause
    return cause, Failure if no_room else Outage if is_down else UserError


def _of_gcsfs(error: Exception) -> tuple[str, type[Exception]] | None:
    """Recognises an error of gcsfs by its traceback, since those errors share no type."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__))
    if not any(name.startswith("gcsfs.") for name in modules):
        return None
    if isinstance(error, FileNotFoundError):
        return f"no such bucket or object ({error})", UserError
    is_down = sys.modules["gcsfs.retry"].is_retriable(error) and getattr(error, "code", 0) != 401
    kind = Outage if is_down or _is_unreachable(error) else UserError
    return str(error) or type(error).__name__, kind


def _is_unreachable(error: Exception) -> bool:
    return isinstance(error, TimeoutError | sys.modules["aiohttp"].ClientConnectionError)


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
    """Tells whether the path is a directory, and not a link to one."""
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


def check_name(path: Path) -> None:
    """Refuses a name that gcsfs would take for a glob, and so rename or delete other files."""
    if is_remote(path) and set(str(path)) & set("*?[") and _uses_gcsfs():
        raise UserError(f"Cannot write to {path}. In a bucket, choose a name without *, ? or [.")


def check_writable(directory: Path) -> None:
    """Raises now, without making anything, the OSError that making a file there would."""
    check_name(directory)
    if not is_remote(directory):
        nearest = next(path for path in (directory, *directory.parents) if os.path.lexists(path))
        tempfile.TemporaryFile(dir=nearest).close()


def open_file(path: Path, mode: str, *, private: bool = False) -> IO[bytes]:
    """Opens a file in a binary mode. Pass `private` if it holds users' text and they did not ask.

    A new private file is for its owner alone. In a bucket, the bucket's own rules decide.
    """
    if private and not is_remote(path):
        return open(path, mode, opener=lambda name, flags: os.open(name, flags, 0o600))
    file: IO[bytes] = path.open(mode)
    return file


@contextlib.contextmanager
def replacing(path: Path, *, private: bool = False) -> Iterator[IO[bytes]]:
    """Yields a file that takes the place of `path` only if the block succeeds."""
    if os.path.islink(path):
        path = Path(os.path.realpath(path))
    partial = path.with_name(f".{path.name[:200]}.{os.getpid()}.partial")
    try:
        if private and not is_remote(partial):
            partial.unlink(missing_ok=True)  # One that a kill left would keep its permissions.
        with open_file(partial, "wb", private=private) as file:
            if os.path.isfile(path) and not private:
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


def write_atomically(path: Path, data: bytes, *, private: bool = False) -> None:
    with replacing(path, private=private) as file:
        file.write(data)


def append(path: Path, data: bytes, *, private: bool = False) -> None:
    if is_remote(path):  # An object can only be written whole.
        path.write_bytes((path.read_bytes() if path.exists() else b"") + data)
    else:
        with open_file(path, "ab", private=private) as file:
            file.write(data)


def is_among(path: Path, others: Iterable[Path]) -> bool:
    """Tells whether one of the `others` is the same file, by whatever path or link."""
    return _identity(path) in map(_identity, others)


def _identity(path: Path) -> object:
    if is_remote(path):
        return str(path)
    try:
        status = os.stat(path)
    except OSError:  # It may be about to be written.
        return os.path.realpath(path)
    return status.st_dev, status.st_ino


class Output:
    """A file that a flag names. It is checked before the work and replaced only after it."""

    def __init__(self, location: str, flag: str, in_use: Iterable[Path] = ()) -> None:
        if not location:
            raise UserError(f"{flag} is empty. Name a file, or remove the flag.")
        self.path, self._flag = user_path(location), flag
        # /dev/stdout may lead to a file that the shell has opened, and perhaps for appending.
        self.is_stream = is_stream(self.path) or location.startswith(_DESCRIPTORS)
        if self.is_stream:
            return
        if self.path.is_dir() or location.endswith("/"):
            raise UserError(f"{flag}={location} is a directory. Name a file in it.")
        if is_among(self.path, in_use):
            raise UserError(
                f"{flag}={location} would replace a file that this command or its run uses. "
                "Name another."
            )
        check_name(self.path)
        with self.writing():
            check_writable(self.path.parent)
            if os.path.exists(self.path):
                open(self.path, "ab").close()  # Renaming over it would ignore its permissions.

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        with self.writing():
            if not self.is_stream:
                self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("ab") if self.is_stream else replacing(self.path) as file:
                yield file

    def write(self, text: str) -> None:
        with self.open() as file:
            file.write(text.encode())

    def writing(self) -> contextlib.AbstractContextManager[None]:
        return reported(f"write {self.path}", f"Set {self._flag} to a writable file with room.")

"""A lock on a directory, which holds on a local disk, on a network disk and in a bucket.

It is a lease. The holder keeps rewriting a file of its own in the directory, and another process
takes over once it has watched that file stand still. No two clocks are compared. A bucket's client
cannot make a file only if it is absent, so a process writes its own and then looks for others'.
"""

import contextlib
import errno
import fcntl
import hashlib
import itertools
import logging
import os
import random
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator

from pegasus import files
from pegasus.errors import Failure, UserError

_log = logging.getLogger(__name__)

_PREFIX = ".lock-"
_LEASE_SECONDS = 30.0
_RENEWAL_SECONDS = 5.0  # Cloud Storage allows one write a second to an object.
_BOOT_ID = "/proc/sys/kernel/random/boot_id"

_Writing = Callable[[], contextlib.AbstractContextManager[None]]


def is_lock(path: files.Path) -> bool:
    return bool(path.name.startswith(_PREFIX))


@contextlib.contextmanager
def locked(directory: files.Path, holder: str, flag: str, writing: _Writing) -> Iterator["Lock"]:
    """Keeps another `holder` out. `writing` reports the errors of the file system.

    Makes the directory, and removes it again if nothing has been put in it.
    """
    with contextlib.ExitStack() as stack:
        with writing():
            files.check_writable(directory)
            kernel = stack.enter_context(_kernels_lock(directory, holder, flag))
            lock = Lock(directory, holder, flag, writing, kernel)
            stack.callback(lock.release)
            lock.acquire()
        yield lock


class Lock:
    def __init__(
        self, directory: files.Path, holder: str, flag: str, writing: _Writing, kernel: str
    ) -> None:
        """`kernel` names the kernel's lock that this process holds on the directory, if any."""
        self._directory, self._holder, self._flag, self._writing = directory, holder, flag, writing
        self._kernel = kernel
        # The working directory may change while the lock is held.
        home = directory if files.is_remote(directory) else files.Path(os.path.realpath(directory))
        self._file = home / f"{_PREFIX}{kernel}-{secrets.token_hex(8)}"
        self._renewals, self._renewed_at, self._is_lost = itertools.count(), 0.0, False
        self._mutex, self._released = threading.Lock(), threading.Event()

    def acquire(self) -> None:
        while True:
            stale = self._outwait_others()
            self._renewed_at = time.monotonic()
            self._write()
            # Of two processes that both write and then look, at least one sees the other.
            if self._others() == stale:
                break
            self._file.unlink(missing_ok=True)
            time.sleep(random.SystemRandom().uniform(0, _RENEWAL_SECONDS))
        for file in stale:
            file.unlink(missing_ok=True)
        threading.Thread(target=self._keep_renewing, name="pegasus-lock", daemon=True).start()

    def check(self) -> None:
        """Raises if the lock has been lost. Call it before each write or deletion."""
        with self._writing():
            self._confirm(renews=False)
        if self._is_lost:
            raise UserError(
                f"This {self._holder} has lost its lock on {self._directory}, and writes no more. "
                f"Another {self._holder} took over while this one was paused or cut off, or "
                f"{self._file.name} was deleted. If no other is running, start again."
            )

    def release(self) -> None:
        self._released.set()
        with self._mutex, _failure_ignored():  # The lease then runs out by itself.
            self._is_lost = True
            self._file.unlink(missing_ok=True)

    def _keep_renewing(self) -> None:
        while not self._released.wait(_RENEWAL_SECONDS):
            with _failure_ignored():  # `check` meets the same fault, if it lasts.
                self._confirm(renews=True)

    def _confirm(self, renews: bool) -> None:
        with self._mutex:
            if self._is_lost or _content(self._file) is None:
                self._is_lost = True
                return
            lapses_at = self._renewed_at + _LEASE_SECONDS / 2
            if renews or time.monotonic() > lapses_at:
                began = time.monotonic()
                self._write()
                # After so long a silence, another process may be taking over at this moment.
                self._is_lost = time.monotonic() > lapses_at and bool(self._others())
                self._renewed_at = began
            if self._is_lost:
                self._file.unlink(missing_ok=True)

    def _write(self) -> None:
        # Of one length, since TensorFlow's client remembers an object's size for some seconds.
        text = f"process {os.getpid()} on {socket.gethostname()}\n{next(self._renewals):012}\n"
        self._file.write_bytes(text.encode())

    def _others(self) -> dict[files.Path, bytes]:
        """A file that is being rewritten may be empty, or missing by the time that it is read."""
        found = files.named(self._file.parent, f"{_PREFIX}*")
        return {file: _content(file) or b"" for file in found if file != self._file}

    def _outwait_others(self) -> dict[files.Path, bytes]:
        """Returns the files whose processes have gone. Refuses as soon as one is renewed."""
        first, began = self._others(), time.monotonic()
        if any(map(self._may_be_held, first)):
            _log.info(
                f"%s is locked. Waiting up to {_LEASE_SECONDS:.0f} seconds, to see whether its "
                f"{self._holder} still runs.",
                self._directory,
            )
        found, is_over = first, False
        while any(map(self._may_be_held, found)) and not is_over:
            time.sleep(_RENEWAL_SECONDS / 5)
            is_over = time.monotonic() > began + _LEASE_SECONDS
            found = self._others()
            for file, content in found.items():
                if file not in first:  # It may be of a process that is about to step back.
                    first[file], began, is_over = content, time.monotonic(), False
                elif content and content != first[file]:
                    who = content.decode(errors="replace").partition("\n")[0]
                    raise _in_use(self._directory, self._holder, self._flag, f"it is {who:.200}")
        return found

    def _may_be_held(self, file: files.Path) -> bool:
        """The kernel's lock ends with its process, so one that held ours is known to have gone."""
        return not (self._kernel and file.name.startswith(f"{_PREFIX}{self._kernel}-"))


@contextlib.contextmanager
def _kernels_lock(directory: files.Path, holder: str, flag: str) -> Iterator[str]:
    """Settles it at once between the processes of one machine. Yields the lock's name, or ""."""
    if files.is_remote(directory):
        yield ""
        return
    upwards = (directory, *directory.parents)
    new = list(itertools.takewhile(lambda path: not os.path.lexists(path), upwards))
    descriptor, is_held = _flock(directory, holder, flag)
    try:
        status = os.fstat(descriptor)
        name = f"{_machine()} {status.st_dev} {status.st_ino}"
        yield hashlib.sha256(name.encode()).hexdigest()[:16] if is_held else ""
    finally:
        with contextlib.suppress(OSError):
            for path in new:
                os.rmdir(path)
        os.close(descriptor)


def _flock(directory: files.Path, holder: str, flag: str) -> tuple[int, bool]:
    while True:
        directory.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            raise _in_use(directory, holder, flag, f"`lsof {directory}` finds it") from None
        except OSError:  # Not every file system can.
            return descriptor, False
        # The last holder may have removed it between our opening and our locking.
        if directory.exists() and os.path.samestat(os.fstat(descriptor), os.stat(directory)):
            return descriptor, True
        os.close(descriptor)


def _machine() -> str:
    """Machines can share a name, but not the id that Linux gives each boot."""
    return (_content(files.Path(_BOOT_ID)) or b"").decode() or socket.gethostname()


def _content(file: files.Path) -> bytes | None:
    """Opening a file makes NFS ask its server, which asking whether it exists does not."""
    try:
        return bytes(file.read_bytes())
    except OSError as error:
        # NFS calls a file stale if another machine has deleted it.
        if isinstance(error, FileNotFoundError) or error.errno == errno.ESTALE:
            return None
        raise


def _in_use(directory: files.Path, holder: str, flag: str, hint: str) -> UserError:
    return UserError(
        f"Another {holder} is running in {directory}. Wait for it, stop it ({hint}), or choose "
        f"another {flag}."
    )


@contextlib.contextmanager
def _failure_ignored() -> Iterator[None]:
    with contextlib.suppress(UserError, Failure), files.reported("reach the lock", ""):
        yield

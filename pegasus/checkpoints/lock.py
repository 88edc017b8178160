"""One trainer to a directory. The kernel holds the lock, so it ends with its process."""

import contextlib
import fcntl
import itertools
import logging
import os
from collections.abc import Iterator

from pegasus import files
from pegasus.checkpoints.run_directory import RunDirectory
from pegasus.errors import UserError

_log = logging.getLogger(__name__)


@contextlib.contextmanager
def claimed(run: RunDirectory) -> Iterator[None]:
    """Makes the directory, and takes it away again if nothing has been put in it."""
    if files.is_remote(run.path):
        yield
        return
    upwards = (run.path, *run.path.parents)
    new = list(itertools.takewhile(lambda path: not os.path.lexists(path), upwards))
    with run.writing():
        files.check_writable(run.path)
        descriptor = _lock(run.path)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            for path in new:
                os.rmdir(path)
        os.close(descriptor)


def _lock(directory: files.Path) -> int:
    while True:
        directory.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            raise UserError(
                f"Another trainer is running in {directory}. Wait for it, stop it (`lsof "
                f"{directory}` finds it), or choose another --model_dir."
            ) from None
        except OSError as error:
            _log.warning(
                "%s cannot be locked (%s). Start no other trainer there.", directory, error
            )
            return descriptor
        # The last holder may have removed it between our opening and our locking.
        if directory.exists() and os.path.samestat(os.fstat(descriptor), os.stat(directory)):
            return descriptor
        os.close(descriptor)

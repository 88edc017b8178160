"""Checkpoints of named tensors, in the files of either engine."""

import contextlib
import importlib
import textwrap
from collections.abc import Iterator
from typing import Protocol, Self

import numpy as np

from pegasus import files
from pegasus.backend import jax, tensorflow
from pegasus.errors import Failure, UserError

STEP = "global_step"
EXAMPLES_SEEN = "examples_seen"
PROGRESS = "progress/"  # Before the name of a count since the last log line.
AVERAGE = "/ExponentialMovingAverage"  # After the name of the weight.
# After the prefix: TensorFlow's file, and the directory that Orbax writes for JAX.
INDEX, ORBAX = ".index", ".orbax"
_COMMITTED = "commit_success.txt"


class DamagedCheckpoint(UserError):
    """Or one that was deleted while it was being read."""


class Checkpoint(Protocol):
    """A bundle, or a published model. Its `str` is what messages call it."""

    shapes: dict[str, tuple[int, ...]]

    def read(self, name: str) -> np.ndarray: ...


class Bundle:
    """Reads tensors one at a time, so a large checkpoint is never in memory twice."""

    def __init__(self, prefix: files.Path) -> None:
        self.prefix = prefix
        last = commit_file(prefix)
        if not _is_there(last):
            raise self._damaged(f"it has neither {INDEX} nor {ORBAX}/{_COMMITTED}")
        engine = jax if last.name == _COMMITTED else tensorflow
        engine.require(f"The checkpoint {prefix}")
        store = importlib.import_module(f"{engine.__name__}.checkpoints")
        with self._reading():
            self._reader: Checkpoint = store.Reader(prefix)
        self.shapes = self._reader.shapes

    def __str__(self) -> str:
        return str(self.prefix)

    def read(self, name: str) -> np.ndarray:
        with self._reading():
            return self._reader.read(name)

    def verified(self) -> Self:
        """Reads all of it, which compares each tensor with its checksum."""
        for name in self.shapes:
            self.read(name)
        return self

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (MemoryError, UserError, Failure):
            raise
        except Exception as error:  # Neither library has one type for what it cannot read.
            raise self._damaged(textwrap.shorten(str(error), 300)) from error

    def _damaged(self, cause: str) -> DamagedCheckpoint:
        return DamagedCheckpoint(
            f"The checkpoint {self.prefix} is damaged or incomplete ({cause}). Copy all of "
            f"{self.prefix.name}.* again, or use an earlier checkpoint."
        )


def commit_file(prefix: files.Path) -> files.Path:
    """Returns the file that the checkpoint's engine writes last."""
    of_orbax = files.Path(f"{prefix}{ORBAX}") / _COMMITTED
    return of_orbax if _is_there(of_orbax) else files.Path(f"{prefix}{INDEX}")


def exists(prefix: files.Path) -> bool:
    return _is_there(commit_file(prefix))


def _is_there(file: files.Path) -> bool:
    with files.reported(f"reach {file}", "Check your connection and your Google credentials."):
        return bool(file.exists())


def remove(part: files.Path) -> None:
    """Takes a file or the directory of a checkpoint. What a kill leaves does not look whole."""
    if files.is_own_directory(part):
        (part / _COMMITTED).unlink(missing_ok=True)
    files.remove(part)

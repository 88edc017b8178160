"""Name-based TensorFlow checkpoints, PREFIX.index and PREFIX.data-*, as TF1 wrote them."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Protocol, Self

import numpy as np

from pegasus import files
from pegasus.backend import tf
from pegasus.errors import UserError

STEP = "global_step"
EXAMPLES_SEEN = "examples_seen"
PROGRESS = "progress/"  # Before the name of a count since the last log line.
AVERAGE = "/ExponentialMovingAverage"  # After the name of the weight.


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
        with self._reading():
            self._reader = tf.train.load_checkpoint(str(prefix))
            shapes = self._reader.get_variable_to_shape_map()
        self.shapes: dict[str, tuple[int, ...]] = {k: tuple(v) for k, v in shapes.items()}

    def __str__(self) -> str:
        return str(self.prefix)

    def read(self, name: str) -> np.ndarray:
        with self._reading():
            return np.asarray(self._reader.get_tensor(name))

    def verified(self) -> Self:
        """Reads all of it, which compares each tensor with its checksum."""
        for name in self.shapes:
            self.read(name)
        return self

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (tf.errors.OpError, RuntimeError, IndexError, ValueError) as error:
            raise DamagedCheckpoint(
                f"The checkpoint {self.prefix} is damaged or incomplete ({error}). Copy its .index "
                "and .data files again, or use an earlier checkpoint."
            ) from None


def index_file(prefix: files.Path) -> files.Path:
    """A bundle exists for as long as this file does."""
    return files.Path(f"{prefix}.index")


def write(prefix: files.Path, tensors: Mapping[str, tf.Tensor]) -> None:
    """TensorFlow renames the index into place last, so a bundle with an index is whole."""
    with tf.device("CPU"):
        tf.raw_ops.SaveV2(
            prefix=str(prefix),
            tensor_names=list(tensors),
            shape_and_slices=[""] * len(tensors),
            tensors=list(tensors.values()),
        )
    files.sync(files.Path(f"{prefix}.data-00000-of-00001"))
    files.sync(index_file(prefix))

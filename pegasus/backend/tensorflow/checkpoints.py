"""Name-based TensorFlow checkpoints, PREFIX.index and PREFIX.data-*, as TF1 wrote them."""

import os
import re
import tempfile
from collections.abc import Mapping

import numpy as np

from pegasus import files
from pegasus.backend.tensorflow import tf

_NOT_THE_FILES_FAULT = (
    tf.errors.AbortedError,
    tf.errors.CancelledError,
    tf.errors.DeadlineExceededError,
    tf.errors.PermissionDeniedError,
    tf.errors.ResourceExhaustedError,
    tf.errors.UnauthenticatedError,
    tf.errors.UnavailableError,
)


def is_the_engines_fault(error: Exception) -> bool:
    return isinstance(error, _NOT_THE_FILES_FAULT)


class Reader:
    def __init__(self, prefix: files.Path) -> None:
        # TensorFlow first takes the path for a glob, and then for a name, so no escape suits both.
        if re.search(r"[][\\]", str(prefix.parent)) and not files.is_remote(prefix):
            self._links = tempfile.TemporaryDirectory(prefix="pegasus-")
            os.symlink(os.path.abspath(prefix.parent), link := f"{self._links.name}/run")
            prefix = files.Path(link, prefix.name)
        self._reader = tf.train.load_checkpoint(str(prefix))
        shapes = self._reader.get_variable_to_shape_map()
        self.shapes: dict[str, tuple[int, ...]] = {k: tuple(v) for k, v in shapes.items()}

    def read(self, name: str) -> np.ndarray:
        return np.asarray(self._reader.get_tensor(name))


def write(prefix: files.Path, tensors: Mapping[str, tf.Tensor | np.ndarray]) -> None:
    """TensorFlow renames the index into place last, so a bundle with an index is whole."""
    with tf.device("CPU"):
        tf.raw_ops.SaveV2(
            prefix=str(prefix),
            tensor_names=list(tensors),
            shape_and_slices=[""] * len(tensors),
            tensors=list(map(tf.convert_to_tensor, tensors.values())),
        )
    for suffix in ("data-00000-of-00001", "index"):
        files.sync(files.Path(f"{prefix}.{suffix}"))

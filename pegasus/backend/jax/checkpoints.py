"""Checkpoints in Orbax's format: the directory PREFIX.orbax, with a flat dict of arrays."""

import functools
import math
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from pegasus import files
from pegasus.backend.jax import library

# Orbax starts JAX, which must not take an accelerator from another engine.
library.use_platform("cpu")

import orbax.checkpoint as ocp  # noqa: E402

# Orbax's store keeps no checksums of the arrays, so its custom metadata holds ours.
_CONTENTS = "tensors"
# Each read has a fixed cost, so tensors are read in groups of about this many values.
_GROUP_SIZE = 2**24


class Reader:
    def __init__(self, prefix: files.Path) -> None:
        self._directory = _directory(prefix)
        contents = _checkpointer().metadata(self._directory).custom_metadata[_CONTENTS]
        self.shapes: dict[str, tuple[int, ...]] = {n: tuple(shape) for n, shape, _ in contents}
        self._checksums = {name: checksum for name, _, checksum in contents}
        self._groups = {name: group for group in _grouped(self.shapes) for name in group}
        self._read_group = functools.lru_cache(maxsize=1)(self._restore)

    def read(self, name: str) -> np.ndarray:
        value: np.ndarray = self._read_group(self._groups[name])[name]
        if _checksum(value) != self._checksums[name]:
            raise ValueError(f"the checksum of {name} is wrong")
        return value

    def _restore(self, names: tuple[str, ...]) -> Any:
        wanted = ocp.args.PyTreeRestore(
            dict.fromkeys(names, 0),
            dict.fromkeys(names, ocp.RestoreArgs(restore_type=np.ndarray)),
            partial_restore=True,
        )
        return _checkpointer().restore(self._directory, args=wanted)


def write(prefix: files.Path, tensors: Mapping[str, np.ndarray]) -> None:
    """Orbax commits the directory last, so one that has been committed is whole."""
    contents = [[name, value.shape, _checksum(value)] for name, value in tensors.items()]
    directory = _directory(prefix)
    _checkpointer().save(
        directory, dict(tensors), force=True, custom_metadata={_CONTENTS: contents}
    )
    if not files.is_remote(directory):
        for path in [*files.under(directory), directory]:
            files.sync(path)


def _checkpointer() -> Any:
    # Weights hardly compress, and trying slows every save.
    return ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_compression=False))


def _directory(prefix: files.Path) -> files.Path:
    path = files.Path(f"{prefix}.orbax")
    return path if files.is_remote(path) else path.absolute()


def _checksum(value: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(value).data)


def _grouped(shapes: Mapping[str, tuple[int, ...]]) -> Iterator[tuple[str, ...]]:
    """Keeps the order of writing, which is also that of reading. The counters go together."""
    yield tuple(name for name, shape in shapes.items() if not shape)
    group, size = [], 0
    for name, shape in shapes.items():
        if shape:
            group.append(name)
            size += math.prod(shape)
        if size >= _GROUP_SIZE:
            yield tuple(group)
            group, size = [], 0
    yield tuple(group)

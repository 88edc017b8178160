"""Checkpoints in Orbax's format: the directory PREFIX.orbax, with a flat dict of arrays."""

import asyncio
import contextlib
import errno
import functools
import logging
import math
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from pegasus import environment, files
from pegasus.backend.checkpoints import remove_checkpoint_file
from pegasus.backend.jax import jax, use_platform
from pegasus.backend.jax.sharding import HostShards, weighted_sum

# Orbax starts JAX, which must not take an accelerator from another engine.
use_platform("cpu")

with environment.importing("Orbax"):
    import orbax.checkpoint as ocp

# Orbax's store keeps no checksums of the arrays, so its custom metadata holds ours.
_CONTENTS = "tensors"
_SHARDED = "sharded"  # The names of those whose checksum is a `weighted_sum`, and not a CRC.
# Each read has a fixed cost, so tensors are read in groups of about this many values.
_GROUP_SIZE = 2**24
# The store raises ValueError for everything. These statuses say nothing against the checkpoint.
_REFUSED = ("PERMISSION_DENIED", "UNAUTHENTICATED")
_MAY_PASS = ("ABORTED", "DEADLINE_EXCEEDED", "RESOURCE_EXHAUSTED", "UNAVAILABLE")

# Each of Orbax's threads logs a traceback of the error that the save goes on to raise.
logging.getLogger("absl").addFilter(
    lambda record: not (record.exc_info and _as_os_error(record.exc_info[1]))
)


def _unless_a_late_write(report: Callable[[Any], object], unraisable: Any) -> None:
    """After one write of a shard has failed, each of the others finds Orbax's event loop closed."""
    if unraisable.object is not None or str(unraisable.exc_value) != "Event loop is closed":
        report(unraisable)


sys.unraisablehook = functools.partial(_unless_a_late_write, sys.unraisablehook)


def is_the_engines_fault(error: Exception) -> bool:
    """JAX raises RuntimeError if it cannot start or run, and Orbax other types for a bad file."""
    return isinstance(error, RuntimeError) and not isinstance(error, RecursionError)


class Reader:
    def __init__(self, prefix: files.Path) -> None:
        self._directory = _directory(prefix)
        with self._reported():
            metadata = _checkpointer().metadata(self._directory).custom_metadata
        contents, self._sharded = metadata[_CONTENTS], set(metadata.get(_SHARDED, ()))
        self.shapes: dict[str, tuple[int, ...]] = {n: tuple(shape) for n, shape, _ in contents}
        self._checksums = {name: checksum for name, _, checksum in contents}
        self._groups = {name: group for group in _grouped(self.shapes) for name in group}
        self._read_group = functools.lru_cache(maxsize=1)(self._restore)

    def read(self, name: str) -> np.ndarray:
        value: np.ndarray = self._read_group(self._groups[name])[name]
        if (weighted_sum if name in self._sharded else _checksum)(value) != self._checksums[name]:
            raise ValueError(f"the checksum of {name} is wrong")
        return value

    def _restore(self, names: tuple[str, ...]) -> Any:
        wanted = ocp.args.PyTreeRestore(
            dict.fromkeys(names, 0),
            dict.fromkeys(names, ocp.RestoreArgs(restore_type=np.ndarray)),
            partial_restore=True,
        )
        with self._reported():
            return _checkpointer().restore(self._directory, args=wanted)

    @contextlib.contextmanager
    def _reported(self) -> Iterator[None]:
        """Reports network errors of Orbax's store, whose client can fail where ours succeeds."""
        try:
            yield
        except Exception as error:
            if not (files.is_remote(self._directory) and (failure := _as_os_error(error))):
                raise
            with files.reported(f"read {self._directory}", files.access_fix(self._directory)):
                raise failure from error


def write(
    prefix: files.Path, tensors: Mapping[str, np.ndarray | HostShards], by_all_hosts: bool = False
) -> None:
    """Orbax commits the directory last, so one that has been committed is whole."""
    pairs = {
        name: value if isinstance(value, HostShards) else (value, _checksum(value))
        for name, value in tensors.items()
    }
    metadata = {
        _CONTENTS: [[name, array.shape, checksum] for name, (array, checksum) in pairs.items()],
        _SHARDED: [name for name, value in tensors.items() if isinstance(value, HostShards)],
    }
    directory, is_first = _directory(prefix), not (by_all_hosts and jax.process_index())
    if is_first:
        # Orbax's own `force` needs leave to read the bucket's settings, which a writer may lack.
        remove_checkpoint_file(directory)
    try:
        arrays = {name: array for name, (array, _) in pairs.items()}
        _checkpointer(by_all_hosts).save(directory, arrays, custom_metadata=metadata)
    except ValueError as error:
        if failure := _as_os_error(error):
            raise failure from error
        raise
    if not files.is_remote(directory):
        for path in [*files.under(directory), directory]:
            files.sync(path)


def _as_os_error(error: BaseException | None) -> OSError | None:
    """Finds a failure of the store's file system, which Orbax may have wrapped."""
    while error:
        if number := re.search(r"\[os_error_code='(\d+)'\]", str(error)):
            return OSError(int(number[1]), os.strerror(int(number[1])))
        status = re.match(r"([A-Z_]+): .*?(?= \[[a-z_ ]+=|$)", str(error), re.DOTALL)
        if status and status[1] in (*_REFUSED, *_MAY_PASS):
            return OSError(errno.EACCES if status[1] in _REFUSED else errno.EIO, status[0])
        error = error.__cause__
    return None


class _NumpyHandler(ocp.type_handlers.NumpyHandler):
    """Reports a failed write only when the others have ended.

    Orbax's own abandons them, and they go on to make files after we have cleared up.
    """

    def __init__(self) -> None:
        super().__init__()
        self._writes: list[asyncio.Future[None]] = []
        self._has_failed = False

    async def _open_and_write(self, *arguments: Any) -> None:
        self._writes.append(asyncio.ensure_future(super()._open_and_write(*arguments)))
        try:
            await self._writes[-1]
        except Exception:
            if not self._has_failed:  # The first error fails the save.
                self._has_failed = True
                await asyncio.wait(self._writes)
                raise


def _checkpointer(by_all_hosts: bool = False) -> Any:
    # Given the hosts, Orbax waits for them by JAX's coordinator. By default it would use the
    # devices, which are busy with the next steps.
    hosts = set(range(jax.process_count())) if by_all_hosts else {jax.process_index()}
    options = ocp.options.MultiprocessingOptions(min(hosts), hosts)
    # Orbax turns replica-parallel saving off for GPUs, but knows them only by JAX_PLATFORMS.
    of_shards = ocp.type_handlers.ArrayHandler(use_replica_parallel=False)
    handler = ocp.PyTreeCheckpointHandler(
        use_compression=False,  # Weights hardly compress, and trying slows every save.
        multiprocessing_options=options,
        type_handler_registry=ocp.type_handlers.create_type_handler_registry(
            (np.ndarray, _NumpyHandler()), (jax.Array, of_shards)
        ),
    )
    return ocp.Checkpointer(handler, multiprocessing_options=options)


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

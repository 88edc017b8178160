"""Writes checkpoints while training goes on."""

import functools
import logging
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

from pegasus.backend.device import Device
from pegasus.backend.ops import Tensor
from pegasus.checkpoints.run_directory import RunDirectory

_log = logging.getLogger(__name__)


class Saver:
    """Writes one at a time, so it holds at most one copy of the state. Leaving waits for it."""

    def __init__(self, run: RunDirectory, keep: int, device: Device) -> None:
        self._run, self._keep, self._device = run, keep, device
        self._thread = ThreadPoolExecutor(1, "pegasus-saver")
        self._writing: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._thread:
            self.wait()

    def save(
        self, step: int, snapshot: Callable[[], Mapping[str, Tensor]], also_keep: int | None
    ) -> None:
        self.wait()
        self._writing = self._thread.submit(self._write, step, snapshot(), also_keep)

    def check(self) -> None:
        """Raises the error of a write that has failed."""
        if self._writing and self._writing.done():
            self.wait()

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _write(self, step: int, tensors: Mapping[str, Tensor], also_keep: int | None) -> None:
        write = functools.partial(self._device.write_checkpoint, tensors=tensors)
        _log.info("Saved %s.", self._run.save(step, write, self._keep, also_keep))

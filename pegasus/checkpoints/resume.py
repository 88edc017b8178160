"""Finds the checkpoint that a run goes on from, and what it holds besides the weights."""

import contextlib
import dataclasses
import functools
import itertools
import logging
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np

from pegasus import files
from pegasus.checkpoints import store
from pegasus.checkpoints.run_directory import RunDirectory
from pegasus.checkpoints.store import Bundle, DamagedCheckpoint
from pegasus.errors import UserError

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class ResumeState:
    """What a resume restores besides the weights: optimizer state, step, and place in the data."""

    bundle: Bundle
    damaged: Sequence[files.Path]  # Newer checkpoints of the run that could not be read.

    @classmethod
    def find(cls, run: RunDirectory) -> Self | None:
        """Takes the run's newest checkpoint that is whole. Returns None for a new run."""
        run.facts()  # Refuses a directory that must not be written to.
        errors = {}
        for prefix in run.checkpoints.newest_first():
            try:
                bundle = _verified(run, prefix)
            except DamagedCheckpoint as error:
                errors[prefix] = error
                continue
            for damaged in errors:
                _log.warning("%s is damaged or missing. Going on from %s.", damaged, prefix)
            return cls(bundle, list(errors))
        for prefix, damage in errors.items():
            if run.checkpoints.files_of(prefix.name):
                raise damage
            _log.warning("%s is missing, and there is no other. Starting again.", prefix)
        return None

    @functools.cached_property
    def step(self) -> int:
        return store.integer(self.bundle, store.STEP)

    def examples_seen(self, default: int = 0) -> int:
        return store.integer(self.bundle, store.EXAMPLES_SEEN, default)

    def counters(self) -> dict[str, float]:
        """Returns the callbacks' counters, such as the sums since the last log line."""
        names = (name for name in self.bundle.shapes if name.startswith(store.PROGRESS))
        return {n.removeprefix(store.PROGRESS): float(self.bundle.read(n)) for n in names}

    def require(self, names: Iterable[str]) -> None:
        if missing := sorted({*names, store.STEP} - self.bundle.shapes.keys()):
            raise UserError(
                f"{self.bundle} cannot be resumed, as it lacks {missing[0]}. Pass it "
                "as --train_init_checkpoint, with a new --model_dir."
            )

    def check_base(self, checksum: np.ndarray) -> None:
        """Refuses other frozen weights than the run has stored, which they would replace."""
        if self.differs(store.BASE_CHECKSUM, checksum):
            raise UserError(f"{self.bundle} has other frozen weights. Set freeze as it was.")

    def differs(self, name: str, checksum: np.ndarray) -> bool:
        return store.integer(self.bundle, name, int(checksum)) != checksum

    def set_newer_aside(self, run: RunDirectory) -> None:
        """Renames newer checkpoints, which would otherwise push the coming ones out of rotation."""
        checkpoints, prefix = run.checkpoints, self.bundle.prefix
        with run.writing():
            if self.damaged:
                checkpoints.set_aside(self.damaged, prefix, "damaged")
            later = [other for other in checkpoints.steps() if other > self.step]
            if later := [other for other in later if checkpoints.at(other) != prefix]:
                checkpoints.set_aside(map(checkpoints.at, later), prefix, "abandoned")
                _log.warning(
                    "Going back from step %d. Later files are now *.abandoned.", max(later)
                )


def _verified(run: RunDirectory, prefix: files.Path) -> Bundle:
    with contextlib.suppress(DamagedCheckpoint):
        return Bundle(prefix).verified()
    # The engines' errors do not tell damage from a file that cannot be read just now.
    parts = [*run.checkpoints.files_of(prefix.name), *run.checkpoints.files_of(store.BASE)]
    for file in itertools.chain(*map(files.under, parts)):
        with files.reported(f"read {file}", "Check its permissions."), file.open("rb") as stream:
            stream.read(1)
    return Bundle(prefix).verified()

"""The checkpoints in a directory, and TensorFlow's `checkpoint` file that lists them.

Every change is made in an order that a kill may interrupt anywhere.
"""

import dataclasses
import re
import time
from collections.abc import Callable, Iterable

from pegasus import files
from pegasus.checkpoints import bundles
from pegasus.errors import UserError

_PAUSES_TO_SHOW = (0, 1, 2, 4, 8)
_BUNDLE_SUFFIX = r"\.(index|orbax|meta|data-\d+-of-\d+)"
# TensorFlow's CheckpointState, as text. Only the last part of each path is used, because the
# original recorded absolute ones and directories get moved.
_STATE_LINE = re.compile(r'^\s*(#?\w+):\s*"(?:.*/)?(.*)"\s*$', re.MULTILINE)
_NEWEST, _KEPT = "model_checkpoint_path", "all_model_checkpoint_paths"
_WRITING = "#writing"  # A comment to TensorFlow. It is the newest as soon as it is whole.


@dataclasses.dataclass(frozen=True)
class CheckpointList:
    directory: files.Path

    def at(self, step: int) -> files.Path:
        return self.directory / f"model.ckpt-{step}"

    def has(self, step: int) -> bool:
        return self._exists(self.at(step).name)

    def shows(self, step: int) -> bool:
        """Allows for a network file system that is slow to show what another host wrote."""
        for pause in _PAUSES_TO_SHOW:
            time.sleep(pause)
            if step in self.steps():
                return True
        return False

    def newest(self) -> files.Path | None:
        return next((prefix for prefix in self.newest_first() if self._exists(prefix.name)), None)

    def newest_first(self) -> list[files.Path]:
        """Starts with the one that the list names as the newest, even if that is not there."""
        if not self.directory.is_dir():
            return []
        steps = self.steps()
        names = [*filter(self._exists, self._listed(_WRITING)), *self._listed(_NEWEST)]
        named = [self.directory / name for name in names[:1]]
        limit = step_in_name(named[0]) if named else None
        # A list that has been edited to name an earlier step takes the run back to it.
        earlier = {step for step in steps if limit is None or step < limit}
        if earlier or (named and self._exists(named[0].name)):
            steps = earlier
        return named + [self.at(step) for step in sorted(steps, reverse=True)]

    def add(
        self, step: int, write: Callable[[files.Path], None], keep: int, spared: Iterable[int] = ()
    ) -> files.Path:
        """Of those listed, keeps the `spared` steps and the last `keep`, or all if that is 0."""
        name, before = self.at(step).name, self.newest()
        listed = [*(other for other in self._kept() if other != name), name]
        self._write(before.name if before else None, listed[:-1], writing=name)
        try:
            write(self.at(step))
        except Exception:
            self.sweep()  # Gives a full disk its room back.
            raise
        self._write(name, listed)
        staying = {*listed[-keep:], *(self.at(step).name for step in spared)}
        if old := [other for other in listed if other not in staying]:
            for other in old:
                self._delete(other)
            self._write(name, [other for other in listed if other in staying])
        return self.at(step)

    def release(self, step: int) -> None:
        """Takes a checkpoint off the list, so that rotation never deletes it."""
        if newest := self.newest():
            self._write(newest.name, [name for name in self._kept() if name != self.at(step).name])

    def set_aside(self, prefixes: Iterable[files.Path], newest: files.Path, reason: str) -> None:
        """Renames their files, so that nothing reads or deletes them."""
        names = [prefix.name for prefix in prefixes]
        self._write(newest.name, [name for name in self._kept() if name not in names])
        for name in names:
            for file in self.files_of(name):
                aside = file.with_name(f"{file.name}.{reason}")
                files.remove(aside)
                file.rename(aside)

    def steps(self) -> set[int]:
        names = (file.name for file in files.named(self.directory, "model.ckpt-*"))
        found = (re.fullmatch(r"model\.ckpt-(0|[1-9][0-9]*)\.(index|orbax)", n) for n in names)
        return {int(m[1]) for m in found if m and (m[2] == "index" or self.has(int(m[1])))}

    def sweep(self) -> None:
        """Deletes what was being written or deleted when a trainer died."""
        for pattern in ("model.ckpt-*.tempstate*", "model.ckpt-*.orbax-checkpoint-tmp*"):
            for file in files.named(self.directory, pattern):
                files.remove(file)
        for name in self._listed(_KEPT, _WRITING):
            if not self._exists(name):
                self._delete(name)

    def files_of(self, name: str) -> list[files.Path]:
        """The index comes first: without it, what is left does not look whole."""
        own = re.compile(re.escape(name) + _BUNDLE_SUFFIX).fullmatch
        found = [f for f in files.named(self.directory, "*") if own(f.name)]
        found = [f for f in found if f.is_dir() == (f.suffix == bundles.ORBAX)]
        return sorted(found, key=lambda file: file.suffix != bundles.INDEX)

    def _exists(self, name: str) -> bool:
        return bundles.exists(self.directory / name)

    def _kept(self) -> list[str]:
        return list(filter(self._exists, self._listed(_KEPT, _WRITING)))

    def _listed(self, *keys: str) -> list[str]:
        state = self.directory / "checkpoint"
        with files.reported(f"read {state}", "Check its permissions."):
            text = state.read_bytes().decode("utf-8-sig", "replace") if state.exists() else ""
        return list({name: None for found, name in _STATE_LINE.findall(text) if found in keys})

    def _write(self, newest: str | None, kept: list[str], writing: str = "") -> None:
        lines = [f'{_NEWEST}: "{newest}"\n'] if newest else []
        lines += [f'{_KEPT}: "{other}"\n' for other in kept]
        lines += [f'{_WRITING}: "{writing}"\n'] if writing else []
        files.write_atomically(self.directory / "checkpoint", "".join(lines).encode())

    def _delete(self, name: str) -> None:
        for file in self.files_of(name):
            bundles.remove(file)


def step_in_name(prefix: files.Path) -> int | None:
    number = re.search(r"-([0-9]+)$", prefix.name)
    return int(number[1]) if number else None


def find_checkpoint(location: str, flag: str) -> files.Path:
    """Takes a checkpoint's prefix, one of its files, or a directory with checkpoints."""
    path = files.user_path(location)
    if prefix := CheckpointList(path).newest():
        return prefix
    prefix = files.Path(re.sub(_BUNDLE_SUFFIX + "$", "", str(path)))
    if bundles.exists(prefix):
        return prefix
    if (path / "config.json").exists():
        raise UserError(
            f"{location} looks like a model of transformers'. Set {flag}=hf:{location}."
        )
    nearby = CheckpointList(path.parent).newest()
    raise UserError(
        f"There is no checkpoint at {location}. Set {flag} to a run's directory or to a prefix "
        f"such as {nearby or 'DIR/model.ckpt-1000'}."
    )

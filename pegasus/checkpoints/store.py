"""Checkpoints on disk: reading one of either engine, and listing and rotating those of a run."""

import contextlib
import dataclasses
import importlib
import itertools
import re
import textwrap
import time
import zlib
from collections.abc import Callable, Iterable
from typing import Protocol, Self, TypeVar

import numpy as np

from pegasus import environment, files, quiet_tensorflow
from pegasus.backend.checkpoints import COMMITTED, INDEX, ORBAX, remove_checkpoint_file
from pegasus.errors import Failure, NotThereYet, UserError, in_brief

_T = TypeVar("_T")

STEP = "global_step"
EXAMPLES_SEEN = "examples_seen"
PROGRESS = "progress/"  # The prefix of the names of the callbacks' counters.
LORA_SCALE = "lora_scale"
# A run stores its frozen weights once, under this prefix.
BASE = "base.ckpt"
# The base holds the first, and each checkpoint that needs it holds the same number as the second.
OWN_CHECKSUM, BASE_CHECKSUM = "checksums/own", "checksums/base"
TEACHER_CHECKSUM = "checksums/teacher"


class DamagedCheckpoint(UserError):
    """A checkpoint cannot be read, or was deleted while it was being read."""


class Checkpoint(Protocol):
    """Named tensors, from a `Bundle` or a hub model. Messages name it by its `str`."""

    shapes: dict[str, tuple[int, ...]]

    def read(self, name: str) -> np.ndarray: ...


class Bundle:
    """A checkpoint of either engine, with its base. It reads a tensor at a time, to save memory."""

    def __init__(self, prefix: files.Path) -> None:
        self.prefix = prefix
        last = commit_file(prefix)
        if not last.exists():
            raise self._damaged(f"it has neither {INDEX} nor {ORBAX}/{COMMITTED}")
        is_orbax = last.name == COMMITTED
        (environment.require_jax if is_orbax else quiet_tensorflow.load)(f"The checkpoint {prefix}")
        engine = "jax" if is_orbax else "tensorflow"
        self._store = store = importlib.import_module(f"pegasus.backend.{engine}.checkpoints")
        self._reader: Checkpoint = self._reading(lambda: store.Reader(prefix))
        self.shapes = self._reader.shapes
        self._base = self._open_base() if BASE_CHECKSUM in self.shapes else None
        self.frozen = self._base.shapes.keys() - {OWN_CHECKSUM} if self._base else set()
        if self._base:
            self.shapes = self.shapes | self._base.shapes

    def __str__(self) -> str:
        return str(self.prefix)

    def read(self, name: str) -> np.ndarray:
        if name not in self._reader.shapes and self._base:
            return self._base.read(name)
        return self._reading(lambda: self._reader.read(name))

    def verified(self) -> Self:
        """Reads all of it, which compares each tensor with its checksum."""
        for name in self.shapes:
            self.read(name)
        return self

    def _open_base(self) -> "Bundle":
        wanted = self._reading(lambda: self._reader.read(BASE_CHECKSUM))
        base = Bundle(prefix) if exists(prefix := self.prefix.parent / BASE) else None
        if not (base and OWN_CHECKSUM in base.shapes and base.read(OWN_CHECKSUM) == wanted):
            raise DamagedCheckpoint(
                f"The checkpoint {self.prefix} holds only the weights that were trained, and "
                f"{prefix} is {'of another run' if base else 'missing'}. Copy {BASE}.* from the "
                "checkpoint's own run."
            )
        return base

    def _reading(self, read: Callable[[], _T], is_repeated: bool = False) -> _T:
        """Reports damage only if a read fails twice while the files can be reached.

        Both engines give some outages and refusals the errors of a bad or missing file.
        """
        try:
            return read()
        except (MemoryError, UserError, Failure):
            raise
        except Exception as error:  # Neither library has one type for what it cannot read.
            if files.may_pass(error):
                with files.reported(f"read {self.prefix}", files.access_fix(self.prefix)):
                    raise
            self._check_access()
            is_the_machines = isinstance(error, ImportError | OSError) and not isinstance(
                error, FileNotFoundError | NotADirectoryError | IsADirectoryError
            )
            if is_the_machines or self._store.is_the_engines_fault(error):
                raise Failure(
                    f"Cannot read {self.prefix} ({in_brief(error)}). That is no sign of damage, so "
                    "remove the cause and try again."
                ) from error
            if is_repeated:
                raise self._damaged(textwrap.shorten(str(error), 300)) from error
        return self._reading(read, is_repeated=True)

    def _check_access(self) -> None:
        for part in CheckpointList(self.prefix.parent).files_of(self.prefix.name):
            for path in files.under(part):
                with (
                    files.reported(f"read {path}", files.access_fix(path)),
                    contextlib.suppress(FileNotFoundError),
                    path.open("rb") as file,
                ):
                    file.read(1)

    def _damaged(self, cause: str) -> DamagedCheckpoint:
        return DamagedCheckpoint(
            f"The checkpoint {self.prefix} is damaged or incomplete ({cause}). Copy all of "
            f"{self.prefix.name}.* again, or use an earlier checkpoint."
        )


def checksum(values: Iterable[np.ndarray], so_far: np.ndarray | int = 0) -> np.ndarray:
    total = int(so_far)
    for value in values:
        total = zlib.crc32(np.ascontiguousarray(value).data, total)
    return np.array(total, np.int64)


def commit_file(prefix: files.Path) -> files.Path:
    """Returns the file that the checkpoint's engine writes last."""
    of_orbax = files.Path(f"{prefix}{ORBAX}") / COMMITTED
    return of_orbax if of_orbax.exists() else files.Path(f"{prefix}{INDEX}")


def exists(prefix: files.Path) -> bool:
    return bool(commit_file(prefix).exists())


_PAUSES_TO_SHOW = (0, 1, 2, 4, 8)
_BUNDLE_SUFFIX = r"\.(index|orbax|meta|data-\d+-of-\d+)"
# TensorFlow's CheckpointState, as text. Only the last part of each path is used, because the
# original recorded absolute ones and directories get moved.
_STATE_LINE = re.compile(r'^\s*(#?\w+):\s*"(?:.*/)?(.*)"\s*$', re.MULTILINE)
_NEWEST, _KEPT = "model_checkpoint_path", "all_model_checkpoint_paths"
_WRITING = "#writing"  # A comment to TensorFlow. It is the newest as soon as it is whole.


def is_soon(is_visible: Callable[[], bool]) -> bool:
    for pause in _PAUSES_TO_SHOW:
        time.sleep(pause)
        if is_visible():
            return True
    return False


@dataclasses.dataclass(frozen=True)
class CheckpointList:
    """The checkpoints in a directory, and TensorFlow's `checkpoint` file that lists them.

    Every change is made in an order that a kill may interrupt anywhere.
    """

    directory: files.Path
    # Called before each change. It raises if the trainer has lost the run's lock.
    check_lock: Callable[[], None] = lambda: None

    def at(self, step: int) -> files.Path:
        return self.directory / f"model.ckpt-{step}"

    def has(self, step: int) -> bool:
        return self._exists(self.at(step).name)

    def shows(self, step: int) -> bool:
        """Tells whether another host's checkpoint is visible, waiting for a slow file system."""
        return is_soon(lambda: step in self.steps())

    def newest(self) -> files.Path | None:
        return next((prefix for prefix in self.newest_first() if self._exists(prefix.name)), None)

    def newest_first(self) -> list[files.Path]:
        """Lists the prefixes. The first is the one named as the newest, even if it is missing."""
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
        """Writes a checkpoint, and deletes listed ones but for the last `keep` and the `spared`.

        A `keep` of 0 deletes none.
        """
        name, before = self.at(step).name, self.newest()
        listed = [*(other for other in self._kept() if other != name), name]
        self._write(before.name if before else None, listed[:-1], writing=name)
        self._write_whole(name, write)
        self._write(name, listed)
        staying = {*listed[-keep:], *(self.at(step).name for step in spared)}
        if old := [other for other in listed if other not in staying]:
            for other in old:
                self._delete(other)
            self._write(name, [other for other in listed if other in staying])
        return self.at(step)

    def add_base(self, write: Callable[[files.Path], None]) -> None:
        self.delete_base()  # A killed start may have left another engine's.
        self._write_whole(BASE, write)

    def delete_base(self) -> None:
        self._delete(BASE)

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
        endings = (".tempstate*", ".orbax-checkpoint-tmp*")
        for start, ending in itertools.product(("model.ckpt-*", f"{BASE}*"), endings):
            for file in files.named(self.directory, start + ending):
                self.check_lock()
                files.remove(file)
        for name in self._listed(_KEPT, _WRITING):
            if not self._exists(name):
                self._delete(name)

    def files_of(self, name: str) -> list[files.Path]:
        """Lists a checkpoint's files with the index first, which is the order to delete them in."""
        own = re.compile(re.escape(name) + _BUNDLE_SUFFIX).fullmatch
        found = [f for f in files.named(self.directory, "*") if own(f.name)]
        found = [f for f in found if f.is_dir() == (f.suffix == ORBAX)]
        return sorted(found, key=lambda file: file.suffix != INDEX)

    def _write_whole(self, name: str, write: Callable[[files.Path], None]) -> None:
        """Leaves nothing of a write that fails, which also gives a full disk its room back."""
        was_there = self._exists(name)
        self.check_lock()
        try:
            write(self.directory / name)
        except Exception:
            self.check_lock()
            # If this fails too, the first error is the one to report, and the next start sweeps.
            with contextlib.suppress(UserError, Failure), files.reported("clear up", ""):
                self.sweep()
                if not was_there:
                    self._delete(name)  # It looks whole if only flushing it to disk has failed.
            raise

    def _exists(self, name: str) -> bool:
        return exists(self.directory / name)

    def _kept(self) -> list[str]:
        return list(filter(self._exists, self._listed(_KEPT, _WRITING)))

    def _listed(self, *keys: str) -> list[str]:
        state = self.directory / "checkpoint"
        with files.reported(f"read {state}", files.access_fix(state)):
            text = state.read_bytes().decode("utf-8-sig", "replace") if state.exists() else ""
        return list({name: None for found, name in _STATE_LINE.findall(text) if found in keys})

    def _write(self, newest: str | None, kept: list[str], writing: str = "") -> None:
        lines = [f'{_NEWEST}: "{newest}"\n'] if newest else []
        lines += [f'{_KEPT}: "{other}"\n' for other in kept]
        lines += [f'{_WRITING}: "{writing}"\n'] if writing else []
        self.check_lock()
        files.write_atomically(self.directory / "checkpoint", "".join(lines).encode())

    def _delete(self, name: str) -> None:
        for file in self.files_of(name):
            self.check_lock()
            remove_checkpoint_file(file)


def integer(checkpoint: "Checkpoint", name: str, default: int = 0) -> int:
    return int(checkpoint.read(name)) if name in checkpoint.shapes else default


def step_in_name(prefix: files.Path) -> int | None:
    number = re.search(r"-([0-9]+)$", prefix.name)
    return int(number[1]) if number else None


def find_checkpoint(location: str, flag: str) -> files.Path:
    """Returns the prefix, given a prefix, one of its files, or a directory of checkpoints."""
    path = files.user_path(location)
    if prefix := CheckpointList(path).newest():
        return prefix
    prefix = files.Path(re.sub(_BUNDLE_SUFFIX + "$", "", str(path)))
    if exists(prefix):
        return prefix
    if (path / "model.bin").exists():
        raise UserError(
            f"{location} looks like a model of CTranslate2's. Only a whole export of ours can be "
            f"run, and none can be trained. Set {flag} to its run."
        )
    if (path / "config.json").exists():
        raise UserError(
            f"{location} looks like a model of transformers'. Set {flag}=hf:{location}."
        )
    nearby = None
    with contextlib.suppress(UserError):  # It is only an example, and the parent may be closed.
        nearby = CheckpointList(path.parent).newest()
    may_be_published = re.fullmatch(r"\w[\w.-]*/[\w.-]+", location) and not path.parent.exists()
    raise (UserError if path.is_file() else NotThereYet)(
        f"There is no checkpoint at {location}. Set {flag} to a run's directory or to a prefix "
        f"such as {nearby or 'DIR/model.ckpt-1000'}."
        + (f" For a model on the hub, write hf:{location}." if may_be_published else "")
    )

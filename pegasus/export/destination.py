"""Writes an export into a directory that holds either all of it or none."""

import contextlib
import hashlib
import json
import logging
import os
import pathlib
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

from pegasus import files, terminal
from pegasus.checkpoints.hub import CARD, CONFIG, generation
from pegasus.checkpoints.hub.model import EXPORT_RECORD, EXPORT_VERSION, RECORDED
from pegasus.checkpoints.trained import OpenModel, TrainedModel
from pegasus.errors import UserError
from pegasus.export import card, load_writer
from pegasus.params.schema import INPUT_FORM, Params, architecture

_log = logging.getLogger(__name__)

# What loaders look for first.
_ENTRY_FILES = ("adapter_config.json", "config.json", "saved_model.pb")
_CARD = "card_sha256"
_UPLOAD_BYTES = 2**26  # gcsfs makes a request of each write.


class Destination:
    """An export's directory. It replaces only an earlier export to which nothing was added."""

    def __init__(self, path: files.Path, flag: str, in_use: Sequence[files.Path] = ()) -> None:
        self.path = path if files.is_remote(path) else files.Path(os.path.realpath(path))
        self._flag, self._in_use = flag, in_use

    def check(self) -> None:
        files.check_name(self.path)
        with self._reported():
            if self.path.exists() and not self.path.is_dir():
                raise UserError(f"{self.path} is a file. Set {self._flag} to a new directory.")
            if others := self.foreign_files():
                raise UserError(
                    f"{self.path} holds {others[0]}, which is not of an export or has been edited. "
                    f"Move that away, or choose another {self._flag}."
                )
            if any(files.is_among(file, self._in_use) for file in files.under(self.path)):
                raise UserError(
                    f"{self.path} holds a file that this command or its run uses. Choose another "
                    f"{self._flag}."
                )
            if str(self.path) == os.getcwd() or os.path.ismount(self.path):
                raise UserError(
                    f"{self.path} cannot be replaced. Set {self._flag} to one inside it."
                )
            files.check_writable(self.path.parent)

    def foreign_files(self) -> list[str]:
        record = self._record()
        own = {EXPORT_RECORD, *listed} if (listed := _listed(record)) else set()
        present = set(_files_in(self.path))
        written = _digest((self.path / CARD).read_bytes()) if CARD in own & present else None
        if written != record.get(_CARD):  # People write into the card.
            own.discard(CARD)
        return sorted(present - own)

    def is_whole(self) -> bool:
        return bool(listed := _listed(self._record())) and listed <= set(_files_in(self.path))

    @contextlib.contextmanager
    def replacing(self, record: dict[str, Any]) -> Iterator[pathlib.Path]:
        """Yields a local directory, which takes this one's place if the block succeeds."""
        self.check()
        remote = files.is_remote(self.path)
        with self._reported():
            if not remote:
                self.path.parent.mkdir(parents=True, exist_ok=True)
            beside = None if remote else self.path.parent
            with tempfile.TemporaryDirectory(
                ".partial", f".{self.path.name[:200]}.", beside
            ) as room:
                new = pathlib.Path(room, "new")
                new.mkdir()
                yield new
                whole = {"export_version": EXPORT_VERSION, **record, "files": _files_in(new)}
                (new / EXPORT_RECORD).write_text(json.dumps(whole, indent=2))
                self.check()
                if remote:
                    self._upload(new)
                else:
                    self._swap(new, pathlib.Path(room, "old"))

    def _swap(self, new: pathlib.Path, old: pathlib.Path) -> None:
        for path in (*new.rglob("*"), new):
            if path.is_file():
                shutil.copymode(new / EXPORT_RECORD, path)  # Some writers ignore the umask.
            files.sync(files.Path(path))
        if self.path.exists():
            os.rename(self.path, old)
        try:
            os.rename(new, self.path)
        except BaseException:
            if old.exists() and not self.path.exists():
                os.rename(old, self.path)
            raise
        files.sync(self.path.parent)

    def _upload(self, new: pathlib.Path) -> None:
        """Uploads the file that loaders look for last, since a bucket cannot rename a directory."""
        for name in sorted(_files_in(self.path), key=_turn, reverse=True):
            (self.path / name).unlink()
        for name in sorted(_files_in(new), key=_turn):
            with (new / name).open("rb") as source, (self.path / name).open("wb") as copy:
                shutil.copyfileobj(source, copy, _UPLOAD_BYTES)

    def _record(self) -> dict[str, Any]:
        if (file := self.path / EXPORT_RECORD).exists():
            content = file.read_bytes()
            with contextlib.suppress(ValueError, KeyError, TypeError):
                record: dict[str, Any] = json.loads(content)
                if record["export_version"] and isinstance(record["files"], list):
                    return record
        return {}

    def _reported(self) -> contextlib.AbstractContextManager[None]:
        return files.reported(
            f"write {self.path}", f"Set {self._flag} to a writable place with room."
        )


def _listed(record: dict[str, Any]) -> set[str]:
    return set(map(str, record.get("files", [])))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _turn(name: str) -> int:
    return 0 if name == EXPORT_RECORD else 2 if name in _ENTRY_FILES else 1


def _files_in(directory: os.PathLike[str]) -> list[str]:
    found = []
    for path in files.named(files.Path(directory), "*"):
        name = path.name.rstrip("/")
        is_directory = files.is_own_directory(path)
        found += [f"{name}/{inner}" for inner in _files_in(path)] if is_directory else [name]
    return found


def export(
    trained: OpenModel, name: str, destination: Destination, scores: card.Scores = ()
) -> None:
    if not isinstance(trained, TrainedModel):
        raise UserError(f"{trained.place} cannot be exported again. Set --model_dir to its run.")
    writer = load_writer(name)
    writer.check(trained.params, trained.vocabulary)
    if trained.params.long_inputs == "chunk":
        _log.warning("An export truncates a long input, whatever long_inputs says.")
    if trained.params.rerank:
        _log.warning("An export gives its likeliest summary, whatever rerank says.")
    record = {
        "format": name,
        "step": trained.step,
        "weights": "averaged" if trained.averaged else "live",
        "params": _of_its_use(trained.params),
    }
    with terminal.busy(f"writing {destination.path}"), destination.replacing(record) as directory:
        writer.write(trained, directory, name)
        text = card.render(trained, name, scores, holds_its_base=(directory / CONFIG).exists())
        (directory / CARD).write_text(text, encoding="utf-8")
        record[_CARD] = _digest(text.encode())
    _log.info("Exported %s to %s, as %s.", trained, destination.path, name)


def _of_its_use(params: Params) -> dict[str, object]:
    """Returns the params that using the model needs, and none about the data or the machine."""
    names = (*architecture(), *INPUT_FORM, *RECORDED, *generation.PARAMS)
    return {name: getattr(params, name) for name in names}

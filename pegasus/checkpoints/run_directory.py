"""The files of a run. docs/run-directory.md describes them."""

import contextlib
import dataclasses
import json
import re
import time
from collections.abc import Mapping
from typing import Any

from pegasus import files
from pegasus.backend import tf
from pegasus.checkpoints import bundles
from pegasus.checkpoints.step_log import StepLog
from pegasus.errors import UserError
from pegasus.params.schema import Params
from pegasus.text.vocabulary import Vocabulary

FORMAT_VERSION = 1
_PAUSES_TO_SHOW = (0, 1, 2, 4, 8)
_BUNDLE_SUFFIX = r"\.(index|meta|data-\d+-of-\d+)"
# TensorFlow's CheckpointState, as text. Only the last part of each path is used, because the
# original recorded absolute ones and directories get moved.
_STATE_LINE = re.compile(r'^\s*(\w+):\s*"(?:.*/)?(.*)"\s*$', re.MULTILINE)
_NEWEST, _KEPT = "model_checkpoint_path", "all_model_checkpoint_paths"


@dataclasses.dataclass(frozen=True)
class RunDirectory:
    path: files.Path

    @property
    def vocabulary_file(self) -> files.Path:
        return self.path / "vocab.model"

    @property
    def metrics(self) -> StepLog:
        return StepLog(self.path / "metrics.jsonl")

    @property
    def evaluations(self) -> StepLog:
        return StepLog(self.path / "evaluations.jsonl")

    def saved_params(self) -> dict[str, Any] | None:
        """Returns None for a directory that this trainer has not written to."""
        record = self._record()
        return record["params"] if record else None

    def last_step(self) -> int:
        """Returns the step at which the run is to end, or stopped early; 0 if that is unknown."""
        return int((self._record() or {}).get("last_step", 0))

    def checkpoint(self, step: int) -> files.Path:
        return self.path / f"model.ckpt-{step}"

    def has_checkpoint(self, step: int) -> bool:
        return bool(bundles.index_file(self.checkpoint(step)).exists())

    def shows_checkpoint(self, step: int) -> bool:
        """Allows for a network file system that is slow to show what another host wrote."""
        for pause in _PAUSES_TO_SHOW:
            time.sleep(pause)
            if (
                self.path.is_dir()
                and bundles.index_file(self.checkpoint(step)).name in self._names()
            ):
                return True
        return False

    def best(self) -> dict[str, Any] | None:
        return self._read_json("best.json", step=int)

    def best_checkpoint(self) -> files.Path | None:
        best = self.best()
        if best and not self.has_checkpoint(best["step"]):
            raise UserError(
                f"The best checkpoint, {self.checkpoint(best['step'])}, has been deleted. Restore "
                "it, or remove --best."
            )
        return self.checkpoint(best["step"]) if best else None

    def newest_checkpoint(self) -> files.Path | None:
        """Returns the one that the `checkpoint` file names, or else the one of the highest step."""
        if not self.path.is_dir():
            return None
        names = self._listed(_NEWEST)
        if not names:
            indexes = (re.fullmatch(r"(model\.ckpt-(\d+))\.index", name) for name in self._names())
            names = [match[1] for match in sorted(filter(None, indexes), key=lambda m: -int(m[2]))]
        return self.path / names[0] if names else None

    def check_writable(self) -> None:
        """Finds out now, without making anything, what `record` would find after the set-up."""
        with self.writing():
            files.check_writable(self.path)

    def record(self, params: Params, vocabulary: Vocabulary, last_step: int) -> None:
        """Makes the directory, with all that is needed to use its checkpoints."""
        with self.writing():
            self.path.mkdir(parents=True, exist_ok=True)
            if not self.vocabulary_file.exists():
                files.write_atomically(self.vocabulary_file, vocabulary.model)
        record = {
            "format_version": FORMAT_VERSION,
            "last_step": last_step,
            "params": params.values(),
        }
        self._write_json("run.json", record)

    def end_at(self, step: int) -> None:
        record = self._record()
        if record and record.get("last_step") != step:
            self._write_json("run.json", record | {"last_step": step})

    def forget_after(self, step: int) -> None:
        """Steps after the restored one are about to be taken again."""
        with self.writing():
            self.metrics.drop_after(step)
            self.evaluations.drop_after(step)
            if (best := self.best()) and best["step"] > step:
                (self.path / "best.json").unlink()

    def mark_best(self, record: Mapping[str, Any]) -> None:
        self._write_json("best.json", record)

    def save(self, step: int, tensors: Mapping[str, tf.Tensor], keep: int) -> files.Path:
        """Adds a checkpoint and keeps the best and the last `keep` of those listed, or all if 0."""
        name = self.checkpoint(step).name
        listed = [*(other for other in self._listed(_KEPT) if other != name), name]
        spared = set(listed[-keep:])
        if best := self.best():
            spared.add(self.checkpoint(best["step"]).name)
        kept = [other for other in listed if other in spared]
        with self.writing():
            bundles.write(self.path / name, tensors)
            self._list(name, kept)
            for old in listed:
                if old not in spared:
                    self._delete(old)
        return self.path / name

    def release(self, step: int) -> None:
        """Takes a checkpoint off the list, so that rotation never deletes it."""
        if newest := self.newest_checkpoint():
            with self.writing():
                self._list(
                    newest.name, [n for n in self._listed(_KEPT) if n != self.checkpoint(step).name]
                )

    def own_files(self) -> list[files.Path]:
        """Those that no other output may replace."""
        records = [self.path / name for name in ("run.json", "best.json", "checkpoint")]
        logs = [self.metrics.path, self.evaluations.path]
        return [*records, *logs, self.vocabulary_file, *files.named(self.path, "model.ckpt*")]

    def writing(self) -> contextlib.AbstractContextManager[None]:
        return files.reported(
            f"write to {self.path}", "--model_dir must be a writable directory with free space."
        )

    def _record(self) -> dict[str, Any] | None:
        record = self._read_json("run.json", format_version=int, params=dict)
        if record and (version := record["format_version"]) > FORMAT_VERSION:
            raise UserError(f"{self.path} is in the newer format {version}. Upgrade the trainer.")
        return record

    def _read_json(self, name: str, **required: type) -> dict[str, Any] | None:
        file = self.path / name
        with files.reported(f"read {file}", "Check its permissions."):
            if not file.exists():
                return None
            content = file.read_bytes()
        with contextlib.suppress(ValueError, KeyError, TypeError):
            record: dict[str, Any] = json.loads(content)
            if all(isinstance(record[key], kind) for key, kind in required.items()):
                return record
        raise UserError(f"{file} is damaged, or is another program's. Restore it or move it away.")

    def _write_json(self, name: str, record: Mapping[str, Any]) -> None:
        with self.writing():
            files.write_atomically(self.path / name, json.dumps(record, indent=2).encode())

    def _list(self, newest: str, kept: list[str]) -> None:
        lines = [f'{_NEWEST}: "{newest}"\n', *(f'{_KEPT}: "{other}"\n' for other in kept)]
        files.write_atomically(self.path / "checkpoint", "".join(lines).encode())

    def _listed(self, key: str) -> list[str]:
        """Returns the checkpoints that stand under `key` in the `checkpoint` file and exist."""
        state = self.path / "checkpoint"
        with files.reported(f"read {state}", "Check its permissions."):
            text = state.read_bytes().decode("utf-8-sig", "replace") if state.exists() else ""
        names = dict.fromkeys(name for found, name in _STATE_LINE.findall(text) if found == key)
        return [name for name in names if bundles.index_file(self.path / name).exists()]

    def _names(self) -> list[str]:
        with files.reported(f"list {self.path}", "Check its permissions."):
            return [file.name for file in self.path.iterdir()]

    def _delete(self, checkpoint: str) -> None:
        # The index goes first, so that a kill leaves no checkpoint that looks whole.
        bundles.index_file(self.path / checkpoint).unlink()
        for name in self._names():
            if re.fullmatch(re.escape(checkpoint) + _BUNDLE_SUFFIX, name):
                (self.path / name).unlink()


def step_in_name(prefix: files.Path) -> int | None:
    number = re.search(r"-([0-9]+)$", prefix.name)
    return int(number[1]) if number else None


def find_checkpoint(location: str, flag: str) -> files.Path:
    """Takes a checkpoint's prefix, one of its files, or a directory with checkpoints."""
    path = files.user_path(location)
    if prefix := RunDirectory(path).newest_checkpoint():
        return prefix
    prefix = files.Path(re.sub(_BUNDLE_SUFFIX + "$", "", str(path)))
    if bundles.index_file(prefix).exists():
        return prefix
    nearby = RunDirectory(path.parent).newest_checkpoint()
    raise UserError(
        f"There is no checkpoint at {location}. Set {flag} to a run's directory or to a prefix "
        f"such as {nearby or 'DIR/model.ckpt-1000'}."
    )

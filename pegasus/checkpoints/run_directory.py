"""The files of a run. docs/run-directory.md describes them."""

import contextlib
import dataclasses
import json
import os
import re
import tempfile
from collections.abc import Mapping
from typing import Any

from pegasus import files
from pegasus.backend import tf
from pegasus.checkpoints import bundles
from pegasus.errors import UserError
from pegasus.params.schema import Params
from pegasus.text.vocabulary import Vocabulary

FORMAT_VERSION = 1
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
    def metrics_file(self) -> files.Path:
        return self.path / "metrics.jsonl"

    def saved_params(self) -> dict[str, Any] | None:
        """Returns None for a directory that this trainer has not written to."""
        file = self.path / "run.json"
        with files.reported(f"read {file}", "Check its permissions."):
            if not file.exists():
                return None
            content = file.read_bytes()
        try:
            record = json.loads(content)
            version, params = int(record["format_version"]), dict(record["params"])
        except (ValueError, KeyError, TypeError):
            raise UserError(
                f"{file} is damaged, or is another program's. Restore it or move it away."
            ) from None
        if version > FORMAT_VERSION:
            raise UserError(f"{self.path} is in the newer format {version}. Upgrade the trainer.")
        return params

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
        if "://" in str(self.path):
            return
        nearest = next(path for path in (self.path, *self.path.parents) if os.path.exists(path))
        with self.writing():
            tempfile.TemporaryFile(dir=nearest).close()

    def record(self, params: Params, vocabulary: Vocabulary) -> None:
        """Makes the directory, with all that is needed to use its checkpoints."""
        record = {"format_version": FORMAT_VERSION, "params": params.values()}
        with self.writing():
            self.path.mkdir(parents=True, exist_ok=True)
            if not self.vocabulary_file.exists():
                files.write_atomically(self.vocabulary_file, vocabulary.model)
            files.write_atomically(self.path / "run.json", json.dumps(record, indent=2).encode())

    def save(self, step: int, tensors: Mapping[str, tf.Tensor], keep: int) -> files.Path:
        """Adds a checkpoint and keeps the last `keep` of those listed, or all if that is 0."""
        name = f"model.ckpt-{step}"
        listed = [*(other for other in self._listed(_KEPT) if other != name), name]
        kept = listed[-keep:]
        lines = [f'{_NEWEST}: "{name}"\n', *(f'{_KEPT}: "{other}"\n' for other in kept)]
        with self.writing():
            bundles.write(self.path / name, tensors)
            files.write_atomically(self.path / "checkpoint", "".join(lines).encode())
            for old in listed[: -len(kept)]:
                self._delete(old)
        return self.path / name

    def writing(self) -> contextlib.AbstractContextManager[None]:
        return files.reported(
            f"write to {self.path}", "--model_dir must be a writable directory with free space."
        )

    def _listed(self, key: str) -> list[str]:
        """Returns the checkpoints that stand under `key` in the `checkpoint` file and exist."""
        state = self.path / "checkpoint"
        with files.reported(f"read {state}", "Check its permissions."):
            text = state.read_bytes().decode("utf-8-sig", "replace") if state.exists() else ""
        names = dict.fromkeys(name for found, name in _STATE_LINE.findall(text) if found == key)
        return [name for name in names if (self.path / f"{name}.index").exists()]

    def _names(self) -> list[str]:
        with files.reported(f"list {self.path}", "Check its permissions."):
            return [file.name for file in self.path.iterdir()]

    def _delete(self, checkpoint: str) -> None:
        # The index goes first, so that a kill leaves no checkpoint that looks whole.
        (self.path / f"{checkpoint}.index").unlink()
        for name in self._names():
            if re.fullmatch(re.escape(checkpoint) + _BUNDLE_SUFFIX, name):
                (self.path / name).unlink()


def find_checkpoint(location: str, flag: str) -> files.Path:
    """Takes a checkpoint's prefix, one of its files, or a directory with checkpoints."""
    path = files.user_path(location)
    if prefix := RunDirectory(path).newest_checkpoint():
        return prefix
    prefix = files.Path(re.sub(_BUNDLE_SUFFIX + "$", "", str(path)))
    if files.Path(f"{prefix}.index").exists():
        return prefix
    nearby = RunDirectory(path.parent).newest_checkpoint()
    raise UserError(
        f"There is no checkpoint at {location}. Set {flag} to a run's directory or to a prefix "
        f"such as {nearby or 'DIR/model.ckpt-1000'}."
    )

"""The files of a run, and the lock on them. docs/reference/run-directory.md lists them."""

import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from pegasus import files, locks
from pegasus.backend.checkpoints import remove_checkpoint_file
from pegasus.checkpoints.store import BASE, CheckpointList
from pegasus.errors import UserError
from pegasus.params import saved
from pegasus.params.schema import Params
from pegasus.text.vocabulary import FILE_NAMES, Vocabulary

FORMAT_VERSION = 3
_RECORD = "run.json"
_RECORD_TYPES = {
    "format_version": int,
    "params": dict,
    "last_step": int,
    "segment_ends": list,
    "global_batch_size": int,
    "warmup_steps": int,
    "data": dict,
    "left_out": dict,
    "batch_size_since": list,
    "published": dict,
    "origins": dict,
    "base_is_published": bool,
    "ranked_rows": int,
}
_DATA, _DATA_FILE = "data", r"(?:train|dev|test)-[0-9a-f]{16}\.jsonl"
_EVENTS = "events.out.tfevents.*"
_ORBAX = r"model\.ckpt-\d+\.orbax(\.orbax-checkpoint-tmp.*|\.damaged|\.abandoned)?"
# What training and evaluation make, in an order that never leaves a checkpoint half there.
_PRODUCTS = (
    r"model\.ckpt-\d+\.index",
    r"checkpoint|best\.json|data-index\.json|(metrics|evaluations)\.jsonl",
    r"model\.ckpt-\d+\.(index|meta|data-\d+-of-\d+)(\.tempstate\d+|\.damaged|\.abandoned)?",
    r"events\.out\.tfevents\..*",
    r"(inputs|targets|predictions|text_metrics|results|report)-\d+-"
    r"(eval_decode_.*|.*\..+)\.(txt|json|html)",
)


@dataclasses.dataclass(frozen=True)
class StepLog:
    """A file with one JSON object a line, each of which has a step."""

    path: files.Path

    def read(self) -> list[dict[str, Any]]:
        with files.reported(f"read {self.path}", files.access_fix(self.path)):
            return [record for record in map(_parse, self._lines()) if record]

    def append(self, step: int, record: Mapping[str, Any]) -> None:
        files.append(self.path, json.dumps({"step": step, **record}).encode() + b"\n")

    def drop_after(self, step: int) -> None:
        """Removes the lines of later steps, which a resume is about to take and log again."""

        def stays(line: bytes) -> bool:
            record = _parse(line)
            # Any other line is not ours to remove, unless it is a last one that a kill cut short.
            return bool(record["step"] <= step) if record else line.endswith(b"\n")

        lines = self._lines()
        kept = [line.rstrip(b"\r\n") + b"\n" for line in lines if stays(line)]
        if kept != lines:
            files.write_atomically(self.path, b"".join(kept))

    def _lines(self) -> list[bytes]:
        content: bytes = self.path.read_bytes() if self.path.exists() else b""
        return content.splitlines(keepends=True)


def _parse(line: bytes) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
    except ValueError:
        return None
    return record if isinstance(record, dict) and isinstance(record.get("step"), int) else None


@dataclasses.dataclass(frozen=True)
class RunDirectory:
    path: files.Path
    _locks: list[locks.Lock] = dataclasses.field(default_factory=list, compare=False, repr=False)

    @property
    def checkpoints(self) -> CheckpointList:
        return CheckpointList(self.path, self.check_lock)

    def vocabulary_file(self) -> files.Path | None:
        return next((self.path / name for name in FILE_NAMES if (self.path / name).exists()), None)

    @property
    def data_index_file(self) -> files.Path:
        return self.path / "data-index.json"

    @property
    def candidates(self) -> files.Path:
        return self.path / "candidates"

    def candidate_files(self) -> list[files.Path]:
        found = files.named(self.candidates, "*.jsonl")
        return [path for path in found if re.fullmatch(r"\d{6}-[0-9a-f]{16}\.jsonl", path.name)]

    def data_file(self, set_name: str, digest: str) -> files.Path:
        """Returns where the run keeps a set that was given in memory."""
        return self.path / _DATA / f"{set_name}-{digest[:16]}.jsonl"

    def data_files(self) -> list[files.Path]:
        found = files.named(self.path / _DATA, "*.jsonl")
        return [path for path in found if re.fullmatch(_DATA_FILE, path.name)]

    def own_pattern(self, pattern: str) -> str:
        """If a pattern names a set that the run keeps, returns one that is right after a move."""
        found = re.fullmatch(rf"(?s)jsonl:(?:.*/)?{_DATA}/({_DATA_FILE})", pattern)
        path = found and self.path / _DATA / found[1]
        return f"jsonl:{path}" if path and path.exists() else ""

    def is_unused(self) -> bool:
        """Tells whether it holds nothing but what a start writes before run.json."""
        others = [p for p in files.named(self.path, "*") if p.suffix != ".partial"]
        others = [p for p in others if not locks.is_lock(p)]
        if [p.name.rstrip("/") for p in others] == [_DATA] and others[0].is_dir():
            return len(files.named(others[0], "*")) == len(self.data_files())
        return not others

    @property
    def metrics(self) -> StepLog:
        return StepLog(self.path / "metrics.jsonl")

    @property
    def evaluations(self) -> StepLog:
        return StepLog(self.path / "evaluations.jsonl")

    def facts(self) -> dict[str, Any]:
        """Returns run.json with its params in today's terms, or {} if there is no run here."""
        record = self._stored_facts()
        if record:
            record["params"] = saved.upgraded(record["params"], record["format_version"])
        return record

    def _stored_facts(self) -> dict[str, Any]:
        record = self._read_json(_RECORD, format_version=int) or {}
        if (version := record.get("format_version", 0)) > FORMAT_VERSION:
            raise UserError(
                f"{self.path} is in the newer format {version}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade pegasus-trainer."
            )
        present = {key: kind for key, kind in _RECORD_TYPES.items() if key in (*record, "params")}
        if record and not _has_types(record, present):
            raise self._damaged(_RECORD)
        return record

    def saved_params(self) -> dict[str, Any] | None:
        return self.facts().get("params")

    def last_step(self) -> int:
        """Returns the step at which the run is to end, or stopped early; 0 if that is unknown."""
        return int(self.facts().get("last_step", 0))

    def first_starts(self) -> Iterator[dict[str, Any]]:
        """Yields the start.json of each start from step 0. A run can do without them."""
        for directory in sorted(files.named(self.path / "starts", "[0-9]*")):
            with contextlib.suppress(UserError):
                name = f"starts/{directory.name}/start.json"
                start = self._read_json(name, first_step=int, options=dict, working_directory=str)
                if start and start["first_step"]:
                    return
                yield from [start] if start else []

    def best(self) -> dict[str, Any] | None:
        return self._read_json("best.json", step=int)

    def best_checkpoint(self) -> files.Path | None:
        best = self.best()
        if best and not self.checkpoints.has(best["step"]):
            raise UserError(
                f"The best checkpoint, {self.checkpoints.at(best['step'])}, has been deleted. "
                "Restore it, or remove --best."
            )
        return self.checkpoints.at(best["step"]) if best else None

    def record(self, params: Params, vocabulary: Vocabulary, last_step: int, **facts: Any) -> None:
        """Makes the directory, with all that is needed to use its checkpoints."""
        with self.writing():
            self.path.mkdir(parents=True, exist_ok=True)
        record = {"format_version": FORMAT_VERSION, "last_step": last_step, **facts}
        # run.json comes first, so that a directory with any file of ours is recognised as a run.
        self._write_json(_RECORD, record | {"params": saved.recorded(params)})
        with self.writing():
            if not self.vocabulary_file():
                files.write_atomically(self.path / vocabulary.file_name, vocabulary.model)

    def end_at(self, step: int) -> None:
        record = self._stored_facts()  # Its params must stay those of its format.
        if record and record.get("last_step") != step:
            self._write_json(_RECORD, record | {"last_step": step})

    def forget_after(self, step: int) -> None:
        """Removes what a kill left behind, and the records of steps that will be taken again."""
        with self.writing():
            self.checkpoints.sweep()
            for partial in files.named(self.path, ".*.partial"):
                if files.replaced_by(partial) in self._records():
                    partial.unlink()
            self.metrics.drop_after(step)
            self.evaluations.drop_after(step)
            if (best := self.best()) and best["step"] > step:
                (self.path / "best.json").unlink()

    def clear(self, vocabulary: Vocabulary, in_use: Sequence[files.Path] = ()) -> None:
        """Readies the directory for a new run. Files that we did not make or still need stay."""
        with self.writing():
            for path in files.named(self.path, "*"):
                if re.fullmatch(_ORBAX, path.name):
                    remove_checkpoint_file(path)
            for pattern in _PRODUCTS:
                for path in files.named(self.path, "*"):
                    if re.fullmatch(pattern, path.name) and not path.is_dir():
                        path.unlink()
            self.checkpoints.delete_base()
            traces = files.named(self.path / "plugins/profile", "[0-9]*")
            for path in [
                *files.named(self.path / "starts", "[0-9]*"),
                *traces,
                *self.candidate_files(),
                *(file for file in self.data_files() if not files.is_among(file, in_use)),
            ]:
                files.remove(path)
            for board in filter(files.is_own_directory, files.named(self.path, "*")):
                events = [] if (board / _RECORD).exists() else files.named(board, _EVENTS)
                if events and events == files.named(board, "*"):
                    files.remove(board)
            if old := self.vocabulary_file():
                files.write_atomically(self.path / vocabulary.file_name, vocabulary.model)
                if old.name != vocabulary.file_name:
                    old.unlink()

    def mark_best(self, record: Mapping[str, Any]) -> None:
        self._write_json("best.json", record)

    def save(
        self, step: int, write: Callable[[files.Path], None], keep: int, also: int | None = None
    ) -> files.Path:
        """Keeps the last `keep` checkpoints, the best, the ends of segments and step `also`."""
        best = self.best()
        spared = [*self.facts().get("segment_ends", []), *([best["step"]] if best else [])]
        spared += [] if also is None else [also]
        spared += [0] if self.candidate_files() else []  # It is needed to make those again.
        with self.writing():
            files.sync(self.metrics.path)  # A resume counts on the lines up to its step.
            return self.checkpoints.add(step, write, keep, spared)

    def own_files(self) -> list[files.Path]:
        """Returns the files of the run that no output flag may replace."""
        checkpoints = [*files.named(self.path, "model.ckpt*"), *files.named(self.path, f"{BASE}*")]
        parts = (file for part in checkpoints for file in files.under(part))
        return [*self._records(), *parts, *self.candidate_files(), *self.data_files()]

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other trainers out."""
        with locks.locked(self.path, "trainer", "--model_dir", self._reported) as lock:
            self._locks.append(lock)
            try:
                yield
            finally:
                self._locks.remove(lock)

    def check_lock(self) -> None:
        """Raises if the lock has been lost, after which nothing may be written or deleted."""
        for lock in self._locks:
            lock.check()

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        self.check_lock()
        with self._reported():
            yield

    def _reported(self) -> contextlib.AbstractContextManager[None]:
        files.check_name(self.path)
        return files.reported(
            f"write to {self.path}", "--model_dir must be a writable directory with free space."
        )

    def _records(self) -> list[files.Path]:
        named = [self.path / name for name in (_RECORD, "best.json", "checkpoint", *FILE_NAMES)]
        logs = [self.metrics.path, self.evaluations.path]
        return [*named, *logs, self.data_index_file]

    def _read_json(self, name: str, **required: type) -> dict[str, Any] | None:
        file = self.path / name
        with files.reported(f"read {file}", files.access_fix(file)):
            if not file.exists():
                return None
            content = file.read_bytes()
        with contextlib.suppress(ValueError, RecursionError):
            record: dict[str, Any] = json.loads(content)
            if _has_types(record, required):
                return record
        raise self._damaged(name)

    def _damaged(self, name: str) -> UserError:
        return UserError(
            f"{self.path / name} is damaged, or is another program's. Restore it or move it away."
        )

    def _write_json(self, name: str, record: Mapping[str, Any]) -> None:
        with self.writing():
            files.write_atomically(self.path / name, json.dumps(record, indent=2).encode())


def run_of(place: object) -> RunDirectory:
    """Returns the run of a checkpoint's prefix. A hub model or an export has none."""
    return RunDirectory(place.parent if isinstance(place, files.Path) else files.Path(os.devnull))


def _has_types(record: object, types: Mapping[str, type]) -> bool:
    return isinstance(record, dict) and all(
        isinstance(record.get(key), kind) for key, kind in types.items()
    )

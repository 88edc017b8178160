"""Summarizes the rows of a file, and keeps its work so that it can go on after a kill."""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import json
import logging
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from pegasus import files, locks
from pegasus.backend.device import Device
from pegasus.checkpoints.trained import OpenModel
from pegasus.data.formats import TextPair
from pegasus.data.sources.blocks import Source
from pegasus.data.writing import Row
from pegasus.errors import UserError
from pegasus.inference import faithfulness
from pegasus.inference.decoders import ResultCache
from pegasus.inference.faithfulness import FaithfulnessChecker
from pegasus.inference.predictor import LengthCounts, Prediction, Predictor
from pegasus.params.schema import Params

_log = logging.getLogger(__name__)

_SECONDS_BETWEEN_SAVES, _SECONDS_BETWEEN_UPLOADS = 1, 30


@dataclasses.dataclass(frozen=True)
class Columns:
    """What a row of the output holds. Each field is the flag of its name."""

    params: Params
    keep_fields: Sequence[str] = ()
    keep_inputs: bool = False
    candidates: int = 0
    faithfulness: bool = False

    def __post_init__(self) -> None:
        for name in self.names:
            if self.names.count(name) > 1:
                raise UserError(
                    f'The output would have two columns "{name}". Change --keep_fields.'
                )

    @functools.cached_property
    def names(self) -> list[str]:
        # Under the run's own names, so that its config can train on the file.
        pair = [self.params.input_field or "text", self.params.target_field or "summary"]
        names = [*self.keep_fields, *(pair if self.keep_inputs else ["summary"])]
        names += [faithfulness.NAME] * self.faithfulness + ["score"] * bool(self.candidates)
        others = range(2, self.candidates + 1)
        return names + [f"{name}_{number}" for number in others for name in ("summary", "score")]

    def copied(self, record: TextPair) -> Row:
        """Returns the first columns of a row, which come from the input."""
        # A bad record that max_bad_records allows has no fields.
        kept = getattr(record, "kept", ()) or [None] * len(self.keep_fields)
        return dict(zip(self.names, [*kept, *[record.inputs] * self.keep_inputs], strict=False))

    def row(self, record: TextPair, prediction: Prediction, support: float | None) -> Row:
        values = [*self.copied(record).values(), prediction.text]
        values += [support] * self.faithfulness
        values += [value for candidate in prediction.candidates for value in candidate][1:]
        return dict(itertools.zip_longest(self.names, values))


class SavedWork:
    """A hidden directory beside the output, with a file for each window of inputs.

    A file holds the window's results, or while it is unfinished those of its batches. Batches are
    made as before after a kill, so that not even rounding differs.
    """

    def __init__(self, output: files.Output, job: Mapping[str, str]) -> None:
        """`job` has a digest of each thing that the results depend on."""
        self._output, self._job, self._lock = output, job, threading.Lock()
        self._is_remote = files.is_remote(output.path)
        self._path = output.path if self._is_remote else files.Path(os.path.realpath(output.path))
        self._directory = self._path.with_name(f".{self._path.name[:200]}.progress")

    @contextlib.contextmanager
    def resumed(self) -> Iterator[None]:
        """Surrounds the job. If that succeeds, nothing of this is left."""
        output = self._output
        with locks.locked(self._directory, "job", "--output", output.writing) as self._lease:
            with output.writing():
                self._clear_stale_work()
            yield
            with output.writing():
                self._clear()
        if not self._is_remote:
            with contextlib.suppress(OSError):  # It may be gone, or hold the next job's lock.
                os.rmdir(self._directory)

    def window(self, number: int, work: Callable[[ResultCache], list[Any]]) -> list[Any]:
        saved = self._read(number)
        if "results" in saved:
            return list(saved["results"])
        batches, last_save = saved.get("batches", {}), time.monotonic()
        interval = _SECONDS_BETWEEN_UPLOADS if self._is_remote else _SECONDS_BETWEEN_SAVES

        def cached(key: str, batch_work: Callable[[], Any]) -> Any:
            nonlocal last_save
            if key not in batches:
                value = batch_work()
                with self._lock:  # Batches end on several threads.
                    batches[key] = value
                    if time.monotonic() - last_save >= interval:
                        self._write(number, batches=batches)
                        last_save = time.monotonic()
            return batches[key]

        results = work(cached)
        self._write(number, results=results)
        return results

    def _clear_stale_work(self) -> None:
        for partial in files.named(self._path.parent, ".*.partial"):
            if files.replaced_by(partial).name == self._path.name[:200]:
                partial.unlink()
        earlier = self._read(0, of_any_job=True).get("job")
        if earlier == self._job:
            _log.info("Going on with the work in %s.", self._directory)
        elif isinstance(earlier, dict):
            changed = " and ".join(k for k, value in self._job.items() if earlier.get(k) != value)
            _log.warning("The job starts again, since %s changed after it was stopped.", changed)
            self._clear()

    def _clear(self) -> None:
        self._lease.check()
        for file in itertools.filterfalse(locks.is_lock, files.named(self._directory, "*")):
            files.remove(file)

    def _read(self, number: int, of_any_job: bool = False) -> dict[str, Any]:
        """A damaged file counts as empty, since its work can be done again."""
        file = self._directory / f"{number}.json"
        with self._output.writing():
            data = file.read_bytes() if file.exists() else b""
        with contextlib.suppress(ValueError, KeyError, TypeError):
            saved: dict[str, Any] = json.loads(data)
            if saved["job"] == self._job or of_any_job:
                return saved
        return {}

    def _write(self, number: int, **content: Any) -> None:
        self._lease.check()
        with self._output.writing():
            data = json.dumps({"job": self._job, **content}).encode()
            files.write_atomically(self._directory / f"{number}.json", data, private=True)


class BatchJob:
    def __init__(self, trained: OpenModel, device: Device, columns: Columns) -> None:
        self._trained, self._device, self._columns = trained, device, columns
        self._predictor = Predictor(trained, device, columns.candidates)
        self._weights = self._predictor.weights_of(trained)
        location = trained.params["faithfulness_model"]
        self._checker = FaithfulnessChecker(location, device) if columns.faithfulness else None
        self.counts = LengthCounts()

    def saved_work(self, source: Source, output: files.Output) -> SavedWork:
        trained, device, columns = self._trained, self._device, self._columns
        predictor = self._predictor
        # Those that name or read files show in the inputs, and those of training in the weights.
        params = {
            name: value
            for name, value in trained.params.values().items()
            if not name.endswith(("_pattern", "_field", "_filename"))
        }
        layout = device.engine, device.xla, device.kind, predictor.window, predictor.precision
        job = {
            "the input": (source.fingerprint(), len(source)),
            "the model": (trained.checksum(), trained.vocabulary.model),
            "the settings": (params, layout, columns.candidates, columns.faithfulness),
        }
        return SavedWork(
            output, {name: hashlib.sha256(repr(v).encode()).hexdigest() for name, v in job.items()}
        )

    def rows(
        self,
        records: Iterable[TextPair],
        on_progress: Callable[[int], object],
        saved: SavedWork | None = None,
    ) -> Iterator[Row]:
        rest, shown = iter(records), 0

        def advance(count: int) -> None:
            nonlocal shown
            shown += count
            on_progress(count)

        for number in itertools.count():
            if not (window := list(itertools.islice(rest, self._predictor.window))):
                return
            work, shown = functools.partial(self._results, window, advance), 0
            results = saved.window(number, work) if saved else work(lambda key, work: work())
            advance(len(window) - shown)
            for record, (fields, support) in zip(window, results, strict=True):
                self.counts.add(prediction := Prediction(*fields))
                yield self._columns.row(record, prediction, support)

    def _results(
        self, window: list[TextPair], on_progress: Callable[[int], object], cached: ResultCache
    ) -> list[Any]:
        texts, checker = [record.inputs for record in window], self._checker
        # Checking takes longer than summarizing, so the progress is then that of the checks.
        decoded = on_progress if not checker else lambda count: None
        predictions = list(
            self._predictor.predict(self._weights, texts, LengthCounts(), decoded, cached)
        )
        if not checker:
            return [(prediction, None) for prediction in predictions]
        results = []
        checked = checker.check(zip(texts, (p.text for p in predictions), strict=True), cached)
        for prediction, sentences in zip(predictions, checked, strict=True):
            results.append((prediction, faithfulness.score(sentences)))
            on_progress(1)
        return results

"""The files that evaluate and continuous_eval leave, each named KIND-STEP-TAG."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from pegasus import files
from pegasus.checkpoints.bundles import commit_file
from pegasus.checkpoints.trained import TrainedModel
from pegasus.evaluation import settings, text_metrics
from pegasus.evaluation.cases import Case
from pegasus.evaluation.evaluator import Evaluation
from pegasus.evaluation.sets import EvalSet

_LIKE_A_SEPARATOR = re.compile(r"(?<![^\n\r])(?=-----:\d)")


@dataclasses.dataclass(frozen=True)
class ScoreFiles:
    directory: files.Path

    def path(self, kind: str, step: int, tag: str, extension: str = "txt") -> files.Path:
        return self.directory / f"{kind}-{step}-{tag}.{extension}"

    def writing(self) -> contextlib.AbstractContextManager[None]:
        return files.reported(
            f"write to {self.directory}", "Set --eval_dir to a writable directory with room."
        )

    def check_writable(self) -> None:
        with self.writing():
            files.check_writable(self.directory)

    @contextlib.contextmanager
    def dumps(self, step: int, tag: str, enabled: bool) -> Iterator[Callable[[Case], None]]:
        """Yields a function that adds a case. The files appear only if the block succeeds."""
        with self.writing(), contextlib.ExitStack() as stack:
            self.directory.mkdir(parents=True, exist_ok=True)
            kinds = ("inputs", "targets", "predictions") if enabled else ()
            opened = {
                k: stack.enter_context(files.replacing(self.path(k, step, tag))) for k in kinds
            }

            def add(case: Case) -> None:
                texts = {
                    "inputs": f"[0]:\n{case.inputs}",
                    "targets": case.targets,
                    "predictions": case.prediction.text,
                }
                for kind, file in opened.items():
                    text = _LIKE_A_SEPARATOR.sub(" ", texts[kind])
                    file.write(f"-----:{case.number}\n{text}\n".encode())

            yield add

    def write_scores(self, evaluation: Evaluation, tag: str) -> None:
        """text_metrics comes last, so that where it stands the rest does too."""
        lines = text_metrics.render(evaluation.table, evaluation.intervals)
        results = files.json_text({evaluation.dataset.name: evaluation.results()})
        with self.writing():
            files.write_atomically(
                self.path("results", evaluation.step, tag, "json"), results.encode()
            )
            files.write_atomically(self.path("text_metrics", evaluation.step, tag), lines.encode())

    def has_scores(self, trained: TrainedModel, dataset: EvalSet, tag: str) -> bool:
        """Not those of other settings, nor of an earlier checkpoint of the same name."""
        wanted = settings.of(trained.params, dataset, trained.averaged)
        lines = self.path("text_metrics", trained.step, tag)
        results = self.path("results", trained.step, tag, "json")
        checkpoint = commit_file(trained.run.checkpoints.at(trained.step))
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            if lines.stat().mtime >= checkpoint.stat().mtime:
                with results.open("rb") as file:
                    stored = json.load(file)[dataset.name]["settings"]
                return settings.comparable(stored, wanted)
        return False

    def earlier_results(self) -> Iterable[dict[str, Any]]:
        """Yields the results filed here. They only feed curves, so a bad file is passed over."""
        for path in files.named(self.directory, "results-*.json"):
            with contextlib.suppress(OSError, ValueError):
                yield json.loads(path.read_bytes())

"""Writes an evaluation as files, as lines for a terminal, and as events for TensorBoard."""

import contextlib
import io
import itertools
import json
import os
import re
import socket
import textwrap
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

# These parts of TensorBoard import no TensorFlow. Its own writers do, wherever that is installed.
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.plugins.scalar.summary_v2 import scalar_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from pegasus import files
from pegasus.checkpoints.loading import TrainedModel
from pegasus.checkpoints.store import commit_file
from pegasus.evaluation import metrics
from pegasus.evaluation.evaluator import are_comparable, score_settings
from pegasus.evaluation.scoring import Evaluation, ScoredExample, clipped
from pegasus.evaluation.sets import EvalSet
from pegasus.inference import faithfulness
from pegasus.terminal import one_line

_LIKE_A_SEPARATOR = re.compile(r"(?<![^\n\r])(?=-----:\d)")


class ScoreFiles:
    """The files that `evaluate` and `continuous_eval` write, each named KIND-STEP-TAG."""

    def __init__(self, directory: files.Path) -> None:
        self.directory, self._tensorboard = directory, TensorBoardWriter(directory)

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
    def dumps(
        self, step: int, tag: str, enabled: bool
    ) -> Iterator[Callable[[ScoredExample], None]]:
        """Yields a function that adds an example. The files appear only if the block succeeds."""
        with self.writing(), contextlib.ExitStack() as stack:
            self.directory.mkdir(parents=True, exist_ok=True)
            kinds = ("inputs", "targets", "predictions") if enabled else ()
            opened = {
                k: stack.enter_context(files.replacing(self.path(k, step, tag))) for k in kinds
            }

            def add(example: ScoredExample) -> None:
                texts = {
                    "inputs": f"[0]:\n{example.inputs}",
                    "targets": example.targets,
                    "predictions": example.prediction.text,
                }
                for kind, file in opened.items():
                    text = _LIKE_A_SEPARATOR.sub(" ", texts[kind])
                    file.write(f"-----:{example.number}\n{text}\n".encode())

            yield add

    def plot(
        self,
        tag: str,
        step: int,
        scores: Mapping[str, float],
        samples: Sequence[ScoredExample] = (),
    ) -> None:
        with self.writing():
            # `ls` would hide a folder named .dev, but a run that has one keeps its curve there.
            if tag.startswith(".") and not (self.directory / tag).exists():
                tag = f"eval{tag}"
            self._tensorboard.write(tag, step, tensorboard_values(scores, samples))

    def write_scores(self, evaluation: Evaluation, step: int, tag: str) -> None:
        """Writes text_metrics last, so that its presence means that the other files are there."""
        lines = metrics.format_text_metrics(evaluation.table, evaluation.intervals)
        results = files.json_text({evaluation.dataset.name: evaluation.results()})
        with self.writing():
            files.write_atomically(self.path("results", step, tag, "json"), results.encode())
            files.write_atomically(self.path("text_metrics", step, tag), lines.encode())

    def has_scores(self, trained: TrainedModel, dataset: EvalSet, tag: str) -> bool:
        """Tells whether this very checkpoint has been scored, under the same settings."""
        wanted = score_settings(trained.params, dataset, trained.averaged)
        lines = self.path("text_metrics", trained.step, tag)
        results = self.path("results", trained.step, tag, "json")
        checkpoint = commit_file(trained.run.checkpoints.at(trained.step))
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            if lines.stat().mtime >= checkpoint.stat().mtime:
                with results.open("rb") as file:
                    stored = json.load(file)[dataset.name]
                return are_comparable(stored, wanted)
        return False

    def earlier_results(self) -> Iterable[dict[str, Any]]:
        """Yields the results filed here. They only feed curves, so a bad file is passed over."""
        for path in files.named(self.directory, "results-*.json"):
            with contextlib.suppress(OSError, ValueError):
                yield json.loads(path.read_bytes())


def format_headline(evaluation: Evaluation) -> str:
    scores = evaluation.scores
    rouge, lead = (
        "/".join(f"{100 * scores[f'{who}{kind}-F']:.2f}" for kind in metrics.ROUGE_TYPES[:3])
        for who in ("", "lead-")
    )
    return f"{_title(evaluation)}: loss {scores['loss']:.4f}  ROUGE-1/2/L {rouge}  (lead {lead})"


def format_samples(evaluation: Evaluation) -> str:
    return "\n".join(
        f"  {title:10} {clipped(one_line(text), 160)}"
        for example in evaluation.sample.samples()
        for title, text in [
            ("Input:", example.inputs),
            ("Reference:", example.targets),
            ("Summary:", example.prediction.text),
        ]
    )


def format_table(evaluation: Evaluation) -> str:
    scores, has_inputs = evaluation.scores, evaluation.dataset.has_inputs
    heading = f"  {'':10} {'model':>6}  {'95% interval':>13}" + f"  {'lead':>6}" * has_inputs
    lines = [_title(evaluation), heading]
    for kind in metrics.ROUGE_TYPES:
        low, high = evaluation.intervals[f"{kind}-F"]
        model, interval = 100 * scores[f"{kind}-F"], f"{100 * low:.2f}-{100 * high:.2f}"
        lead = f"  {100 * scores[f'lead-{kind}-F']:6.2f}" if has_inputs else ""
        lines.append(f"  {kind.replace('rouge', 'ROUGE-'):10} {model:6.2f}  {interval:>13}{lead}")
    lines.append(f"  BLEU {scores['bleu']:.2f}")
    if "loss" in scores:
        lines[-1] += (
            f", loss {scores['loss']:.4f}, perplexity {scores['perplexity']:.4g}, token accuracy "
            f"{scores['token_accuracy']:.1%}"
        )
    copied = f", {scores['coverage-P']:.0%} of them from the input" if has_inputs else ""
    lines.append(
        f"  {scores['word-P']:.1f} words a summary ({scores['word-T']:.1f} a reference){copied}; "
        f"{scores['empty-P']:.1%} are empty"
    )
    if faithfulness.NAME in scores:
        doubtful = (evaluation.table.column(faithfulness.NAME) < faithfulness.DOUBTFUL).mean()
        lines.append(
            f"  Faithfulness {scores[faithfulness.NAME]:.3f}; {doubtful:.1%} of the summaries are "
            f"doubtful, below {faithfulness.DOUBTFUL}"
        )
    return "\n".join(lines)


def _title(evaluation: Evaluation) -> str:
    dataset, several = evaluation.dataset, evaluation.settings.get("references")
    count, available = len(dataset.source), dataset.available
    extent = f"{count:,}" if count == available else f"{count:,} of {available:,}"
    step = "" if evaluation.step is None else f" at step {evaluation.step}"
    by = f", by the {several['by']} of up to {several['most']} references" if several else ""
    return f"{dataset.name}{step}, {extent} examples{by}"


_TAGS = {
    "loss": "loss",
    "perplexity": "metrics/perplexity_pad_masked",
    "token_accuracy": "metrics/accuracy_pad_masked",
}


def tensorboard_values(
    scores: Mapping[str, float], samples: Sequence[ScoredExample] = ()
) -> dict[str, float | str]:
    tags = (_TAGS.get(name, f"text_eval/{name.removesuffix('-token')}") for name in scores)
    texts = {f"samples/{example.number}": _markdown(example) for example in samples}
    return {**dict(zip(tags, scores.values(), strict=True)), **texts}


def _markdown(example: ScoredExample) -> str:
    texts = {
        "Input": example.inputs,
        "Reference": example.targets,
        "Summary": example.prediction.text,
    }
    # Indented, a text is a code block, in which Markdown and HTML mean nothing.
    return "\n\n".join(
        f"**{title}**\n\n" + textwrap.indent("\n".join(_lines(text)), "    ", lambda line: True)
        for title, text in texts.items()
    )


def _lines(text: str) -> list[str]:
    return [part for line in clipped(text, 1000).splitlines() for part in textwrap.wrap(line, 100)]


_NUMBERS = itertools.count()


class TensorBoardWriter:
    """Writes one event file for each subdirectory, since TensorBoard follows only the newest."""

    def __init__(self, directory: files.Path) -> None:
        self._directory = directory
        self._files: dict[str, files.Path] = {}

    def write(self, subdirectory: str, step: int, values: Mapping[str, float | str]) -> None:
        """Writes scalars, and texts that TensorBoard shows as Markdown."""
        now, events = time.time(), []
        if subdirectory not in self._files:
            name = f"{int(now)}.{socket.gethostname()}.{os.getpid()}.{next(_NUMBERS)}"
            (self._directory / subdirectory).mkdir(parents=True, exist_ok=True)
            self._files[subdirectory] = (
                self._directory / subdirectory / f"events.out.tfevents.{name}"
            )
            events.append(Event(wall_time=now, file_version="brain.Event:2"))
        for tag, value in values.items():
            summary = (text_pb if isinstance(value, str) else scalar_pb)(tag, value)
            events.append(Event(wall_time=now, step=step, summary=summary))
        records = io.BytesIO()
        for event in events:
            RecordWriter(records).write(event.SerializeToString())
        files.append(self._files[subdirectory], records.getvalue())

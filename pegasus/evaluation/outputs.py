"""Writes an evaluation as files, as lines for a terminal, and as events for TensorBoard."""

import contextlib
import io
import itertools
import json
import os
import re
import shutil
import socket
import tempfile
import textwrap
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

# These parts of TensorBoard import no TensorFlow. Its own writers do, wherever that is installed.
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.plugins.scalar.summary_v2 import scalar_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from pegasus import files
from pegasus.checkpoints.store import commit_file
from pegasus.checkpoints.trained import OpenModel
from pegasus.data.sources.spool import spooling
from pegasus.errors import UserError
from pegasus.evaluation.evaluator import are_comparable, model_settings, score_settings
from pegasus.evaluation.metrics import OF_PAIRS
from pegasus.evaluation.metrics import text as text_metric
from pegasus.evaluation.scoring import Evaluation, ScoredExample, clipped
from pegasus.evaluation.sets import EvalSet
from pegasus.evaluation.table import (
    aligned,
    format_text_metrics,
)
from pegasus.params.extensions import METRICS
from pegasus.terminal import one_line

_LIKE_A_SEPARATOR = re.compile(r"(?<![^\n\r])(?=-----:\d)")


class Dumps:
    """Holds the texts of an evaluation in temporary files, until their names are chosen."""

    def __init__(self) -> None:
        kinds = ("inputs", "targets", "predictions")
        with spooling():
            self.files = {kind: tempfile.TemporaryFile() for kind in kinds}  # noqa: SIM115

    def add(self, example: ScoredExample) -> None:
        texts = f"[0]:\n{example.inputs}", example.targets, example.prediction.text
        with spooling():
            for file, text in zip(self.files.values(), texts, strict=True):
                file.write(f"-----:{example.number}\n{_LIKE_A_SEPARATOR.sub(' ', text)}\n".encode())

    def close(self) -> None:
        for file in self.files.values():
            file.close()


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

    def suffix_for(self, evaluation: Evaluation, step: int, tag: str) -> str:
        """Returns what the tag needs, such as .2, so that no other settings' files are replaced."""
        ours = evaluation.settings

        def is_the_same(results: dict[str, Any]) -> bool:
            # Scores that differ in these are comparable, but their files do not hold the same.
            keys = "precision", "bootstrap", *METRICS.all()
            return are_comparable(results, ours) and all(
                results["settings"].get(key) == ours.get(key) for key in keys
            )

        filed = self._filed(step, tag, evaluation.dataset.name)
        return next(suffix for suffix, results in filed if results is None or is_the_same(results))

    def _filed(self, step: int, tag: str, name: str) -> Iterator[tuple[str, dict[str, Any] | None]]:
        """Yields each suffix in use with its results, and then the first free one with None."""
        for number in itertools.count(1):
            suffix = f".{number}" * (number > 1)
            with self._reading():
                path = self.path("results", step, tag + suffix, "json")
                if not (self.path("text_metrics", step, tag + suffix).exists() or path.exists()):
                    break
                content = path.read_bytes() if path.exists() else b""  # The original writes none.
            yield suffix, _parsed(content).get(name) or {}
        yield suffix, None

    def _reading(self) -> contextlib.AbstractContextManager[None]:
        return files.reported(f"read the scores in {self.directory}", "Check their permissions.")

    def write_dumps(self, dumps: Dumps, step: int, tag: str) -> None:
        with self.writing():
            self.directory.mkdir(parents=True, exist_ok=True)
            for kind, texts in dumps.files.items():
                texts.seek(0)
                with files.replacing(self.path(kind, step, tag), private=True) as file:
                    shutil.copyfileobj(texts, file)

    def write_report(self, page: str, step: int, tag: str) -> files.Path:
        path = self.path("report", step, tag, "html")
        with self.writing():
            files.write_atomically(path, page.encode(), private=True)
        return path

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
        results = files.json_text({evaluation.dataset.name: evaluation.results()})
        with self.writing():
            files.write_atomically(self.path("results", step, tag, "json"), results.encode())
            if evaluation.dataset.has_references:
                lines = format_text_metrics(evaluation.table, evaluation.intervals)
                files.write_atomically(self.path("text_metrics", step, tag), lines.encode())

    def has_scores(self, trained: OpenModel, dataset: EvalSet, tag: str) -> bool:
        """Tells whether this very checkpoint has been scored, under the same settings."""
        wanted = score_settings(trained.params, dataset, trained.averaged)
        checkpoint = commit_file(trained.run.checkpoints.at(trained.step))
        for suffix, results in self._filed(trained.step, tag, dataset.name):
            if results and are_comparable(results, wanted):
                lines = self.path("text_metrics", trained.step, tag + suffix)
                # The trainer may have deleted the checkpoint.
                with contextlib.suppress(UserError), self._reading():
                    if lines.exists() and lines.stat().mtime >= checkpoint.stat().mtime:
                        return True
        return False

    def earlier_results(self, of: files.Path | None = None) -> Iterable[dict[str, Any]]:
        """Yields the results filed here, or only those written since the checkpoint `of`.

        They are only for showing, so a bad file is passed over.
        """
        for path in files.named(self.directory, "results-*.json"):
            with contextlib.suppress(UserError), self._reading():
                if not of or path.stat().mtime >= commit_file(of).stat().mtime:
                    yield _parsed(path.read_bytes())


def stored_scores(trained: OpenModel) -> list[tuple[str, dict[str, Any]]]:
    """Returns each set's name and fullest results, for these weights as an export decodes them."""
    if not isinstance(trained.place, files.Path):
        return []
    params = trained.params.replace(long_inputs="truncate", rerank="", rerank_candidates=0)
    ours, run = model_settings(params, trained.averaged), trained.run
    records = [line.get("results", {}) for line in run.evaluations.read()]
    records += ScoreFiles(run.path).earlier_results(trained.place)
    found: dict[str, tuple[str, dict[str, Any]]] = {}
    for name, results in (entry for record in records for entry in record.items()):
        with contextlib.suppress(LookupError, TypeError):
            is_fair = name != "train" and not results.get("trained_on")
            is_own = are_comparable(results, results["settings"] | ours)
            if is_fair and is_own and results["step"] == trained.step and "rouge1-F" in results:
                key = results["settings"]["data"]["fingerprint"]
                if key not in found or results["examples"] >= found[key][1]["examples"]:
                    found[key] = name, results
    return list(found.values())


def _parsed(content: bytes) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(record := json.loads(content), dict):
            return record
    return {}


def format_headline(evaluation: Evaluation) -> str:
    scores = evaluation.scores
    rouge, lead = (
        "/".join(f"{100 * scores[f'{who}{kind}-F']:.2f}" for kind in text_metric.ROUGE_TYPES[:3])
        for who in ("", "lead-")
    )
    line = f"{_title(evaluation)}: loss {scores['loss']:.4f}  ROUGE-1/2/L {rouge}  (lead {lead})"
    names = [*evaluation.added, *filter(scores.__contains__, OF_PAIRS)]
    return line + "".join(f"  {name} {scores[name]:.3f}" for name in names)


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
    scores, lines = evaluation.scores, [_title(evaluation)]
    lines += _text_lines(evaluation) if evaluation.dataset.has_references else []
    for name, metric in evaluation.added.items():
        remark = metric.remark(evaluation.table.column(name))
        low, high = evaluation.intervals[name]
        lines.append(f"  {name} {scores[name]:.3f} ({low:.3f}-{high:.3f}){remark}")
    if (count := evaluation.trained_on) is not None:
        so = ", so these scores are too good" * (count > 0 and evaluation.dataset.name != "train")
        lines.append(f"  The run trained on {count:,} of these inputs{so}")
    return "\n".join(lines + _group_lines(evaluation))


def _text_lines(evaluation: Evaluation) -> list[str]:
    scores, has_inputs = evaluation.scores, evaluation.dataset.has_inputs
    lines = [f"  {'':10} {'model':>6}  {'95% interval':>13}" + f"  {'lead':>6}" * has_inputs]
    for kind in text_metric.ROUGE_TYPES:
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
    if "pair_accuracy" in scores:
        lines.append(
            f"  {scores['pair_accuracy']:.1%} of the pairs are ranked right, with a margin of "
            f"{scores['pair_margin']:.3f} a token"
        )
    copied = f", {scores['coverage-P']:.0%} of them from the input" if has_inputs else ""
    lines.append(
        f"  {scores['word-P']:.1f} words a summary ({scores['word-T']:.1f} a reference){copied}; "
        f"{scores['empty-P']:.1%} are empty"
    )
    return lines


def _group_lines(evaluation: Evaluation) -> list[str]:
    titles = evaluation.titles
    rows = [
        [name or "(empty)", f"{own['examples']:,}", *(evaluation.shown(n, own[n]) for n in titles)]
        for name, own in evaluation.by_group.items()
    ]
    heading = [evaluation.dataset.group_by, "examples", *titles.values()]
    return ["", *aligned([heading, *rows])] if rows else []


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
    texts = {f"samples/{at}": _markdown(example) for at, example in enumerate(samples)}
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

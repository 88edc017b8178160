"""Scores the summaries of a set, whichever system wrote them."""

import dataclasses
import functools
import heapq
import itertools
import logging
import math
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

from pegasus.data.formats import TextPair, references_of
from pegasus.errors import UserError
from pegasus.evaluation import metrics
from pegasus.evaluation.metrics import Criterion, Example, Metric
from pegasus.evaluation.metrics import text as text_metric
from pegasus.evaluation.sets import EvalSet
from pegasus.evaluation.table import (
    RESAMPLES,
    ScoreTable,
)
from pegasus.inference.faithfulness import Sentence
from pegasus.inference.predictor import LengthCounts, Prediction
from pegasus.params.schema import Params
from pegasus.terminal import Progress
from pegasus.text import words

_log = logging.getLogger(__name__)

NO_EXAMPLES = "No example is left to score. Lower pretrain_target_filter_min, or name more data."
_KEPT_OF_EACH_KIND, _KEPT_FAULTS = 1000, 200
LONGEST_TEXT = 3000


class ScoredExample(NamedTuple):
    number: int
    inputs: str
    targets: str
    prediction: Prediction
    scores: dict[str, float]
    references: Sequence[str] = ()
    sentences: Sequence[Sentence] = ()  # Of the summary, if its faithfulness was checked.
    id: str = ""  # The user's own.
    group: str = ""

    @property
    def loops(self) -> float:
        """The share of the summary that repeats."""
        split = words.spaced(self.prediction.text).split()
        return max(text_metric.ngram_share(split, 3), text_metric.consecutive_share(split))

    def row(self, set_name: str, with_text: bool = True) -> dict[str, Any]:
        """Returns its row for --per_example."""
        text = {"summary": self.prediction.text} if with_text else {}
        return {"set": set_name, "example": self.number, **text, **_with_combined(self.scores)}


def _with_combined(scores: Mapping[str, float]) -> dict[str, float]:
    has_rouge = "rouge1-F" in scores
    return {
        **({metrics.COMBINED_ROUGE: metrics.combined_rouge(scores)} if has_rouge else {}),
        **scores,
    }


class ExampleSample:
    """Keeps the worst examples and an even spread of the rest. Of a small set it keeps all.

    Worst means by each of the criteria, and also those that loop or were cut.
    """

    def __init__(self, total: int, criteria: Sequence[Criterion]) -> None:
        self._stride, self._places = math.ceil(total / _KEPT_OF_EACH_KIND), itertools.count()
        self.criteria, self.spread = criteria, list[ScoredExample]()
        # A heap for each criterion, and the last for the faults.
        self._worst: list[list[tuple[float, int, ScoredExample]]] = [[] for _ in (*criteria, "")]

    def add(self, example: ScoredExample) -> None:
        example = example._replace(inputs=clipped(example.inputs, LONGEST_TEXT))
        if next(self._places) % self._stride == 0:
            self.spread.append(example)
            return
        for criterion, heap in zip(self.criteria, self._worst, strict=False):
            self._keep(
                heap,
                -criterion.merit(example.scores),
                example,
                _KEPT_OF_EACH_KIND // len(self.criteria),
            )
        repeats = max(example.scores.get(f"regs{n}-P-token", 0) for n in ("3", "TCR"))
        if fault := repeats + example.prediction.hit_length_cap:
            self._keep(self._worst[-1], fault, example, _KEPT_FAULTS)

    @staticmethod
    def _keep(heap: list[Any], badness: float, example: ScoredExample, most: int) -> None:
        heapq.heappush(heap, (badness, -example.number, example))
        if len(heap) > most:
            heapq.heappop(heap)

    def worst_first(self) -> list[ScoredExample]:
        """Goes by the first criterion."""
        kept = {e.number: e for e in (*self.spread, *(e for heap in self._worst for *_, e in heap))}
        return sorted(
            kept.values(), key=lambda e: ([c.merit(e.scores) for c in self.criteria], e.number)
        )

    def samples(self, count: int = 3) -> list[ScoredExample]:
        """Returns the same few examples for any model, so that its progress shows."""
        return self.spread[:: max(len(self.spread) // count, 1)][:count]


def clipped(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


@dataclasses.dataclass(frozen=True)
class Evaluation:
    dataset: EvalSet
    scores: dict[str, float]
    settings: dict[str, Any]
    table: ScoreTable
    sample: ExampleSample
    added: Mapping[str, Metric]  # Each score that --metrics has added, with its metric.
    groups: Mapping[str, Sequence[int]]  # With --group_by, the places of each value's examples.
    # Known only if a model of ours wrote the summaries.
    step: int | None = None
    counts: LengthCounts | None = None
    trained_on: int | None = None  # How many of the inputs are in the run's training data.

    @functools.cached_property
    def intervals(self) -> dict[str, list[float]]:
        return self.table.intervals(self.settings["bootstrap"]["seed"])

    @functools.cached_property
    def by_group(self) -> dict[str, dict[str, float]]:
        """Returns each group's means, the largest group first."""
        groups = sorted(self.groups.items(), key=lambda group: (-len(group[1]), group[0]))
        return {
            name: {"examples": len(own)} | _with_combined(self.table.means(own))
            for name, own in groups
        }

    @property
    def titles(self) -> dict[str, str]:
        """Names the scores that a short table shows."""
        rouge = {f"{kind}-F": kind.replace("rouge", "ROUGE-") for kind in text_metric.ROUGE_TYPES}
        return (rouge if self.dataset.has_references else {}) | {name: name for name in self.added}

    def shown(self, name: str, value: float, form: str = "") -> str:
        """Writes a score as tables have it: in % if it is a share."""
        if name in self.added and not self.added[name].is_a_share:
            return f"{value:{form}.4g}"
        return f"{100 * value:{form}.2f}"

    def results(self) -> dict[str, Any]:
        """Returns this set's entry in a results file."""
        counts, examples = self.counts, len(self.table)
        cut = counts and {"inputs_truncated": counts.truncated, "outputs_capped": counts.capped}
        return {
            "examples": examples,
            **({} if self.step is None else {"step": self.step}),
            **self.scores,
            **(cut or {}),
            **({} if self.trained_on is None else {"trained_on": self.trained_on}),
            "scored_as_unicode": examples * (self.settings["rouge"]["tokenizer"] == "unicode"),
            **({"groups": self.by_group} if self.groups else {}),
            "settings": self.settings,
            "libraries": text_metric.library_versions(),
        }


def settings_of(
    params: Params, dataset: EvalSet, chosen: Mapping[str, Metric] | None = None
) -> dict[str, Any]:
    """Returns what scores depend on, apart from the system that wrote the summaries."""
    # A document's references are sentences of it.
    texts = (
        text or row.inputs[:LONGEST_TEXT]
        for row in dataset.source.texts()
        for text in references_of(row)
    )
    tokenizer = text_metric.tokenizer_for(params["rouge_tokenizer"], texts)
    settings = {
        "data": {
            "pattern": dataset.shown_pattern,
            "fingerprint": dataset.fingerprint,
            "scored": len(dataset.source),
            "of": dataset.available,
        },
        **text_metric.scorer_settings(tokenizer, params["rouge_sentence_end"]),
        "bootstrap": {"resamples": RESAMPLES, "seed": params.seed},
    }
    most = checksum = 0
    may_have_several = params.reference_fields or params.target_lists == "references"
    for row in dataset.source.texts() if may_have_several else ():
        if (own := references_of(row)) != [row.targets]:
            most, checksum = max(most, len(own)), zlib.crc32("\0".join(own).encode(), checksum)
    if most:
        settings["references"] = {
            "most": most,
            "checksum": checksum,
            "by": params["multi_reference"],
        }
    return settings | {n: m.settings() for n, m in (chosen or {}).items() if n != metrics.ALWAYS}


def score(
    dataset: EvalSet,
    settings: dict[str, Any],
    predictions: Iterable[tuple[TextPair, Prediction]],
    chosen: Mapping[str, Metric],
    on_example: Callable[[ScoredExample], object] = lambda example: None,
) -> Evaluation:
    chosen = metrics.for_data(chosen, dataset.has_inputs, dataset.has_references)
    sample = ExampleSample(len(dataset.source), metrics.criteria(chosen))
    table, groups, half_scored = ScoreTable(), dict[str, list[int]](), 0
    is_ascii = settings["rouge"]["tokenizer"] == "ascii"

    def examples(pairs: Iterable[tuple[TextPair, Prediction]]) -> Iterable[Example]:
        for row, prediction in pairs:
            yield Example(
                row.inputs if dataset.has_inputs else None, references_of(row), prediction.text
            )

    pairs, *copies = itertools.tee(predictions, 1 + len(chosen))
    scored = [
        m.score(examples(own), settings) for m, own in zip(chosen.values(), copies, strict=True)
    ]
    # A model's checks take longer than the summaries, so they show their own progress.
    is_slow = any(metric.runs_a_model for metric in chosen.values())
    with (
        Progress("check", len(dataset.source), fleeting=True)
        if is_slow
        else nullcontext() as progress
    ):
        for (row, prediction), number, *found in zip(pairs, dataset.numbers, *scored, strict=False):
            scores = {name: value for each in found for name, value in each.values.items()}
            sentences = [sentence for each in found for sentence in each.sentences]
            example = ScoredExample(
                number,
                row.inputs,
                row.targets,
                prediction,
                scores,
                references_of(row),
                sentences,
                dataset.id_of(row),
                dataset.group_of(row),
            )
            if dataset.group_by:
                groups.setdefault(example.group, []).append(len(table))
            table.add(scores)
            sample.add(example)
            on_example(example)
            half_scored += is_ascii and words.has_non_latin_words(row.targets)
            if progress:
                progress.add(1)
    if not table:
        raise UserError(NO_EXAMPLES)
    if half_scored:
        _log.warning(
            f"ROUGE ignores the words in other scripts than Latin that {half_scored:,} of the "
            f"references of {dataset.name} hold, as the original does. Set rouge_tokenizer=auto to "
            "count them."
        )
    added = {s: m for name, m in chosen.items() if name != metrics.ALWAYS for s in m.directions}
    return Evaluation(
        dataset, _with_combined(table.means()), settings, table, sample, added, groups
    )

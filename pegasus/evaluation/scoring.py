"""Scores the summaries of a set, whichever system wrote them."""

import dataclasses
import functools
import heapq
import itertools
import logging
import math
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from pegasus.data.formats import TextPair, references_of
from pegasus.errors import UserError
from pegasus.evaluation import metrics
from pegasus.evaluation.metrics import ScoreTable
from pegasus.evaluation.sets import EvalSet
from pegasus.inference import faithfulness
from pegasus.inference.faithfulness import FaithfulnessChecker, Sentence
from pegasus.inference.predictor import LengthCounts, Prediction
from pegasus.params.schema import Params
from pegasus.terminal import Progress
from pegasus.text import words

_log = logging.getLogger(__name__)

NO_EXAMPLES = "No example is left to score. Lower pretrain_target_filter_min, or name more data."
_KEPT_OF_EACH_KIND = 1000
LONGEST_TEXT = 3000


class ScoredExample(NamedTuple):
    number: int
    inputs: str
    targets: str
    prediction: Prediction
    scores: dict[str, float]
    references: Sequence[str] = ()
    sentences: Sequence[Sentence] = ()  # Of the summary, if its faithfulness was checked.

    def row(self, set_name: str, with_text: bool = True) -> dict[str, Any]:
        """Returns its row for --per_example."""
        text = {"summary": self.prediction.text} if with_text else {}
        scores = {name: self.scores[name] for name in metrics.PER_EXAMPLE if name in self.scores}
        combined = {metrics.COMBINED_ROUGE: metrics.combined_rouge(self.scores)}
        return {"set": set_name, "example": self.number, **text, **combined, **scores}


class ExampleSample:
    """Keeps the worst examples and an even spread of the rest. Of a small set it keeps all."""

    def __init__(self, total: int) -> None:
        self._stride, self._places = math.ceil(total / _KEPT_OF_EACH_KIND), itertools.count()
        self.spread: list[ScoredExample] = []
        self._worst: list[tuple[float, int, ScoredExample]] = []

    def add(self, example: ScoredExample) -> None:
        example = example._replace(inputs=clipped(example.inputs, LONGEST_TEXT))
        if next(self._places) % self._stride == 0:
            self.spread.append(example)
            return
        heapq.heappush(
            self._worst, (-metrics.combined_rouge(example.scores), -example.number, example)
        )
        if len(self._worst) > _KEPT_OF_EACH_KIND:
            heapq.heappop(self._worst)

    def worst_first(self) -> list[ScoredExample]:
        kept = [*self.spread, *(example for _, _, example in self._worst)]
        return sorted(
            kept, key=lambda example: (metrics.combined_rouge(example.scores), example.number)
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
    # Known only if a model of ours wrote the summaries.
    step: int | None = None
    counts: LengthCounts | None = None
    trained_on: int | None = None  # How many of the inputs are in the run's training data.

    @functools.cached_property
    def intervals(self) -> dict[str, list[float]]:
        return self.table.intervals(self.settings["bootstrap"]["seed"])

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
            "settings": self.settings,
            "libraries": metrics.library_versions(),
        }


def settings_of(params: Params, dataset: EvalSet) -> dict[str, Any]:
    """Returns what scores depend on, apart from the system that wrote the summaries."""
    # A document's references are sentences of it.
    texts = (
        text or row.inputs[:LONGEST_TEXT]
        for row in dataset.source.texts()
        for text in references_of(row)
    )
    tokenizer = metrics.tokenizer_for(params.rouge_tokenizer, texts)
    settings = {
        "data": {
            "pattern": dataset.shown_pattern,
            "fingerprint": dataset.fingerprint,
            "scored": len(dataset.source),
            "of": dataset.available,
        },
        **metrics.scorer_settings(tokenizer, params.rouge_sentence_end),
        "bootstrap": {"resamples": metrics.RESAMPLES, "seed": params.seed},
    }
    most = checksum = 0
    may_have_several = params.reference_fields or params.target_lists == "references"
    for row in dataset.source.texts() if may_have_several else ():
        if (own := references_of(row)) != [row.targets]:
            most, checksum = max(most, len(own)), zlib.crc32("\0".join(own).encode(), checksum)
    if most:
        settings["references"] = {"most": most, "checksum": checksum, "by": params.multi_reference}
    return settings


def score(
    dataset: EvalSet,
    settings: dict[str, Any],
    predictions: Iterable[tuple[TextPair, Prediction]],
    checker: FaithfulnessChecker | None = None,
    on_example: Callable[[ScoredExample], object] = lambda example: None,
) -> Evaluation:
    rouge, by = settings["rouge"], settings.get("references", {}).get("by", "mean")
    scorer = _scorer(rouge["tokenizer"], rouge["sentence_end"])
    table, sample, half_scored = ScoreTable(), ExampleSample(len(dataset.source)), 0
    checked: Iterable[Sequence[Sentence]] = itertools.repeat(())
    if checker:
        settings = settings | {faithfulness.NAME: {"model": checker.location}}
        predictions, ahead = itertools.tee(predictions)
        checked = _shown(checker.check((row.inputs, p.text) for row, p in ahead), dataset)
    for sentences, (row, prediction), number in zip(
        checked, predictions, dataset.numbers, strict=False
    ):
        references = references_of(row)
        scores = scorer.score_against(
            row.inputs if dataset.has_inputs else None, references, prediction.text, by
        )
        if checker:
            scores[faithfulness.NAME] = faithfulness.score(sentences)
        example = ScoredExample(number, *row, prediction, scores, references, sentences)
        table.add(scores)
        sample.add(example)
        on_example(example)
        half_scored += rouge["tokenizer"] == "ascii" and words.has_non_latin_words(row.targets)
    if not table:
        raise UserError(NO_EXAMPLES)
    if half_scored:
        _log.warning(
            f"ROUGE ignores the words in other scripts than Latin that {half_scored:,} of the "
            f"references of {dataset.name} hold, as the original does. Set rouge_tokenizer=auto to "
            "count them."
        )
    means = table.means()
    scores = {metrics.COMBINED_ROUGE: metrics.combined_rouge(means)} | means
    return Evaluation(dataset, scores, settings, table, sample)


_scorer = functools.cache(metrics.TextScorer)


def _shown(checked: Iterable[list[Sentence]], dataset: EvalSet) -> Iterable[list[Sentence]]:
    with Progress("check", len(dataset.source), fleeting=True) as progress:
        for sentences in checked:
            progress.add(1)
            yield sentences

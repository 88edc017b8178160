"""Scores one set of weights on one evaluation set."""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable
from typing import Any

from pegasus.checkpoints.trained import TrainedModel
from pegasus.decoding import search
from pegasus.decoding.predictor import Predictor
from pegasus.devices.options import DeviceOptions
from pegasus.evaluation import names, score_table, text_scores
from pegasus.evaluation.cases import Case, Gallery
from pegasus.evaluation.likelihood import Likelihood
from pegasus.evaluation.score_table import ScoreTable
from pegasus.evaluation.sets import EvalSet
from pegasus.params.schema import Params
from pegasus.progress import Progress
from pegasus.text import words

_log = logging.getLogger(__name__)

_OTHER_SETTINGS = (
    "max_input_len",
    "max_target_len",
    "length_bucket_size",
    "bucket_decode_len",
    "label_smoothing",
)
_COUNTS = ("inputs_truncated", "outputs_capped", "scored_as_unicode")


@dataclasses.dataclass(frozen=True)
class Evaluation:
    dataset: EvalSet
    step: int
    counts: dict[str, int]
    scores: dict[str, float]  # Of `names.ALL`.
    settings: dict[str, Any]
    table: ScoreTable
    gallery: Gallery

    @functools.cached_property
    def intervals(self) -> dict[str, list[float]]:
        return self.table.intervals(self.settings["bootstrap"]["seed"])

    def results(self) -> dict[str, Any]:
        """Returns this set's entry in a results file."""
        stored = {"settings": self.settings, "libraries": text_scores.library_versions()}
        return {
            "examples": len(self.dataset.source),
            "step": self.step,
            **self.scores,
            **self.counts,
            **stored,
        }


class Evaluator:
    """Traces once, and serves every checkpoint with the params and vocabulary of the first."""

    def __init__(self, first: TrainedModel, options: DeviceOptions) -> None:
        self._predictor = Predictor(first, options)
        self._scorer = text_scores.TextScorer(first.params.rouge_tokenizer)
        self.likelihood = Likelihood(first, options)

    def evaluate(
        self,
        trained: TrainedModel,
        dataset: EvalSet,
        on_case: Callable[[Case], None] = lambda case: None,
    ) -> Evaluation:
        source, table = dataset.source, ScoreTable()
        gallery, counts, half_scored = Gallery(len(source)), dict.fromkeys(_COUNTS, 0), 0
        pairs, ahead = itertools.tee(source.texts())
        with Progress("example", len(source), fleeting=True) as progress:
            inputs = (pair.inputs for pair in ahead)
            predictions = self._predictor.predict(trained.weights, inputs, progress.add)
            for number, (pair, prediction) in enumerate(zip(pairs, predictions, strict=True)):
                case = Case(number, *pair, prediction, self._scorer.score(*pair, prediction.text))
                table.add(case.scores)
                gallery.add(case)
                on_case(case)
                unicode = self._scorer.uses_unicode(pair.targets)
                counts["inputs_truncated"] += prediction.input_truncated
                counts["outputs_capped"] += prediction.hit_length_cap
                counts["scored_as_unicode"] += unicode
                half_scored += not unicode and words.non_latin_share(pair.targets) > 0
            likelihood = self.likelihood.measure(trained.weights, source.texts())
        if half_scored:
            _log.warning(
                f"ROUGE ignores the words in other scripts than Latin that {half_scored:,} of the "
                f"references of {dataset.name} hold. Set rouge_tokenizer=unicode to count them."
            )
        means = table.means()
        scores = likelihood | {names.COMBINED_ROUGE: names.combined_rouge(means)} | means
        used = settings(trained.params, dataset, trained.averaged)
        return Evaluation(dataset, trained.step, counts, scores, used, table, gallery)


def settings(params: Params, dataset: EvalSet, averaged: bool) -> dict[str, Any]:
    """Returns what two scores must share to be compared."""
    decoding = dataclasses.asdict(search.Settings.from_params(params))
    return {
        "data": {"pattern": dataset.pattern, "first": len(dataset.source), "of": dataset.available},
        "weights": "averaged" if averaged else "live",
        "params": decoding | {name: getattr(params, name) for name in _OTHER_SETTINGS},
        **text_scores.settings(params.rouge_tokenizer),
        "bootstrap": {"resamples": score_table.RESAMPLES, "seed": params.seed},
    }

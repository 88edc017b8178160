"""Scores one set of weights on one evaluation set."""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable
from typing import Any

from pegasus.backend.device import Device
from pegasus.checkpoints.trained import TrainedModel
from pegasus.decoding.predictor import Predictor, Tally
from pegasus.evaluation import names, settings, text_scores
from pegasus.evaluation.cases import Case, Gallery
from pegasus.evaluation.likelihood import Likelihood
from pegasus.evaluation.score_table import ScoreTable
from pegasus.evaluation.sets import EvalSet
from pegasus.progress import Progress
from pegasus.text import words

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Evaluation:
    dataset: EvalSet
    step: int
    tally: Tally
    scored_as_unicode: int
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
            "examples": self.tally.inputs,
            "step": self.step,
            **self.scores,
            "inputs_truncated": self.tally.truncated,
            "outputs_capped": self.tally.capped,
            "scored_as_unicode": self.scored_as_unicode,
            **stored,
        }


class Evaluator:
    """Traces once, and serves every checkpoint with the params and vocabulary of the first."""

    def __init__(self, first: TrainedModel, device: Device) -> None:
        self._predictor = Predictor(first, device)
        self._scorer = text_scores.TextScorer(first.params.rouge_tokenizer)
        self.likelihood = Likelihood(first, device)

    def evaluate(
        self,
        trained: TrainedModel,
        dataset: EvalSet,
        on_case: Callable[[Case], None] = lambda case: None,
    ) -> Evaluation:
        source, table = dataset.source, ScoreTable()
        gallery, tally, as_unicode, half_scored = Gallery(len(source)), Tally(), 0, 0
        encoder = self.likelihood.encoder
        items, ahead = itertools.tee(encoder.kept_items(source))
        pairs = map(encoder.readable, items)
        with Progress("example", len(source), fleeting=True) as progress:
            inputs = (item.sides[0] for item in ahead)
            predictions = self._predictor.predict(trained.weights, inputs, tally, progress.add)
            for number, (pair, prediction) in enumerate(zip(pairs, predictions, strict=True)):
                case = Case(number, *pair, prediction, self._scorer.score(*pair, prediction.text))
                table.add(case.scores)
                gallery.add(case)
                on_case(case)
                unicode = self._scorer.uses_unicode(pair.targets)
                as_unicode += unicode
                half_scored += not unicode and words.non_latin_share(pair.targets) > 0
            likelihood = self.likelihood.measure(trained.weights, source)
        if half_scored:
            _log.warning(
                f"ROUGE ignores the words in other scripts than Latin that {half_scored:,} of the "
                f"references of {dataset.name} hold. Set rouge_tokenizer=unicode to count them."
            )
        means = table.means()
        scores = likelihood | {names.COMBINED_ROUGE: names.combined_rouge(means)} | means
        used = settings.of(trained.params, dataset, trained.averaged)
        return Evaluation(dataset, trained.step, tally, as_unicode, scores, used, table, gallery)

"""The F-score of character n-grams (Popović, 2015), as sacreBLEU computes it."""

import dataclasses
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar

from pegasus.evaluation.metrics import Criterion, Example, Metric, Scores, over_references
from pegasus.params.extensions import METRICS


@METRICS.add("chrf")
@dataclasses.dataclass
class Chrf(Metric):
    directions: ClassVar = {"chrf": "max"}
    is_a_share = False  # It goes up to 100.

    def score(self, examples: Iterable[Example], settings: Mapping[str, Any]) -> Iterator[Scores]:
        import sacrebleu

        scorer = sacrebleu.CHRF()

        def of_pair(pair: Example) -> dict[str, float]:
            texts = (unicodedata.normalize("NFC", t) for t in (pair.prediction, *pair.references))
            return {"chrf": scorer.sentence_score(next(texts), list(texts)).score}

        criterion = Criterion("chrf", "max")
        return over_references(examples, settings, criterion, lambda some: list(map(of_pair, some)))

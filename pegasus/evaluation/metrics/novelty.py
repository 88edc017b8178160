"""What a summary has that its input lacks: n-grams, and names and numbers."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

from pegasus.evaluation.metrics import Example, Metric, Scores
from pegasus.inference import faithfulness
from pegasus.params.extensions import METRICS
from pegasus.text import words

_SIZES = (1, 2, 3)


@METRICS.add("novel_ngrams")
@dataclasses.dataclass
class NovelNgrams(Metric):
    directions: ClassVar = {f"novel_ngrams-{size}": "" for size in _SIZES}
    needs_inputs, needs_references = True, False

    def score(self, examples: Iterable[Example], settings: Mapping[str, Any]) -> Iterator[Scores]:
        for example in examples:
            texts = words.words(example.inputs or ""), words.words(example.prediction)
            yield Scores({f"novel_ngrams-{size}": _novel(*texts, size) for size in _SIZES})


def _novel(document: Sequence[str], summary: Sequence[str], size: int) -> float:
    old, own = set(words.ngrams(document, size)), words.ngrams(summary, size)
    return sum(ngram not in old for ngram in own) / max(len(own), 1)


@METRICS.add("entity_precision")
@dataclasses.dataclass
class EntityPrecision(Metric):
    """The share of a summary's names and numbers that its input has (Nan et al., 2021)."""

    directions: ClassVar = {"entity_precision": "max"}
    needs_inputs, needs_references = True, False

    def score(self, examples: Iterable[Example], settings: Mapping[str, Any]) -> Iterator[Scores]:
        for example in examples:
            known = faithfulness.terms(example.inputs or "")
            found = {
                entity: faithfulness.terms(entity) <= known
                for sentence in faithfulness.sentences(example.prediction)
                for entity in faithfulness.names_and_numbers(sentence)
            }
            # A summary with none has invented none. An empty one must not come out best.
            share = sum(found.values()) / len(found) if found else bool(example.prediction.strip())
            yield Scores({"entity_precision": float(share)})

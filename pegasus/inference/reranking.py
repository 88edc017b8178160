"""Chooses among an input's candidates by something other than the model's own probability."""

import collections
import itertools
from collections.abc import Sequence

from pegasus.backend.device import Device
from pegasus.inference import faithfulness
from pegasus.inference.decoders import ResultCache
from pegasus.params.schema import Params
from pegasus.text import words


class Reranker:
    def __init__(self, params: Params, device: Device) -> None:
        self._checker = None
        if params.rerank == faithfulness.NAME:
            self._checker = faithfulness.FaithfulnessChecker(params["faithfulness_model"], device)

    def best(
        self, inputs: Sequence[str], candidates: Sequence[Sequence[str]], cached: ResultCache
    ) -> list[int]:
        """Returns the place of each input's best candidate. Of equals, the likelier wins."""
        if self._checker:
            pairs = ((text, c) for text, own in zip(inputs, candidates, strict=True) for c in own)
            scores = map(faithfulness.score, self._checker.check(pairs, cached))
            merits = [list(itertools.islice(scores, len(own))) for own in candidates]
        else:
            merits = list(map(agreement, candidates))
        return [own.index(max(own)) for own in merits]


def agreement(candidates: Sequence[str]) -> list[float]:
    """Sums each one's ROUGE-1 and ROUGE-2 against the others. The most has the least Bayes risk."""
    totals = [0.0] * len(candidates)
    for size in (1, 2):
        counts = [collections.Counter(words.ngrams(words.words(c), size)) for c in candidates]
        for (a, first), (b, second) in itertools.combinations(enumerate(counts), 2):
            f1 = 2 * (first & second).total() / max(first.total() + second.total(), 1)
            totals[a], totals[b] = totals[a] + f1, totals[b] + f1
    # Rounded, so that the order of a sum does not break a tie.
    return [round(total, 9) for total in totals]

"""ROUGE-N of some sentences against the rest of their document."""

import collections
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

# How a count is weighted, and the least that a total of weights is taken to be.
_WEIGHTINGS: dict[str, tuple[Callable[[int], float], float]] = {
    "standard": (float, 1.0),
    "deduplicate": (bool, 1.0),
    "log": (math.log1p, 0.1),
}
# So that sums which differ only in their order make a tie.
_DIGITS = 9


class _Sums(NamedTuple):
    overlap: float
    chosen: float
    rest: float


class Scorer:
    """Holds a set of chosen sentences. Each call costs the length of one sentence."""

    def __init__(self, terms: Sequence[list[str]], size: int, weighting: str, metric: str) -> None:
        self._weight, self._least = _WEIGHTINGS[weighting]
        self._metric = metric
        self._sentences = [_ngrams(sentence, size) for sentence in terms]
        # N-grams that straddle two sentences belong to neither, and so stay in the rest.
        self._whole = _ngrams(list(itertools.chain.from_iterable(terms)), size)
        self._chosen: collections.Counter[Hashable] = collections.Counter()
        self._sums = _Sums(0, 0, sum(map(self._weight, self._whole.values())))

    def score_with(self, sentence: int) -> float:
        """Returns the score that the set would have with this sentence added."""
        overlap, chosen, rest = self._after(sentence, 1)
        precision, recall = overlap / max(chosen, self._least), overlap / max(rest, self._least)
        if self._metric != "F":
            return round(precision if self._metric == "precision" else recall, _DIGITS)
        return round(2 * precision * recall / (precision + recall), _DIGITS) if overlap > 0 else 0

    def add(self, sentence: int) -> None:
        self._sums = self._after(sentence, 1)
        self._chosen.update(self._sentences[sentence])

    def remove(self, sentence: int) -> None:
        self._sums = self._after(sentence, -1)
        self._chosen.subtract(self._sentences[sentence])

    def _after(self, sentence: int, sign: int) -> _Sums:
        (overlap, chosen, rest), weight = self._sums, self._weight
        for ngram, count in self._sentences[sentence].items():
            total, before = self._whole[ngram], self._chosen.get(ngram, 0)
            after = before + sign * count
            overlap += weight(min(after, total - after)) - weight(min(before, total - before))
            chosen += weight(after) - weight(before)
            rest += weight(total - after) - weight(total - before)
        return _Sums(overlap, chosen, rest)


def _ngrams(terms: list[str], size: int) -> collections.Counter[Hashable]:
    if size == 1:
        return collections.Counter(terms)
    return collections.Counter(tuple(terms[at : at + size]) for at in range(len(terms) - size + 1))

"""Scored examples, and the bounded choice of them that people get to read."""

import heapq
import math
from typing import NamedTuple

from pegasus.decoding.predictor import Prediction
from pegasus.evaluation import names

_KEPT_OF_EACH_KIND = 1000
LONGEST_TEXT = 3000


class Case(NamedTuple):
    number: int
    inputs: str
    targets: str
    prediction: Prediction
    scores: dict[str, float]


class Gallery:
    """Keeps the worst cases and an even spread of all, which for a small set is every case."""

    def __init__(self, total: int) -> None:
        self._stride = math.ceil(total / _KEPT_OF_EACH_KIND)
        self.spread: list[Case] = []
        self._worst: list[tuple[float, int, Case]] = []

    def add(self, case: Case) -> None:
        case = case._replace(inputs=clipped(case.inputs, LONGEST_TEXT))
        if case.number % self._stride == 0:
            self.spread.append(case)
            return
        heapq.heappush(self._worst, (-names.combined_rouge(case.scores), -case.number, case))
        if len(self._worst) > _KEPT_OF_EACH_KIND:
            heapq.heappop(self._worst)

    def worst_first(self) -> list[Case]:
        kept = [*self.spread, *(case for _, _, case in self._worst)]
        return sorted(kept, key=lambda case: (names.combined_rouge(case.scores), case.number))

    def samples(self, count: int = 3) -> list[Case]:
        """The same examples whatever the model, so that its progress shows."""
        return self.spread[:: max(len(self.spread) // count, 1)][:count]


def clipped(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"

"""The scores of every example of a set, and their statistics."""

import array
from collections.abc import Mapping

import numpy as np

from pegasus.evaluation import names

RESAMPLES = 1000
_COLUMNS = [*names.ORIGINAL, *names.ADDED]


class ScoreTable:
    def __init__(self) -> None:
        self._values = array.array("d")

    def add(self, scores: Mapping[str, float]) -> None:
        self._values.extend(scores[name] for name in _COLUMNS)

    def column(self, name: str) -> np.ndarray:
        return self._rows()[:, _COLUMNS.index(name)]

    def means(self) -> dict[str, float]:
        return dict(zip(_COLUMNS, self._rows().mean(axis=0).tolist(), strict=True))

    def intervals(self, seed: int) -> dict[str, list[float]]:
        """Returns the 2.5th and 97.5th percentiles of each mean over resampled sets."""
        rows, rng = self._rows(), np.random.default_rng(seed)
        count = len(rows)
        means = [
            np.bincount(rng.integers(count, size=count), minlength=count) @ rows / count
            for _ in range(RESAMPLES)
        ]
        return dict(
            zip(_COLUMNS, np.percentile(means, [2.5, 97.5], axis=0).T.tolist(), strict=True)
        )

    def _rows(self) -> np.ndarray:
        return np.frombuffer(self._values).reshape(-1, len(_COLUMNS))

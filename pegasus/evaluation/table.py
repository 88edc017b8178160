"""The scores of a set's examples, their statistics, and the original's text_metrics file."""

import array
import contextlib
from collections.abc import Mapping, Sequence

import numpy as np

from pegasus import files
from pegasus.errors import UserError
from pegasus.evaluation.metrics.text import ORIGINAL
from pegasus.terminal import one_line

RESAMPLES = 1000
_WIDEST_NAME = 40


class ScoreTable:
    """The scores of every example of a set, and their statistics."""

    def __init__(self) -> None:
        self._values, self.names = array.array("d"), list[str]()

    def __len__(self) -> int:
        return len(self._values) // max(len(self.names), 1)

    def add(self, scores: Mapping[str, float]) -> None:
        self.names = self.names or list(scores)
        self._values.extend(scores[name] for name in self.names)

    def column(self, name: str) -> np.ndarray:
        return self._rows()[:, self.names.index(name)]

    def means(self, places: Sequence[int] | None = None) -> dict[str, float]:
        rows = self._rows() if places is None else self._rows()[list(places)]
        return dict(zip(self.names, rows.mean(axis=0).tolist(), strict=True))

    def intervals(self, seed: int) -> dict[str, list[float]]:
        return dict(zip(self.names, bootstrap(self._rows(), seed), strict=True))

    def _rows(self) -> np.ndarray:
        return np.frombuffer(self._values).reshape(-1, len(self.names))


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Lays a table out for a terminal, with names in its first column and figures in the rest."""
    rows = [[one_line(name)[:_WIDEST_NAME], *rest] for name, *rest in rows]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return [
        "  ".join(["", name.ljust(first), *map(str.rjust, rest, widths)]) for name, *rest in rows
    ]


def bootstrap(rows: np.ndarray, seed: int) -> list[list[float]]:
    """Returns the 2.5th and 97.5th percentiles of each column's mean over resampled rows."""
    rng, count = np.random.default_rng(seed), len(rows)
    means = [
        np.bincount(rng.integers(count, size=count), minlength=count) @ rows / count
        for _ in range(RESAMPLES)
    ]
    return list(np.percentile(means, [2.5, 97.5], axis=0).T.tolist())


_BIN_WIDTHS = {"char": 20, "word": 5}
_RATIO_BIN_WIDTH = 0.1


def format_text_metrics(table: ScoreTable, intervals: Mapping[str, Sequence[float]]) -> str:
    means = table.means()

    def line(name: str) -> str:
        low, high = intervals[name]
        return f"{name},{low:.6f},{means[name]:.6f},{high:.6f}"

    histograms = [
        f"{unit}-hist-{side},"
        + histogram(table.column(f"{unit}-{side}"), _RATIO_BIN_WIDTH if side == "R" else width)
        for unit, width in _BIN_WIDTHS.items()
        for side in "TPR"
    ]
    # Our own lines come last, so that each of the original's keeps its number.
    added = table.names[len(ORIGINAL) :]
    return "\n".join([*map(line, ORIGINAL), *histograms, *map(line, added), ""])


def histogram(values: np.ndarray, width: float) -> str:
    def bound(number: int) -> str:
        return f"{number * width:.{0 if isinstance(width, int) else 2}f}"

    def label(number: int) -> str:
        if number <= 1:
            return f"(0, {bound(1)})" if number else "[0]"
        return f"[{bound(number - 1)}, {bound(number)})"

    # Rounded first, or 0.3 / 0.1 would fall short of 3.
    bins = np.where(values > 0, np.floor(np.round(values / width, 9)) + 1, 0).astype(int)
    numbers, counts = np.unique(bins, return_counts=True)
    return "".join(
        f"{label(n)}: {c / len(values):.4f}, " for n, c in zip(numbers, counts, strict=True)
    )


def read_text_metrics(path: files.Path) -> dict[str, float]:
    """Returns the middle values of a file of ours or of the original's."""
    with files.reported(f"read {path}", "Check its permissions."):
        lines = path.read_bytes().decode("utf-8-sig", "replace").splitlines()
    scores = {}
    for line in lines:
        with contextlib.suppress(ValueError):  # A histogram.
            name, _, middle, _ = line.split(",")
            scores[name] = float(middle)
    if not scores.keys() >= {"rouge1-F", "rouge2-F", "rougeL-F"}:
        raise UserError(f"{path} has no ROUGE scores. Remove it, or evaluate that step again.")
    return scores

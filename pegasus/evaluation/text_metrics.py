"""The original's text_metrics file: `name,low,mean,high` lines, and histograms of lengths."""

import contextlib
from collections.abc import Mapping, Sequence

import numpy as np

from pegasus import files
from pegasus.errors import UserError
from pegasus.evaluation import names
from pegasus.evaluation.score_table import ScoreTable

_BIN_WIDTHS = {"char": 20, "word": 5}
_RATIO_BIN_WIDTH = 0.1


def render(table: ScoreTable, intervals: Mapping[str, Sequence[float]]) -> str:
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
    return "\n".join([*map(line, names.ORIGINAL), *histograms, *map(line, names.ADDED), ""])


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


def read(path: files.Path) -> dict[str, float]:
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

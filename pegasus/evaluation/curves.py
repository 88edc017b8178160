"""A run's curves, laid out for the report's SVG."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pegasus.checkpoints.run_directory import RunDirectory
from pegasus.evaluation.evaluator import Evaluation
from pegasus.evaluation.score_files import ScoreFiles

Series = Mapping[int, float]
_MOST_POINTS = 400


class Axis(NamedTuple):
    ticks: list[float]

    def place(self, value: float) -> float:
        """From 0 to 1."""
        return (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])


@dataclasses.dataclass(frozen=True)
class Chart:
    title: str
    lines: dict[str, list[tuple[float, float]]]
    x: Axis
    y: Axis


def of_run(run: RunDirectory, score_files: ScoreFiles, now: Sequence[Evaluation]) -> list[Chart]:
    """Draws on the evaluations during training and on those filed since."""
    past = [
        *(line.get("results") for line in run.evaluations.read()),
        *score_files.earlier_results(),
    ]
    results = [*past, {evaluation.dataset.name: evaluation.results() for evaluation in now}]
    training = run.metrics.read()

    def by_set(score: str, scale: float = 1) -> dict[str, Series]:
        return {
            name: _series((r.get(name) for r in results if isinstance(r, dict)), score, scale)
            for name in (evaluation.dataset.name for evaluation in now)
        }

    charts = {
        "Loss": by_set("loss") | {"training, with dropout": _series(training, "loss")},
        "ROUGE-1": by_set("rouge1-F", 100),
        "Learning rate": {"learning rate": _series(training, "learning_rate")},
    }
    return [
        _chart(title, lines)
        for title, lines in charts.items()
        if any(len(series) > 1 for series in lines.values())
    ]


def _series(records: Iterable[Any], key: str, scale: float = 1) -> Series:
    pairs = ((r.get("step"), r.get(key)) for r in records if isinstance(r, dict))
    return {
        step: scale * value
        for step, value in pairs
        if isinstance(step, int) and isinstance(value, int | float) and math.isfinite(value)
    }


def _chart(title: str, lines: Mapping[str, Series]) -> Chart:
    thinned = {}
    for name, series in lines.items():
        if series:
            parts = np.array_split(sorted(series.items()), min(len(series), _MOST_POINTS))
            thinned[name] = [tuple(part.mean(axis=0).tolist()) for part in parts]
    steps, values = zip(*(point for line in thinned.values() for point in line), strict=True)
    return Chart(title, thinned, _axis(0, max(steps)), _axis(min(values), max(values)))


def _axis(low: float, high: float) -> Axis:
    """Covers the range with a few round numbers."""
    if math.isclose(low, high):
        low, high = min(low, 0), max(high, 0) or 1
    rough = (high - low) / 5
    power = 10.0 ** math.floor(math.log10(rough))
    gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough * 0.999)
    return Axis([gap * n for n in range(math.floor(low / gap), math.ceil(high / gap) + 1)])

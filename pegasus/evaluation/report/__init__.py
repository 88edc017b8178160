"""The HTML pages of an evaluation and of a comparison. A page loads nothing from elsewhere."""

import base64
import dataclasses
import hashlib
import importlib.resources
import json
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jinja2
import numpy as np

from pegasus.checkpoints.run_directory import RunDirectory
from pegasus.evaluation.comparison import Comparison
from pegasus.evaluation.evaluator import are_comparable
from pegasus.evaluation.metrics import text as text_metric
from pegasus.evaluation.outputs import ScoreFiles
from pegasus.evaluation.scoring import LONGEST_TEXT, Evaluation
from pegasus.inference import faithfulness
from pegasus.terminal import printable

Series = Mapping[int, float]
_MOST_POINTS = 400


class Axis(NamedTuple):
    ticks: list[float]

    def place(self, value: float) -> float:
        """Returns a value's place on the axis, from 0 to 1."""
        return (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])


@dataclasses.dataclass(frozen=True)
class Chart:
    title: str
    lines: dict[str, list[tuple[float, float]]]
    x: Axis
    y: Axis


def charts_of_run(
    run: RunDirectory, score_files: ScoreFiles, now: Sequence[Evaluation]
) -> list[Chart]:
    """Lays out the run's curves. Only scores that are comparable are joined in a line."""
    past = [line.get("results") for line in run.evaluations.read()]
    past += score_files.earlier_results()
    training = run.metrics.read()
    lines: dict[str, list[Any]] = {}
    for evaluation in now:
        name = evaluation.dataset.name
        lines[name] = []
        for results in [*_of_set(past, name), evaluation.results()]:
            is_alike = are_comparable(results, evaluation.settings, "rouge1-F")
            changes = [] if is_alike else _differences(results.get("settings"), evaluation.settings)
            lines.setdefault(", ".join([name, *changes]), []).append(results)

    def by_set(score: str, scale: float = 1) -> dict[str, Series]:
        return {name: _series(records, score, scale) for name, records in lines.items()}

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


def _of_set(results: Iterable[Any], name: str) -> list[dict[str, Any]]:
    return [r[name] for r in results if isinstance(r, dict) and isinstance(r.get(name), dict)]


def _differences(theirs: Any, ours: Any, name: str = "settings") -> list[str]:
    if isinstance(theirs, dict) and isinstance(ours, dict):
        return [found for key in ours for found in _differences(theirs.get(key), ours[key], key)]
    return [] if theirs == ours else [f"{name} {theirs}"]


def _series(records: Iterable[Mapping[str, Any]], key: str, scale: float = 1) -> Series:
    pairs = ((r.get("step"), r.get(key)) for r in records)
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


def render(title: str, evaluations: Sequence[Evaluation], charts: Sequence[Chart]) -> str:
    return _page("report.html", title=title, evaluations=evaluations, charts=charts)


def render_comparison(comparison: Comparison) -> str:
    return _page("comparison.html", comparison=comparison)


def _page(template: str, **values: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_part),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["shown"] = lambda text: printable(text.replace("\r\n", "\n"))
    environment.tests["has"] = operator.contains
    environment.filters["json"] = lambda value: json.dumps(value, indent=2, ensure_ascii=False)
    script = _part("report.js")
    return environment.get_template(template).render(
        **values,
        doubtful=faithfulness.DOUBTFUL,
        names=text_metric,
        longest_text=LONGEST_TEXT,
        style=_part("report.css"),
        script=script,
        # The browser runs this script and no other, should escaping ever fail.
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _part(name: str) -> str:
    return (importlib.resources.files(__package__) / name).read_text(encoding="utf-8")

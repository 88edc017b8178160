"""Compares systems with the first of them, by a paired bootstrap."""

import dataclasses
import functools
import string
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pegasus.data.formats import references_of
from pegasus.errors import UserError
from pegasus.evaluation import scoring
from pegasus.evaluation.metrics import Metric
from pegasus.evaluation.metrics import text as text_metric
from pegasus.evaluation.metrics.text import COMBINED_ROUGE
from pegasus.evaluation.predictions import paired
from pegasus.evaluation.scoring import Evaluation
from pegasus.evaluation.sets import EvalSet
from pegasus.evaluation.table import (
    bootstrap,
)
from pegasus.params.schema import INPUT_FORM, Params

MOST_SYSTEMS = len(string.ascii_uppercase)
# With fewer, the bootstrap's intervals are too narrow.
_FEWEST_EXAMPLES = 30
_MOST_SHOWN = 2000
# These are a part of a model, or change only its loss, or only say where the data lies.
_MAY_DIFFER = {*INPUT_FORM, "label_smoothing", "max_target_len", "weights", "pattern", "bootstrap"}
# These count ids, so the same number would not mean the same text to two vocabularies.
_IN_IDS = {"max_input_len", "max_decode_len", "min_decode_len", "no_repeat_ngram_size"}


@dataclasses.dataclass(frozen=True)
class System:
    letter: str
    name: str
    summaries: list[str]
    evaluation: Evaluation
    inputs_per_sec: float | None = None  # For a model, which was timed.

    @functools.cached_property
    def combined(self) -> np.ndarray:
        table = self.evaluation.table
        columns: dict[str, Any] = {name: table.column(name) for name in table.names}
        return np.asarray(text_metric.combined_rouge(columns))

    def column(self, name: str) -> np.ndarray:
        return self.combined if name == COMBINED_ROUGE else self.evaluation.table.column(name)


class Difference(NamedTuple):
    """A system's scores minus the baseline's."""

    system: System
    means: dict[str, float]
    intervals: dict[str, list[float]]
    verdict: str  # better, worse, noise or too_few
    sentence: str


class Case(NamedTuple):
    place: int  # Among the examples that were scored.
    number: int  # In the whole set.
    margin: float  # The largest difference from the baseline in the combined score, with its sign.
    inputs: str
    references: Sequence[str]


class Comparison:
    def __init__(
        self,
        dataset: EvalSet,
        params: Params,
        chosen: Mapping[str, Metric],
        summaries: Mapping[str, list[str]],
        speeds: Mapping[str, float] | None = None,
    ) -> None:
        """`summaries` and `speeds` have each system's, by its name."""
        settings = scoring.settings_of(params, dataset, chosen)
        self.systems = [
            System(
                letter,
                name,
                own,
                scoring.score(dataset, settings, paired(dataset, own), chosen),
                (speeds or {}).get(name),
            )
            for letter, (name, own) in zip(string.ascii_uppercase, summaries.items(), strict=False)
        ]
        self.titles = {
            **{f"{kind}-F": kind.replace("rouge", "ROUGE-") for kind in text_metric.ROUGE_TYPES},
            COMBINED_ROUGE: "Combined",
            **{name: name for name in self.systems[0].evaluation.added},
        }
        self.baseline, *others = self.systems
        self.differences = [self._difference(s, settings["bootstrap"]["seed"]) for s in others]

    def _difference(self, system: System, seed: int) -> Difference:
        gains = np.stack([system.column(n) - self.baseline.column(n) for n in self.titles], axis=1)
        means = dict(zip(self.titles, gains.mean(axis=0).tolist(), strict=True))
        intervals = dict(zip(self.titles, bootstrap(gains, seed), strict=True))
        # One score decides, since of several one would too often differ by chance.
        low, high = intervals[COMBINED_ROUGE]
        verdict = "better" if low > 0 else "worse" if high < 0 else "noise"
        names, count = f"{system.name} and {self.baseline.name}", len(gains)
        if count < _FEWEST_EXAMPLES:
            verdict = "too_few"
            sentence = f"To tell {names} apart takes {_FEWEST_EXAMPLES} examples, not {count}."
        elif verdict == "noise":
            sentence = (
                f"The difference between {names} is no more than noise, on {count:,} examples."
            )
        else:
            sentence = (
                f"{system.name} is {verdict} than {self.baseline.name} by ROUGE, and the "
                f"difference is more than noise, on {count:,} examples."
            )
        return Difference(system, means, intervals, verdict, sentence)

    def largest_differences(self) -> list[Case]:
        gains = np.array([d.system.combined - self.baseline.combined for d in self.differences])
        margins = gains[np.abs(gains).argmax(axis=0), np.arange(gains.shape[1])]
        order = np.argsort(-np.abs(margins), kind="stable")[:_MOST_SHOWN].tolist()
        cases: dict[int, Any] = dict.fromkeys(order)
        dataset = self.baseline.evaluation.dataset
        for at, row in enumerate(dataset.source.texts()):
            if at in cases:
                inputs = scoring.clipped(row.inputs, scoring.LONGEST_TEXT)
                cases[at] = Case(at, dataset.numbers[at], margins[at], inputs, references_of(row))
        return list(cases.values())

    def results(self) -> dict[str, Any]:
        differences = {
            d.system.name: {
                "verdict": d.verdict,
                **{n: {"mean": d.means[n], "interval": d.intervals[n]} for n in self.titles},
            }
            for d in self.differences
        }
        systems = {system.name: system.evaluation.results() for system in self.systems}
        speeds = {s.name: s.inputs_per_sec for s in self.systems if s.inputs_per_sec}
        found = {"baseline": self.baseline.name, "systems": systems, "differences": differences}
        return found | {"inputs_per_sec": speeds}

    def table(self) -> str:
        lines = [f"{system.letter}: {system.name}" for system in self.systems]
        width = max(map(len, self.titles.values()))
        for system, means, intervals, _, sentence in self.differences:
            letter = system.letter
            lines.append(
                f"\n  {'':{width}} {'A':>7} {letter:>7} {letter + ' - A':>8}  95% interval"
            )
            for name, title in self.titles.items():
                old, new = (100 * s.evaluation.scores[name] for s in (self.baseline, system))
                low, high = (100 * bound for bound in intervals[name])
                gain = f"{100 * means[name]:+8.2f}  {low:+.2f} to {high:+.2f}"
                lines.append(f"  {title:{width}} {old:7.2f} {new:7.2f} {gain}")
            lines.append(sentence)
        if timed := [
            f"{s.letter} {s.inputs_per_sec:.3g}" for s in self.systems if s.inputs_per_sec
        ]:
            lines.append(f"\nInputs a second, with compiling: {', '.join(timed)}")
        return "\n".join(lines)


def require_same_settings(
    settings: Mapping[str, dict[str, Any]], params: Mapping[str, Params]
) -> None:
    """Takes those of each model, by its name."""
    (first, ours), *others = settings.items()
    for name, theirs in others:
        tables = {(params[each].model_name, params[each].vocab_rows) for each in (first, name)}
        may_differ = _MAY_DIFFER | _IN_IDS if len(tables) > 1 else _MAY_DIFFER
        if found := list(_differences(ours, theirs, may_differ)):
            raise UserError(
                f"{first} and {name} would be scored with other settings: {'; '.join(found)}. Give "
                "both the same, with --references and --param_overrides. To compare each with "
                "its own decoding, summarize with each, and compare the two files."
            )


def _differences(ours: Any, theirs: Any, may_differ: set[str], name: str = "") -> Iterator[str]:
    if isinstance(ours, dict) and isinstance(theirs, dict):
        # The seed changes no summary unless the search samples.
        idle = {"seed"} if ours.get("temperature") == theirs.get("temperature") == 0 else set()
        for key in ours | theirs:
            if key not in may_differ | idle:
                path = f"{name}.{key}" if name not in ("", "params") else key
                yield from _differences(ours.get(key), theirs.get(key), may_differ, path)
    elif ours != theirs:
        yield f"{name} is {ours!r} and {theirs!r}"

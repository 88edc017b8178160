"""Compares systems with the first of them, by a paired bootstrap."""

import dataclasses
import functools
import string
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pegasus.data.formats import references_of
from pegasus.errors import UserError
from pegasus.evaluation import metrics, scoring
from pegasus.evaluation.metrics import COMBINED_ROUGE, Criterion, Metric
from pegasus.evaluation.predictions import paired
from pegasus.evaluation.scoring import Evaluation
from pegasus.evaluation.sets import EvalSet
from pegasus.evaluation.table import (
    aligned,
    bootstrap,
)
from pegasus.inference.search import SearchSettings
from pegasus.params import overrides, schema
from pegasus.params.schema import INPUT_FORM, Params
from pegasus.terminal import one_line

MOST_SYSTEMS = len(string.ascii_uppercase)
# With fewer, the bootstrap's intervals are too narrow.
_FEWEST_EXAMPLES = 30
_MOST_SHOWN = 2000
_LONGEST_VALUE = 60
_OF_DECODING = (
    "long_inputs",
    "rerank",
    "rerank_candidates",
    "faithfulness_model",
    "precision",
    "batch_size",
)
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
    def columns(self) -> dict[str, Any]:
        table = self.evaluation.table
        columns: dict[str, Any] = {name: table.column(name) for name in table.names}
        if self.evaluation.dataset.has_references:
            columns[COMBINED_ROUGE] = metrics.combined_rouge(columns)
        return columns


class Difference(NamedTuple):
    """A system's scores minus the baseline's."""

    system: System
    means: dict[str, float]
    intervals: dict[str, list[float]]
    verdicts: dict[str, str]  # For each criterion: better, worse, noise or too_few.
    sentences: list[str]


class Case(NamedTuple):
    place: int  # Among the examples that were scored.
    number: int  # In the whole set.
    id: str
    margin: float  # The largest gain over the baseline or loss against it, by the criterion.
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
        best_metric: str = "",
        of_runs: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> None:
        """`summaries`, `speeds` and the params `of_runs` go by the system's name."""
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
        self.baseline, *others = self.systems
        first = self.baseline.evaluation
        self.shown, self.differing = first.shown, differing_params(of_runs or {})
        named = [Criterion(best_metric, metrics.directions()[best_metric])] if best_metric else []
        # Few scores get a verdict, since of many one would too often differ by chance.
        self.criteria = list(dict.fromkeys([*named, *first.sample.criteria]))
        titles = (
            first.titles | {COMBINED_ROUGE: "Combined"} if dataset.has_references else first.titles
        )
        self.titles = dict(sorted(titles.items(), key=lambda title: title[0] in first.added))
        self.titles |= {c.name: c.name for c in named if c.name not in titles}
        self._verdict_by = best_metric or (
            COMBINED_ROUGE if dataset.has_references else self.criteria[0].name
        )
        self.differences = [self._difference(s, settings["bootstrap"]["seed"]) for s in others]

    @functools.cached_property
    def merits(self) -> dict[str, np.ndarray]:
        """Each letter's scores by the first criterion, signed so that more is better."""
        return {system.letter: self.criteria[0].merit(system.columns) for system in self.systems}

    @functools.cached_property
    def ranking(self) -> list[System]:
        return sorted(self.systems, key=lambda system: -self.merits[system.letter].mean())

    def _difference(self, system: System, seed: int) -> Difference:
        gains = np.stack(
            [system.columns[n] - self.baseline.columns[n] for n in self.titles], axis=1
        )
        means = dict(zip(self.titles, gains.mean(axis=0).tolist(), strict=True))
        intervals = dict(zip(self.titles, bootstrap(gains, seed), strict=True))
        names, count, verdicts, sentences = (
            f"{system.name} and {self.baseline.name}",
            len(gains),
            {},
            [],
        )
        for name, direction in self.criteria:
            low, high = sorted(x if direction == "max" else -x for x in intervals[name])
            verdict = "better" if low > 0 else "worse" if high < 0 else "noise"
            by = "ROUGE" if name == COMBINED_ROUGE else name
            if count < _FEWEST_EXAMPLES:
                verdict = "too_few"
                sentence = f"To tell {names} apart takes {_FEWEST_EXAMPLES} examples, not {count}."
            elif verdict == "noise":
                kind = f" in {by}" * (len(self.criteria) > 1 or by != "ROUGE")
                sentence = (
                    f"The difference{kind} between {names} is no more than noise, on {count:,} "
                    "examples."
                )
            else:
                sentence = (
                    f"{system.name} is {verdict} than {self.baseline.name} by {by}, and the "
                    f"difference is more than noise, on {count:,} examples."
                )
            verdicts[name] = verdict
            sentences.append(sentence)
        return Difference(system, means, intervals, verdicts, list(dict.fromkeys(sentences)))

    def largest_differences(self) -> list[Case]:
        gains = np.array([self.merits[s.letter] - self.merits["A"] for s in self.systems[1:]])
        margins = gains[np.abs(gains).argmax(axis=0), np.arange(gains.shape[1])]
        order = np.argsort(-np.abs(margins), kind="stable")[:_MOST_SHOWN].tolist()
        cases: dict[int, Any] = dict.fromkeys(order)
        dataset = self.baseline.evaluation.dataset
        for at, row in enumerate(dataset.source.texts()):
            if at in cases:
                inputs, number = (
                    scoring.clipped(row.inputs, scoring.LONGEST_TEXT),
                    dataset.numbers[at],
                )
                cases[at] = Case(
                    at, number, dataset.id_of(row), margins[at], inputs, references_of(row)
                )
        return list(cases.values())

    def results(self) -> dict[str, Any]:
        def of_a_score(d: Difference, name: str) -> dict[str, Any]:
            verdict = {"verdict": d.verdicts[name]} if name in d.verdicts else {}
            return {"mean": d.means[name], "interval": d.intervals[name], **verdict}

        return {
            "baseline": self.baseline.name,
            "systems": {system.name: system.evaluation.results() for system in self.systems},
            "differences": {
                d.system.name: {"verdict": d.verdicts[self._verdict_by]}
                | {n: of_a_score(d, n) for n in self.titles}
                for d in self.differences
            },
            "ranked_by": self.criteria[0].name,
            "ranking": [system.name for system in self.ranking],
            "differing_params": self.differing,
            "inputs_per_sec": {s.name: s.inputs_per_sec for s in self.systems if s.inputs_per_sec},
        }

    def changes(self, system: System) -> str:
        """Lists the params in which a run differs from the other runs."""
        own = self.differing.get(system.name, {})
        return ", ".join(
            f"{n}={scoring.clipped(overrides.spell(v), _LONGEST_VALUE)}" for n, v in own.items()
        )

    def table(self) -> str:
        lines = [f"{system.letter}: {system.name}" for system in self.systems]
        width, shown = max(map(len, self.titles.values())), self.shown
        for system, means, intervals, _, sentences in self.differences:
            letter = system.letter
            lines.append(
                f"\n  {'':{width}} {'A':>7} {letter:>7} {letter + ' - A':>8}  95% interval"
            )
            for name, title in self.titles.items():
                old, new = (shown(name, s.evaluation.scores[name]) for s in (self.baseline, system))
                gain, low, high = (shown(name, x, "+") for x in (means[name], *intervals[name]))
                lines.append(f"  {title:{width}} {old:>7} {new:>7} {gain:>8}  {low} to {high}")
            lines += sentences
        by = self.criteria[0].name
        if groups := self.baseline.evaluation.by_group:
            heading = [
                self.baseline.evaluation.dataset.group_by,
                "examples",
                *(s.letter for s in self.systems),
            ]
            rows = [
                [name or "(empty)", f"{own['examples']:,}"]
                + [shown(by, s.evaluation.by_group[name][by]) for s in self.systems]
                for name, own in groups.items()
            ]
            lines += [f"\n{by} of each group", *aligned([heading, *rows])]
        if len(self.systems) > 2 or self.differing:
            lines.append(f"\nRanked by {by}")
            for s in self.ranking:
                score = shown(by, s.evaluation.scores[by])
                lines.append(
                    f"  {s.letter} {score:>7}  {s.name}  {one_line(self.changes(s))}".rstrip()
                )
        if timed := [
            f"{s.letter} {s.inputs_per_sec:.3g}" for s in self.systems if s.inputs_per_sec
        ]:
            lines.append(f"\nInputs a second, with compiling: {', '.join(timed)}")
        return "\n".join(lines)


def differing_params(of_runs: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    """Takes each run's recorded params. Of different architectures, only the names are given."""
    defaults = {name: param.default for name, param in schema.declarations().items()}
    runs = {name: defaults | dict(values) for name, values in of_runs.items()}
    names = dict.fromkeys(name for values in of_runs.values() for name in values)
    differing = [n for n in names if len({values.get(n) for values in runs.values()}) > 1]
    if "model_name" in differing:
        left_out = {*schema.architecture(), "chat_template"} - {"model_name"}
        differing = [name for name in differing if name not in left_out]
    return {
        run: {n: values.get(n, "") for n in differing} for run, values in runs.items() if differing
    }


def as_the_run_does(run: Params, own: Params) -> dict[str, Any]:
    """Returns the params with which a published model decodes as a run does."""
    names = {*SearchSettings.__dataclass_fields__, *_OF_DECODING, "max_target_len"}
    if _table(run) != _table(own):
        names -= {*_IN_IDS, "max_target_len"}
    else:
        names |= {"max_input_len", *["input_prefix"] * bool(run.input_prefix)}
    return {name: run[name] for name in sorted(names) if run[name] != own[name]}


def _table(params: Params) -> tuple[str, int]:
    """Stands for the vocabulary, which is known only once the model has been opened."""
    return params.model_name, params.vocab_rows


def require_same_settings(
    settings: Mapping[str, dict[str, Any]], params: Mapping[str, Params]
) -> None:
    """Takes those of each model, by its name."""
    (first, ours), *others = settings.items()
    for name, theirs in others:
        is_alike = _table(params[first]) == _table(params[name])
        may_differ = _MAY_DIFFER if is_alike else _MAY_DIFFER | _IN_IDS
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

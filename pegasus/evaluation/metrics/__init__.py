"""A metric gives each example some scores. To add one, put a `METRICS.add` dataclass here.

--metrics then offers it, with intervals, comparisons, the report and the best checkpoint.
"""

import abc
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from pegasus.backend.device import Device
from pegasus.errors import UserError, suggest
from pegasus.params import extensions, saved
from pegasus.params.extensions import METRICS
from pegasus.params.schema import Params

ALWAYS = "text"  # The metric that every evaluation with references has.
COMBINED_ROUGE = "rouge-combined"
# These come from a model's probabilities, and not from its summaries.
LIKELIHOOD = {"loss": "min", "perplexity": "min", "token_accuracy": "max"}
OF_PAIRS = {"pair_accuracy": "max", "pair_margin": "max"}  # Only a set with pairs has these.
LIKELIHOOD |= OF_PAIRS
_EXAMPLES_IN_A_CALL = 256
# What results and their settings hold beside the scores of metrics.
_TAKEN = {*LIKELIHOOD, ALWAYS, "data", "rouge", "bootstrap", "references", "params", "weights"}
_TAKEN |= {
    "precision",
    "examples",
    "step",
    "settings",
    "libraries",
    "set",
    "example",
    "summary",
    "id",
    "group",
    "groups",
}


class Example(NamedTuple):
    inputs: str | None
    references: Sequence[str]
    prediction: str


class Scores(NamedTuple):
    values: Mapping[str, float]
    sentences: Sequence[Any] = ()  # Those of the summary, for the report to mark.


class Criterion(NamedTuple):
    """The score that ranks examples and systems."""

    name: str
    direction: str

    def merit(self, scores: Mapping[str, Any]) -> Any:
        """Returns that score, negated if less is better. The scores may be arrays."""
        value = combined_rouge(scores) if self.name == COMBINED_ROUGE else scores[self.name]
        return value if self.direction == "max" else -value


@dataclasses.dataclass
class Metric(abc.ABC):
    # Each score, with "max" or "min" if either is better. The first speaks for the metric.
    directions: ClassVar[Mapping[str, str]]
    runs_a_model: ClassVar[bool] = False
    needs_inputs: ClassVar[bool] = False
    needs_references: ClassVar[bool] = True
    is_a_share: ClassVar[bool] = True  # Its scores go up to 1, so a comparison shows them in %.

    def open(self, device: Device) -> None:  # noqa: B027
        """Is called before `score`, if the metric runs a model."""

    def settings(self) -> dict[str, Any]:
        """Returns what its scores depend on."""
        return dataclasses.asdict(self)

    @abc.abstractmethod
    def score(self, examples: Iterable[Example], settings: Mapping[str, Any]) -> Iterator[Scores]:
        """Yields the scores in order. It may read ahead, to work in batches."""

    def remark(self, values: np.ndarray) -> str:
        """Returns what to print after the mean of a score."""
        return ""


def combined_rouge(scores: Mapping[str, float]) -> float:
    """Returns the score by which the original ranks checkpoints."""
    return scores["rouge1-F"] + 2 * scores["rouge2-F"] + scores["rougeL-F"]


def over_references(
    examples: Iterable[Example],
    settings: Mapping[str, Any],
    criterion: Criterion,
    of_pairs: Callable[[list[Example]], Sequence[Mapping[str, float]]],
) -> Iterator[Scores]:
    """Scores examples in batches and against one reference at a time, by multi_reference."""
    rest, takes_the_best = iter(examples), settings.get("references", {}).get("by") == "max"
    while some := list(itertools.islice(rest, _EXAMPLES_IN_A_CALL)):
        pairs = [e._replace(references=[text]) for e in some for text in e.references]
        found = iter(of_pairs(pairs))
        for each in (list(itertools.islice(found, len(e.references))) for e in some):
            each = [max(each, key=criterion.merit)] if takes_the_best else each
            yield Scores({name: sum(own[name] for own in each) / len(each) for name in each[0]})


def _of_a_user(name: str, values: Mapping[str, Any]) -> Metric:
    entry = METRICS.find(name)

    def of_pairs(pairs: list[Example]) -> list[dict[str, float]]:
        inputs, predictions = [e.inputs or "" for e in pairs], [e.prediction for e in pairs]
        with extensions.blamed(f'The metric "{name}"'):
            given = entry.given(values)(inputs, predictions, [e.references[0] for e in pairs])
            found = np.asarray(given if np.isscalar(given) else list(given), float)
        if found.shape != (len(pairs),) or not np.isfinite(found).all():
            raise UserError(
                f'The metric "{name}" must return a finite number for each of its {len(pairs)} '
                "predictions, as a list."
            )
        return [{name: value} for value in found.tolist()]

    class Registered(Metric):
        directions: ClassVar = {name: entry.direction}
        is_a_share = False

        def settings(self) -> dict[str, Any]:
            own = {n: values.get(n, param.default) for n, param in entry.params.items()}
            return {n: value for n, value in saved.recorded(Params(**own)).items() if n in own}

        def score(
            self, examples: Iterable[Example], settings: Mapping[str, Any]
        ) -> Iterator[Scores]:
            return over_references(examples, settings, Criterion(name, entry.direction), of_pairs)

    return Registered()


def build(names: Iterable[str], params: Params) -> dict[str, Metric]:
    values = params.values()
    owners()  # Refuses a name that is taken.
    return {
        name: _of_a_user(name, values)
        if METRICS.is_a_users(name)
        else METRICS.find(name).given(values)()
        for name in (ALWAYS, *names)
    }


def opened(metrics: dict[str, Metric], device: Device) -> dict[str, Metric]:
    for metric in metrics.values():
        metric.open(device)
    return metrics


def _directions_of(name: str) -> Mapping[str, str]:
    entry = METRICS.find(name)
    return {name: entry.direction} if METRICS.is_a_users(name) else entry.function.directions


def owners() -> dict[str, str]:
    """Maps each score to its metric."""
    found: dict[str, str] = {}
    for name in METRICS.all():
        for score in _directions_of(name):
            # Either would be written over the other, in the scores or in their settings.
            if METRICS.is_a_users(name) and (score in found or score in _TAKEN):
                raise UserError(f'Results have a "{score}" already. Give your metric another name.')
            found[score] = name
    return found


def directions() -> dict[str, str]:
    return LIKELIHOOD | {score: _directions_of(name)[score] for score, name in owners().items()}


def score_named(name: str, setting: str = "--best_metric") -> str:
    """Takes the value of that setting. A metric's name stands for its first score."""
    known = directions()
    if name not in known and name in METRICS.all() and name != ALWAYS:
        return next(iter(_directions_of(name)))
    if name not in known:
        raise UserError(f'{setting}: there is no "{name}". {suggest(name, known)}')
    return name


def criteria(metrics: Mapping[str, Metric]) -> list[Criterion]:
    """Lists the score that speaks for each metric, if it has a better end. ROUGE comes last."""
    firsts = (next(iter(m.directions.items())) for name, m in metrics.items() if name != ALWAYS)
    found = [Criterion(*first) for first in firsts if first[1]]
    return found + [Criterion(COMBINED_ROUGE, "max")] * (ALWAYS in metrics)


def need_no_references(metrics: Mapping[str, Metric], params: Params) -> bool:
    """Tells whether the added metrics may do without references, since none is asked for."""
    added = [metric for name, metric in metrics.items() if name != ALWAYS]
    is_named = params.assigned & {"target_field", "reference_fields"}
    return bool(added) and not is_named and not any(m.needs_references for m in added)


def for_data(
    metrics: Mapping[str, Metric], has_inputs: bool, has_references: bool
) -> dict[str, Metric]:
    """Leaves ROUGE out if there are no references, and refuses a metric that lacks its inputs."""
    for name, metric in metrics.items():
        if metric.needs_inputs and not has_inputs:
            raise UserError(f"{name} needs the inputs. Set input_field to their column.")
    return {name: m for name, m in metrics.items() if has_references or name != ALWAYS}

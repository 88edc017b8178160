"""A metric gives each example some scores. To add one, put a `METRICS.add` dataclass here.

--metrics then offers it, with intervals, comparisons, the report and the best checkpoint.
"""

import abc
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from pegasus.backend.device import Device
from pegasus.errors import UserError
from pegasus.params.extensions import METRICS
from pegasus.params.schema import Params

ALWAYS = "text"  # The metric that every evaluation has.
# These come from a model's probabilities, and not from its summaries.
LIKELIHOOD = {"loss": "min", "perplexity": "min", "token_accuracy": "max"}


class Example(NamedTuple):
    inputs: str | None
    references: Sequence[str]
    prediction: str


class Scores(NamedTuple):
    values: Mapping[str, float]
    sentences: Sequence[Any] = ()  # Those of the summary, for the report to mark.


@dataclasses.dataclass
class Metric(abc.ABC):
    directions: ClassVar[Mapping[str, str]]  # Each score, with "max" or "min" if either is better.
    runs_a_model: ClassVar[bool] = False
    needs_inputs: ClassVar[bool] = False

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


def build(names: Iterable[str], params: Params) -> dict[str, Metric]:
    return {name: METRICS.find(name).given(params.values())() for name in (ALWAYS, *names)}


def opened(metrics: dict[str, Metric], device: Device) -> dict[str, Metric]:
    for metric in metrics.values():
        metric.open(device)
    return metrics


def owners() -> dict[str, str]:
    """Maps each score to its metric."""
    return {s: name for name, entry in METRICS.all().items() for s in entry.function.directions}


def directions() -> dict[str, str]:
    entries = METRICS.all().values()
    return LIKELIHOOD | {s: d for entry in entries for s, d in entry.function.directions.items()}


def require_inputs(metrics: Mapping[str, Metric], has_inputs: bool) -> None:
    for name in (
        name for name, metric in metrics.items() if metric.needs_inputs and not has_inputs
    ):
        raise UserError(f"{name} needs the inputs. Set input_field to their column.")

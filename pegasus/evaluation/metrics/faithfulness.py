"""How well an input supports its summary, as a metric."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar

import numpy as np

from pegasus.backend.device import Device
from pegasus.evaluation.metrics import Example, Metric, Scores
from pegasus.inference import faithfulness
from pegasus.inference.faithfulness import DOUBTFUL, NAME
from pegasus.params.extensions import METRICS
from pegasus.params.fields import param


@METRICS.add(NAME)
@dataclasses.dataclass
class Faithfulness(Metric):
    directions: ClassVar = {NAME: "max"}
    runs_a_model = needs_inputs = True
    needs_references = False

    faithfulness_model: str = param(
        "hf:google/flan-t5-large", "The model that judges faithfulness."
    )

    def open(self, device: Device) -> None:
        self._checker = faithfulness.FaithfulnessChecker(self.faithfulness_model, device)

    def settings(self) -> dict[str, Any]:
        return {"model": self.faithfulness_model, "passage_ids": list(faithfulness.PASSAGE_IDS)}

    def score(self, examples: Iterable[Example], settings: Mapping[str, Any]) -> Iterator[Scores]:
        for sentences in self._checker.check((e.inputs or "", e.prediction) for e in examples):
            yield Scores({NAME: faithfulness.score(sentences)}, sentences)

    def remark(self, values: np.ndarray) -> str:
        return f"; {(values < DOUBTFUL).mean():.1%} of the summaries are doubtful, below {DOUBTFUL}"

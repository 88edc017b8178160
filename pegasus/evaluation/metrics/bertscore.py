"""BERTScore (Zhang et al., 2020): each token is matched with the other text's most similar one.

As by default in its authors' package, there is no weighting by IDF and no rescaling.
"""

import dataclasses
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from pegasus.backend.device import Device
from pegasus.backend.ops import Spec
from pegasus.checkpoints.hub.roberta import Roberta
from pegasus.errors import UserError
from pegasus.evaluation.metrics import Criterion, Example, Metric, Scores, over_references
from pegasus.inference.packed import PackedModel
from pegasus.models.architectures import build_model
from pegasus.models.dropout import Dropout
from pegasus.params import overrides
from pegasus.params.extensions import METRICS
from pegasus.params.fields import param

_NAMES = ("bertscore-F", "bertscore-P", "bertscore-R")


@METRICS.add("bertscore")
@dataclasses.dataclass
class BertScore(Metric):
    directions: ClassVar = dict.fromkeys(_NAMES, "max")
    runs_a_model = True

    bertscore_model: str = param("hf:FacebookAI/roberta-large", "The RoBERTa of bertscore.")
    bertscore_layer: int = param(0, "Its layer. 0 means 17 of 24, 10 of 12 or 5 of 6.", at_least=0)

    def open(self, device: Device) -> None:
        try:
            roberta = Roberta.open(self.bertscore_model, self.bertscore_layer)
        except UserError as error:
            raise UserError(
                f"bertscore_model={overrides.spell(self.bertscore_model)}: {error}"
            ) from error
        self._embed = _Embedder(roberta, device)

    def score(self, examples: Iterable[Example], settings: Mapping[str, Any]) -> Iterator[Scores]:
        def of_pairs(pairs: list[Example]) -> list[dict[str, float]]:
            states = self._embed([text for e in pairs for text in (e.prediction, *e.references)])
            return [_matched(states[e.prediction], states[e.references[0]]) for e in pairs]

        return over_references(examples, settings, Criterion(_NAMES[0], "max"), of_pairs)


def _matched(prediction: np.ndarray, reference: np.ndarray) -> dict[str, float]:
    """The special tokens at each end can be matched with, but do not count themselves."""
    if min(len(prediction), len(reference)) <= 2:
        return dict.fromkeys(_NAMES, 0.0)
    cosines = prediction @ reference.T
    precision, recall = (float(cosines.max(axis)[1:-1].mean()) for axis in (1, 0))
    both = 2 * precision * recall / (precision + recall) if precision + recall else 0.0
    return dict(zip(_NAMES, (both, precision, recall), strict=True))


class _Embedder:
    def __init__(self, roberta: Roberta, device: Device) -> None:
        params, self._vocabulary, self._device = roberta.params, roberta.vocabulary, device
        self._longest = params.max_input_len
        self._model = PackedModel(
            build_model(params, roberta.vocabulary.num_ids),
            params,
            device,
            {name: device.put_weight(value, None) for name, value in roberta.weights.items()},
            {name: Spec(value.shape) for name, value in roberta.weights.items()},
            lambda model, weights, inputs, _: model.encode(weights, inputs, Dropout()),
        )

    def __call__(self, texts: Sequence[str]) -> dict[str, np.ndarray]:
        """Returns a vector of length 1 for each token of each text."""
        distinct = list(dict.fromkeys(texts))
        with self._device.failures_explained("Name a smaller bertscore_model."):
            states = self._model.of_inputs(list(map(self._ids, distinct)))
        units = (own / np.linalg.norm(own, axis=1, keepdims=True) for own in states)
        return dict(zip(distinct, units, strict=True))

    def _ids(self, text: str) -> np.ndarray:
        # In a byte-level vocabulary, a first word without a space is another token.
        text = unicodedata.normalize("NFC", text.strip())
        return np.array(self._vocabulary.encode(text and f" {text}", self._longest), np.int32)

"""What `pegasus.load` returns."""

import logging
from collections.abc import Iterable
from typing import overload

from pegasus.checkpoints.trained import TrainedModel
from pegasus.decoding.predictor import Predictor, describe_limits
from pegasus.devices.options import DeviceOptions
from pegasus.errors import UserError

_log = logging.getLogger(__name__)


class Summarizer:
    def __init__(self, trained: TrainedModel) -> None:
        self._trained = trained
        self._predictor = Predictor(trained, DeviceOptions())

    @overload
    def summarize(self, texts: str) -> str: ...  # type: ignore[overload-overlap]
    @overload
    def summarize(self, texts: Iterable[str]) -> list[str]: ...
    def summarize(self, texts: str | Iterable[str]) -> str | list[str]:
        """Returns a summary for each text, in order, or for a lone string its summary."""
        if isinstance(texts, str):
            return self.summarize([texts])[0]
        checked = (_checked(number, text) for number, text in enumerate(texts))
        predictions = list(self._predictor.predict(self._trained.weights, checked))
        truncated = sum(prediction.input_truncated for prediction in predictions)
        capped = sum(prediction.hit_length_cap for prediction in predictions)
        _log.info(describe_limits(self._trained.params, len(predictions), truncated, capped))
        return [prediction.text for prediction in predictions]


def _checked(number: int, text: object) -> str:
    if not isinstance(text, str):
        raise UserError(f"texts[{number}] is of type {type(text).__name__}. Pass strings only.")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UserError(f"texts[{number}] holds half of a surrogate pair. Remove it.") from None
    return text

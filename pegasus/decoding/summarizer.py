"""What `pegasus.load` returns."""

import logging
from collections.abc import Iterable
from typing import overload

from pegasus.backend.device import Device
from pegasus.checkpoints.trained import TrainedModel
from pegasus.decoding.predictor import Predictor, Tally
from pegasus.errors import UserError

_log = logging.getLogger(__name__)


class Summarizer:
    def __init__(self, trained: TrainedModel, device: Device) -> None:
        self._trained = trained
        self._predictor = Predictor(trained, device)

    @overload
    def summarize(self, texts: str) -> str: ...  # type: ignore[overload-overlap]
    @overload
    def summarize(self, texts: Iterable[str]) -> list[str]: ...
    def summarize(self, texts: str | Iterable[str]) -> str | list[str]:
        """Returns a summary for each text, in order, or for a lone string its summary."""
        if isinstance(texts, str):
            return self.summarize([texts])[0]
        checked = (_checked(number, text) for number, text in enumerate(texts))
        tally = Tally()
        summaries = [p.text for p in self._predictor.predict(self._trained.weights, checked, tally)]
        _log.info(tally.describe(self._trained.params))
        return summaries


def _checked(number: int, text: object) -> str:
    if not isinstance(text, str):
        raise UserError(f"texts[{number}] is of type {type(text).__name__}. Pass strings only.")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UserError(f"texts[{number}] holds half of a surrogate pair. Remove it.") from None
    return text

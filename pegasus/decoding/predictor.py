"""From texts to their summaries, in order and in bounded memory."""

import dataclasses
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from pegasus.backend.device import Device
from pegasus.backend.spread import Spread
from pegasus.checkpoints.trained import TrainedModel
from pegasus.data.examples import ExampleEncoder, Side
from pegasus.decoding import decoder
from pegasus.decoding.search import Search, Settings
from pegasus.models.interface import Weights
from pegasus.models.selection import for_device
from pegasus.params.schema import Params

_log = logging.getLogger(__name__)

# Sorting so many by length leaves little padding, and still lets the results flow.
_BATCHES_AT_ONCE = 32
_MEMORY_FIX = "Lower micro_batch_size, beam_size, max_input_len or max_decode_len."


class Prediction(NamedTuple):
    text: str
    input_truncated: bool
    hit_length_cap: bool


class Predictor:
    """Serves any weights of the model that it was made for."""

    def __init__(self, trained: TrainedModel, device: Device) -> None:
        params = trained.params
        _warn_of_idle_params(params)
        self._vocabulary = trained.vocabulary
        self._encoder = ExampleEncoder.from_params(params, trained.vocabulary, masks=False)
        self._asked_length = params.asked_length
        if params.length_bucket_size and not params.bucket_decode_len:
            _log.info("Asking for %d ids. bucket_decode_len changes that.", self._asked_length)
        self._device, self._batch_size = device, params.examples_at_once
        model = for_device(trained.model, params, device)
        search = Search(model, Settings.from_params(params), trained.vocabulary.eos_id)
        self._decoder = decoder.for_device(search, device, params)

    def predict(
        self,
        weights: Weights,
        texts: Iterable[Side],
        tally: "Tally",
        on_progress: Callable[[int], object] = lambda count: None,
    ) -> Iterator[Prediction]:
        """A blank text gets an empty summary, since the model could only make one up."""
        encoded = (
            self._encoder.encode_input(text, self._asked_length)
            if not isinstance(text, str) or text.strip()
            else None
            for text in texts
        )
        spread = Spread(self._device, weights)
        at_once = _BATCHES_AT_ONCE * self._batch_size * len(self._device.descriptions)
        while window := list(itertools.islice(encoded, at_once)):
            inputs = [entry[0] for entry in window if entry]
            with self._device.failures_explained(_MEMORY_FIX):
                outputs = iter(
                    decoder.decode_all(self._decoder, spread, inputs, self._batch_size, on_progress)
                )
            on_progress(len(window) - len(inputs))
            for entry in window:
                prediction = Prediction("", False, False)
                if entry:
                    ids = next(outputs)
                    capped = self._vocabulary.eos_id not in ids
                    prediction = Prediction(self._vocabulary.decode(ids), entry[1], capped)
                tally.add(prediction)
                yield prediction


@dataclasses.dataclass
class Tally:
    """How often the length limits were met."""

    inputs: int = 0
    truncated: int = 0
    capped: int = 0

    def add(self, prediction: Prediction) -> None:
        self.inputs += 1
        self.truncated += prediction.input_truncated
        self.capped += prediction.hit_length_cap

    def describe(self, params: Params) -> str:
        return (
            f"{self.truncated:,} of {self.inputs:,} inputs were truncated "
            f"(max_input_len={params.max_input_len}), and {self.capped:,} summaries hit the length "
            f"cap (max_decode_len={params.max_decode_len})."
        )


def _warn_of_idle_params(params: Params) -> None:
    if params.beam_size > 1:
        return
    if params.beam_min or params.beam_max > 0:
        _log.warning(
            "beam_min and beam_max do nothing at beam_size=1. min_decode_len and max_decode_len "
            "are hard limits at any size."
        )
    if (params.top_k or params.top_p) and not params.temperature:
        _log.warning("top_k and top_p do nothing at temperature=0. Set temperature=1 to sample.")

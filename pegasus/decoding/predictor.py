"""From texts to their summaries, in order and in bounded memory."""

import itertools
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from pegasus.checkpoints.trained import TrainedModel
from pegasus.data.examples import ExampleEncoder
from pegasus.decoding.decoder import Decoder
from pegasus.decoding.search import Search, Settings
from pegasus.devices.device import Device, memory_explained
from pegasus.devices.options import DeviceOptions
from pegasus.models.interface import Weights
from pegasus.params.schema import Params

_log = logging.getLogger(__name__)

# Sorting so many by length leaves little padding, and still lets the results flow.
_BATCHES_AT_ONCE = 32


class Prediction(NamedTuple):
    text: str
    input_truncated: bool
    hit_length_cap: bool


class Predictor:
    """Serves any weights of the model that it was made for."""

    def __init__(self, trained: TrainedModel, options: DeviceOptions) -> None:
        params = trained.params
        _warn_of_idle_params(params)
        self._vocabulary = trained.vocabulary
        self._encoder = ExampleEncoder.from_params(params, trained.vocabulary)
        # Never the reference's length, which the model would otherwise be told.
        self._asked_length = params.bucket_decode_len or params.max_target_len // 2
        if params.length_bucket_size and not params.bucket_decode_len:
            _log.info("Asking for %d ids. bucket_decode_len changes that.", self._asked_length)
        self._batch_size = params.batch_size * options.num_shards
        device = Device.detect(options.xla)
        self._decoder = Decoder(
            Search(trained.model, Settings.from_params(params), trained.vocabulary.eos_id),
            device,
            params.batch_size,
            device.slots(params.batch_size, params.max_input_len),
            options.iterations_per_loop,
        )

    def predict(
        self,
        weights: Weights,
        texts: Iterable[str],
        on_progress: Callable[[int], object] = lambda count: None,
    ) -> Iterator[Prediction]:
        """A blank text gets an empty summary, since the model could only make one up."""
        encoded = (
            self._encoder.encode_input(text, self._asked_length) if text.strip() else None
            for text in texts
        )
        while window := list(itertools.islice(encoded, _BATCHES_AT_ONCE * self._batch_size)):
            inputs = [entry[0] for entry in window if entry]
            with memory_explained("Lower batch_size, beam_size, max_input_len or max_decode_len."):
                outputs = iter(self._decoder.decode(weights, inputs, on_progress))
            on_progress(len(window) - len(inputs))
            for entry in window:
                if entry:
                    ids = next(outputs)
                    capped = self._vocabulary.eos_id not in ids
                    yield Prediction(self._vocabulary.decode(ids), entry[1], capped)
                else:
                    yield Prediction("", False, False)


def describe_limits(params: Params, count: int, truncated: int, capped: int) -> str:
    return (
        f"{truncated:,} of {count:,} inputs were truncated (max_input_len={params.max_input_len}), "
        f"and {capped:,} summaries hit the length cap (max_decode_len={params.max_decode_len})."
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

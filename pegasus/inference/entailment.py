"""Asks a model whether a passage implies a claim."""

import math
from collections.abc import Sequence

import numpy as np

from pegasus.backend import ops
from pegasus.backend.device import Device
from pegasus.backend.ops import Tensor
from pegasus.checkpoints.trained import TrainedModel, with_own_params
from pegasus.data.tokenizing import ExampleEncoder
from pegasus.errors import UserError
from pegasus.inference.decoders import ResultCache
from pegasus.inference.packed import PackedModel
from pegasus.models.architectures import decoding_signature
from pegasus.models.dropout import Dropout
from pegasus.models.interface import Model, Rows, Weights
from pegasus.models.loss import Forward
from pegasus.params.schema import PROGRAM

_QUESTION = '{} Question: Does it follow from this text that "{}"? Yes or No?'
_LONGEST_QUESTION = 512


class EntailmentModel:
    def __init__(self, location: str, device: Device) -> None:
        trained = _open(location, device)
        params, self._device = device.resolved(trained.params), device
        self._encoder = ExampleEncoder.from_params(params, trained.vocabulary, False)
        self.length = self._encoder.text_length
        # Its files do not differ from a FLAN-T5's in anything but the weights.
        self._is_minicheck = "minicheck" in location.lower()
        answers = ("1", "0") if self._is_minicheck else ("Yes", "No")
        yes, no = (self._encoder("", answer).targets for answer in answers)
        if (yes[:2] == no[:2]).all():
            raise UserError(
                "Its vocabulary cannot tell {} from {}. Name a FLAN-T5.".format(*answers)
            )
        # The answers part at this position, after any id that every text begins with.
        at = int(yes[0] == no[0])
        self._start, choices = yes[:at].tolist(), np.array([yes[at], no[at]])

        def chance_of_yes(model: Model, weights: Weights, inputs: Rows, targets: Rows) -> Tensor:
            states = Forward.of(model, weights, inputs, targets, Dropout()).states
            both = ops.take(model.logits(weights, states), ops.asarray(choices), axis=1)
            return ops.softmax(both)[:, 0]

        specs = decoding_signature(trained.model, params.compute_type)
        self._model = PackedModel(
            trained.model, params, device, trained.weights, specs, chance_of_yes
        )

    def support(self, pairs: Sequence[tuple[str, str]], cached: ResultCache) -> list[float]:
        """Takes passages with their claims, and returns the probability that each is implied."""
        questions = [self._ids(*pair) for pair in pairs]
        with self._device.failures_explained("Name a smaller faithfulness_model."):
            return [float(s[-1]) for s in self._model.of_targets(questions, self._start, cached)]

    def _ids(self, passage: str, claim: str) -> np.ndarray:
        # A MiniCheck has an EOS between the two, and each input ends with one.
        parts = [f"predict: {passage}", claim] if self._is_minicheck else []
        parts = parts or [_QUESTION.format(passage, claim)]
        ids = np.concatenate([self._encoder.encode_input(part, 1)[0] for part in parts])
        return ids[: self._encoder.max_input_len + self._encoder.global_slots]


def _open(location: str, device: Device) -> TrainedModel:
    place, params = with_own_params(location, "faithfulness_model")
    if not params:
        raise UserError("It has no run.json. Name a run, or hf:NAME.")
    most = min(params["learned_positions"] or params.longest_input or math.inf, _LONGEST_QUESTION)
    params = params.replace(PROGRAM, max_input_len=most, long_inputs="truncate", precision="auto")
    trained = TrainedModel.open(place, params, device=device)
    return trained.with_params(trained.params.replace(input_prefix=""))

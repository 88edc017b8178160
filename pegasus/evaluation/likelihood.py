"""Figures with the reference as the decoder's input: loss, perplexity and token accuracy."""

import copy
import itertools
import math

import numpy as np

from pegasus.backend import ops
from pegasus.backend.device import Device
from pegasus.backend.ops import Spec, Tensor
from pegasus.backend.spread import Spread
from pegasus.checkpoints.trained import TrainedModel
from pegasus.data.blocks import Source
from pegasus.data.examples import ExampleEncoder
from pegasus.data.packing import MicroBatch
from pegasus.errors import UserError
from pegasus.models import loss
from pegasus.models.dropout import Dropout
from pegasus.models.interface import Rows, Weights, weight_signature
from pegasus.models.selection import for_device

_EXAMPLES_AT_ONCE = 512
_LARGEST_EXPONENT = 700  # JSON has no infinity.


class Likelihood:
    """Serves any weights of the model that it was made for."""

    def __init__(self, trained: TrainedModel, device: Device) -> None:
        self._params, self._device = trained.params, device
        self._model = for_device(trained.model, trained.params, device)
        self.encoder = ExampleEncoder.from_params(trained.params, trained.vocabulary)
        target_slots = self._params.examples_at_once * self._params.max_target_len
        self._pieces = loss.pieces_for(target_slots, self._model.num_ids)
        side = Spec((3, None, None), "int32")
        self._traced = self._device.compile(self._sums, weight_signature(self._model), side, side)

    def measure(self, weights: Weights, source: Source) -> dict[str, float]:
        """Each figure is a mean over all the target tokens, however they are batched."""
        params, totals = self._params, np.zeros(4)
        items = self.encoder.kept_items(source)
        examples, sample = itertools.tee(self.encoder(*item.sides) for item in items)
        if next(copy.copy(sample), None) is None:
            raise UserError(
                "No example is left to score. Lower pretrain_target_filter_min, or name more data."
            )
        layout = self._device.layout(params, itertools.cycle(sample))
        del sample  # Or `tee` would hold every example for it.
        spread = Spread(self._device, weights)

        def sums(weights: Weights, batch: MicroBatch) -> np.ndarray:
            return np.asarray(self._traced(weights, *batch), np.float64)

        while some := list(itertools.islice(examples, _EXAMPLES_AT_ONCE)):
            with self._device.failures_explained("Lower micro_batch_size or max_input_len."):
                totals += sum(spread.map(sums, layout.pack(some)))
        smoothed, plain, right = (totals[1:] / totals[0]).tolist()
        perplexity = math.exp(min(plain, _LARGEST_EXPONENT))
        return {"loss": smoothed, "perplexity": perplexity, "token_accuracy": right}

    def _sums(self, weights: Weights, input_side: Tensor, target_side: Tensor) -> Tensor:
        inputs, targets = (Rows(side[0], side[1], side[2]) for side in (input_side, target_side))
        model, totals = self._model, ops.zeros([4])
        memory = model.encode(weights, inputs, Dropout())
        states = model.decode(weights, memory, inputs, targets, Dropout())
        for piece, ids_N, real_N in loss.split(states, targets, self._pieces):
            logits_NxV = model.logits(weights, ops.after(totals, piece))
            figures = [
                ops.ones_like(real_N),
                loss.cross_entropy(logits_NxV, ids_N, self._params.label_smoothing),
                loss.cross_entropy(logits_NxV, ids_N, 0.0),
                ops.cast(ops.argmax(logits_NxV, -1) == ids_N, "float32"),
            ]
            totals += ops.sum(ops.stack(figures) * real_N, axis=1)
        return totals

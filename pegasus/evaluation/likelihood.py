"""Figures with the reference as the decoder's input: loss, perplexity and token accuracy."""

import copy
import itertools
import math

import numpy as np

from pegasus.backend import tf
from pegasus.checkpoints.trained import TrainedModel
from pegasus.data.blocks import Source
from pegasus.data.examples import ExampleEncoder
from pegasus.data.packing import MicroBatch
from pegasus.devices.device import Device
from pegasus.devices.spread import Spread
from pegasus.errors import UserError
from pegasus.models import loss
from pegasus.models.dropout import Dropout
from pegasus.models.interface import Rows, Weights, weight_signature

_EXAMPLES_AT_ONCE = 512
_LARGEST_EXPONENT = 700  # JSON has no infinity.


class Likelihood:
    """Serves any weights of the model that it was made for."""

    def __init__(self, trained: TrainedModel, device: Device) -> None:
        self._params, self._model, self._device = trained.params, trained.model, device
        self.encoder = ExampleEncoder.from_params(trained.params, trained.vocabulary)
        target_slots = self._params.examples_at_once * self._params.max_target_len
        self._pieces = loss.pieces_for(target_slots, self._model.num_ids)
        side = tf.TensorSpec([3, None, None], tf.int32)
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
            return np.asarray(self._traced(weights, *map(tf.constant, batch)), np.float64)

        while some := list(itertools.islice(examples, _EXAMPLES_AT_ONCE)):
            with self._device.failures_explained("Lower micro_batch_size or max_input_len."):
                totals += sum(spread.map(sums, layout.pack(some)))
        smoothed, plain, right = (totals[1:] / totals[0]).tolist()
        perplexity = math.exp(min(plain, _LARGEST_EXPONENT))
        return {"loss": smoothed, "perplexity": perplexity, "token_accuracy": right}

    def _sums(self, weights: Weights, input_side: tf.Tensor, target_side: tf.Tensor) -> tf.Tensor:
        inputs, targets = Rows(*tf.unstack(input_side)), Rows(*tf.unstack(target_side))
        model, totals = self._model, tf.zeros([4])
        memory = model.encode(weights, inputs, Dropout())
        states = model.decode(weights, memory, inputs, targets, Dropout())
        for piece, ids_N, real_N in loss.split(states, targets, self._pieces):
            with tf.control_dependencies([totals]):
                logits_NxV = model.logits(weights, piece)
            figures = [
                tf.ones_like(real_N),
                loss.cross_entropy(logits_NxV, ids_N, self._params.label_smoothing),
                loss.cross_entropy(logits_NxV, ids_N, 0.0),
                tf.cast(tf.argmax(logits_NxV, -1, tf.int32) == ids_N, tf.float32),
            ]
            totals += tf.reduce_sum(tf.stack(figures) * real_N, axis=1)
        return totals

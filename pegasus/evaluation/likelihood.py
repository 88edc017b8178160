"""Figures with the reference as the decoder's input: loss, perplexity and token accuracy."""

import itertools
import math
from collections.abc import Iterable

import numpy as np

from pegasus.backend import tf
from pegasus.checkpoints.trained import TrainedModel
from pegasus.data.examples import ExampleEncoder
from pegasus.data.packing import MicroBatch
from pegasus.data.records import TextPair
from pegasus.devices.device import Device, memory_explained
from pegasus.devices.options import DeviceOptions
from pegasus.models import loss
from pegasus.models.dropout import Dropout
from pegasus.models.interface import Rows, Weights, weight_signature

_EXAMPLES_AT_ONCE = 512
_LARGEST_EXPONENT = 700  # JSON has no infinity.


class Likelihood:
    """Serves any weights of the model that it was made for."""

    def __init__(self, trained: TrainedModel, options: DeviceOptions) -> None:
        self._params, self._model = trained.params, trained.model
        self._encoder = ExampleEncoder.from_params(trained.params, trained.vocabulary)
        self._device = Device.detect(options.xla)
        side = tf.TensorSpec([3, None, None], tf.int32)
        self._traced = self._device.compile(self._sums, weight_signature(self._model), side, side)

    def measure(self, weights: Weights, pairs: Iterable[TextPair]) -> dict[str, float]:
        """Each figure is a mean over all the target tokens, however they are batched."""
        params, totals = self._params, np.zeros(4)
        examples, sample = itertools.tee(itertools.starmap(self._encoder, pairs))
        lengths = params.max_input_len, params.max_target_len
        layout = self._device.layout(itertools.cycle(sample), lengths, params.batch_size, 1)
        del sample  # Or `tee` would hold every example for it.

        def sums(batch: MicroBatch) -> np.ndarray:
            return np.asarray(self._traced(dict(weights), *map(tf.constant, batch)), np.float64)

        while some := list(itertools.islice(examples, _EXAMPLES_AT_ONCE)):
            with memory_explained("Lower batch_size, max_input_len or max_target_len."):
                totals += sum(self._device.map(sums, layout.pack(some)))
        smoothed, plain, right = (totals[1:] / totals[0]).tolist()
        perplexity = math.exp(min(plain, _LARGEST_EXPONENT))
        return {"loss": smoothed, "perplexity": perplexity, "token_accuracy": right}

    def _sums(self, weights: Weights, input_side: tf.Tensor, target_side: tf.Tensor) -> tf.Tensor:
        inputs, targets = Rows(*tf.unstack(input_side)), Rows(*tf.unstack(target_side))
        log_probs_NxV = loss.log_probs(self._model, weights, inputs, targets, Dropout())
        ids_N = tf.reshape(targets.ids, [-1])
        figures = [
            tf.ones_like(ids_N, tf.float32),
            loss.cross_entropy(log_probs_NxV, ids_N, self._params.label_smoothing),
            loss.cross_entropy(log_probs_NxV, ids_N, 0.0),
            tf.cast(tf.argmax(log_probs_NxV, -1, tf.int32) == ids_N, tf.float32),
        ]
        return tf.stack([loss.sum_real(figure_N, targets) for figure_N in figures])

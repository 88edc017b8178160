"""Greedy decoding. The decoder runs over the whole prefix for each id, so it suits short text."""

import numpy as np

from pegasus.backend import tf
from pegasus.models.dropout import Dropout
from pegasus.models.interface import Model, Rows, Weights


def greedy(model: Model, weights: Weights, inputs: Rows, max_len: int, eos_id: int) -> np.ndarray:
    """Returns ids [rows, max_len] for inputs of one example a row. Ignore what follows an EOS."""
    memory = model.encode(weights, inputs, Dropout())
    ids = np.zeros((len(inputs.ids), max_len), np.int32)
    for length in range(1, max_len + 1):
        segments, positions = np.broadcast_arrays(inputs.segments[:, :1], np.arange(length))
        targets = Rows(*(tf.constant(x, tf.int32) for x in (ids[:, :length], segments, positions)))
        states = model.decode(weights, memory, inputs, targets, Dropout())
        ids[:, length - 1] = np.argmax(model.logits(weights, states[length - 1 :: length]), axis=-1)
        if (ids == eos_id).any(axis=1).all():
            break
    return ids

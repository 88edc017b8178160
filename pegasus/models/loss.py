"""The training objective."""

from pegasus.backend import tf
from pegasus.models.dropout import Dropout
from pegasus.models.interface import Model, Rows, Weights


def summed_loss(
    model: Model, weights: Weights, inputs: Rows, targets: Rows, smoothing: float, dropout: Dropout
) -> tf.Tensor:
    """Returns the label-smoothed cross-entropy, summed over the real target tokens."""
    log_probs_NxV = log_probs(model, weights, inputs, targets, dropout)
    return sum_real(cross_entropy(log_probs_NxV, tf.reshape(targets.ids, [-1]), smoothing), targets)


def log_probs(
    model: Model, weights: Weights, inputs: Rows, targets: Rows, dropout: Dropout
) -> tf.Tensor:
    memory = model.encode(weights, inputs, dropout)
    states = model.decode(weights, memory, inputs, targets, dropout)
    return tf.nn.log_softmax(model.logits(weights, states))


def cross_entropy(log_probs_NxV: tf.Tensor, ids_N: tf.Tensor, smoothing: float) -> tf.Tensor:
    # Against (1 - smoothing) * one_hot + smoothing / V, without building that distribution.
    right_N = tf.gather(log_probs_NxV, ids_N, batch_dims=1)
    return -(1 - smoothing) * right_N - smoothing * tf.reduce_mean(log_probs_NxV, axis=-1)


def sum_real(values_N: tf.Tensor, targets: Rows) -> tf.Tensor:
    return tf.reduce_sum(values_N * tf.cast(tf.reshape(targets.segments, [-1]) > 0, tf.float32))

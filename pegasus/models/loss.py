"""The training objective."""

from pegasus.backend import tf
from pegasus.models.dropout import Dropout
from pegasus.models.interface import Model, Rows, Weights


def summed_loss(
    model: Model, weights: Weights, inputs: Rows, targets: Rows, smoothing: float, dropout: Dropout
) -> tf.Tensor:
    """Returns the label-smoothed cross-entropy, summed over the real target tokens."""
    memory = model.encode(weights, inputs, dropout)
    states = model.decode(weights, memory, inputs, targets, dropout)
    log_probs_NxV = tf.nn.log_softmax(model.logits(weights, states))
    # Against (1 - smoothing) * one_hot + smoothing / V, without building that distribution.
    right_N = tf.gather(log_probs_NxV, tf.reshape(targets.ids, [-1]), batch_dims=1)
    losses_N = -(1 - smoothing) * right_N - smoothing * tf.reduce_mean(log_probs_NxV, axis=-1)
    real_N = tf.cast(tf.reshape(targets.segments, [-1]) > 0, tf.float32)
    return tf.reduce_sum(losses_N * real_N)

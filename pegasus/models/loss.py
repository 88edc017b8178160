"""The training objective."""

from collections.abc import Callable, Iterator

from pegasus.backend import tf
from pegasus.models.dropout import Dropout
from pegasus.models.interface import Model, Rows, Weights

_MOST_LOGITS = 2**26  # At a time: 256 MiB.


def pieces_for(target_slots: int, num_ids: int) -> int:
    """Returns how many pieces keep a micro-batch's logits small."""
    return -(-target_slots * num_ids // _MOST_LOGITS)


def summed_loss(
    model: Model,
    weights: Weights,
    inputs: Rows,
    targets: Rows,
    smoothing: float,
    dropout: Dropout,
    pieces: int = 1,
    scale: tf.Tensor | float = 1.0,
) -> tf.Tensor:
    """Returns `scale` times the label-smoothed cross-entropy, summed over the real target tokens.

    With several `pieces`, each one's logits are made, differentiated and dropped before the next's.
    """
    memory = model.encode(weights, inputs, dropout)
    states = model.decode(weights, memory, inputs, targets, dropout)

    def of_piece(own: Weights, states: tf.Tensor, ids: tf.Tensor, real: tf.Tensor) -> tf.Tensor:
        losses = cross_entropy(model.logits(own, states), ids, smoothing)
        return scale * tf.reduce_sum(losses * real)

    if pieces == 1:
        return of_piece(weights, *next(split(states, targets, 1)))
    names = model.logits_weights()

    @tf.custom_gradient
    def in_pieces(states: tf.Tensor, *own: tf.Tensor) -> tuple[tf.Tensor, Callable[..., object]]:
        loss, of_states, of_own = 0.0, [], [tf.zeros_like(weight) for weight in own]
        for piece, ids, real in split(states, targets, pieces):
            with tf.control_dependencies(of_own), tf.GradientTape() as tape:
                tape.watch([piece, own])
                part = of_piece(dict(zip(names, own, strict=True)), piece, ids, real)
            of_piece_states, more = tape.gradient(part, [piece, own])
            of_states.append(of_piece_states)
            loss, of_own = loss + part, list(map(tf.add, of_own, more))
        gradients = [tf.concat(of_states, 0), *of_own]
        return loss, lambda upstream: [upstream * gradient for gradient in gradients]

    return in_pieces(states, *(weights[name] for name in names))


def split(states: tf.Tensor, targets: Rows, pieces: int) -> Iterator[tuple[tf.Tensor, ...]]:
    """Yields the states, ids and 0-or-1 realness of each piece."""
    ids_N, real_N = tf.reshape(targets.ids, [-1]), tf.reshape(targets.segments, [-1]) > 0
    whole = states, ids_N, tf.cast(real_N, tf.float32)
    if pieces == 1:
        yield whole
        return
    size = -(-(ids_N.shape[0] or tf.size(ids_N)) // pieces)
    for number in range(pieces):
        yield tuple(x[number * size : (number + 1) * size] for x in whole)


def cross_entropy(logits_NxV: tf.Tensor, ids_N: tf.Tensor, smoothing: float) -> tf.Tensor:
    """Against (1 - smoothing) * one_hot + smoothing / V, which is built in neither direction."""
    places_Nx2 = tf.stack([tf.range(tf.size(ids_N)), ids_N], axis=1)

    @tf.custom_gradient
    def losses(logits_NxV: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        log_probs_NxV = tf.nn.log_softmax(logits_NxV)

        def gradient(upstream_N: tf.Tensor) -> tf.Tensor:
            floor = smoothing / logits_NxV.shape[1]
            spread_NxV = (tf.exp(log_probs_NxV) - floor) * upstream_N[:, None]
            return tf.tensor_scatter_nd_sub(spread_NxV, places_Nx2, (1 - smoothing) * upstream_N)

        right_N, mean_N = tf.gather_nd(log_probs_NxV, places_Nx2), tf.reduce_mean(log_probs_NxV, 1)
        return -(1 - smoothing) * right_N - smoothing * mean_N, gradient

    return losses(logits_NxV)

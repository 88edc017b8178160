"""What is done to a step's logits before ids are chosen. N is inputs times beams."""

from pegasus.backend import tf
from pegasus.decoding import ranking

# Finite, so that sums and differences of it stay numbers.
IMPOSSIBLE = -1e30


def ban(logits_NxV: tf.Tensor, ids_NxK: tf.Tensor, banned_NxK: tf.Tensor) -> tf.Tensor:
    rows_NxK = tf.broadcast_to(tf.range(tf.shape(ids_NxK)[0])[:, None], tf.shape(ids_NxK))
    ceilings_NxK = tf.where(banned_NxK, IMPOSSIBLE, -IMPOSSIBLE)
    return tf.tensor_scatter_nd_min(logits_NxV, tf.stack([rows_NxK, ids_NxK], -1), ceilings_NxK)


def ban_repeats(
    logits_NxV: tf.Tensor, ids_NxL: tf.Tensor, position: tf.Tensor, size: int
) -> tf.Tensor:
    """Bans each id that, at `position`, would end a run of `size` ids that the row has had."""
    ends_L = tf.range(ids_NxL.shape[1])
    repeats_NxL = tf.broadcast_to((size - 1 <= ends_L) & (ends_L < position), tf.shape(ids_NxL))
    for back in range(1, size):
        latest_N = tf.gather(ids_NxL, tf.maximum(position - back, 0), axis=1)
        earlier_NxL = tf.pad(ids_NxL, [[0, 0], [back, 0]])[:, :-back]
        repeats_NxL &= earlier_NxL == latest_N[:, None]
    return ban(logits_NxV, ids_NxL, repeats_NxL)


def top_k(logits_NxV: tf.Tensor, k: int) -> tf.Tensor:
    kept_NxK = ranking.largest(logits_NxV, min(k, logits_NxV.shape[-1]))[0]
    return _at_least(logits_NxV, kept_NxK[:, -1:])


def top_p(logits_NxV: tf.Tensor, mass: float) -> tf.Tensor:
    """Keeps an id unless the likelier ones hold more than `mass` between them."""
    ranked_NxV = tf.sort(logits_NxV, direction="DESCENDING")
    ahead_NxV = tf.cumsum(tf.nn.softmax(ranked_NxV), axis=-1, exclusive=True)
    kept_NxV = tf.where(ahead_NxV > mass, -IMPOSSIBLE, ranked_NxV)
    return _at_least(logits_NxV, tf.reduce_min(kept_NxV, axis=-1, keepdims=True))


def gumbel_noise(keys_B: tf.Tensor, position: tf.Tensor, beams: int, num_ids: int) -> tf.Tensor:
    """Returns [N, V]. Each input draws from its own key, so its neighbours do not matter."""

    def draw(key: tf.Tensor) -> tf.Tensor:
        seed = tf.stack([key, position])
        return tf.random.stateless_uniform([beams, num_ids], seed, minval=1e-20)

    uniform = tf.map_fn(draw, keys_B, fn_output_signature=tf.float32)
    return tf.reshape(-tf.math.log(-tf.math.log(uniform)), [-1, num_ids])


def _at_least(logits_NxV: tf.Tensor, floor_Nx1: tf.Tensor) -> tf.Tensor:
    return tf.where(logits_NxV < floor_Nx1, IMPOSSIBLE, logits_NxV)

"""Transformer parts over packed rows.

Shapes in names: R rows, Q query width, K key width, N = rows * width, D features, H heads.
"""

from collections.abc import Callable

import numpy as np

from pegasus.backend import tf
from pegasus.models.dropout import Dropout
from pegasus.models.interface import Rows

# Large enough that a forbidden key gets exactly zero weight, small enough not to overflow.
_FORBIDDEN = -1e9


def embed(table_VxD: tf.Tensor, ids_N: tf.Tensor) -> tf.Tensor:
    """Looks ids up. The gradient is dense, since the table often makes the logits too."""

    @tf.custom_gradient
    def lookup(table: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        def gradient(upstream: tf.Tensor) -> tf.Tensor:
            return tf.math.unsorted_segment_sum(upstream, ids_N, table.shape[0])

        return tf.gather(table, ids_N), gradient

    return lookup(table_VxD)


def project(x_NxI: tf.Tensor, kernel_IxO: tf.Tensor) -> tf.Tensor:
    # Not tf.matmul: on several threads, its oneDNN kernel halves in speed on short inputs.
    @tf.custom_gradient
    def product(x: tf.Tensor, kernel: tf.Tensor) -> tuple[tf.Tensor, Callable[..., object]]:
        # The automatic one computes the kernel's gradient transposed, and has to copy it.
        def gradient(dy: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            return tf.einsum("no,io->ni", dy, kernel), tf.einsum("ni,no->io", x, dy)

        return tf.einsum("ni,io->no", x, kernel), gradient

    return product(x_NxI, tf.cast(kernel_IxO, x_NxI.dtype))


def position_signal(positions_N: tf.Tensor, frequencies: np.ndarray) -> tf.Tensor:
    """Returns all the sines, then all the cosines."""
    angles = tf.cast(positions_N[:, None], tf.float32) * frequencies.astype(np.float32)
    return tf.concat([tf.sin(angles), tf.cos(angles)], axis=1)


def layer_norm(x_NxD: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor, epsilon: float) -> tf.Tensor:
    return _normalize(x_NxD, epsilon, _centred) * gamma + beta


def rms_norm(x_NxD: tf.Tensor, gamma: tf.Tensor, epsilon: float) -> tf.Tensor:
    return _normalize(x_NxD, epsilon, lambda x: x) * gamma


def _normalize(
    x_NxD: tf.Tensor, epsilon: float, shift: Callable[[tf.Tensor], tf.Tensor]
) -> tf.Tensor:
    # The closed-form gradient makes half as many passes over memory as the automatic one.
    @tf.custom_gradient
    def normalize(x: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        x = shift(x)
        scale = tf.math.rsqrt(_row_mean(tf.square(x)) + epsilon)
        y = x * scale

        def gradient(dy: tf.Tensor) -> tf.Tensor:
            return (shift(dy) - y * _row_mean(dy * y)) * scale

        return y, gradient

    return normalize(x_NxD)


def _centred(x_NxD: tf.Tensor) -> tf.Tensor:
    return x_NxD - _row_mean(x_NxD)


def _row_mean(x_NxD: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(x_NxD, axis=-1, keepdims=True)


def attention_bias(queries: Rows, keys: Rows, causal: bool = False) -> tf.Tensor:
    """Returns [R, 1, Q, K], which keeps each query within its own example."""
    allowed = queries.segments[:, :, None] == keys.segments[:, None, :]
    if causal:
        allowed &= queries.positions[:, :, None] >= keys.positions[:, None, :]
    return bias_from(allowed)


def bias_from(allowed_RxQxK: tf.Tensor) -> tf.Tensor:
    return tf.cast(~allowed_RxQxK, tf.float32)[:, None] * _FORBIDDEN


def split_heads(x_NxD: tf.Tensor, rows: tf.Tensor, num_heads: int) -> tf.Tensor:
    """Returns [R, H, width, D / H]."""
    x = tf.reshape(x_NxD, [rows, -1, num_heads, x_NxD.shape[-1] // num_heads])
    return tf.transpose(x, [0, 2, 1, 3])


def attend(
    queries: tf.Tensor,
    keys: tf.Tensor,
    values: tf.Tensor,
    bias_Rx1xQxK: tf.Tensor,
    dropout: Dropout,
    site: str,
) -> tf.Tensor:
    """Takes split heads, the queries already scaled. Returns the heads joined, as [N, D]."""
    scores_RxHxQxK = tf.cast(tf.matmul(queries, keys, transpose_b=True), tf.float32)
    weights_RxHxQxK = tf.cast(tf.nn.softmax(scores_RxHxQxK + bias_Rx1xQxK), values.dtype)
    weights_RxHxQxK = dropout.attention(weights_RxHxQxK, site)
    mixed = tf.transpose(tf.matmul(weights_RxHxQxK, values), [0, 2, 1, 3])
    return tf.reshape(mixed, [-1, queries.shape[1] * queries.shape[3]])


def write_slots(cache_RxHxKxd: tf.Tensor, new_RxHxQxd: tf.Tensor, group: tf.Tensor) -> tf.Tensor:
    """Fills the Q slots from group * Q on."""
    rows, heads, width, depth = tf.unstack(tf.shape(new_RxHxQxd))
    groups = tf.range(rows * heads) * (tf.shape(cache_RxHxKxd)[2] // width) + group
    written = tf.tensor_scatter_nd_update(
        tf.reshape(cache_RxHxKxd, [-1, width * depth]),
        groups[:, None],
        tf.reshape(new_RxHxQxd, [-1, width * depth]),
    )
    return tf.reshape(written, tf.shape(cache_RxHxKxd))

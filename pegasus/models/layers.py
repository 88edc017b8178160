"""Attention, norms and initializers, for rows that hold several examples.

Shapes in names: R rows, Q query width, K key width, N = rows * width, D features, H heads.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pegasus.backend import ops
from pegasus.backend.device import AttentionKernel
from pegasus.backend.ops import Tensor
from pegasus.models.dropout import Dropout
from pegasus.models.interface import Initializer, Rows

# Large enough that a forbidden key gets exactly zero weight, small enough not to overflow.
_FORBIDDEN = -1e9


class Fused(NamedTuple):
    """Takes the place of an attention bias, and has a kernel apply the mask instead."""

    kernel: AttentionKernel
    segments: tuple[Tensor, Tensor]  # Of the queries, and of the keys.
    causal: bool  # An example's slots are in order, so the kernel needs no positions.


def position_signal(positions_N: Tensor, frequencies: np.ndarray) -> Tensor:
    """Returns all the sines, then all the cosines."""
    angles = ops.cast(positions_N[:, None], "float32") * frequencies.astype(np.float32)
    return ops.concatenate([ops.sin(angles), ops.cos(angles)], axis=1)


def layer_norm(x_NxD: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> Tensor:
    return _normalize(x_NxD, epsilon, _centred) * gamma + beta


def rms_norm(x_NxD: Tensor, gamma: Tensor, epsilon: float) -> Tensor:
    return _normalize(x_NxD, epsilon, lambda x: x) * gamma


def _normalize(x_NxD: Tensor, epsilon: float, shift: Callable[[Tensor], Tensor]) -> Tensor:
    # The closed-form gradient makes half as many passes over memory as the automatic one.
    @ops.custom_gradient
    def normalize(x: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        x = shift(x)
        scale = ops.rsqrt(_row_mean(ops.square(x)) + epsilon)
        y = x * scale

        def gradient(dy: Tensor) -> Tensor:
            return (shift(dy) - y * _row_mean(dy * y)) * scale

        return y, gradient

    return normalize(x_NxD)


def _centred(x_NxD: Tensor) -> Tensor:
    return x_NxD - _row_mean(x_NxD)


def _row_mean(x_NxD: Tensor) -> Tensor:
    return ops.mean(x_NxD, axis=-1, keepdims=True)


def attention_bias(queries: Rows, keys: Rows, causal: bool = False) -> Tensor:
    """Returns [R, 1, Q, K], which keeps each query within its own example."""
    allowed = queries.segments[:, :, None] == keys.segments[:, None, :]
    if causal:
        allowed &= queries.positions[:, :, None] >= keys.positions[:, None, :]
    return bias_from(allowed)


def bias_from(allowed_RxQxK: Tensor) -> Tensor:
    return ops.cast(~allowed_RxQxK, "float32")[:, None] * _FORBIDDEN


def split_heads(x_NxD: Tensor, rows: Tensor, num_heads: int) -> Tensor:
    """Returns [R, H, width, D / H]."""
    x = ops.reshape(x_NxD, [rows, -1, num_heads, x_NxD.shape[-1] // num_heads])
    return ops.transpose(x, [0, 2, 1, 3])


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    bias: Tensor | Fused,
    dropout: Dropout,
    site: str,
) -> Tensor:
    """Takes split heads, the queries already scaled. Returns the heads joined, as [N, D]."""
    if isinstance(bias, Fused):
        mixed = bias.kernel(queries, keys, values, bias.segments, bias.causal)
    else:
        scores_RxHxQxK = ops.cast(ops.matmul(queries, keys, transpose_b=True), "float32")
        mask_QxK = dropout.attention_mask(ops.shape(scores_RxHxQxK)[2:], site)
        mixed = _mix(scores_RxHxQxK + bias, values, mask_QxK)
    mixed = ops.transpose(mixed, [0, 2, 1, 3])
    return ops.reshape(mixed, [-1, queries.shape[1] * queries.shape[3]])


def _mix(scores_RxHxQxK: Tensor, values: Tensor, mask_QxK: Tensor | None) -> Tensor:
    """Returns (softmax(scores) * mask) @ values.

    As in FlashAttention, the softmax's gradient takes its row sums from the small output. That
    saves a pass over the scores, which XLA makes slowly on a CPU.
    """

    @ops.custom_gradient
    def mix(scores: Tensor, values: Tensor, *mask: Tensor) -> tuple[Tensor, Callable[..., object]]:
        def dropped(x: Tensor) -> Tensor:
            return x * mask[0] if mask else x

        weights = ops.cast(ops.softmax(scores), values.dtype)
        kept = dropped(weights)
        mixed = ops.matmul(kept, values)

        def gradient(dy: Tensor) -> tuple[Tensor | None, ...]:
            of_weights = ops.cast(dropped(ops.matmul(dy, values, transpose_b=True)), "float32")
            sums = ops.sum(ops.cast(dy, "float32") * ops.cast(mixed, "float32"), -1, keepdims=True)
            of_scores = ops.cast(weights, "float32") * (of_weights - sums)
            return of_scores, ops.matmul(kept, dy, transpose_a=True), *[None] * len(mask)

        return mixed, gradient

    masks = [] if mask_QxK is None else [ops.cast(mask_QxK, values.dtype)]
    return mix(scores_RxHxQxK, values, *masks)


def normal_init(deviation: float) -> Initializer:
    return lambda rng, shape: rng.standard_normal(shape, np.float32) * deviation


def glorot_init(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return (2 * rng.random(shape, np.float32) - 1) * math.sqrt(6 / sum(shape))


def ones_init(_: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return np.ones(shape, np.float32)


def zeros_init(_: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return np.zeros(shape, np.float32)

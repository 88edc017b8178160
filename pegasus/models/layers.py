"""Norms, SwiGLU, sinusoids and initializers. Shapes in names: N tokens, D features."""

import math
from collections.abc import Callable

import numpy as np

from pegasus.backend import ops
from pegasus.backend.ops import DType, Tensor
from pegasus.models.interface import Initializer


def position_signal(positions_N: Tensor, frequencies: np.ndarray) -> Tensor:
    """Returns all the sines, then all the cosines."""
    angles = ops.cast(positions_N[:, None], "float32") * frequencies.astype(np.float32)
    return ops.concatenate([ops.sin(angles), ops.cos(angles)], axis=1)


def layer_norm(x_NxD: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> Tensor:
    return ops.bias_add(_normalize(x_NxD, epsilon, _centred) * gamma, beta)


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


def narrow_norm(
    x_NxD: Tensor, gamma: Tensor, beta: Tensor | None, epsilon: float, dtype: DType
) -> Tensor:
    """Is `layer_norm`, or with no `beta` `rms_norm`, for XLA and a model that computes in 16 bits.

    Its gradient reads a 16-bit copy of the normalized values, and not `x`. The barriers keep XLA
    from computing those again, or from storing products that only a sum needs.
    """
    centres = beta is not None

    def means(to_centre: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the means of the rows. The first is 0 for a norm that does not centre."""
        wanted = [other, to_centre] if centres else [other]
        sums = ops.barrier([ops.sum(x, 1, keepdims=True) for x in wanted])
        return sums[1] / other.shape[1] if centres else 0.0, sums[0] / other.shape[1]

    @ops.custom_gradient
    def norm(x: Tensor, gamma: Tensor, *beta: Tensor) -> tuple[Tensor, Callable[..., object]]:
        # Both moments come from one pass. That is less exact, but far beyond what 16 bits keep.
        mean, mean_square = means(x, ops.square(x))
        scale = ops.rsqrt(ops.maximum(mean_square - mean * mean, 0.0) + epsilon)
        y = (x - mean) * scale
        kept = ops.barrier(ops.cast(y, dtype))

        def gradient(dy: Tensor) -> tuple[Tensor, ...]:
            y, scaled = ops.cast(kept, "float32"), dy * gamma
            shift, along = means(scaled, scaled * y)
            of_weights = [ops.sum(dy * y, 0), ops.sum(dy, 0)][: 1 + centres]
            return (scaled - shift - y * along) * scale, *of_weights

        return sum(beta, y * gamma), gradient

    return norm(x_NxD, gamma, *[beta] * centres)


def swiglu(x: Tensor, gate: Tensor) -> Tensor:
    """Returns x * silu(gate). Its gradient keeps two wide tensors, and not four."""

    @ops.custom_gradient
    def product(x: Tensor, gate: Tensor) -> tuple[Tensor, Callable[..., object]]:
        def gradient(dy: Tensor) -> tuple[Tensor, Tensor]:
            share = ops.sigmoid(ops.after(dy, gate))
            silu = gate * share
            return dy * silu, (share + silu - silu * share) * x * dy

        return ops.sigmoid(gate) * gate * x, gradient

    return product(x, gate)


def _centred(x_NxD: Tensor) -> Tensor:
    return x_NxD - _row_mean(x_NxD)


def _row_mean(x_NxD: Tensor) -> Tensor:
    return ops.mean(x_NxD, axis=-1, keepdims=True)


def normal_init(deviation: float) -> Initializer:
    return lambda rng, shape: rng.standard_normal(shape, np.float32) * deviation


def glorot_init(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return (2 * rng.random(shape, np.float32) - 1) * math.sqrt(6 / sum(shape))


def ones_init(_: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return np.ones(shape, np.float32)


def zeros_init(_: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return np.zeros(shape, np.float32)

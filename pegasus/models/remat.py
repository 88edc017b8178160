"""Trades time for memory: activations are computed again for the gradient, and not kept."""

from collections.abc import Callable

from pegasus.backend import tf
from pegasus.models.interface import Weights


def recomputed(block: Callable[..., tf.Tensor], weights: Weights, *inputs: tf.Tensor) -> tf.Tensor:
    """Returns `block(weights, *inputs)`. Nothing else that the block uses gets a gradient.

    Dropout is stateless, so the second pass draws the same masks.
    """

    @tf.recompute_grad
    def flat(*tensors: tf.Tensor) -> tf.Tensor:
        return block(dict(zip(weights, tensors, strict=False)), *tensors[len(weights) :])

    return flat(*weights.values(), *inputs)

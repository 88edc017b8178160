"""An exponential moving average of the weights, as a pure function."""

import math
from collections.abc import Iterable, Mapping

from pegasus.backend import tf
from pegasus.checkpoints.bundles import AVERAGE


def update(
    state: Mapping[str, tf.Tensor], weight_names: Iterable[str], step: tf.Tensor, decay: float
) -> dict[str, tf.Tensor]:
    """Returns the averages after an update that `step` others came before.

    The shares are normalised over the steps taken, so the random first weights have none.
    """
    share = (1 - decay) / -tf.math.expm1(tf.cast(step + 1, tf.float32) * math.log(decay))
    return {
        name + AVERAGE: state[name + AVERAGE] + share * (state[name] - state[name + AVERAGE])
        for name in weight_names
    }

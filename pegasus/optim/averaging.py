"""An exponential moving average of the weights, as a pure function."""

import math
from collections.abc import Iterable, Mapping

from pegasus.backend import ops
from pegasus.backend.ops import Tensor
from pegasus.checkpoints.bundles import AVERAGE


def update(
    state: Mapping[str, Tensor], weight_names: Iterable[str], step: Tensor, decay: float
) -> dict[str, Tensor]:
    """Returns the averages after an update that `step` others came before.

    The shares are normalised over the steps taken, so the random first weights have none.
    """
    share = (1 - decay) / -ops.expm1(ops.cast(step + 1, "float32") * math.log(decay))
    return {
        name + AVERAGE: state[name + AVERAGE] + share * (state[name] - state[name + AVERAGE])
        for name in weight_names
    }

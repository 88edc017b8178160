"""What training minimizes. To add one, put a dataclass decorated by `OBJECTIVES.add` here."""

import abc
import math
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

from pegasus.backend.ops import Tensor
from pegasus.models.loss import Forward
from pegasus.params.schema import Params


class Sums(NamedTuple):
    """Each is added up over a step's micro-batches and replicas, and only then divided."""

    loss: Tensor
    divisor: Tensor
    figures: Sequence[Tensor] = ()


class Objective(abc.ABC):
    figures: ClassVar[tuple[str, ...]] = ()  # Under these names the log shows them.
    ranks: ClassVar[bool] = False  # Its examples have several targets.
    rate_factor: ClassVar[float] = 1.0  # Multiplies the rate that the fine_tune preset has.
    suits_dropout: ClassVar[bool] = True

    @abc.abstractmethod
    def sums(self, forward: Forward, params: Params) -> Sums: ...

    def loss_of_guessing(self, num_ids: int) -> float:
        """A run whose loss is far above this has diverged."""
        return math.log(num_ids)

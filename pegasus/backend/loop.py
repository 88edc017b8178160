"""What passes between the trainer and an engine's inner loop, which takes the steps of a call."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import NamedTuple, Protocol

import numpy as np

from pegasus.backend.ops import Spec, Tensor

State = Mapping[str, Tensor]
# A vector of the votes to stop, the loss, its divisor and the figures; and the gradients.
Totals = tuple[Tensor, Mapping[str, Tensor]]


class StepBatches(NamedTuple):
    """The micro-batches of S steps on this process's R replicas, M micro-batches in all."""

    # int32, flat: each row's inputs and then its targets. So zeros at the end are empty rows.
    data: np.ndarray
    starts: np.ndarray  # int32 [M + 1]: where each micro-batch begins in `data`.
    shapes: np.ndarray  # int32 [M, 3]: rows, input width and target width.
    first_micro_batch: np.ndarray  # int32 [S * R + 1]
    real_tokens: np.ndarray  # int32 [S, 2]: of the inputs and of the targets, on all hosts.
    learning_rates: np.ndarray  # float32 [S]
    most_rows: np.ndarray  # int32 [S]: in all the micro-batches of any replica, on any host.

    def share(self, at: Tensor, number: Tensor) -> "ReplicaBatches":
        """Returns one replica's micro-batches for one step. `at` counts up to S * R."""
        first, end = self.first_micro_batch[at], self.first_micro_batch[at + 1]
        data = self.data[self.starts[first] : self.starts[end]]
        starts = self.starts[first:end] - self.starts[first]
        return ReplicaBatches(data, starts, self.shapes[first:end], end - first, number)


class ReplicaBatches(NamedTuple):
    """A replica's K micro-batches. With a fixed layout, every shape here is static."""

    data: Tensor  # int32, flat; or with a fixed layout [most micro-batches, size].
    starts: Tensor  # int32 [K]: where each begins in flat data.
    shapes: Tensor  # int32 [K, 3]: rows, input width and target width.
    count: Tensor  # K, which may be 0.
    number: Tensor  # The replica's number among those of all hosts.


class StepScalars(NamedTuple):
    """The numbers that every replica needs for a step."""

    step: Tensor  # int32: how many came before.
    learning_rate: Tensor
    wants_to_stop: Tensor  # float32, since it is summed over hosts with the loss.


SCALARS_SPEC = StepScalars(Spec((), "int32"), Spec(()), Spec(()))


class StepResults(NamedTuple):
    """What each step that was taken has given. The losses and figures are yet to be divided."""

    gradient_norms: np.ndarray  # NaN for a step that was skipped.
    summed_losses: np.ndarray
    divisors: np.ndarray
    figures: np.ndarray  # [S, the objective's figures]

    @classmethod
    def of_rows(cls, rows: np.ndarray) -> "StepResults":
        """Takes what `ReplicaStep.update` gave for each step."""
        return cls(rows[:, 0], rows[:, 2], rows[:, 3], rows[:, 4:])

    @property
    def steps(self) -> int:
        return len(self.summed_losses)


class ReplicaStep(Hashable, Protocol):
    """A step as two pure functions. Between them the engine sums the totals of all replicas."""

    state_spec: dict[str, Spec]
    totals_spec: Totals
    overflow_share: float  # Of the steps, those that are expected to have several micro-batches.

    @property
    def share_spec(self) -> ReplicaBatches: ...

    def for_one_micro_batch(self) -> Mapping[int, "ReplicaStep"]:
        """Returns steps that need no loop and no sums of gradients, by their rows, fewest first."""

    def accumulate(self, state: State, share: ReplicaBatches, scalars: StepScalars) -> Totals: ...

    def accumulate_together(
        self,
        state: State,
        shares: ReplicaBatches,
        scalars: StepScalars,
        shard_like_weights: Callable[[State], State],
    ) -> Totals:
        """For sharded state: takes the stacked shares of all replicas, and returns their totals.

        `shard_like_weights` splits gradients over the devices as their weights are split.
        """

    def update(self, state: State, totals: Totals, scalars: StepScalars) -> tuple[State, Tensor]:
        """Returns what changes of the state, and the gradient's norm followed by the sums."""


class Loop(Protocol):
    def run(
        self,
        batches: StepBatches,
        first_step: int,
        on_progress: Callable[[int], None],
        wants_to_stop: Callable[[], bool] = ...,
    ) -> StepResults:
        """Takes the steps. If any host wants to stop, it ends after the steps under way."""


class Variables(Protocol):
    """The state of training, of which every replica holds a copy or a shard."""

    def value(self, name: str) -> Tensor:
        """Returns a variable's value, which stays valid until the next step."""

    def on_host(self, names: Iterable[str]) -> dict[str, Tensor]:
        """Returns values in this host's memory, which later steps leave alone."""

    def squares_are_finite(self, names: Iterable[str]) -> bool: ...

    def loop(self, step: ReplicaStep, eager: bool = False) -> Loop:
        """Traces the loop that changes these variables."""

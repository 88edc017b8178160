"""What the objectives share that teach a model to prefer the better of an input's summaries.

A target's figures lie in its first slot. Shapes in names: R rows, W width. In [R, W, W], the first
W is the better target of a pair, and the second is the worse.
"""

import abc
import dataclasses
import functools
import math

from pegasus.backend import ops
from pegasus.backend.ops import Tensor
from pegasus.errors import UserError
from pegasus.models.interface import target_numbers
from pegasus.models.loss import Forward
from pegasus.objectives import Objective, Sums
from pegasus.params.schema import Params


@dataclasses.dataclass(frozen=True)
class Pairs:
    """Every two targets of an example that differ in rank."""

    forward: Forward
    smoothing: float

    @functools.cached_property
    def log_probs(self) -> Tensor:
        return self._of_targets(self.forward.log_probs())

    @functools.cached_property
    def lengths(self) -> Tensor:
        return ops.maximum(self._of_targets(_as_number(self.forward.targets.segments > 0)), 1.0)

    @property
    def start_log_probs(self) -> Tensor:
        assert self.forward.marks
        return self.forward.marks.start_log_probs

    @functools.cached_property
    def reference_losses(self) -> Tensor:
        """The label-smoothed cross-entropy of each example's whole reference, and 0 elsewhere."""
        return -self._of_targets(self.forward.log_probs(self.smoothing)) * self.references

    @functools.cached_property
    def cross_entropy(self) -> Tensor:
        """Sums each reference's mean for a token."""
        return ops.sum(self.reference_losses / self.lengths)

    @functools.cached_property
    def references(self) -> Tensor:
        """Is 1 in each example's first slot."""
        segments = self.forward.targets.segments
        return _as_number(segments > ops.pad(segments[:, :-1], [[0, 0], [1, 0]]))

    @functools.cached_property
    def rank_gaps(self) -> Tensor:
        return -differences(self._ranks)

    @functools.cached_property
    def ranked(self) -> Tensor:
        """Counts the ranked targets of each slot's example."""
        return self._of_examples(_as_number(self._ranks > 0))

    def total(self, values_RxWxW: Tensor) -> Tensor:
        return ops.sum(ops.where(self._is_pair, values_RxWxW, 0.0))

    def sum_of_means(self, values_RxWxW: Tensor) -> Tensor:
        """Takes the mean over each example's pairs, so that every example counts the same."""
        counts = self._of_examples(ops.sum(_as_number(self._is_pair), 2))
        return self.total(values_RxWxW / ops.maximum(counts, 1.0)[:, :, None])

    @functools.cached_property
    def _ranks(self) -> Tensor:
        assert self.forward.marks
        return _as_number(
            ops.where(self.forward.targets.positions > 0, 0, self.forward.marks.ranks)
        )

    @functools.cached_property
    def _is_pair(self) -> Tensor:
        is_ranked = self._ranks[:, :, None] > 0
        return _are_same(self.forward.targets.segments) & is_ranked & (self.rank_gaps > 0)

    def _of_targets(self, values_RxW: Tensor) -> Tensor:
        return _sums(values_RxW, target_numbers(self.forward.targets))

    def _of_examples(self, values_RxW: Tensor) -> Tensor:
        return _sums(values_RxW, self.forward.targets.segments)


class Ranking(Objective):
    figures = ("cross_entropy", "pair_accuracy", "pair_margin")
    ranks = True
    needs_start_log_probs = False
    rate_factor = 0.1

    @abc.abstractmethod
    def loss(self, pairs: Pairs) -> Tensor:
        """Returns the sum over the examples."""

    @classmethod
    def check(cls, params: Params) -> None:
        if params.rejected_field and params.candidate_fields:
            raise UserError("Both rejected_field and candidate_fields are set. Keep one.")
        has_candidates = params.ranks and not params.rejected_field
        for name in sorted(params.assigned & {"rank_by", "candidate_fields", "num_candidates"}):
            if not has_candidates and params[name] != getattr(Params, name):
                raise UserError(
                    f"{name} would do nothing. Remove it, or set objective=brio, slic or dpo "
                    "without a rejected_field."
                )
        is_changed = params.candidate_diversity != Params.candidate_diversity
        if is_changed and "candidate_diversity" in params.assigned and not params.writes_candidates:
            raise UserError(
                "candidate_diversity is for candidates that the model writes. Remove it."
            )

    def sums(self, forward: Forward, params: Params) -> Sums:
        pairs = Pairs(forward, params.label_smoothing)
        margins = differences(pairs.log_probs / pairs.lengths)
        figures = [
            pairs.cross_entropy,
            pairs.sum_of_means(_as_number(margins > 0)),
            pairs.sum_of_means(margins),
        ]
        return Sums(self.loss(pairs), ops.sum(pairs.references), figures)

    def loss_of_guessing(self, num_ids: int) -> float:
        """It depends on the lengths. The summaries of the dev set show a ruined model instead."""
        return math.inf


def differences(scores_RxW: Tensor) -> Tensor:
    """Returns the better target's score less the worse one's."""
    return scores_RxW[:, :, None] - scores_RxW[:, None, :]


def _sums(values_RxW: Tensor, groups_RxW: Tensor) -> Tensor:
    # A matrix product would round the values on a TPU or a GPU.
    return ops.sum(_as_number(_are_same(groups_RxW)) * values_RxW[:, None, :], 2)


def _are_same(numbers_RxW: Tensor) -> Tensor:
    return numbers_RxW[:, :, None] == numbers_RxW[:, None, :]


def _as_number(x: Tensor) -> Tensor:
    return ops.cast(x, "float32")

"""One replica's part in a step, as pure functions. Every engine and device runs these."""

import math
from typing import Any

from pegasus.backend import ops
from pegasus.backend.loop import Cue, Share, State, Totals
from pegasus.backend.ops import Spec, Tensor
from pegasus.data.packing import FixedLayout, Layout
from pegasus.models import dropout, loss
from pegasus.models.interface import Rows, Weights, weight_signature
from pegasus.training.step import Step


class Replica:
    """Implements `backend.loop.ReplicaStep`."""

    def __init__(self, step: Step, layout: Layout, replicas: int, at_once: int = 1) -> None:
        """`at_once` micro-batches may be worked on together."""
        self._step, self._replicas, self._at_once = step, replicas, at_once
        self._fixed = layout if isinstance(layout, FixedLayout) else None
        num_ids, params = step.model.num_ids, step.params
        self._loss_pieces = loss.pieces_for(
            layout.most_target_slots(params.max_target_len), num_ids
        )
        self.state_spec = {name: Spec(shape) for name, shape in step.state_shapes().items()}
        self.totals_spec: Totals = Spec((2,)), weight_signature(step.model)
        count = size = None
        if fixed := self._fixed:
            # Enough for a step in which no two examples share a row.
            count = math.ceil(math.ceil(step.global_batch_size / fixed.rows) / replicas)
            size = 3 * fixed.rows * (fixed.input_width + fixed.target_width)
        shapes = (count, size) if fixed else (None,), (count,), (count, 3), (), ()
        self.share_spec = Share(*(Spec(shape, "int32") for shape in shapes))

    def accumulate(self, state: State, share: Share, cue: Cue) -> Totals:
        def add(index: Tensor, total: Tensor, gradients: Weights) -> tuple[Any, ...]:
            key = dropout.key_for(
                self._step.params.seed, cue.step, index * self._replicas + share.number
            )
            inputs, targets = self._micro_batch(share, index)
            new_loss, new = self._step.gradients(state, inputs, targets, key, self._loss_pieces)
            return index + 1, total + new_loss, {name: gradients[name] + new[name] for name in new}

        zeros = {name: ops.zeros_like(state[name]) for name in self._step.model.weight_specs()}
        _, total, gradients = ops.while_loop(
            lambda index, *_: index < share.count, add, (0, 0.0, zeros), self._at_once
        )
        return ops.stack([total, cue.wants_to_stop]), gradients

    def update(self, state: State, totals: Totals, cue: Cue) -> tuple[State, Tensor]:
        sums, gradients = totals
        new_state, norm = self._step.update(
            state, sums[0], gradients, cue.target_tokens, cue.step, cue.learning_rate
        )
        return new_state, ops.stack([sums[0], norm, sums[1]])

    def _micro_batch(self, share: Share, index: Tensor) -> list[Rows]:
        if fixed := self._fixed:
            data, start = ops.take(share.data, index, 0), 0
            rows, widths = fixed.rows, [fixed.input_width, fixed.target_width]
        else:
            data, start, shape = share.data, share.starts[index], share.shapes[index]
            rows, widths = shape[0], [shape[1], shape[2]]
        sides = []
        for width in widths:
            end = start + 3 * rows * width
            side = ops.reshape(data[start:end], [3, rows, width])
            sides.append(Rows(side[0], side[1], side[2]))
            start = end
        return sides

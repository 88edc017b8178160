"""One replica's part in a step, as a pure function. Every kind of device runs this one."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from pegasus.backend import tf
from pegasus.data.packing import FixedLayout, Layout
from pegasus.models import dropout, loss
from pegasus.models.interface import Rows, Weights
from pegasus.training.step import State, Step


class Share(NamedTuple):
    """A replica's K micro-batches. With a fixed layout, every shape here is static."""

    data: tf.Tensor  # int32, flat; or with a fixed layout [most micro-batches, size].
    starts: tf.Tensor  # int32 [K]: where each begins in flat data.
    shapes: tf.Tensor  # int32 [K, 3]: rows, input width and target width.
    count: tf.Tensor  # K, which may be 0.
    number: tf.Tensor  # Of the replica, among those of all hosts.


class Cue(NamedTuple):
    """What all the replicas are told about a step."""

    step: tf.Tensor  # int32: how many came before.
    target_tokens: tf.Tensor
    learning_rate: tf.Tensor
    wants_to_stop: tf.Tensor  # float32, since it is summed over hosts with the loss.


CUE_SPEC = Cue(*(tf.TensorSpec([], t) for t in (tf.int32, tf.int32, tf.float32, tf.float32)))


class Replica:
    def __init__(
        self,
        step: Step,
        layout: Layout,
        replicas: int,
        at_once: int,
        jit: bool,
        eager: bool = False,
    ) -> None:
        """Traces the two heavy parts, once for all replicas. `jit` compiles each on its own."""
        self._step, self._replicas, self._at_once = step, replicas, at_once
        self._fixed = layout if isinstance(layout, FixedLayout) else None
        num_ids, params = step.model.num_ids, step.params
        self._loss_pieces = loss.pieces_for(
            layout.most_target_slots(params.max_target_len), num_ids
        )
        self.state_spec = {
            name: tf.TensorSpec(shape) for name, shape in step.state_shapes().items()
        }
        count = size = None
        if fixed := self._fixed:
            # Enough for a step in which no two examples share a row.
            count = math.ceil(math.ceil(step.global_batch_size / fixed.rows) / replicas)
            size = 3 * fixed.rows * (fixed.input_width + fixed.target_width)
        shapes: list[list[int | None]] = [
            [count, size] if fixed else [None],
            [count],
            [count, 3],
            [],
            [],
        ]
        self.share_spec = Share(*(tf.TensorSpec(shape, tf.int32) for shape in shapes))

        def traced(function: Callable[..., Any], *specs: Any) -> Any:
            if eager:
                return function
            return tf.function(
                function, jit_compile=jit or None, autograph=False
            ).get_concrete_function(*specs)

        self._accumulate = traced(self._summed, self.state_spec, self.share_spec, CUE_SPEC.step)
        gradients = {name: self.state_spec[name] for name in step.model.weight_specs()}
        cues = CUE_SPEC.target_tokens, CUE_SPEC.step, CUE_SPEC.learning_rate
        self._update = traced(step.update, self.state_spec, tf.TensorSpec([]), gradients, *cues)

    def take_step(
        self, state: State, share: Share, cue: Cue, sum_over_replicas: Callable[[Any], Any]
    ) -> tuple[State, tf.Tensor]:
        """Returns the new state, and the summed loss, the gradient's norm and the votes to stop."""
        own_loss, own_gradients = self._accumulate(state, share, cue.step)
        sums, gradients = sum_over_replicas(
            (tf.stack([own_loss, cue.wants_to_stop]), own_gradients)
        )
        new_state, norm = self._update(
            state, sums[0], gradients, cue.target_tokens, cue.step, cue.learning_rate
        )
        return new_state, tf.stack([sums[0], norm, sums[1]])

    def _summed(self, state: State, share: Share, step: tf.Tensor) -> tuple[tf.Tensor, Weights]:
        def add(index: tf.Tensor, total: tf.Tensor, gradients: Weights) -> tuple[Any, ...]:
            key = dropout.key_for(
                self._step.params.seed, step, index * self._replicas + share.number
            )
            inputs, targets = self._micro_batch(share, index)
            new_loss, new = self._step.gradients(state, inputs, targets, key, self._loss_pieces)
            return index + 1, total + new_loss, {name: gradients[name] + new[name] for name in new}

        zeros = {name: tf.zeros_like(state[name]) for name in self._step.model.weight_specs()}
        _, total, gradients = tf.while_loop(
            lambda index, *_: index < share.count,
            add,
            (0, 0.0, zeros),
            parallel_iterations=self._at_once,
        )
        return total, gradients

    def _micro_batch(self, share: Share, index: tf.Tensor) -> list[Rows]:
        if fixed := self._fixed:
            data, start = tf.gather(share.data, index), 0
            rows, widths = fixed.rows, [fixed.input_width, fixed.target_width]
        else:
            data, start = share.data, share.starts[index]
            rows, *widths = tf.unstack(share.shapes[index])
        sides = []
        for width in widths:
            end = start + 3 * rows * width
            sides.append(Rows(*tf.unstack(tf.reshape(data[start:end], [3, rows, width]))))
            start = end
        return sides

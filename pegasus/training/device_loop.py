"""The inner loop: one traced function that takes any number of steps on the device."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import numpy as np

from pegasus.backend import start_xla, tf, without_grappler
from pegasus.devices.device import Device
from pegasus.models.interface import Rows, Weights
from pegasus.training.feed import Feed
from pegasus.training.state import TrainState
from pegasus.training.step import Step

_POLL_SECONDS = 0.25
_FEED_SPEC = Feed(
    data=tf.TensorSpec([None], tf.int32),
    starts=tf.TensorSpec([None], tf.int32),
    shapes=tf.TensorSpec([None, 3], tf.int32),
    first_micro_batch=tf.TensorSpec([None], tf.int32),
    real_tokens=tf.TensorSpec([None, 2], tf.int32),
    learning_rates=tf.TensorSpec([None], tf.float32),
)


class Outcome(NamedTuple):
    steps: int
    summed_loss: float
    interrupted: bool


class DeviceLoop:
    def __init__(self, step: Step, state: TrainState, device: Device, seed: int) -> None:
        self._state = state
        self._seed = seed
        self._micro_batches_at_once = device.micro_batches_at_once
        self._stop = tf.Variable(False)
        self._gradients: Callable[..., Any] = step.gradients
        self._update: Callable[..., Any] = step.update
        if device.xla:
            start_xla()
            self._gradients = tf.function(step.gradients, jit_compile=True, autograph=False)
            self._update = tf.function(step.update, jit_compile=True, autograph=False)
        # A concrete function cannot be traced again, whatever it is fed.
        self._traced = tf.function(self._steps, autograph=False).get_concrete_function(_FEED_SPEC)

    def run(self, feed: Feed, on_progress: Callable[[int], None]) -> Outcome:
        """Takes the feed's steps, or after Ctrl-C only the one in hand."""
        self._stop.assign(False)
        interrupted = False
        tensors = Feed(*map(tf.constant, feed))
        # From another thread, because Python sees no signal while TensorFlow has this one.
        with without_grappler(), ThreadPoolExecutor(1, "pegasus-device") as thread:
            call = thread.submit(lambda: [np.asarray(x) for x in self._traced(tensors)])
            try:
                while wait([call], _POLL_SECONDS).not_done:
                    on_progress(int(self._state.step))
            except KeyboardInterrupt:
                interrupted = True
            finally:
                self._stop.assign(True)
        steps, summed_loss = call.result()
        return Outcome(int(steps), float(summed_loss), interrupted)

    def _steps(self, feed: Feed) -> tuple[tf.Tensor, tf.Tensor]:
        def more(done: tf.Tensor, _: tf.Tensor) -> tf.Tensor:
            return (done < tf.size(feed.learning_rates)) & ~self._stop.read_value()

        def take_step(done: tf.Tensor, summed_loss: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            step = self._state.step.read_value()
            state = {name: v.read_value() for name, v in self._state.variables.items()}
            weights = {name: state[name] for name in self._state.weight_names}
            loss, gradients = self._accumulate(weights, feed, done, step)
            tokens, rate = feed.real_tokens[done, 1], feed.learning_rates[done]
            new_state = self._update(state, gradients, tokens, step, rate)
            assigned = [self._state.variables[name].assign(new_state[name]) for name in state]
            # The count is watched from outside, so it moves only when the step is done.
            with tf.control_dependencies([variable.op for variable in assigned]):
                self._state.step.assign_add(1)
            return done + 1, summed_loss + tf.cast(loss, tf.float64)

        start = (0, tf.constant(0, tf.float64))
        done, summed_loss = tf.while_loop(more, take_step, start, parallel_iterations=1)
        return done, summed_loss

    def _accumulate(
        self, weights: Weights, feed: Feed, number: tf.Tensor, step: tf.Tensor
    ) -> tuple[tf.Tensor, Weights]:
        first, end = feed.first_micro_batch[number], feed.first_micro_batch[number + 1]

        def add(index: tf.Tensor, loss: tf.Tensor, gradients: Weights) -> tuple[Any, ...]:
            # Sites are mixed into the low half of the first word.
            key = tf.stack([self._seed * 2**32, step * 2**24 + tf.cast(index - first, tf.int64)])
            new_loss, new = self._gradients(weights, *_micro_batch(feed, index), key)
            return index + 1, loss + new_loss, {name: gradients[name] + new[name] for name in new}

        zeros = {name: tf.zeros_like(weight) for name, weight in weights.items()}
        _, loss, gradients = tf.while_loop(
            lambda index, *_: index < end,
            add,
            (first, 0.0, zeros),
            parallel_iterations=self._micro_batches_at_once,
        )
        return loss, gradients


def _micro_batch(feed: Feed, index: tf.Tensor) -> list[Rows]:
    rows, *widths = tf.unstack(feed.shapes[index])
    start, sides = feed.starts[index], []
    for width in widths:
        end = start + 3 * rows * width
        sides.append(Rows(*tf.unstack(tf.reshape(feed.data[start:end], [3, rows, width]))))
        start = end
    return sides

"""The inner loop: one traced function that takes any number of steps on all the replicas."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple

import numpy as np

from pegasus.backend import tf, without_grappler
from pegasus.data.packing import Layout
from pegasus.devices.device import Device
from pegasus.training.feed import Feed
from pegasus.training.replica import Cue, Replica, Share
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
# Our shapes are static already, and TPUStrategy would otherwise make them dynamic.
_RUN_OPTIONS = tf.distribute.RunOptions(experimental_enable_dynamic_batch_size=False)


class Outcome(NamedTuple):
    """The arrays have an entry for each step taken."""

    summed_losses: np.ndarray
    gradient_norms: np.ndarray  # NaN for a step that was skipped.

    @property
    def steps(self) -> int:
        return len(self.summed_losses)


class DeviceLoop:
    """Its input is tensors and it calls no Python, so it can run on a pod's worker."""

    def __init__(
        self, step: Step, state: TrainState, device: Device, layout: Layout, eager: bool = False
    ) -> None:
        self._state, self._device, self._eager = state, device, eager
        # A TPU compiles the replica's whole step. Elsewhere the all-reduce must stay outside.
        jit = device.xla and device.kind != "TPU"
        self._replica = Replica(step, layout, device.replicas, device.tasks_at_once, jit, eager)
        with tf.device(device.host_cpu):
            self._stop, self._done = tf.Variable(0.0), tf.Variable(0, dtype=tf.int64)
        self._call = self._steps
        if not eager:
            # A concrete function cannot be traced again, whatever it is fed.
            steps = tf.function(self._steps, autograph=False)
            self._call = steps.get_concrete_function(_FEED_SPEC, tf.TensorSpec([], tf.int32))

    def run(
        self,
        feed: Feed,
        on_progress: Callable[[int], None],
        wants_to_stop: Callable[[], bool] = lambda: False,
    ) -> Outcome:
        """Takes the feed's steps, or once any host wants to stop only the one in hand."""
        self._stop.assign(0)
        self._done.assign(0)
        first = self._state.step

        def call() -> np.ndarray:
            tensors = Feed(*map(tf.constant, feed)), tf.constant(first)
            with tf.device(self._device.host_cpu):
                return np.asarray(self._call(*tensors))

        def wait_for(future: Future[np.ndarray]) -> None:
            while wait([future], _POLL_SECONDS).not_done and not wants_to_stop():
                on_progress(first + int(self._done))

        # A debugger follows the main thread.
        losses, norms, _ = (call() if self._eager else self._in_a_thread(call, wait_for)).T
        self._state.step += len(losses)
        return Outcome(losses, norms)

    def _in_a_thread(
        self, call: Callable[[], np.ndarray], wait_for: Callable[[Future[np.ndarray]], None]
    ) -> np.ndarray:
        """Python sees no signal while TensorFlow has its main thread."""
        with without_grappler(), ThreadPoolExecutor(1, "pegasus-device") as thread:
            future = thread.submit(call)
            try:
                wait_for(future)
            finally:
                self._stop.assign(1)
        return future.result()

    def _steps(self, feed: Feed, first_step: tf.Tensor) -> tf.Tensor:
        strategy, count = self._device.strategy, tf.size(feed.learning_rates)

        def take_step(done: tf.Tensor, figures: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, ...]:
            stop = self._stop.read_value()
            cue = Cue(first_step + done, feed.real_tokens[done, 1], feed.learning_rates[done], stop)
            shares = strategy.experimental_distribute_values_from_function(
                lambda context: self._share(feed, done, context.replica_id_in_sync_group)
            )
            of_replicas = strategy.run(self._on_replica, (shares, cue), options=_RUN_OPTIONS)
            results = strategy.experimental_local_results(of_replicas)
            # The count is watched from outside, so it moves only when the step is done.
            with tf.control_dependencies(results):
                self._done.assign_add(1)
            figures = tf.tensor_scatter_nd_update(figures, [[done]], [results[0]])
            return done + 1, figures, results[0][2]

        with tf.device(self._device.host_cpu):
            done, figures, _ = tf.while_loop(
                lambda done, _, votes: (done < count) & (votes == 0),
                take_step,
                (0, tf.zeros([count, 3]), 0.0),
                parallel_iterations=1,
            )
            return figures[:done]

    def _share(self, feed: Feed, step: tf.Tensor, number: int) -> Share:
        own = self._device.own_replicas
        at = step * len(own) + own.index(number)
        first, end = feed.first_micro_batch[at], feed.first_micro_batch[at + 1]
        data = feed.data[feed.starts[first] : feed.starts[end]]
        share = Share(
            data,
            feed.starts[first:end] - feed.starts[first],
            feed.shapes[first:end],
            end - first,
            tf.constant(number),
        )
        return Share(*map(_filled_out, share, self._replica.share_spec))

    def _on_replica(self, share: Share, cue: Cue) -> tf.Tensor:
        variables = self._state.variables
        context = tf.distribute.get_replica_context()
        state = {name: variable.read_value() for name, variable in variables.items()}
        new_state, figures = self._replica.take_step(
            state, share, cue, lambda values: context.all_reduce("SUM", values)
        )
        # Every replica has computed the same values, and sets its own copy.
        for name, variable in variables.items():
            variable.assign(new_state[name], read_value=False)
        return figures


def _filled_out(tensor: tf.Tensor, spec: tf.TensorSpec) -> tf.Tensor:
    """Pads with zeros to a static shape, where the spec has one."""
    if not spec.shape.rank or not spec.shape.is_fully_defined():
        return tensor
    flat = tf.reshape(tensor, [-1])
    return tf.reshape(tf.pad(flat, [[0, spec.shape.num_elements() - tf.size(flat)]]), spec.shape)

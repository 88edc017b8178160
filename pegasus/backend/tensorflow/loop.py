"""The inner loop on TensorFlow: one traced function takes any number of steps on all replicas."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import numpy as np

from pegasus.backend.loop import (
    SCALARS_SPEC,
    ReplicaBatches,
    ReplicaStep,
    StepBatches,
    StepResults,
    StepScalars,
)
from pegasus.backend.ops import Spec
from pegasus.backend.tensorflow import tf, without_grappler

_POLL_SECONDS = 0.25
_BATCHES_SPEC = StepBatches(
    data=tf.TensorSpec([None], tf.int32),
    starts=tf.TensorSpec([None], tf.int32),
    shapes=tf.TensorSpec([None, 3], tf.int32),
    first_micro_batch=tf.TensorSpec([None], tf.int32),
    real_tokens=tf.TensorSpec([None, 2], tf.int32),
    learning_rates=tf.TensorSpec([None], tf.float32),
    most_rows=tf.TensorSpec([None], tf.int32),
)
# Our shapes are static already, and TPUStrategy would otherwise make them dynamic.
_RUN_OPTIONS = tf.distribute.RunOptions(experimental_enable_dynamic_batch_size=False)


def tensor_specs(nest: Any) -> Any:
    """Returns the nest with a tf.TensorSpec for each `Spec`."""
    if isinstance(nest, Spec):
        return tf.TensorSpec(*nest)
    if isinstance(nest, dict):
        return {name: tensor_specs(member) for name, member in nest.items()}
    if isinstance(nest, list | tuple):
        return getattr(type(nest), "_make", type(nest))(map(tensor_specs, nest))
    return nest


class TensorFlowVariables:
    def __init__(
        self,
        strategy: tf.distribute.Strategy,
        jit: bool,
        first_values: Iterable[tuple[str, np.ndarray]],
    ) -> None:
        """`jit` has XLA compile each of a step's two functions on its own."""
        self.strategy, self.jit = strategy, jit
        with strategy.scope():
            self.state = {name: tf.Variable(value) for name, value in first_values}

    def value(self, name: str) -> tf.Tensor:
        return self.strategy.experimental_local_results(self.state[name])[0].value()

    def on_host(self, names: Iterable[str]) -> dict[str, tf.Tensor]:
        values = {name: self.value(name) for name in names}
        with tf.device("CPU"):
            return {name: tf.identity(value) for name, value in values.items()}

    def squares_are_finite(self, names: Iterable[str]) -> bool:
        return all(np.isfinite(tf.nn.l2_loss(self.value(name))) for name in names)

    def loop(self, step: ReplicaStep, eager: bool = False) -> "TensorFlowLoop":
        return TensorFlowLoop(step, self, eager)


class TensorFlowLoop:
    """A traced loop that calls no Python, so that it can run on a pod's worker."""

    def __init__(self, step: ReplicaStep, variables: TensorFlowVariables, eager: bool) -> None:
        self._variables, self._eager = variables, eager
        self._share_spec, (self._sums,) = tensor_specs(step.share_spec), step.totals_spec[0].shape
        # The CPU beside the first device, which on a pod is not this machine's.
        first = tf.DeviceSpec.from_string(variables.strategy.extended.worker_devices[0])
        self._host_cpu = first.replace(device_type="CPU", device_index=0).to_string()
        with tf.device(self._host_cpu):
            self._stop, self._done = tf.Variable(0.0), tf.Variable(0, dtype=tf.int64)

        def traced(function: Callable[..., Any], *specs: Any, jit: bool = False) -> Any:
            if eager:
                return function
            # A concrete function cannot be traced again, whatever it is fed.
            general = tf.function(function, jit_compile=jit or None, autograph=False)
            with without_grappler():
                return general.get_concrete_function(*tensor_specs(specs))

        # The two heavy parts are traced once for all replicas.
        state, jit = step.state_spec, variables.jit
        self._accumulate = traced(step.accumulate, state, step.share_spec, SCALARS_SPEC, jit=jit)
        self._update = traced(step.update, state, step.totals_spec, SCALARS_SPEC, jit=jit)
        self._call = traced(self._steps, _BATCHES_SPEC, SCALARS_SPEC.step)

    def run(
        self,
        batches: StepBatches,
        first_step: int,
        on_progress: Callable[[int], None],
        wants_to_stop: Callable[[], bool] = lambda: False,
    ) -> StepResults:
        self._stop.assign(0)
        self._done.assign(0)

        def call() -> np.ndarray:
            tensors = StepBatches(*map(tf.constant, batches)), tf.constant(first_step)
            with tf.device(self._host_cpu), without_grappler():
                return np.asarray(self._call(*tensors))

        def wait_for(future: Future[np.ndarray]) -> None:
            while wait([future], _POLL_SECONDS).not_done and not wants_to_stop():
                on_progress(first_step + int(self._done))

        # A debugger follows the main thread.
        return StepResults.of_rows(call() if self._eager else self._in_a_thread(call, wait_for))

    def _in_a_thread(
        self, call: Callable[[], np.ndarray], wait_for: Callable[[Future[np.ndarray]], None]
    ) -> np.ndarray:
        """Runs the call in a thread, since Python sees no signal while TensorFlow blocks it."""
        with ThreadPoolExecutor(1, "pegasus-device") as thread:
            future = thread.submit(call)
            try:
                wait_for(future)
            finally:
                self._stop.assign(1)
        return future.result()

    def _steps(self, batches: StepBatches, first_step: tf.Tensor) -> tf.Tensor:
        strategy, count = self._variables.strategy, tf.size(batches.learning_rates)

        def take_step(done: tf.Tensor, figures: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, ...]:
            stop = self._stop.read_value()
            scalars = StepScalars(first_step + done, batches.learning_rates[done], stop)
            shares = strategy.experimental_distribute_values_from_function(
                lambda context: self._share(batches, done, context.replica_id_in_sync_group)
            )
            of_replicas = strategy.run(self._on_replica, (shares, scalars), options=_RUN_OPTIONS)
            results = strategy.experimental_local_results(of_replicas)
            votes = results[0][1]
            # This adds 1 once the result is there. A control dependency would not wait for it,
            # since inlining a function without side effects leaves nothing to depend on.
            self._done.assign_add(tf.cast(votes >= 0, tf.int64))
            figures = tf.tensor_scatter_nd_update(figures, [[done]], [results[0]])
            return done + 1, figures, votes

        with tf.device(self._host_cpu):
            done, figures, _ = tf.while_loop(
                lambda done, _, votes: (done < count) & (votes == 0),
                take_step,
                (0, tf.zeros([count, 1 + self._sums]), 0.0),
                parallel_iterations=1,
            )
            return figures[:done]

    def _share(self, batches: StepBatches, step: tf.Tensor, number: int) -> ReplicaBatches:
        replicas = self._variables.strategy.num_replicas_in_sync
        share = batches.share(step * replicas + number, tf.constant(number))
        return ReplicaBatches(*map(_filled_out, share, self._share_spec))

    def _on_replica(self, share: ReplicaBatches, scalars: StepScalars) -> tf.Tensor:
        variables = self._variables.state
        context = tf.distribute.get_replica_context()
        state = {name: variable.read_value() for name, variable in variables.items()}
        totals = context.all_reduce("SUM", self._accumulate(state, share, scalars))
        new_state, figures = self._update(state, totals, scalars)
        # Every replica has computed the same values, and sets its own copy.
        for name, value in new_state.items():
            variables[name].assign(value, read_value=False)
        return figures


def _filled_out(tensor: tf.Tensor, spec: tf.TensorSpec) -> tf.Tensor:
    """Pads with zeros to a static shape, where the spec has one."""
    if not spec.shape.rank or not spec.shape.is_fully_defined():
        return tensor
    flat = tf.reshape(tensor, [-1])
    return tf.reshape(tf.pad(flat, [[0, spec.shape.num_elements() - tf.size(flat)]]), spec.shape)

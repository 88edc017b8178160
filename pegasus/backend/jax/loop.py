"""The inner loop on JAX: one compiled step for all the replicas, queued ahead of the devices."""

import functools
import math
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, cast

import numpy as np

from pegasus.backend import ops
from pegasus.backend.jax import jax, jnp
from pegasus.backend.jax.sharding import REPLICA, HostShards, Partitioner, place
from pegasus.backend.loop import (
    SCALARS_SPEC,
    ReplicaBatches,
    ReplicaStep,
    State,
    StepBatches,
    StepResults,
    StepScalars,
)
from pegasus.errors import UserError

# Steps that wait behind the one that runs. More would only make a stop take longer.
_STEPS_AHEAD = 2
# With these passes a CPU ignores barriers, and so gathers every weight first. It also holds every
# gradient whole, to sum them in one go.
_SHARDED_ON_A_CPU = {"xla_disable_hlo_passes": "cse_barrier_expander,cpu-all-reduce-combiner"}
_CUDNN, _DROPS_IN_CUDNN = "__cudnn$fmha", "SoftmaxDropout"  # In the names of its calls.
# XLA would join the products for keys and values, and then copy their results apart for cuDNN.
_SEPARATE_PRODUCTS = {"xla_gpu_dot_merger_threshold_mb": 0}
# Starts each all-reduce as soon as its gradients are there.
_OVERLAPPED = {"xla_gpu_enable_latency_hiding_scheduler": True}
# XLA counts the calls of cuDNN's attention on the host, and the count decides the dropout mask. A
# CUDA graph would replay one count, so cuDNN is left out of the usual list of what goes into one.
_CUDNN_OUTSIDE_GRAPHS = {"xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUSTOM_CALL"}


def traced_step(
    step: ReplicaStep, partitioner: Partitioner, model_axes: Mapping[str, int | None]
) -> Any:
    """Traces (state, stacked shares, scalars) to (new state, figures), with the state donated."""
    on_all, one_each = partitioner.sharding(), partitioner.sharding(REPLICA)
    of_state = {
        name: partitioner.of_weight(cast(tuple[int, ...], spec.shape), model_axes.get(name))
        for name, spec in step.state_spec.items()
    }
    of_scalars = StepScalars(on_all, on_all, one_each)

    def on_replica(
        state: State, shares: ReplicaBatches, scalars: StepScalars
    ) -> tuple[State, jax.Array]:
        scalars = scalars._replace(wants_to_stop=scalars.wants_to_stop[0])
        totals = step.accumulate(state, ReplicaBatches(*(part[0] for part in shares)), scalars)
        # Every replica gets the same sums, and makes the same update to its own copy.
        changed, figures = step.update(state, jax.lax.psum(totals, REPLICA), scalars)
        return {**state, **changed}, figures

    def shard_like_weights(values: State) -> State:
        return {n: jax.lax.with_sharding_constraint(x, of_state[n]) for n, x in values.items()}

    def sharded(
        state: State, shares: ReplicaBatches, scalars: StepScalars
    ) -> tuple[State, jax.Array]:
        with jax.sharding.use_abstract_mesh(partitioner.mesh.abstract_mesh):
            totals = step.accumulate_together(state, shares, scalars, shard_like_weights)
            changed, figures = step.update(state, totals, scalars)
        return {**state, **changed}, figures

    def described(spec: ops.Spec, sharding: Any) -> Any:
        shape = (partitioner.replicas,) * (sharding is one_each) + spec.shape
        return jax.ShapeDtypeStruct(shape, spec.dtype, sharding=sharding)

    inputs = on_all.spec, one_each.spec, StepScalars(*(each.spec for each in of_scalars))
    replicated = jax.shard_map(
        on_replica, mesh=partitioner.mesh, in_specs=inputs, out_specs=on_all.spec, check_vma=False
    )
    whole = ops.using("jax")(sharded if partitioner.is_sharded else replicated)
    return jax.jit(whole, donate_argnums=0, out_shardings=(of_state, on_all)).trace(
        {name: described(spec, of_state[name]) for name, spec in step.state_spec.items()},
        ReplicaBatches(*(described(spec, one_each) for spec in step.share_spec)),
        StepScalars(*map(described, SCALARS_SPEC, of_scalars)),
    )


def compiled(lowered: Any, partitioner: Partitioner, **options: Any) -> Any:
    platform = partitioner.mesh.devices.flat[0].platform
    if platform == "cpu" and partitioner.is_sharded:
        options |= _SHARDED_ON_A_CPU
    if platform == "gpu":
        text = lowered.as_text()
        options |= _OVERLAPPED if partitioner.mesh.size > 1 else {}
        options |= _SEPARATE_PRODUCTS if _CUDNN in text else {}
        options |= _CUDNN_OUTSIDE_GRAPHS if _DROPS_IN_CUDNN in text else {}
    chosen = os.environ.get("XLA_FLAGS", "")  # These would otherwise overrule the user's.
    return lowered.compile({k: v for k, v in options.items() if f"--{k}=" not in chosen} or None)


class JaxVariables:
    def __init__(
        self,
        partitioner: Partitioner,
        first_values: Iterable[tuple[str, np.ndarray]],
        model_axes: Mapping[str, int | None],
    ) -> None:
        self.partitioner, self.model_axes = partitioner, model_axes
        self.state: State = {
            name: place(value, partitioner.of_weight(value.shape, model_axes.get(name)))
            for name, value in first_values
        }

    def value(self, name: str) -> jax.Array:
        value = self.state[name]
        return value if self.partitioner.is_sharded else value.addressable_data(0)

    def on_host(self, names: Iterable[str]) -> dict[str, np.ndarray | HostShards]:
        state = {name: self.state[name] for name in names}
        split = {name: x for name, x in state.items() if not x.is_fully_replicated}
        whole = {name: x.addressable_data(0) for name, x in state.items() if name not in split}
        values = jax.device_get(whole)
        if self.partitioner.mesh.devices.flat[0].platform == "cpu":  # These are views of the state.
            values = {name: value.copy() for name, value in values.items()}
        values |= HostShards.of_arrays(split)
        return {name: values[name] for name in state}

    def squares_are_finite(self, names: Iterable[str]) -> bool:
        return bool(_squares_are_finite([self.value(name) for name in names]))

    def loop(self, step: ReplicaStep, eager: bool = False) -> "JaxLoop":
        return JaxLoop(step, self, eager)


@jax.jit
def _squares_are_finite(values: list[jax.Array]) -> jax.Array:
    return jnp.isfinite(jnp.stack([jnp.sum(jnp.square(x)) for x in values])).all()


def _step_program(variables: JaxVariables, step: ReplicaStep) -> Any:
    traced = traced_step(step, variables.partitioner, variables.model_axes)
    return compiled(traced.lower(), variables.partitioner)


class JaxLoop:
    """Has a program for each shape of a lone micro-batch, and one with a loop for other steps.

    A GPU waits for the host at a loop's condition, and no all-reduce can start within the loop.
    """

    def __init__(self, step: ReplicaStep, variables: JaxVariables, eager: bool) -> None:
        self._step, self._variables, self._eager = step, variables, eager
        self._partitioner = partitioner = variables.partitioner
        self._is_alone = not partitioner.mesh.is_multi_process
        count = partitioner.replicas // jax.process_count()
        self._own = range(count * jax.process_index(), count * (jax.process_index() + 1))
        if eager and (partitioner.is_sharded or not self._is_alone):
            raise UserError("On JAX, --eager is for one host without sharding. Remove it.")
        # A CPU gains too little from a program without the loop to compile both.
        is_cpu = partitioner.mesh.devices.flat[0].platform == "cpu"
        singles, share = step.for_one_micro_batch(), step.overflow_share
        self._singles = {
            rows: step if single.share_spec == step.share_spec else single
            for rows, single in singles.items()
            if share <= (0 if is_cpu else 0.5) or len(singles) > 1
        }
        self._program = functools.cache(functools.partial(_step_program, variables))
        # A step that is expected is compiled now, so that it fails before any work if it must.
        for expected in () if eager else (*self._singles.values(), *[step] * (share > 0)):
            self._program(expected)

    def run(
        self,
        batches: StepBatches,
        first_step: int,
        on_progress: Callable[[int], None],
        wants_to_stop: Callable[[], bool] = lambda: False,
    ) -> StepResults:
        variables, figures = self._variables, []
        for at in range(len(batches.learning_rates)):
            fitting = (
                step for rows, step in self._singles.items() if rows >= batches.most_rows[at]
            )
            step = next(fitting, self._step)
            take = self._eagerly if self._eager else self._program(step)
            # Both calls return at once, so a step's input is sent while earlier steps run.
            inputs = self._sent(step.share_spec, batches, at, first_step + at, wants_to_stop())
            variables.state, of_step = take(variables.state, *inputs)
            of_step.copy_to_host_async()
            figures.append(of_step)
            if at >= _STEPS_AHEAD:
                votes = np.asarray(figures[at - _STEPS_AHEAD])[1]
                on_progress(first_step + at + 1 - _STEPS_AHEAD)
                if votes:  # Every host sees them at the same step.
                    break
            if self._is_alone and wants_to_stop():
                break
        return StepResults.of_rows(np.array(figures))

    def _sent(
        self, specs: ReplicaBatches, batches: StepBatches, at: int, step: int, wants_to_stop: bool
    ) -> tuple[ReplicaBatches, StepScalars]:
        replicas = len(self._own)
        shares = ReplicaBatches(*(np.zeros((replicas, *spec.shape), np.int32) for spec in specs))
        for row, number in enumerate(self._own):
            own = batches.share(at * replicas + row, number)
            for stacked, part, spec in zip(shares, own, specs, strict=True):
                flat = stacked.reshape(replicas, math.prod(spec.shape))
                flat[row, : np.size(part)] = np.ravel(part)
        scalars = np.int32(step), batches.learning_rates[at]
        votes = np.full(replicas, wants_to_stop, np.float32)
        send, sharding = jax.make_array_from_process_local_data, self._partitioner.sharding
        shares, votes = send(sharding(REPLICA), (shares, votes))
        return shares, StepScalars._make(
            [*(place(np.asarray(x), sharding()) for x in scalars), votes]
        )

    def _eagerly(
        self, state: State, shares: ReplicaBatches, scalars: StepScalars
    ) -> tuple[State, jax.Array]:
        """Takes a step uncompiled, one replica after another, so that a debugger sees values."""
        on_all, scalars = self._partitioner.sharding(), scalars._replace(wants_to_stop=0.0)
        with ops.using("jax"), jax.disable_jit():
            shares = jax.device_put(shares, on_all)
            totals = [
                self._step.accumulate(state, ReplicaBatches(*own), scalars)
                for own in zip(*shares, strict=True)
            ]
            summed = jax.tree.map(lambda *xs: sum(xs), *totals)
            changed, figures = self._step.update(state, summed, scalars)
            return {**state, **changed}, figures

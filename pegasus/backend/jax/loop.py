"""The inner loop on JAX: one compiled step for all the replicas, queued ahead of the devices."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from pegasus.backend import ops
from pegasus.backend.jax import jax, jnp
from pegasus.backend.loop import (
    SCALARS_SPEC,
    ReplicaBatches,
    ReplicaStep,
    State,
    StepBatches,
    StepResults,
    StepScalars,
)

_AXIS = "replica"
_ON_ALL, _ONE_EACH = jax.sharding.PartitionSpec(), jax.sharding.PartitionSpec(_AXIS)
# Steps that wait behind the one that runs. More would only make a stop take longer.
_STEPS_AHEAD = 2


def mesh_of(devices: Sequence[Any]) -> Any:
    return jax.sharding.Mesh(np.array(devices), (_AXIS,))


def traced_step(step: ReplicaStep, mesh: Any) -> Any:
    """Traces (state, stacked shares, scalars) to (new state, figures), with the state donated."""

    @ops.using("jax")
    def on_replica(
        state: State, shares: ReplicaBatches, scalars: StepScalars
    ) -> tuple[State, jax.Array]:
        totals = step.accumulate(state, ReplicaBatches(*(part[0] for part in shares)), scalars)
        # Every replica gets the same sums, and makes the same update to its own copy.
        changed, figures = step.update(state, jax.lax.psum(totals, _AXIS), scalars)
        return {**state, **changed}, figures

    def described(spec: ops.Spec, stacked: bool = False) -> Any:
        sharding = jax.sharding.NamedSharding(mesh, _ONE_EACH if stacked else _ON_ALL)
        shape = (mesh.size,) * stacked + spec.shape
        return jax.ShapeDtypeStruct(shape, spec.dtype, sharding=sharding)

    inputs = _ON_ALL, _ONE_EACH, _ON_ALL
    on_all = jax.shard_map(
        on_replica, mesh=mesh, in_specs=inputs, out_specs=_ON_ALL, check_vma=False
    )
    return jax.jit(on_all, donate_argnums=0).trace(
        {name: described(spec) for name, spec in step.state_spec.items()},
        ReplicaBatches(*(described(spec, stacked=True) for spec in step.share_spec)),
        StepScalars(*map(described, SCALARS_SPEC)),
    )


class JaxVariables:
    def __init__(
        self, devices: Sequence[Any], first_values: Iterable[tuple[str, np.ndarray]]
    ) -> None:
        self.mesh = mesh_of(devices)
        on_all = jax.sharding.NamedSharding(self.mesh, _ON_ALL)
        # A CPU would otherwise use the array's own memory, which cannot be donated.
        self.state: State = {
            name: jax.device_put(value, on_all, may_alias=False) for name, value in first_values
        }

    def value(self, name: str) -> jax.Array:
        return self.state[name].addressable_data(0)

    def on_host(self, names: Iterable[str]) -> dict[str, np.ndarray]:
        values = jax.device_get({name: self.value(name) for name in names})
        if self.mesh.devices[0].platform == "cpu":  # There they are views of the state.
            return {name: value.copy() for name, value in values.items()}
        return dict(values)

    def squares_are_finite(self, names: Iterable[str]) -> bool:
        return bool(_squares_are_finite([self.value(name) for name in names]))

    def loop(self, step: ReplicaStep, eager: bool = False) -> "JaxLoop":
        return JaxLoop(step, self, eager)


@jax.jit
def _squares_are_finite(values: list[jax.Array]) -> jax.Array:
    return jnp.isfinite(jnp.stack([jnp.sum(jnp.square(x)) for x in values])).all()


class JaxLoop:
    def __init__(self, step: ReplicaStep, variables: JaxVariables, eager: bool) -> None:
        self._step, self._variables, self._mesh = step, variables, variables.mesh
        self._take = self._eagerly if eager else traced_step(step, self._mesh).lower().compile()

    def run(
        self,
        batches: StepBatches,
        first_step: int,
        on_progress: Callable[[int], None],
        wants_to_stop: Callable[[], bool] = lambda: False,
    ) -> StepResults:
        variables, figures = self._variables, []
        for at in range(len(batches.learning_rates)):
            # Both calls return at once, so a step's input is sent while earlier steps run.
            inputs = self._sent(batches, at, first_step + at)
            variables.state, of_step = self._take(variables.state, *inputs)
            of_step.copy_to_host_async()
            figures.append(of_step)
            if at >= _STEPS_AHEAD:
                figures[at - _STEPS_AHEAD].block_until_ready()
                on_progress(first_step + at + 1 - _STEPS_AHEAD)
            if wants_to_stop():
                break
        losses, norms, _ = np.array(figures).T
        return StepResults(losses, norms)

    def _sent(self, batches: StepBatches, at: int, step: int) -> tuple[ReplicaBatches, StepScalars]:
        replicas, specs = self._mesh.size, self._step.share_spec
        shares = ReplicaBatches(*(np.zeros((replicas, *spec.shape), np.int32) for spec in specs))
        for number in range(replicas):
            own = batches.share(at * replicas + number, number)
            for stacked, part, spec in zip(shares, own, specs, strict=True):
                flat = stacked.reshape(replicas, math.prod(spec.shape))
                flat[number, : np.size(part)] = np.ravel(part)
        scalars = StepScalars(
            np.int32(step), batches.real_tokens[at, 1], batches.learning_rates[at], np.float32(0)
        )
        one_each, on_all = (jax.sharding.NamedSharding(self._mesh, s) for s in (_ONE_EACH, _ON_ALL))
        return jax.device_put(shares, one_each), jax.device_put(scalars, on_all)

    def _eagerly(
        self, state: State, shares: ReplicaBatches, scalars: StepScalars
    ) -> tuple[State, jax.Array]:
        """Takes a step uncompiled, one replica after another, so that a debugger sees values."""
        on_all = jax.sharding.NamedSharding(self._mesh, _ON_ALL)
        with ops.using("jax"), jax.disable_jit():
            shares = jax.device_put(shares, on_all)
            totals = [
                self._step.accumulate(state, ReplicaBatches(*own), scalars)
                for own in zip(*shares, strict=True)
            ]
            summed = jax.tree.map(lambda *xs: sum(xs), *totals)
            changed, figures = self._step.update(state, summed, scalars)
            return {**state, **changed}, figures

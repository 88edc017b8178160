"""How arrays are split over the devices. From that, JAX's compiler derives all communication.

The devices form a mesh of replicas by model shards. A batch's rows are split over the replicas.
A weight's `ModelAxis` is split over the model shards, and with FSDP another axis over the replicas.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from pegasus.backend.jax import jax

REPLICA, MODEL = "replica", "model"
PartitionSpec = jax.sharding.PartitionSpec
_HOST = "pinned_host"


@dataclasses.dataclass(frozen=True)
class Partitioner:
    mesh: Any
    fsdp: bool = False

    @classmethod
    def of(cls, devices: Sequence[Any], model_shards: int = 1, fsdp: bool = False) -> Self:
        """A replica's devices are neighbours, since they communicate most."""
        grid = np.array(devices).reshape(-1, model_shards)
        if devices[0].platform == "tpu":
            grid = _along_the_links(grid)
        return cls(jax.sharding.Mesh(grid, (REPLICA, MODEL)), fsdp)

    @property
    def replicas(self) -> int:
        return int(self.mesh.shape[REPLICA])

    @property
    def is_sharded(self) -> bool:
        return self.fsdp or self.mesh.shape[MODEL] > 1

    def sharding(self, *axes: Any) -> Any:
        return jax.sharding.NamedSharding(self.mesh, PartitionSpec(*axes))

    def of_weight(self, shape: tuple[int, ...], model_axis: int | None) -> Any:
        """An axis that does not divide passes its split on to the largest one that does."""
        splits: list[tuple[str, ...]] = [() for _ in shape]
        sizes, is_matrix = list(shape), len(shape) > 1

        def split(name: str, first_choice: int | None) -> None:
            count = self.mesh.shape[name]
            possible = [at for at, size in enumerate(sizes) if size % count == 0]
            if count > 1 and possible:
                at = max(possible, key=lambda at: (at == first_choice, not splits[at], sizes[at]))
                splits[at] += (name,)
                sizes[at] //= count

        if model_axis is not None:
            split(MODEL, model_axis)
        if self.fsdp and is_matrix:  # Gathering a vector would cost more time than it saves memory.
            split(REPLICA, None)
        return self.sharding(*(names or None for names in splits))


def _along_the_links(grid: np.ndarray) -> np.ndarray:
    """Orders TPU chips so that neighbours in the mesh are wired to each other, if it can."""
    from jax.experimental import mesh_utils  # noqa: TID251

    try:
        wired = mesh_utils.create_device_mesh(
            grid.shape, list(grid.flat), allow_split_physical_axes=True
        )
    except (AssertionError, NotImplementedError, ValueError):  # It knows only whole slices.
        return grid
    # One host packs a replica's examples, so all its devices must be that host's.
    spans_hosts = any(len({device.process_index for device in row}) > 1 for row in wired)
    return grid if spans_hosts else np.asarray(wired)


def place(value: np.ndarray, sharding: Any) -> jax.Array:
    """Copies this host's shards of a value to its devices. No other host takes part."""
    shards = [
        # A CPU would otherwise use the array's own memory, which cannot be donated.
        jax.device_put(
            value[index],
            jax.sharding.make_single_device_sharding(device, memory_kind=sharding.memory_kind),
            may_alias=False,
        )
        for device, index in sharding.addressable_devices_indices_map(value.shape).items()
    ]
    return jax.make_array_from_single_device_arrays(value.shape, sharding, shards)


class HostShards(NamedTuple):
    """This host's shards of an array, in its own memory, where they wait to be saved."""

    array: jax.Array
    checksum: int  # The `weighted_sum` of the whole.

    @classmethod
    def of_value(cls, value: np.ndarray, sharding: Any) -> Self:
        return cls(place(value, sharding.with_memory_kind(_HOST)), int(weighted_sum(value)))

    @classmethod
    def of_arrays(cls, arrays: dict[str, jax.Array]) -> dict[str, Self]:
        """Every host must call it."""
        sums = _weighted_sums(arrays) if arrays else {}
        shardings = {name: x.sharding.with_memory_kind(_HOST) for name, x in arrays.items()}
        copies = jax.block_until_ready(jax.device_put(arrays, shardings, may_alias=False))
        return {name: cls(copies[name], int(sums[name])) for name in arrays}


def weighted_sum(value: Any) -> Any:
    """Returns a checksum of float32 values that each device can compute its part of, unlike a CRC.

    The weights are odd, so a change to any one value changes the sum.
    """
    total = value.view(np.uint32)
    for size in reversed(value.shape):
        total = (total * np.arange(1, 2 * size, 2, dtype=np.uint32)).sum(-1, dtype=np.uint32)
    return total


_weighted_sums = jax.jit(lambda arrays: jax.tree.map(weighted_sum, arrays))


def mesh_in_use() -> Any:
    """Returns the mesh, while a sharded program is traced, and otherwise None."""
    mesh = jax.sharding.get_abstract_mesh()
    return mesh if REPLICA in mesh.auto_axes else None


def by_rows(x_NxD: jax.Array, model_axis: bool = False) -> jax.Array:
    return _split(x_NxD, MODEL if model_axis else None) if mesh_in_use() else x_NxD


def _split(x_NxD: jax.Array, features: Any = PartitionSpec.UNCONSTRAINED) -> jax.Array:
    """Keeps each replica's tokens with it, so that a product gathers the weight instead."""
    split: jax.Array = jax.lax.with_sharding_constraint(x_NxD, PartitionSpec(REPLICA, features))
    return split


def _product(x_NxI: jax.Array, kernel_IxO: jax.Array) -> jax.Array:
    # Tied to its input, the kernel is gathered only now, and not before the loop or the layers.
    x_NxI, kernel_IxO = jax.lax.optimization_barrier((_split(x_NxI), kernel_IxO))
    return _split(x_NxI @ kernel_IxO)


def _gradients(saved: tuple[jax.Array, jax.Array], dy_NxO: jax.Array) -> tuple[jax.Array, ...]:
    x_NxI, kernel_IxO = saved
    return _product(dy_NxO, kernel_IxO.T), x_NxI.T @ _split(dy_NxO)


# The gradient gathers the kernel again. To keep it would be to hold all the weights at once.
dense = jax.custom_vjp(_product)
dense.defvjp(lambda *inputs: (_product(*inputs), inputs), _gradients)

"""`pegasus.backend.ops` on JAX. tensorflow/ops.py describes those that NumPy lacks."""

import builtins
import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from pegasus.backend.jax import jax, jnp, sharding

all, max, mean, min, sum, logsumexp = jnp.all, jnp.max, jnp.mean, jnp.min, jnp.sum, jax.nn.logsumexp
cos, exp, expm1, log, sin = jnp.cos, jnp.exp, jnp.expm1, jnp.log, jnp.sin
isfinite, rsqrt, sqrt, square = jnp.isfinite, jax.lax.rsqrt, jnp.sqrt, jnp.square
clip, maximum, minimum, where = jnp.clip, jnp.maximum, jnp.minimum, jnp.where
either, tanh = where, jnp.tanh
broadcast_to, pad, reshape, sort = jnp.broadcast_to, jnp.pad, jnp.reshape, jnp.sort
concatenate, stack, tile, transpose = jnp.concatenate, jnp.stack, jnp.tile, jnp.transpose
arange, asarray, full, zeros = jnp.arange, jnp.asarray, jnp.full, jnp.zeros
ones_like, zeros_like, shape, size = jnp.ones_like, jnp.zeros_like, jnp.shape, jnp.size
relu, sigmoid, softmax = jax.nn.relu, jax.nn.sigmoid, jax.nn.softmax
log_softmax, argmax, top_k = jax.nn.log_softmax, jnp.argmax, jax.lax.top_k
as_dtype, bitwise_xor, cast, einsum = jnp.dtype, jnp.bitwise_xor, jnp.astype, jnp.einsum
map_structure = jax.tree.map
barrier = jax.lax.optimization_barrier
bias_add, by_rows, custom_gradient = jnp.add, sharding.by_rows, jax.custom_gradient


def replicas() -> int:
    mesh = sharding.mesh_in_use()
    return int(mesh.shape[sharding.REPLICA]) if mesh else 1


def dense(x_NxI: jax.Array, kernel_IxO: jax.Array) -> jax.Array:
    return (sharding.dense if sharding.mesh_in_use() else jnp.matmul)(x_NxI, kernel_IxO)


def gelu(x: jax.Array, approximate: bool = False) -> jax.Array:
    return jax.nn.gelu(x, approximate)


def take(x: jax.Array, indices: jax.Array, axis: int) -> jax.Array:
    return jnp.take(x, indices, axis, mode="clip")  # The default would test every index.


def take_in_rows(x_NxK: jax.Array, indices_NxC: jax.Array) -> jax.Array:
    return jax.vmap(lambda row, indices: take(row, indices, 0))(x_NxK, indices_NxC)


def exclusive_cumsum(x: jax.Array) -> jax.Array:
    return jnp.cumulative_sum(x[..., :-1], axis=-1, include_initial=True)


def global_norm(tensors: Iterable[jax.Array]) -> jax.Array:
    return jnp.sqrt(builtins.sum(jnp.sum(jnp.square(x)) for x in tensors))


def matmul(
    a: jax.Array, b: jax.Array, transpose_a: bool = False, transpose_b: bool = False
) -> jax.Array:
    b = b.mT if transpose_b else b
    # In this form a CPU does not copy `a`, which is the large one.
    return jnp.einsum("...ik,...ij->...kj", b, a).mT if transpose_a else jnp.matmul(a, b)


def embed(table_VxD: jax.Array, ids_N: jax.Array) -> jax.Array:
    return take(table_VxD, ids_N, 0)


def subtract_at(x_NxV: jax.Array, ids_N: jax.Array, values_N: jax.Array) -> jax.Array:
    # XLA fuses this into its neighbours, and would not fuse a scatter.
    is_id_NxV = jnp.arange(x_NxV.shape[1]) == ids_N[:, None]
    return x_NxV - jnp.where(is_id_NxV, values_N[:, None], 0)


def minimum_at(x_NxV: jax.Array, ids_NxK: jax.Array, values_NxK: jax.Array) -> jax.Array:
    return x_NxV.at[jnp.arange(len(x_NxV))[:, None], ids_NxK].min(values_NxK)


def write_slots(cache_RxHxKxd: jax.Array, new_RxHxQxd: jax.Array, group: jax.Array) -> jax.Array:
    first = group * new_RxHxQxd.shape[2]
    return jax.lax.dynamic_update_slice_in_dim(cache_RxHxKxd, new_RxHxQxd, first, axis=2)


def take_slots(x_RxHxWxd: jax.Array, slots_RxS: jax.Array) -> jax.Array:
    return jax.vmap(lambda row, slots: take(row, slots, 1))(x_RxHxWxd, slots_RxS)


def add_to_slots(x_RxHxWxd: jax.Array, slots_RxS: jax.Array, new_RxHxSxd: jax.Array) -> jax.Array:
    add = jax.vmap(lambda row, slots, new: row.at[:, slots].add(new))
    return add(x_RxHxWxd, slots_RxS, new_RxHxSxd)


def uniform(shape: Sequence[int], key: jax.Array, minval: float = 0) -> jax.Array:
    top_bits = _random_bits(tuple(shape), key) >> 8
    return jnp.maximum(top_bits.astype(jnp.float32) * 2.0**-24, minval)


@functools.partial(jax.jit, static_argnums=0)
def _random_bits(shape: tuple[int, ...], key: jax.Array) -> jax.Array:
    key = jax.random.wrap_key_data(key.astype(jnp.uint32), impl="threefry2x32")

    def drawn() -> jax.Array:
        return jax.random.bits(key, shape, jnp.uint32)

    def hashed() -> jax.Array:
        """Hashes each position with two random salts.

        On a CPU, JAX's own generators would take a tenth of a step.
        """
        salts = jax.random.bits(key, (2,), jnp.uint32)

        def mix(number: jax.Array, x: jax.Array) -> jax.Array:  # MurmurHash3's last step.
            x ^= salts[number]
            x = (x ^ x >> 16) * jnp.uint32(0x85EBCA6B)
            x = (x ^ x >> 13) * jnp.uint32(0xC2B2AE35)
            return x ^ x >> 16

        places = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
        return jax.lax.fori_loop(0, 2, mix, places)  # A loop, since a CPU ignores barriers.

    return jax.lax.platform_dependent(cpu=hashed, default=drawn)


def map_rows(function: Callable[[Any], Any], x: Any) -> Any:
    return jax.vmap(function)(x)


def while_loop(
    condition: Callable[..., jax.Array], body: Callable[..., Any], first: Any, at_once: int = 1
) -> Any:
    return jax.lax.while_loop(lambda xs: condition(*xs), lambda xs: body(*xs), first)


def after(earlier: Any, x: jax.Array) -> jax.Array:
    return jax.lax.optimization_barrier((earlier, x))[1]


def subroutine(function: Callable[..., Any], inlined: bool = False) -> Callable[..., Any]:
    jitted: Callable[..., Any] = jax.jit(function, inline=inlined)
    return jitted


def value_and_gradient(function: Callable[[Any], Any], inputs: Any, has_aux: bool = False) -> Any:
    return jax.value_and_grad(function, has_aux=has_aux)(inputs)


def matmul_precision(precision: str) -> contextlib.AbstractContextManager[object]:
    context: contextlib.AbstractContextManager[object] = jax.default_matmul_precision(
        "highest" if precision == "float32" else "default"
    )
    return context


def recomputed(
    block: Callable[..., jax.Array], weights: Mapping[str, jax.Array], *inputs: jax.Array
) -> jax.Array:
    return jax.checkpoint(block)(weights, *inputs)

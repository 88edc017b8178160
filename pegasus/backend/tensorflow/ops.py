"""`pegasus.backend.ops` on TensorFlow. Shapes in names: N rows, V ids, D features."""

import contextlib
import math
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from pegasus import environment
from pegasus.backend.tensorflow import tf

all, max, mean = tf.reduce_all, tf.reduce_max, tf.reduce_mean
min, sum, logsumexp = tf.reduce_min, tf.reduce_sum, tf.reduce_logsumexp
cos, exp, expm1, log, sin = tf.cos, tf.exp, tf.math.expm1, tf.math.log, tf.sin
isfinite, rsqrt, sqrt, square = tf.math.is_finite, tf.math.rsqrt, tf.sqrt, tf.square
clip, maximum, minimum, where = tf.clip_by_value, tf.maximum, tf.minimum, tf.where
broadcast_to, pad, reshape, sort = tf.broadcast_to, tf.pad, tf.reshape, tf.sort
stack, tile, transpose = tf.stack, tf.tile, tf.transpose
arange, asarray, full, zeros = tf.range, tf.convert_to_tensor, tf.fill, tf.zeros
ones_like, zeros_like = tf.ones_like, tf.zeros_like
relu, sigmoid, softmax, log_softmax = tf.nn.relu, tf.sigmoid, tf.nn.softmax, tf.nn.log_softmax
as_dtype, bitwise_xor, cast, einsum = tf.as_dtype, tf.bitwise.bitwise_xor, tf.cast, tf.einsum
top_k, tanh = tf.math.top_k, tf.tanh
bias_add = tf.nn.bias_add
matmul = tf.matmul  # With the keywords transpose_a and transpose_b.


def custom_gradient(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates a function that returns its result, and one from that's gradient to its inputs'."""
    from tensorflow.python.framework.ops import gradient_registry  # noqa: TID251

    decorated = tf.custom_gradient(function)

    def call(*arguments: Any) -> Any:
        results = decorated(*arguments)
        if tf.inside_function() and tf.is_symbolic_tensor(first := tf.nest.flatten(results)[0]):
            # TensorFlow's registry of gradients would keep the whole graph for ever, and each run
            # in a notebook would leave its graphs behind. So the graph holds the gradient instead.
            entry = gradient_registry._registry[first.op.get_attr("_gradient_op_type").decode()]
            graph = first.graph
            while graph.building_function:  # An inner graph may go before it is differentiated.
                graph.add_to_collection("custom_gradients", entry["type"])
                graph = graph.outer_graph
            entry["type"] = weakref.proxy(entry["type"])
        return results

    return call


def gelu(x: tf.Tensor, approximate: bool = False) -> tf.Tensor:
    if not approximate:
        return tf.nn.gelu(x)
    # TensorFlow's own approximation cubes x with tf.pow, which makes it 3 times as slow on a CPU.
    # This is the same function, since (1 + tanh(u)) / 2 is sigmoid(2u).
    slope = 2 * math.sqrt(2 / math.pi)
    return x * tf.sigmoid(x * (slope + 0.044715 * slope * tf.square(x)))


def either(condition: tf.Tensor, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """Does what `where` does with one condition for two tensors of one shape, but copies less."""
    return tf.raw_ops.Select(condition=condition, x=x, y=y)


def shape(x: tf.Tensor) -> tuple[Any, ...]:
    """Returns each size as an int if it is known, and as a tensor otherwise."""
    return tuple(tf.shape(x)[axis] if n is None else n for axis, n in enumerate(x.shape))


def size(x: tf.Tensor) -> Any:
    """Returns the number of elements, as an int if it is known and as a tensor otherwise."""
    known = x.shape.num_elements()
    return tf.size(x) if known is None else known


def concatenate(tensors: Sequence[tf.Tensor], axis: int = 0) -> tf.Tensor:
    return tf.concat(tensors, axis)


def argmax(x: tf.Tensor, axis: int) -> tf.Tensor:
    return tf.argmax(x, axis, tf.int32)


def take(x: tf.Tensor, indices: tf.Tensor, axis: int) -> tf.Tensor:
    return tf.gather(x, indices, axis=axis)


def take_in_rows(x_NxK: tf.Tensor, indices_NxC: tf.Tensor) -> tf.Tensor:
    """Returns x[n, indices[n, c]], with any further axes of x."""
    return tf.gather(x_NxK, indices_NxC, batch_dims=1)


def exclusive_cumsum(x: tf.Tensor) -> tf.Tensor:
    """Returns the sum of the elements before each one, along the last axis."""
    return tf.cumsum(x, axis=-1, exclusive=True)


def global_norm(tensors: Iterable[tf.Tensor]) -> tf.Tensor:
    return tf.linalg.global_norm(list(tensors))


def dense(x_NxI: tf.Tensor, kernel_IxO: tf.Tensor) -> tf.Tensor:
    """The matrix product of a dense layer."""
    if _matmul_is_faster():
        return tf.matmul(x_NxI, kernel_IxO)

    @custom_gradient
    def product(x: tf.Tensor, kernel: tf.Tensor) -> tuple[tf.Tensor, Callable[..., object]]:
        # The automatic one computes the kernel's gradient transposed, and has to copy it.
        def gradient(dy: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            return tf.einsum("no,io->ni", dy, kernel), tf.einsum("ni,no->io", x, dy)

        return tf.einsum("ni,io->no", x, kernel), gradient

    return product(x_NxI, kernel_IxO)


def _matmul_is_faster() -> bool:
    """It is, by 7%, on a recent CPU. With AVX2 or several threads, short inputs make it slower."""
    has_one_thread = tf.config.threading.get_intra_op_parallelism_threads() == 1
    return bool(has_one_thread) and environment.onednn_has_bfloat16()


def embed(table_VxD: tf.Tensor, ids_N: tf.Tensor) -> tf.Tensor:
    """Looks ids up. The gradient is dense, since the table often makes the logits too."""

    @custom_gradient
    def lookup(table: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        def gradient(upstream: tf.Tensor) -> tf.Tensor:
            return tf.math.unsorted_segment_sum(upstream, ids_N, table.shape[0])

        return tf.gather(table, ids_N), gradient

    return lookup(table_VxD)


def subtract_at(x_NxV: tf.Tensor, ids_N: tf.Tensor, values_N: tf.Tensor) -> tf.Tensor:
    """Subtracts values[n] from x[n, ids[n]]."""
    places_Nx2 = tf.stack([tf.range(tf.size(ids_N)), ids_N], axis=1)
    return tf.tensor_scatter_nd_sub(x_NxV, places_Nx2, values_N)


def minimum_at(x_NxV: tf.Tensor, ids_NxK: tf.Tensor, values_NxK: tf.Tensor) -> tf.Tensor:
    """Lowers x[n, ids[n, k]] to values[n, k] where that is less."""
    rows_NxK = tf.broadcast_to(tf.range(tf.shape(ids_NxK)[0])[:, None], tf.shape(ids_NxK))
    return tf.tensor_scatter_nd_min(x_NxV, tf.stack([rows_NxK, ids_NxK], -1), values_NxK)


def write_slots(cache_RxHxKxd: tf.Tensor, new_RxHxQxd: tf.Tensor, group: tf.Tensor) -> tf.Tensor:
    """Fills the Q slots from group * Q on, which must be zeros."""
    rows, heads, width, depth = tf.unstack(tf.shape(new_RxHxQxd))
    groups = tf.range(rows * heads) * (tf.shape(cache_RxHxKxd)[2] // width) + group
    written = _scatter_add(
        tf.reshape(cache_RxHxKxd, [-1, width * depth]),
        groups[:, None],
        tf.reshape(new_RxHxQxd, [-1, width * depth]),
    )
    return tf.reshape(written, tf.shape(cache_RxHxKxd))


def take_slots(x_RxHxWxd: tf.Tensor, slots_RxS: tf.Tensor) -> tf.Tensor:
    """Returns x[r, h, slots[r, s]]."""
    return tf.gather(x_RxHxWxd, slots_RxS, axis=2, batch_dims=1)


def add_to_slots(x_RxHxWxd: tf.Tensor, slots_RxS: tf.Tensor, new_RxHxSxd: tf.Tensor) -> tf.Tensor:
    """Adds new[r, h, s] to x[r, h, slots[r, s]]. A slot may come several times."""
    rows, heads = tf.range(tf.shape(x_RxHxWxd)[0]), tf.range(x_RxHxWxd.shape[1])
    zeros_RxHxS = tf.zeros(tf.shape(new_RxHxSxd)[:3], tf.int32)
    places = rows[:, None, None], heads[:, None], slots_RxS[:, None]
    places_RxHxSx3 = tf.stack([zeros_RxHxS + place for place in places], -1)
    return _scatter_add(x_RxHxWxd, places_RxHxSx3, new_RxHxSxd)


def _scatter_add(x: tf.Tensor, places: tf.Tensor, new: tf.Tensor) -> tf.Tensor:
    # On a CPU the usual op copies all of x. XLA, to which static shapes go too, lacks the other.
    if x.shape.is_fully_defined() or tf.__internal__.get_enclosing_xla_context():
        return tf.tensor_scatter_nd_add(x, places, new)
    return tf.raw_ops.ScatterNdNonAliasingAdd(input=x, indices=places, updates=new)


def uniform(shape: Sequence[Any], key: tf.Tensor, minval: float = 0) -> tf.Tensor:
    """Returns float32 below 1 that depend on `key` alone, an int32 [2]. Engines draw others."""
    return tf.random.stateless_uniform(shape, key, minval=minval)


def map_rows(function: Callable[[tf.Tensor], tf.Tensor], x: tf.Tensor) -> tf.Tensor:
    """Stacks the float32 results of each x[n]."""
    return tf.map_fn(function, x, fn_output_signature=tf.float32)


def while_loop(
    condition: Callable[..., tf.Tensor], body: Callable[..., Any], first: Any, at_once: int = 1
) -> Any:
    """Loops over the tuple `first`, whose members both functions take.

    Up to `at_once` iterations may run at the same time.
    """
    first = tf.nest.map_structure(tf.convert_to_tensor, first)

    def in_shape(*values: Any) -> Any:
        return tf.nest.map_structure(lambda x, y: tf.ensure_shape(x, y.shape), body(*values), first)

    return tf.while_loop(condition, in_shape, first, parallel_iterations=at_once)


def after(earlier: Any, x: tf.Tensor) -> tf.Tensor:
    """Returns `x`, on which no work starts until the tensors in `earlier` have been computed."""
    with tf.control_dependencies(tf.nest.flatten(earlier)):
        return tf.identity(x)


def barrier(tensors: Any) -> Any:
    """Returns a nest of tensors that the compiler must store as they are. Only JAX heeds it."""
    return tensors


def subroutine(function: Callable[..., Any], inlined: bool = False) -> Callable[..., Any]:
    """Returns a function that is traced once for all its calls with arguments of the same shapes.

    Whatever needs a gradient must be among the arguments. An `inlined` one is slower to load, but
    its ops can overlap with the caller's.
    """
    if tf.executing_eagerly():
        return function
    from tensorflow.python.eager import record  # noqa: TID251

    traced: dict[str, Callable[..., Any]] = {}

    def call(*arguments: Any) -> Any:
        specs = tf.nest.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype), arguments)
        # Otherwise a call would also compute the gradients of masks and of frozen weights.
        varies = tf.nest.map_structure(lambda x: record.should_record_backprop([x]), arguments)

        def body(*inputs: Any) -> Any:
            fixed = tf.nest.map_structure(
                lambda x, v: x if v else tf.stop_gradient(x), inputs, varies
            )
            return function(*fixed)

        if (key := repr((specs, varies))) not in traced:
            general = tf.function(
                body, autograph=False, experimental_attributes={"_noinline": not inlined}
            )
            traced[key] = general.get_concrete_function(*specs)
        return traced[key](*arguments)

    return call


def value_and_gradient(function: Callable[[Any], Any], inputs: Any, has_aux: bool = False) -> Any:
    """Differentiates by `inputs`, which is any nest of tensors. The gradient is nested alike.

    With `has_aux` the function returns a pair, of which the first is differentiated.
    """
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        value = function(inputs)
    # A user's model may leave a weight unused, or look rows of one up.
    gradient = tape.gradient(value[0] if has_aux else value, inputs, unconnected_gradients="zero")
    return value, tf.nest.map_structure(tf.convert_to_tensor, gradient)


def matmul_precision(precision: str) -> contextlib.AbstractContextManager[object]:
    """Surrounds the tracing of products. Only for "float32" do they keep all of float32's bits.

    Otherwise a GPU rounds their factors to TensorFloat-32, and a TPU to bfloat16. TensorFlow has
    one switch for the process, and reads it as late as the first call. So it is never turned back.
    """
    if precision == "float32":
        tf.config.experimental.enable_tensor_float_32_execution(False)
    return contextlib.nullcontext()


def recomputed(
    block: Callable[..., tf.Tensor], weights: Mapping[str, tf.Tensor], *inputs: tf.Tensor
) -> tf.Tensor:
    """Returns `block(weights, *inputs)`, whose activations are computed again for the gradient.

    Whatever needs a gradient must be among the arguments.
    """

    @tf.recompute_grad
    def flat(*tensors: tf.Tensor) -> tf.Tensor:
        return block(dict(zip(weights, tensors, strict=False)), *tensors[len(weights) :])

    return flat(*weights.values(), *inputs)


map_structure = tf.nest.map_structure


def by_rows(x_NxD: tf.Tensor, model_axis: bool = False) -> tf.Tensor:
    """In a sharded program, splits the rows over the replicas. Only JAX has such programs.

    With `model_axis`, the columns are split over the model shards too.
    """
    return x_NxD


def replicas() -> int:
    """Counts the replicas that share the rows of the program that is being traced."""
    return 1

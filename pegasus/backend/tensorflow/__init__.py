"""The TensorFlow engine. Other modules take `tf` from here, where it is set up and quiet."""

import contextlib
import functools
from collections.abc import Iterator

from pegasus import quiet_tensorflow
from pegasus.errors import UserError
from pegasus.quiet_tensorflow import quietly

__all__ = ["UserError", "cpu_kernels", "quietly", "start_xla", "tf", "without_grappler"]


quiet_tensorflow.load("This engine")
import tensorflow as tf  # noqa: E402, TID251


@functools.cache
def start_xla() -> bool:
    """Returns whether this build has XLA off a TPU, and gets its announcements over with."""
    with quietly():
        try:
            tf.function(tf.square, jit_compile=True, autograph=False)(tf.constant(1.0))
        except tf.errors.NotFoundError:
            return False
    return True


@contextlib.contextmanager
def without_grappler() -> Iterator[None]:
    """Turns TensorFlow's graph optimizer off for the calls that this thread makes or traces.

    Its memory pass sums gradients in temporary variables whose names collide between the iterations
    of nested loops (AlreadyExistsError). Its other passes only slow the start.
    """
    # The public option is the whole process's, so one thread would undo what another has set.
    from tensorflow.python.eager import context  # noqa: TID251

    own = context.context()
    before = own.function_call_options
    config = tf.compat.v1.ConfigProto.FromString(before.config_proto_serialized)
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    own.function_call_options = context.FunctionCallOptions(before.executor_type, config)
    try:
        yield
    finally:
        own.function_call_options = before


def cpu_kernels() -> str:
    """Names the library that does a CPU's arithmetic when XLA is off."""
    from tensorflow.python.util import _pywrap_util_port  # noqa: TID251

    return "oneDNN" if _pywrap_util_port.IsMklEnabled() else "Eigen"

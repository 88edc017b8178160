"""The TensorFlow engine. Other modules take `tf` from here, where it is set up and quiet."""

import contextlib
import functools
import os
import sys
import tempfile
from collections.abc import Iterator

from pegasus import environment

__all__ = ["cpu_kernels", "quietly", "start_xla", "tf", "without_grappler"]


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Holds standard error back, and shows it only after a failure."""
    if os.environ["TF_CPP_MIN_LOG_LEVEL"] == "0":
        yield
        return
    # Start-up messages come from C++ before its log level is read, so only the descriptor helps.
    sys.stderr.flush()
    with tempfile.TemporaryFile() as held:
        stderr = os.dup(2)
        os.dup2(held.fileno(), 2)
        try:
            yield
        except BaseException:
            held.seek(0)
            os.write(stderr, held.read())
            raise
        finally:
            sys.stderr.flush()
            os.dup2(stderr, 2)
            os.close(stderr)


@contextlib.contextmanager
def _jax_hidden() -> Iterator[None]:
    """TensorFlow Lite's converter would import JAX, which adds a second to every start."""
    is_hidden = sys.modules.setdefault("jax", None) is None  # type: ignore[arg-type]
    try:
        yield
    finally:
        if is_hidden:
            del sys.modules["jax"]


environment.set_defaults()
with quietly(), _jax_hidden():
    import tensorflow as tf  # noqa: TID251

    tf.config.list_physical_devices()  # The first look for GPUs is noisy too.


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
    # Its memory pass sums gradients in temporary variables whose names collide between the
    # iterations of nested loops (AlreadyExistsError). Its other passes only slow the start.
    option = "disable_meta_optimizer"
    before = tf.config.optimizer.get_experimental_options().get(option, False)
    tf.config.optimizer.set_experimental_options({option: True})
    try:
        yield
    finally:
        tf.config.optimizer.set_experimental_options({option: before})


def cpu_kernels() -> str:
    """Names the library that does a CPU's arithmetic when XLA is off."""
    from tensorflow.python.util import _pywrap_util_port  # noqa: TID251

    return "oneDNN" if _pywrap_util_port.IsMklEnabled() else "Eigen"

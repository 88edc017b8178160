"""Imports TensorFlow tuned and quiet. Every other module takes `tf` from here."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator

__all__ = ["cpu_kernels", "has_gpu", "start_xla", "tf", "without_grappler"]


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Holds standard error back, and shows it only after a failure."""
    if os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") == "0":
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


# TensorFlow leaves oneDNN off on some CPUs where it is much faster.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")

with _quietly():
    import tensorflow as tf  # noqa: TID251

    _gpus = tf.config.list_physical_devices("GPU")


def has_gpu() -> bool:
    return bool(_gpus)


def start_xla() -> None:
    """Gets the announcements that TensorFlow 2.19 makes at XLA's first use over with."""
    with _quietly():
        tf.function(tf.square, jit_compile=True, autograph=False)(tf.constant(1.0))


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

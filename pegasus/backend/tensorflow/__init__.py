"""The TensorFlow engine. Other modules take `tf` from here, where it is set up and quiet."""

import contextlib
import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import IO

from pegasus import environment, terminal
from pegasus.errors import UserError

__all__ = ["cpu_kernels", "quietly", "start_xla", "tf", "without_grappler"]


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Holds standard error back, and shows it only after a failure."""
    if os.environ["TF_CPP_MIN_LOG_LEVEL"] == "0":
        yield
        return
    # Start-up messages come from C++ before its log level is read, so only the descriptor helps.
    sys.stderr.flush()
    with tempfile.NamedTemporaryFile(delete=False) as held, _shown_unless_released(held) as release:
        stderr = os.dup(2)
        os.dup2(held.fileno(), 2)
        try:
            yield
            release()
        except UserError:  # It says all that is needed.
            release()
            raise
        finally:
            sys.stderr.flush()
            os.dup2(stderr, 2)
            os.close(stderr)


@contextlib.contextmanager
def _shown_unless_released(held: IO[bytes]) -> Iterator[Callable[[], object]]:
    """Has another process show the file, since an abort would leave this one no chance to."""
    with (
        open(held.name, "rb") as reader,
        subprocess.Popen(
            ["/bin/sh", "-c", "read -r _ || cat <&1 >&2"],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=reader,
            start_new_session=True,  # So that Ctrl-C does not end it.
        ) as shell,
    ):
        os.unlink(held.name)
        yield lambda: shell.communicate(b"\n")


@contextlib.contextmanager
def _hidden(*modules: str) -> Iterator[None]:
    """Makes an import of these modules fail while the block runs, unless it has been done."""
    hidden = [name for name in modules if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]


environment.set_defaults()
# TensorFlow does without JAX and Keras, which would add seconds. `tf.keras` loads when it is used.
with (
    terminal.busy("starting TensorFlow"),
    quietly(),
    environment.importing("TensorFlow"),
    _hidden("jax", "keras.src.optimizers"),
):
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

"""Imports TensorFlow tuned and quiet, before another library imports it otherwise."""

import contextlib
import functools
import importlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import IO

from pegasus import environment, terminal
from pegasus.errors import UserError


def load(purpose: str) -> None:
    if not environment.has_tensorflow():
        raise UserError(
            f"{purpose} needs TensorFlow, which is not installed. Run `pip install tensorflow`."
        )
    _import()


@functools.cache
def _import() -> None:
    environment.set_defaults()
    # TensorFlow does without JAX and Keras, which would add seconds. `tf.keras` loads on use.
    with (
        terminal.busy("starting TensorFlow"),
        quietly(),
        environment.importing("TensorFlow"),
        _hidden("jax", "keras.src.optimizers"),
    ):
        # The first look for GPUs is noisy too.
        importlib.import_module("tensorflow").config.list_physical_devices()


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

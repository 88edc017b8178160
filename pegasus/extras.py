"""Checks for the libraries that only some features need, the two engines among them."""

import importlib
import importlib.util
from typing import Any

from pegasus.errors import UserError


def is_installed(module: str) -> bool:
    """Looks for a module without importing it."""
    try:
        return importlib.util.find_spec(module) is not None
    except ImportError:
        return False


def require(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f"{purpose} needs {module.partition('.')[0]} ({error}). Install the extra, in a "
            f"clone of pegasus-trainer: pip install '.[{extra}]'"
        ) from None


def has_jax() -> bool:
    return all(map(is_installed, ("jax", "orbax")))


def require_jax(purpose: str) -> None:
    if not has_jax():
        raise UserError(
            f"{purpose} needs JAX and Orbax, which are not both installed. In a clone of "
            "pegasus-trainer, run `pip install '.[jax]'`, or '.[jax-cuda]' for a GPU or "
            "'.[jax-tpu]' for a TPU."
        )


def has_tensorflow() -> bool:
    return is_installed("tensorflow")


def require_tensorflow(purpose: str) -> None:
    """Imports TensorFlow tuned and quiet, before another library imports it otherwise."""
    if not has_tensorflow():
        raise UserError(
            f"{purpose} needs TensorFlow, which is not installed. Run `pip install tensorflow`."
        )
    importlib.import_module("pegasus.backend.tensorflow")

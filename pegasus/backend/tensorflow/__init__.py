"""The TensorFlow engine. Its modules take `tf` from `library`."""

import importlib

from pegasus import extras
from pegasus.errors import UserError


def is_installed() -> bool:
    return extras.is_installed("tensorflow")


def require(purpose: str) -> None:
    """Imports TensorFlow tuned and quiet, before another library imports it otherwise."""
    if not is_installed():
        raise UserError(
            f"{purpose} needs TensorFlow, which is not installed. Run `pip install tensorflow`."
        )
    importlib.import_module("pegasus.backend.tensorflow.library")

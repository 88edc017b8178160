"""The two engines, TensorFlow and JAX. Importing this package imports neither."""

from typing import Any


def __getattr__(name: str) -> Any:
    """Provides `tf`, for code that is written for TensorFlow alone."""
    if name == "tf":
        from pegasus.backend.tensorflow import tf

        return tf
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

"""Train, evaluate and use abstractive summarizers. docs/api.md lists the public names."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pegasus.api.functions import compare, load, score, train

__version__ = "0.2.0"
__all__ = ["compare", "load", "score", "train"]


def __getattr__(name: str) -> Any:
    """Imports late, because input workers and `--help` import this package and need none of it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("pegasus.api.functions"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

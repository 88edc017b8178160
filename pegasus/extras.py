"""Libraries that only some features need."""

import importlib
import importlib.util
from typing import Any

from pegasus.errors import UserError


def is_installed(module: str) -> bool:
    """Does not import it."""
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

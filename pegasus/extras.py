"""Libraries that only some features need."""

import importlib
from typing import Any

from pegasus.errors import UserError


def require(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f"{purpose} needs {module.partition('.')[0]} ({error}). Install the extra, in a "
            f"clone of pegasus-trainer: pip install '.[{extra}]'"
        ) from None

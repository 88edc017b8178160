"""The values of a row, as the formats that know only texts and numbers hold them."""

import json
import math
from collections.abc import Callable, Mapping
from typing import Any

Row = Mapping[str, Any]
Write = Callable[[Row], object]


def plain(value: Any, default: Callable[[Any], Any] = str) -> Any:
    """Returns what JSON can hold. NaN becomes a missing value, and `default` converts the rest."""
    if isinstance(value, Mapping):
        return {str(name): plain(inner, default) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return [plain(inner, default) for inner in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, str | int) else default(value)


def json_line(row: Row) -> str:
    return json.dumps(plain(row))


def cell(value: Any) -> str | float | None:
    value = plain(value)
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value

"""The values of a row, as the formats that know only texts and numbers hold them."""

import json
import math
from collections.abc import Callable, Mapping
from typing import Any

Row = Mapping[str, Any]
Write = Callable[[Row], object]


def plain(value: Any) -> Any:
    """Returns what JSON can hold. It has no NaN, which stands for a missing value, and no dates."""
    if isinstance(value, Mapping):
        return {name: plain(inner) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, str | int) else str(value)


def json_line(row: Row) -> str:
    return json.dumps(plain(row))


def cell(value: Any) -> str | float | None:
    value = plain(value)
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value

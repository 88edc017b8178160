"""How params and options are declared, and how a value is checked against its declaration.

A param says what is trained, and is saved with the run. An option says how one start of the program
is carried out, and is both a flag and a keyword of `create_estimator`.
"""

import dataclasses
import math
import numbers
import operator
import os
from collections.abc import Sequence
from typing import Any, Literal, cast

from pegasus.errors import UserError, require_at_least

Value = bool | int | float | str
# Who reads a param. A `shared` one must be the same for both, and an `either` one need not be.
# Those of the `architecture` are shared too, and are what a set of weights was made for.
Use = Literal["training", "evaluation", "shared", "either", "architecture"]

_BOUNDS = {
    "at least": operator.ge,
    "above": operator.gt,
    "at most": operator.le,
    "below": operator.lt,
}
_TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_ACCEPTED: dict[type, tuple[type, ...]] = {
    bool: (bool,),
    int: (numbers.Integral,),
    float: (numbers.Real,),
    str: (str,),
}


def param(
    use: Use,
    default: Value,
    meaning: str,
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    below: float | None = None,
    limit: int | None = None,
    choices: tuple[str, ...] = (),
    free: bool = False,
    of: tuple[str, ...] = (),
) -> Any:
    """Declares a param of the same type as `default`.

    The bounds say which values have a meaning. `limit` is a size far above real use, which stops a
    slip of the finger early; by default it is a million. A resume may change a `free` one.
    `of` names the built-in models that read it, if not all do.
    """
    limits = {"at least": at_least, "above": above, "at most": at_most, "below": below}
    is_unbounded = type(default) in (int, float) and at_most is None and below is None
    metadata = {
        "use": use,
        "limit": limit or (10**6 if is_unbounded else None),
        "meaning": meaning,
        "bounds": {name: limit for name, limit in limits.items() if limit is not None},
        "choices": choices,
        "free": free or use == "evaluation",
        "of": of,
    }
    return dataclasses.field(default=default, metadata=metadata)


def derived(name: str, default: Any, **metadata: Any) -> dataclasses.Field[Any]:
    """Declares a param that is not an attribute of the class."""
    plain = param("shared", "", "").metadata
    field: dataclasses.Field[Any] = dataclasses.field(default=default, metadata=plain | metadata)
    field.name = name
    return field


def wrong_type(field: dataclasses.Field[Any], value: object) -> UserError:
    return UserError(f"{field.name} must be {_TYPE_NAMES[type(field.default)]}, not {value!r}.")


def checked(field: dataclasses.Field[Any], value: Any, is_saved: bool = False) -> Value:
    """A value that a run has saved need not be within the limit, so that every run opens."""
    kind: type = type(field.default)
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if not isinstance(value, _ACCEPTED[kind]) or (isinstance(value, bool) and kind is not bool):
        raise wrong_type(field, value)
    limit = None if is_saved else field.metadata["limit"]
    if limit and limit < abs(cast(float, value)) < math.inf:
        raise UserError(f"{field.name}={value} is beyond its limit of {limit:,}. Check the value.")
    typed: Value = kind(value)
    if isinstance(typed, float) and not math.isfinite(typed):
        raise wrong_type(field, typed)
    bounds, choices = field.metadata["bounds"], field.metadata["choices"]
    if not all(_BOUNDS[name](typed, limit) for name, limit in bounds.items()):
        wanted = " and ".join(f"{name} {limit}" for name, limit in bounds.items())
        raise UserError(f"{field.name} must be {wanted}, not {typed}.")
    if choices and typed not in (*choices, field.default):
        raise UserError(f"{field.name} must be {' or '.join(choices)}, not {typed!r}.")
    return typed


def option(
    default: object, help: str, *, at_least: float | None = None, choices: tuple[str, ...] = ()
) -> Any:
    """Declares a field of `Options`. Its flag and its line in the manual are made from this."""
    metadata = {"help": help, "at_least": at_least, "choices": choices}
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(frozen=True)
class Options:
    """A group of options, which are checked when it is made."""

    @classmethod
    def declared(cls) -> list[dataclasses.Field[Any]]:
        return [field for field in dataclasses.fields(cls) if field.metadata]

    def __post_init__(self) -> None:
        for field in self.declared():
            name, value, choices = field.name, getattr(self, field.name), field.metadata["choices"]
            # From Python, a text may come as a path or None, and a list as its only entry.
            if field.default == "":
                value = os.fspath(value or "")
            elif field.type == Sequence[str]:
                value = [value] if isinstance(value, str) else list(value)
            object.__setattr__(self, name, value)
            if (least := field.metadata["at_least"]) is not None:
                require_at_least(self, **{name: least})
            if choices and value not in (*choices, field.default):
                raise UserError(f"--{name} must be one of {', '.join(choices)}, not {value!r}.")

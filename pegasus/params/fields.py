"""How params and options are declared, and how a value is checked against its declaration.

A param says what is trained, and is saved with the run. An option says how one start of the program
is carried out, and is both a flag and a keyword of `create_estimator`.
"""

import dataclasses
import math
import numbers
import operator
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self, cast

from pegasus.errors import UserError, require_at_least

Value = bool | int | float | str
# Who reads a param. Training and evaluation must agree on a `shared` one, and on the
# `architecture`, which is what a set of weights was made for.
Use = Literal["training", "evaluation", "shared", "eval_may_override", "architecture"]
NO_LIMIT = 10**18  # The limit of a count that costs nothing, and that may stand for "no end".

_BOUNDS = {
    "at least": operator.ge,
    "above": operator.gt,
    "at most": operator.le,
    "below": operator.lt,
}
_TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_ACCEPTED: dict[type, type] = {int: numbers.Integral, float: numbers.Real}
_BOOLEANS = {"true": True, "True": True, "false": False, "False": False}


@dataclasses.dataclass(frozen=True)
class Param:
    """The declaration of a param, which has the type of its default."""

    default: Value
    meaning: str
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None
    limit: int = 10**6  # A size far above real use, which stops a slip of the finger early.
    choices: tuple[str, ...] = ()
    mutable_on_resume: bool = False  # Those of evaluation always are.
    name: str = ""
    use: Use = "training"

    @property
    def bounds(self) -> dict[str, float]:
        given = {words: getattr(self, words.replace(" ", "_")) for words in _BOUNDS}
        return {words: bound for words, bound in given.items() if bound is not None}

    def parsed(self, text: str) -> Value:
        kind = type(self.default)
        try:
            if kind is bool:
                return _BOOLEANS[text.strip()] if text.strip() in _BOOLEANS else bool(int(text))
            value = kind(text)
        except ValueError:
            raise self._wrong_type(text) from None
        return self.checked(value)

    def checked(self, value: Any, is_saved: bool = False) -> Value:
        """A value that a run has saved need not be within the limit, so that every run opens."""
        kind: Any = type(self.default)
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        is_stray_bool = isinstance(value, bool) and kind is not bool
        if is_stray_bool or not isinstance(value, _ACCEPTED.get(kind, kind)):
            raise self._wrong_type(value)
        if kind in _ACCEPTED and not abs(value) < math.inf:
            raise self._wrong_type(value)
        is_unbounded = kind in _ACCEPTED and self.at_most is None and self.below is None
        if is_unbounded and abs(value) > self.limit and not is_saved:
            raise UserError(f"{self.name}={value} is beyond its limit of {self.limit:,}. Check it.")
        if not all(_BOUNDS[words](value, bound) for words, bound in self.bounds.items()):
            wanted = " and ".join(f"{words} {bound}" for words, bound in self.bounds.items())
            raise UserError(f"{self.name} must be {wanted}, not {value}.")
        if self.choices and value not in (*self.choices, self.default):
            raise UserError(f"{self.name} must be {' or '.join(self.choices)}, not {value!r}.")
        return cast(Value, kind(value))

    def _wrong_type(self, value: object) -> UserError:
        return UserError(f"{self.name} must be {_TYPE_NAMES[type(self.default)]}, not {value!r}.")


def param(default: Value, meaning: str, **rules: Any) -> Any:
    """Declares a field of a dataclass as a param. The `rules` are the fields of `Param`."""
    return dataclasses.field(default=default, metadata={"param": Param(default, meaning, **rules)})


def param_of(owner: Any, name: str) -> Any:
    """Declares a field as the param that another dataclass has under that name."""
    field = next(field for field in dataclasses.fields(owner) if field.name == name)
    return dataclasses.field(default=field.default, metadata=field.metadata)


def declared(owner: Any, use: Use) -> dict[str, Param]:
    """Returns the params among the fields of a dataclass."""
    return {
        field.name: dataclasses.replace(field.metadata["param"], name=field.name, use=use)
        for field in dataclasses.fields(owner)
        if "param" in field.metadata
    }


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

    @classmethod
    def among(cls, keywords: Mapping[str, Any]) -> Self:
        """Takes the keywords that are this group's."""
        return cls(**{f.name: keywords[f.name] for f in cls.declared() if f.name in keywords})

    def changed(self) -> list[str]:
        return [f.name for f in self.declared() if getattr(self, f.name) != f.default]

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

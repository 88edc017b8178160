"""Reads `name=value,name=value` and applies it to a preset."""

import copy
import dataclasses
import numbers
import os
import re
from collections.abc import Container, Mapping
from typing import Any, TypeVar

from pegasus.errors import UserError
from pegasus.params.extensions import EVALUATION_PREFIX
from pegasus.params.fields import Value, wrong_type
from pegasus.params.schema import ALTERNATIVES, OLD_PRECISIONS, Params

AnyParams = TypeVar("AnyParams", bound=Params)

_CLAUSE = re.compile(
    r"""
    \s* (?P<name> [A-Za-z][\w.]* ) \s* = \s*
    (?: (?P<quote> ["'] ) (?P<quoted> (?: (?!(?P=quote)) . | (?P=quote){2} )* ) (?P=quote) \s*
      | (?P<plain> (?![\s"']) [^,\[]* )
    )
    (?: , \s* | \Z )
    """,
    re.VERBOSE | re.DOTALL,
)
_BOOLEANS = {"true": True, "True": True, "false": False, "False": False}
_OUTPUT_LEN = "max_output_len"
_OUTPUT_LENGTHS = ("max_target_len", "max_decode_len")


def parse(overrides: str) -> dict[str, str]:
    """Splits the clauses. Inside quotes, a doubled quote stands for one."""
    values: dict[str, str] = {}
    position = 0
    while overrides[position:].strip():
        clause = _CLAUSE.match(overrides, position)
        if not clause:
            raise UserError(
                f"Cannot read the param overrides from {overrides[position:]!r} on. Write "
                'name=value,name=value and quote a value that holds , or [: name="a,b[12]".'
            )
        name, quote = clause["name"], clause["quote"]
        if name in values:
            raise UserError(f"The param overrides set {name} twice. Keep one.")
        values[name] = clause["quoted"].replace(2 * quote, quote) if quote else clause["plain"]
        position = clause.end()
    return values


def changed(params: Params, changes: Mapping[str, Value]) -> Params:
    return apply(copy.copy(params), join(changes))


def join(values: Mapping[str, Value]) -> str:
    """Undoes `parse`."""
    return ",".join(f"{name}={spell(value)}" for name, value in values.items())


def as_text(overrides: object) -> str:
    """Takes overrides as Python callers give them: as text, as a dict, or None."""
    if isinstance(overrides, str | None):
        return overrides or ""
    if not isinstance(overrides, Mapping):
        raise UserError(f"The param overrides must be text or a dict, not {overrides!r:.40}.")
    texts: dict[str, Any] = {}
    for name, value in overrides.items():
        if not isinstance(value, str | numbers.Real | os.PathLike):
            raise UserError(f"{name} must be text, a number, or true or false, not {value!r:.40}.")
        texts[name] = os.fspath(value) if isinstance(value, os.PathLike) else value
    return join(texts)


def apply(params: AnyParams, overrides: str | None) -> AnyParams:
    """Changes and returns `params`."""
    changes = values(params, overrides)
    for name in changes:
        vars(params).pop(EVALUATION_PREFIX + name, None)  # A plain name is meant for both uses.
    # train_pattern is set first, since it may clear dev_pattern and test_pattern.
    for name in sorted(changes, key=lambda name: name != "train_pattern"):
        setattr(params, name, changes[name])
    return params


def values(
    params: Params, overrides: str | None, only: Container[str] | None = None
) -> dict[str, Value]:
    """Returns what the overrides would set."""
    texts = {name: t for name, t in parse(overrides or "").items() if only is None or name in only}
    # Summaries are as long as the targets unless max_decode_len says otherwise.
    output_len = texts.pop(_OUTPUT_LEN, texts.get("max_target_len"))
    if output_len is not None:
        texts = dict.fromkeys(_OUTPUT_LENGTHS, output_len) | texts
    found = {name: convert(params.field(name, [_OUTPUT_LEN]), text) for name, text in texts.items()}
    for name, other in (*ALTERNATIVES.items(), *(("precision", old) for old in OLD_PRECISIONS)):
        if found.get(name) and found.get(other):
            raise UserError(f"The overrides set both {name} and {other}. Keep one.")
    return found


def meant_by(name: str) -> tuple[str, ...]:
    return _OUTPUT_LENGTHS if name == _OUTPUT_LEN else (name,)


def not_replaced(texts: Mapping[str, str], later: Mapping[str, str]) -> dict[str, str]:
    """Returns `texts` without the params that the `later` overrides set or turn off."""
    names = {name for key in later for name in meant_by(key)}
    names |= {ALTERNATIVES[name] for name in names & ALTERNATIVES.keys()}
    names |= {*OLD_PRECISIONS} if "precision" in names else set()
    if any(convert(Params.field(old), later[old]) for old in OLD_PRECISIONS if old in later):
        names.add("precision")
    names |= {_OUTPUT_LEN} if "max_target_len" in names else set()
    names |= {EVALUATION_PREFIX + name for name in names}
    return {name: text for name, text in texts.items() if name not in names}


def spell(value: Value) -> str:
    """Writes a value so that `apply` reads it back."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str) and re.search(r"""[,\[\s"']|^$""", value):
        return '"' + value.replace('"', '""') + '"'
    return str(value)


def convert(field: dataclasses.Field[Any], text: str) -> Value:
    kind: type = type(field.default)
    try:
        if kind is bool:
            return _BOOLEANS[text.strip()] if text.strip() in _BOOLEANS else bool(int(text))
        value: Value = kind(text)
    except ValueError:
        raise wrong_type(field, text) from None
    return value

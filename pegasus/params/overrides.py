"""Reads and writes `name=value,name=value`."""

import numbers
import os
import re
from collections.abc import Mapping

from pegasus.errors import UserError
from pegasus.params.fields import Value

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


def parse(overrides: object) -> dict[str, str]:
    """Takes text, a dict or None. Inside quotes, a doubled quote stands for one."""
    if isinstance(overrides, Mapping):
        for name, value in overrides.items():
            if not isinstance(value, str | numbers.Real | os.PathLike):
                raise UserError(f"{name} must be text, a number, true or false, not {value!r:.40}.")
        return {name: str(value) for name, value in overrides.items()}
    if not isinstance(overrides, str | None):
        raise UserError(f"The param overrides must be text or a dict, not {overrides!r:.40}.")
    values, rest = dict[str, str](), overrides or ""
    while rest.strip():
        if not (clause := _CLAUSE.match(rest)):
            raise UserError(
                f"Cannot read the param overrides from {rest!r} on. Write name=value,name=value "
                'and quote a value that holds , or [: name="a,b[12]".'
            )
        name, quote, rest = clause["name"], clause["quote"], rest[clause.end() :]
        if name in values:
            raise UserError(f"The param overrides set {name} twice. Keep one.")
        values[name] = clause["quoted"].replace(2 * quote, quote) if quote else clause["plain"]
    return values


def join(values: Mapping[str, Value]) -> str:
    """Undoes `parse`."""
    return ",".join(f"{name}={spell(value)}" for name, value in values.items())


def spell(value: Value) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str) and re.search(r"""[,\[\s"']|^$""", value):
        return '"' + value.replace('"', '""') + '"'
    return str(value)

"""Expands --flagfile, which absl would decode by the locale and without a byte-order mark."""

import os
from collections.abc import Iterable, Iterator, Sequence

from pegasus import files, text_files
from pegasus.errors import UserError


def expanded(arguments: Iterable[str], within: Sequence[str] = ()) -> Iterator[str]:
    """Yields the arguments, with each flag file's in its place. They came from those `within`."""
    rest = iter(arguments)
    for argument in rest:
        flag, equals, location = argument.partition("=")
        if flag not in ("--flagfile", "-flagfile"):
            yield argument
        elif not (equals or (location := next(rest, ""))):
            raise UserError("--flagfile names no file. Write --flagfile=FILE.")
        elif location := os.path.expanduser(location):
            if os.path.realpath(location) in within:
                raise UserError(f"{location} includes itself. Remove that --flagfile from it.")
            yield from expanded(_lines(location), [*within, os.path.realpath(location)])


def _lines(location: str) -> list[str]:
    with files.reported(f"read --flagfile={location}", "Name a file with one flag a line."):
        data = files.Path(location).read_bytes()
    lines = text_files.decode(data, location, fix=text_files.SAVE_AS_UTF8).split("\n")
    return [line for line in map(str.strip, lines) if line and not line.startswith(("#", "//"))]

"""A file that is one JSON document: an array of rows, or an object that holds the rows.

It is read a row at a time, so it may be of any size.
"""

import contextlib
import itertools
import json
import re
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

from pegasus import text_files
from pegasus.data.formats import (
    MOST_RECORD_BYTES,
    OTHER_SHAPES,
    BadFile,
    BadRecord,
    Row,
    jsonl,
    several_tables,
    too_large,
)
from pegasus.data.formats.fields import Choose, NoSuchFields
from pegasus.data.formats.selection import Selection, columns_of

_SPACE = re.compile(r"[\s\ufeff]*")
_ENDS_EARLY = "the file ends in the middle of the JSON. Copy or write it again."
# An error this near the end of what has been read may be that of a word cut in two.
_LONGEST_WORD = 12
_OUTLINED_MEMBERS = 200

# Values, each with its line. A BadRecord stands in the place of one that cannot be read.
Values = Iterator[tuple[int, Any]]


def rows(name: str, text: IO[str], encoding: str, choose: Choose, key: str = "") -> Iterator[Row]:
    """`key` is that of the rows, if the user has named it."""
    cursor = _Cursor(text, encoding)

    def values() -> Values:
        try:
            outline = cursor.outline(depth=2) if cursor.peek() == "{" else None
            outline = None if cursor.peek() else outline  # Several objects are as many rows.
        except BadRecord as error:
            yield cursor.line, BadFile(str(error))
            return
        read = _find_rows(name, outline, choose, key)
        cursor.rewind()
        try:
            yield from read(cursor)
        except BadRecord as error:
            yield cursor.line, error

    found, ahead = itertools.tee(values())
    selection = jsonl.first_choice((value for _, value in ahead), choose) or Selection()
    del ahead  # Otherwise `tee` would hold every value for it.
    for line, value in found:
        yield Row.of("line", line, jsonl.record_of, value, selection)


class _Table(NamedTuple):
    """One way to find rows in an object."""

    key: str
    first_rows: list[Any]
    read: Callable[["_Cursor"], Values]


def _find_rows(
    name: str, outline: dict[str, Any] | None, choose: Choose, key: str
) -> Callable[["_Cursor"], Values]:
    """Returns the function that reads the rows. `outline` is None unless there is one object."""
    tables = list(_tables(outline or {}, choose))
    if key:
        if named := [table for table in tables if table.key == key]:
            return named[0].read
        keys = ", ".join(table.key for table in tables if table.key) or "none"
        raise BadFile(f'no key "{key}" holds rows (found: {keys}). Correct what follows the @.')
    if outline is None:
        return _top_level
    if _is_one_row(outline, tables, choose):
        if _holds_columns(outline):
            raise BadFile(
                "one object holds all the data, as lists that could be columns or sentences. Write "
                f'an object for each example, as pandas does with orient="records". {OTHER_SHAPES}'
            )
        return _top_level
    fitting = [table for table in tables if _fits(table.first_rows, choose)]
    if len(keyed := [table.key for table in fitting if table.key]) > 1:
        raise several_tables(name, "keys", keyed)
    has_text = any(isinstance(value, str) and " " in value for value in outline.values())
    # If none fits, the likeliest is read, so that the error lists the columns that the user knows.
    likeliest = fitting or ([] if has_text else tables)
    return likeliest[0].read if likeliest else _top_level


def _tables(outline: dict[str, Any], choose: Choose) -> Iterator[_Table]:
    """Yields the likeliest first."""
    for key, value in outline.items():
        members = list(value.values()) if isinstance(value, dict) else value
        if isinstance(members, list) and _holds_only(dict, members):
            yield _Table(key, members, _under(key))
    names, data = outline.get("columns"), outline.get("data")
    if isinstance(names, list) and isinstance(data, list) and _holds_only(list, data):
        yield _Table("data", [_named(names, cells) for cells in data], _split(names))
    if _holds_only(dict, members := list(outline.values())):
        first = {name: next(iter(column.values()), None) for name, column in outline.items()}
        both = [_Table("", members, _members), _Table("", [first], _by_column(first, choose))]
        yield from reversed(both) if all(map(str.isdecimal, members[0])) else both


def _holds_only(kind: type, values: list[Any]) -> bool:
    present = [value for value in values if value is not None]
    return bool(present) and all(isinstance(value, kind) for value in present)


def _fits(first_rows: list[Any], choose: Choose) -> bool:
    with contextlib.suppress(NoSuchFields):
        return bool(jsonl.first_choice(first_rows, choose))
    return False


def _is_one_row(outline: dict[str, Any], tables: list[_Table], choose: Choose) -> bool:
    try:
        names = choose(columns_of(outline)).names
    except NoSuchFields:
        return False
    # With data.text and data.summary, all the rows under "data" would become one example.
    return len(names) == 1 or not any(
        all(name.startswith(f"{table.key}.") for name in names) for table in tables
    )


def _holds_columns(outline: dict[str, Any]) -> bool:
    sizes = {
        len(v) if isinstance(v, list) and not _holds_only(dict, v) else 0 for v in outline.values()
    }
    return len(outline) > 1 and len(sizes) == 1 and max(sizes) > 1


def _top_level(cursor: "_Cursor") -> Values:
    while sign := cursor.peek():
        yield from _members(cursor) if sign == "[" else [cursor.value()]


def _members(cursor: "_Cursor") -> Values:
    return (cursor.value() for _ in cursor.members())


def _under(key: str) -> Callable[["_Cursor"], Values]:
    def read(cursor: _Cursor) -> Values:
        for name in cursor.members():
            if name == key:
                yield from _members(cursor)
            else:
                cursor.outline(depth=1)

    return read


def _named(names: list[Any], cells: Any) -> Any:
    fits = isinstance(cells, list) and len(cells) == len(names)
    return dict(zip(map(str, names), cells, strict=True)) if fits else cells


def _split(names: list[Any]) -> Callable[["_Cursor"], Values]:
    """Reads pandas' orient="split", in which a row is a list of cells."""
    return lambda cursor: ((line, _named(names, cells)) for line, cells in _under("data")(cursor))


def _by_column(first_row: dict[str, Any], choose: Choose) -> Callable[["_Cursor"], Values]:
    """Reads pandas' default layout. No row is whole until the end, so all are held in memory."""

    def read(cursor: _Cursor) -> Values:
        wanted, table = choose(columns_of(first_row)).among(first_row), dict[str, Any]()
        for name in cursor.members():
            if name not in wanted:
                cursor.outline(depth=1)
                continue
            for index in cursor.members():
                line, value = cursor.value()
                row = table.setdefault(index, (line, {}))[1]
                if name in row:
                    raise BadFile(f'the index "{index}" of "{name}" is repeated. Reset the index.')
                row[name] = value
        yield from table.values()

    return read


class _Cursor:
    """Steps through the arrays and objects of a text, and leaves the values in them to `json`."""

    def __init__(self, text: IO[str], encoding: str) -> None:
        self._text, self._encoding = text, encoding
        self.rewind()

    def rewind(self) -> None:
        self._text.seek(0)
        self._buffer, self._at, self.line = "", 0, 1

    def members(self) -> Iterator[str]:
        """Stops before each value of an array or object, which the caller must read."""
        closing = {"[": "]", "{": "}"}.get(self.peek())
        if not closing:
            raise BadFile(f"expected an array or an object. {OTHER_SHAPES}")
        self._at += 1
        while self.peek() != closing:
            key = self._whole_value() if closing == "}" else ""
            if closing == "}":
                self._pass(":", "a colon")
            yield str(key)
            if self.peek() != closing:
                self._pass(",", f"a comma or {closing}")
        self._at += 1

    def outline(self, depth: int) -> Any:
        """Reads a value, and keeps only the first members of its outer `depth` levels."""
        if (sign := self.peek()) not in ("[", "{") or not depth:
            return self._whole_value()
        most = jsonl.RECORDS_TO_TRY if sign == "[" else _OUTLINED_MEMBERS
        members = ((key, self.outline(depth - 1)) for key in self.members())
        kept = [member for number, member in enumerate(members) if number < most]
        return [value for _, value in kept] if sign == "[" else dict(kept)

    def value(self) -> tuple[int, Any]:
        self.peek()
        while True:
            try:
                value, end = jsonl.DECODER.raw_decode(self._buffer, self._at)
                # A number may go on in what has not been read yet.
                if not isinstance(value, float) or self._buffer[end : end + 3].strip("eE+-."):
                    break
            except RecursionError:
                raise BadFile(jsonl.TOO_DEEP) from None
            except json.JSONDecodeError as error:
                is_near_the_end = error.pos > len(self._buffer) - _LONGEST_WORD
                if not (is_near_the_end or error.msg.startswith("Unterminated")):
                    self._move_to(error.pos)
                    raise BadFile(f"not JSON ({error.msg}). Repair it.") from None
            if len(self._buffer) - self._at >= MOST_RECORD_BYTES:
                raise too_large(", or a quote is not closed")
            if not self._read_more():
                raise BadRecord(_ENDS_EARLY)
        if (bad := self._buffer.find(text_files.BAD_BYTE, self._at, end)) >= 0:
            self._move_to(bad)
            value = BadRecord(text_files.not_text(self._encoding))
        line = self.line
        self._move_to(end)
        return line, value

    def _whole_value(self) -> Any:
        """Reads a value that is no row, and so cannot be skipped."""
        line, value = self.value()
        if isinstance(value, BadRecord):
            self.line = line
            raise BadFile(str(value))
        return value

    def peek(self) -> str:
        """Returns the next character that is not white space, or nothing at the end."""
        while True:
            self._move_to(_SPACE.match(self._buffer, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def _pass(self, sign: str, name: str) -> None:
        if (found := self.peek()) != sign:
            raise BadFile(f"not JSON: {name} is missing.") if found else BadRecord(_ENDS_EARLY)
        self._at += 1

    def _move_to(self, position: int) -> None:
        self.line += self._buffer.count("\n", self._at, position)
        self._at = position

    def _read_more(self) -> bool:
        # Doubles, so that a large value is parsed only a few times.
        rest = self._buffer[self._at :]
        more = self._text.read(min(max(len(rest), text_files.CHUNK), MOST_RECORD_BYTES - len(rest)))
        self._buffer, self._at = rest + more, 0
        return bool(more)

"""JSON objects, one a line or in an array. A field's name may be a path, such as meta.title."""

import dataclasses
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any, Self

from pegasus import charsets
from pegasus.data.formats import (
    MOST_RECORD_BYTES,
    BadFile,
    BadRecord,
    Row,
    TextPair,
    join_sentences,
    missing_field,
    row_of,
    too_large,
)
from pegasus.data.formats.lines import TextLines

MOST_DEPTH = 200
_ONE_A_LINE = "Write one JSON object on each line."
_JSON_TYPES = {bool: "a boolean", list: "a list of more than texts", dict: "an object"}
_REPEATED = object()
_SURROGATE = re.compile("[\ud800-\udfff]")
# Enough to get past a few bad records, which max_bad_records may allow.
_RECORDS_TO_TRY = 20


def _marking_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    row = dict(pairs)
    if len(row) < len(pairs):
        row = {}
        for name, value in pairs:
            row[name] = _REPEATED if name in row else value
    return row


# No number is used, and a float takes any number of digits. Tabs in a text do no harm.
DECODER = json.JSONDecoder(object_pairs_hook=_marking_repeats, parse_int=float, strict=False)
TOO_DEEP = f"too deeply nested. Keep it within {MOST_DEPTH} levels."


@dataclasses.dataclass(frozen=True)
class JsonLines(TextLines):
    fields: tuple[str, ...] = TextPair._fields

    def fitted(self, stream: IO[bytes], choose: Callable[[list[str]], tuple[str, ...]]) -> Self:
        """Returns the format with its fields chosen from the first record that has them."""

        def objects() -> Iterator[Any]:
            for record in self.split(stream):
                if isinstance(record, BadRecord):
                    return
                try:
                    yield self._object(record)
                except BadRecord:
                    yield NotImplemented

        return dataclasses.replace(self, fields=first_choice(objects(), choose) or self.fields)

    def parse(self, record: bytes) -> TextPair | None:
        row = self._object(record)
        return None if row is None else pair_from(row, self.fields)

    def _object(self, record: bytes) -> dict[str, Any] | None:
        if not (text := self.decoded(record).strip()):
            return None
        try:
            row = DECODER.decode(text)
        except json.JSONDecodeError as error:
            raise BadRecord(
                f"not JSON at column {error.colno} ({error.msg}). {_ONE_A_LINE}"
            ) from None
        except RecursionError:
            raise BadRecord(TOO_DEEP) from None
        if not isinstance(row, dict):
            raise BadRecord(f"not a JSON object. {_ONE_A_LINE}")
        return row


def first_choice(
    rows: Iterable[Any], choose: Callable[[list[str]], tuple[str, ...]]
) -> tuple[str, ...]:
    """Returns nothing if no row is an object, which the rows' own errors then explain."""
    first = list(itertools.islice((row for row in rows if row is not None), _RECORDS_TO_TRY))
    if len(first) == 1 and isinstance(first[0], dict) and _holds_a_table(list(first[0].values())):
        raise BadFile(
            "one object holds all the data. Write an object for each example, in an array or one a "
            'line, as pandas does with orient="records".'
        )
    errors: list[BadFile] = []
    for row in first:
        try:
            if isinstance(row, dict):
                return choose(_columns(row))
        except BadFile as error:
            errors.append(error)
    if errors:
        raise errors[0]
    return ()


def _holds_a_table(values: list[Any]) -> bool:
    """Recognises one object that holds all the data, as columns or as a list of rows."""
    sizes = {len(value) if isinstance(value, dict | list) else 0 for value in values}
    has_text = any(isinstance(value, str) and " " in value for value in values)
    has_rows = any(
        isinstance(value, list) and value and isinstance(value[0], dict) for value in values
    )
    return (len(values) > 1 and len(sizes) == 1 and max(sizes) > 1) or (has_rows and not has_text)


def pair_from(row: Any, names: Sequence[str]) -> TextPair:
    if not isinstance(row, dict):
        raise BadRecord("not a JSON object. Write each example as one.")
    return row_of(as_text(name, _value(row, name)) for name in names)


def as_text(name: str, value: Any) -> str:
    if isinstance(value, list) and all(isinstance(part, str | None) for part in value):
        value = join_sentences(filter(None, value))
    if value is None or (isinstance(value, float) and value != value):  # NaN, as pandas writes.
        return ""
    if value is _REPEATED:
        raise BadRecord(f'"{name}" occurs twice. Keep one.')
    if not isinstance(value, str):
        kind = _JSON_TYPES.get(type(value), "a number")
        raise BadRecord(f'"{name}" is {kind}. Make it a string.')
    if not value.isascii() and _SURROGATE.search(value):
        raise BadRecord(f'"{name}" holds half of a \\u surrogate pair. Remove it.')
    return value


def _columns(row: dict[str, Any], depth: int = 4) -> list[str]:
    return [
        path
        for name, value in row.items()
        for path in (
            [f"{name}.{inner}" for inner in _columns(value, depth - 1)]
            if isinstance(value, dict) and value and depth
            else [name]
        )
    ]


def _value(row: dict[str, Any], name: str) -> Any:
    if name in row:
        return row[name]
    for key, inner in row.items():
        if name.startswith(f"{key}.") and isinstance(inner, dict | None):
            return None if inner is None else _value(inner, name[len(key) + 1 :])
    raise missing_field(name, _columns(row))


_SPACE = re.compile(r"[\s\ufeff]*")
_ENDS_EARLY = "the file ends in the middle of the JSON. Copy or write it again."
# An error this near the end of what has been read may be that of a word cut in two.
_LONGEST_WORD = 12


def array_rows(
    text: IO[str], encoding: str, choose: Callable[[list[str]], tuple[str, ...]]
) -> Iterator[Row]:
    values, ahead = itertools.tee(_Cursor(text, encoding).values())
    names = first_choice((value for _, value in ahead), choose)
    del ahead  # Otherwise `tee` would hold every value for it.
    for line, value in values:
        content: TextPair | BadRecord
        try:
            content = value if isinstance(value, BadRecord) else pair_from(value, names)
        except BadRecord as error:
            content = error
        yield Row("line", line, content)


class _Cursor:
    def __init__(self, text: IO[str], encoding: str) -> None:
        self._text, self._encoding = text, encoding
        self._buffer, self._at, self._line = "", 0, 1

    def values(self) -> Iterator[tuple[int, Any]]:
        """Yields each with its line. The last may be the error that ended the reading."""
        try:
            while sign := self._peek():
                if sign == "[":
                    yield from self._elements()
                else:
                    yield self._value()
        except BadRecord as error:
            yield self._line, error

    def _elements(self) -> Iterator[tuple[int, Any]]:
        self._at += 1
        while self._peek() != "]":
            yield self._value()
            if (sign := self._peek()) == ",":
                self._at += 1
            elif sign != "]":
                raise (
                    BadFile("not JSON: a comma or ] is missing.")
                    if sign
                    else BadRecord(_ENDS_EARLY)
                )
        self._at += 1

    def _value(self) -> tuple[int, Any]:
        while True:
            try:
                value, end = DECODER.raw_decode(self._buffer, self._at)
                break
            except RecursionError:
                raise BadFile(TOO_DEEP) from None
            except json.JSONDecodeError as error:
                is_near_the_end = error.pos > len(self._buffer) - _LONGEST_WORD
                if not (is_near_the_end or error.msg.startswith("Unterminated")):
                    self._move_to(error.pos)
                    raise BadFile(f"not JSON ({error.msg}). Repair it.") from None
            if len(self._buffer) - self._at >= MOST_RECORD_BYTES:
                raise too_large(", or a quote is not closed")
            if not self._read_more():
                raise BadRecord(_ENDS_EARLY)
        line, problem = self._line, charsets.fault(self._buffer[self._at : end], self._encoding)
        self._move_to(end)
        return line, BadRecord(problem) if problem else value

    def _peek(self) -> str:
        """Returns the next character that is not white space, or nothing at the end."""
        while True:
            self._move_to(_SPACE.match(self._buffer, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def _move_to(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._at, position)
        self._at = position

    def _read_more(self) -> bool:
        # Doubles, so that a large value is parsed only a few times.
        rest = self._buffer[self._at :]
        more = self._text.read(min(max(len(rest), charsets.CHUNK), MOST_RECORD_BYTES - len(rest)))
        self._buffer, self._at = rest + more, 0
        return bool(more)

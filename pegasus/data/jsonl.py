"""JSON Lines: one object a line, with the strings "inputs" and "targets"."""

import codecs
import dataclasses
import json
from collections.abc import Iterator
from typing import IO, Any, ClassVar

from pegasus.data.records import BadRecord, TextPair, missing_field

_ONE_A_LINE = "Write one JSON object on each line."
_JSON_TYPES = {type(None): "null", bool: "a boolean", list: "a list", dict: "an object"}


@dataclasses.dataclass(frozen=True)
class JsonLines:
    fields: tuple[str, ...] = TextPair._fields
    unit: ClassVar[str] = "line"

    def split(self, stream: IO[bytes]) -> Iterator[bytes]:
        return iter(stream.readline, b"")

    def parse(self, record: bytes) -> TextPair | None:
        # On any line, since joining files with cat leaves the mark in the middle.
        record = record.removeprefix(codecs.BOM_UTF8).strip()
        if not record:
            return None
        try:
            row = json.loads(record.decode(), object_pairs_hook=_without_repeats)
        except (ValueError, RecursionError) as error:
            raise BadRecord(_explain(record, error)) from None
        if not isinstance(row, dict):
            raise BadRecord(f"not a JSON object. {_ONE_A_LINE}")
        return TextPair(*(_text(row, name) for name in self.fields))


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    row = dict(pairs)
    if len(row) < len(pairs):
        names = [name for name, _ in pairs]
        for name in TextPair._fields:
            if names.count(name) > 1:
                raise BadRecord(f'"{name}" occurs twice. Keep one.')
    return row


def _explain(record: bytes, error: Exception) -> str:
    if isinstance(error, UnicodeDecodeError) or b"\0" in record:
        return "not UTF-8 text. Save the file as UTF-8."
    if b"}\r{" in record:
        return "lines end in a bare carriage return. Save the file with LF or CRLF line ends."
    if isinstance(error, json.JSONDecodeError):
        return f"not JSON at column {error.colno} ({error.msg}). {_ONE_A_LINE}"
    return "too deeply nested, or a number too long to read. Simplify it."


def _text(row: dict[str, Any], name: str) -> str:
    if name not in row:
        raise missing_field(name, row)
    text = row[name]
    if not isinstance(text, str):
        raise BadRecord(f'"{name}" is {_JSON_TYPES.get(type(text), "a number")}. Make it a string.')
    try:
        text.encode()
    except UnicodeEncodeError:
        raise BadRecord(f'"{name}" holds half of a \\u surrogate pair. Remove it.') from None
    return text

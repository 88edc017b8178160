"""A JSON array of objects, or objects one after another in any layout, read piece by piece."""

import itertools
import json
import re
from collections.abc import Callable, Iterator
from typing import IO, Any

from pegasus import charsets
from pegasus.data.formats import jsonl
from pegasus.data.records import MOST_RECORD_BYTES, BadFile, BadRecord, Row, TextPair, too_large

_SPACE = re.compile(r"[\s\ufeff]*")
_ENDS_EARLY = "the file ends in the middle of the JSON. Copy or write it again."
# An error this near the end of what has been read may be that of a word cut in two.
_LONGEST_WORD = 12


def rows(
    text: IO[str], encoding: str, choose: Callable[[list[str]], tuple[str, ...]]
) -> Iterator[Row]:
    values, ahead = itertools.tee(_Cursor(text, encoding).values())
    names = jsonl.first_choice((value for _, value in ahead), choose)
    del ahead  # Or `tee` would hold every value for it.
    for line, value in values:
        content: TextPair | BadRecord
        try:
            content = value if isinstance(value, BadRecord) else jsonl.pair_from(value, names)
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
                value, end = jsonl.DECODER.raw_decode(self._buffer, self._at)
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

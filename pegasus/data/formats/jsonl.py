"""JSON objects, one a line."""

import dataclasses
import itertools
import json
from collections.abc import Iterable, Iterator
from typing import IO, Any, Self

from pegasus.data.formats import OTHER_SHAPES, BadFile, BadRecord, Record, TextPair
from pegasus.data.formats.fields import Choose
from pegasus.data.formats.lines import TextLines
from pegasus.data.formats.selection import REPEATED, Selection, WholeNumber, columns_of

MOST_DEPTH = 200
# Enough to get past a few bad records, which max_bad_records may allow.
RECORDS_TO_TRY = 20
_ONE_A_LINE = "Write one JSON object on each line."


def _marking_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    row = dict(pairs)
    if len(row) < len(pairs):
        row = {}
        for name, value in pairs:
            row[name] = REPEATED if name in row else value
    return row


# Tabs in a text do no harm.
DECODER = json.JSONDecoder(object_pairs_hook=_marking_repeats, parse_int=WholeNumber, strict=False)
TOO_DEEP = f"too deeply nested. Keep it within {MOST_DEPTH} levels."


@dataclasses.dataclass(frozen=True)
class JsonLines(TextLines):
    selection: Selection = Selection()  # noqa: RUF009

    def fitted(self, stream: IO[bytes], choose: Choose) -> Self:
        """Returns the format with its fields chosen from the first record that has them."""

        def objects() -> Iterator[Any]:
            for record in self.split(stream):
                if isinstance(record, BadRecord):
                    return
                try:
                    yield self._object(record)
                except BadRecord:
                    yield NotImplemented

        return dataclasses.replace(self, selection=first_choice(objects(), choose) or Selection())

    def parse(self, record: bytes) -> TextPair | None:
        row = self._object(record)
        return None if row is None else record_of(row, self.selection)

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
            raise BadRecord(f"not a JSON object. {_ONE_A_LINE} {OTHER_SHAPES}")
        return row


def first_choice(rows: Iterable[Any], choose: Choose) -> Selection | None:
    """Returns None if no row is an object, which the rows' own errors then explain."""
    errors: list[BadFile] = []
    for row in itertools.islice((row for row in rows if row is not None), RECORDS_TO_TRY):
        try:
            if isinstance(row, dict):
                return choose(columns_of(row))
        except BadFile as error:
            errors.append(error)
    if errors:
        raise errors[0]
    return None


def record_of(row: Any, selection: Selection) -> Record:
    if isinstance(row, BadRecord):
        raise row
    if not isinstance(row, dict):
        raise BadRecord(f"not a JSON object. Write each example as one. {OTHER_SHAPES}")
    # Python's own limit differs between its versions, and between the processes of one run.
    level: list[Any] = [row]
    for _ in range(MOST_DEPTH + 1):
        level = [
            member
            for outer in level
            for member in (outer.values() if isinstance(outer, dict) else outer)
            if isinstance(member, dict | list)
        ]
        if not level:
            return selection.record(row)
    raise BadRecord(TOO_DEEP)

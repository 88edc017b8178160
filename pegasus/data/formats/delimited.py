"""CSV and TSV with a header, as spreadsheets and scripts write them."""

import collections
import contextlib
import csv
import dataclasses
import io
import itertools
import logging
import re
from collections.abc import Callable, Iterator
from typing import IO, NamedTuple

from pegasus import charsets
from pegasus.data.fields import NoSuchFields
from pegasus.data.records import (
    MOST_RECORD_BYTES,
    BadFile,
    BadRecord,
    Row,
    TextPair,
    row_of,
    too_large,
)

_log = logging.getLogger(__name__)

_DELIMITERS = ",;\t|"
_MOST_LINES_ABOVE = 50
_QUOTE_IT = "Put a cell with a delimiter, quote or line break in quotes, and double its own quotes."
_WELL_QUOTED = re.compile(r'"[^"]*(?:""[^"]*)*"')

Choose = Callable[[list[str]], tuple[str, ...]]


class _Header(NamedTuple):
    lines_above: int
    delimiter: str
    cells: list[str]

    @property
    def width(self) -> int:
        """A sheet may have unused columns at its right."""
        return max((at + 1 for at, cell in enumerate(self.cells) if cell.strip()), default=0)


@dataclasses.dataclass(frozen=True)
class Table:
    name: str
    text: IO[str]  # Its lines end at CR, LF or CRLF, and keep their ends.
    encoding: str
    may_be_unquoted: bool  # As a TSV often is.

    def rows(self, choose: Choose) -> Iterator[Row]:
        csv.field_size_limit(max(csv.field_size_limit(), MOST_RECORD_BYTES + 2))
        try:
            header = self._header(choose)
        except _AtLine as error:
            yield Row("line", error.line, error.cause)
            return
        if not header:
            return
        places = [header.cells.index(name) for name in choose(header.cells)]
        quoted, ambiguous_line = self._quoting(header)
        if ambiguous_line:
            yield Row(
                "line",
                ambiguous_line,
                BadFile(
                    "a quote opens here and closes on a later line, so this could be one row or "
                    f"several. If quotes enclose cells, name the file as csv:{self.name}. "
                    "If they are text, save it with quoted cells."
                ),
            )
            return
        for line, cells in self._records(header, quoted):
            if isinstance(cells, BadRecord):
                yield Row("line", line, cells)
            elif any(map(str.strip, cells)):
                yield Row("line", line, _pair(cells, header, places))

    def _header(self, choose: Choose) -> _Header | None:
        """Takes the first line that names the fields, with the delimiter that makes it do so."""
        lines = [line.removeprefix("\ufeff") for line in self._first_lines()]
        told = re.fullmatch(r'(?i)"?sep=(.)"?[,;\t]*[\r\n]*', lines[0]) if lines else None
        candidates = [
            _Header(at, delimiter, cells)
            for at in range(bool(told), len(lines))
            for delimiter in (told[1] if told else _DELIMITERS)
            if any(map(str.strip, cells := _cells(lines[at:], delimiter)))
        ]
        errors = {}
        for header in sorted(candidates, key=lambda h: (h.lines_above, -h.width)):
            try:
                choose(header.cells)
            except NoSuchFields as error:
                errors[header[:2]] = error
                continue
            except BadFile as error:
                raise _AtLine(header.lines_above + 1, error) from None
            if titles := sum(
                bool(line.strip(",;\t\r\n ")) for line in lines[bool(told) : header.lines_above]
            ):
                _log.info("%s: %d lines above the header are not data.", self.name, titles)
            return header
        if not candidates:
            return None
        # The likeliest header is the first line of the commonest shape.
        shapes = collections.Counter((h.delimiter, h.width) for h in candidates)
        guess = max(
            candidates, key=lambda h: (h.width > 1, shapes[h.delimiter, h.width], -h.lines_above)
        )
        raise _AtLine(guess.lines_above + 1, errors[guess[:2]])

    def _first_lines(self) -> list[str]:
        head = self.text.read(charsets.CHUNK)
        return list(itertools.islice(io.StringIO(head, newline=""), _MOST_LINES_ABOVE))

    def _lines(self, header: _Header) -> Iterator[str]:
        """From the header on."""
        self.text.seek(0)
        lines = iter(lambda: self.text.readline(MOST_RECORD_BYTES + 2), "")
        return itertools.islice(lines, header.lines_above, None)

    def _quoting(self, header: _Header) -> tuple[bool, int]:
        """Returns whether quotes enclose cells, and any line that makes that ambiguous."""
        if header.delimiter != "\t" or not self.may_be_unquoted:
            return True, 0
        first_odd = 0
        for number, line in enumerate(self._lines(header), header.lines_above + 1):
            cells = line.rstrip("\r\n").split("\t")
            if line.strip() and len(cells) != len(header.cells):
                return True, 0
            if not first_odd and any(c[:1] == '"' and not _WELL_QUOTED.fullmatch(c) for c in cells):
                first_odd = number
        # Each line is a whole row, but some quote does not enclose its cell.
        if first_odd and any(
            isinstance(cells, BadRecord) or (cells and len(cells) != len(header.cells))
            for _, cells in self._records(header, quoted=True)
        ):
            return False, 0
        return True, first_odd

    def _records(
        self, header: _Header, quoted: bool
    ) -> Iterator[tuple[int, list[str] | BadRecord]]:
        """Yields each record below the header, with its first line."""
        held: list[str] = []
        size = 0

        def lines() -> Iterator[str]:
            nonlocal size
            for line in self._lines(header):
                if (size := size + len(line)) > MOST_RECORD_BYTES + 1:
                    raise too_large(", or a quote is not closed")
                held.append(line)
                yield line.removeprefix("\ufeff") if len(held) == 1 else line

        spaced = header.width > 1 and all(
            cell[:1] == " " for cell in header.cells[1 : header.width]
        )
        reader = csv.reader(
            lines(),
            delimiter=header.delimiter,
            quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
            strict=True,
            skipinitialspace=spaced,
        )
        line, line_end = header.lines_above + 1, ""
        while True:
            record: list[str] | BadRecord
            try:
                record = next(reader)
            except StopIteration:
                return
            except BadFile as error:
                yield line, error
                return
            except csv.Error as error:
                record = _misquoted(error, line, len(held))
            if not line_end:
                line_end = held[-1][len(held[-1].rstrip("\r\n")) :] or "\n"
            elif isinstance(record, BadRecord):
                # An open quote may have swallowed rows, so each of its lines counts.
                yield from ((line + number, record) for number in range(len(held)))
            elif problem := charsets.fault("".join(held), self.encoding):
                yield line, BadRecord(problem)
            # Joining files with cat repeats the header.
            elif list(map(str.strip, record)) != list(map(str.strip, header.cells)):
                yield (
                    line,
                    [cell.replace(line_end, "\n") for cell in record] if len(held) > 1 else record,
                )
            line, size = line + len(held), 0
            held.clear()


class _AtLine(Exception):
    def __init__(self, line: int, cause: BadRecord) -> None:
        self.line, self.cause = line, cause


def _cells(lines: list[str], delimiter: str) -> list[str]:
    with contextlib.suppress(csv.Error):
        cells = next(csv.reader(lines, delimiter=delimiter))
        # The quotes of `a, "b"`, which only skipinitialspace would take off.
        return [re.sub(r'^( +)"(.*)"$', r"\1\2", cell) for cell in cells]
    return []


def _misquoted(error: csv.Error, first_line: int, lines: int) -> BadRecord:
    if lines > 1 and "unexpected end" not in str(error):
        # A stray quote has swallowed the rows up to the next one, so it is not just one bad row.
        return BadFile(
            f"a quote opens here and is closed wrongly on line {first_line + lines - 1}. "
            + _QUOTE_IT
        )
    if "unexpected end" in str(error):
        return BadRecord(
            f"a quote is still open where the file ends, {lines} lines on. "
            "Close it, or copy the file again."
        )
    return BadRecord(f"text follows a closing quote. {_QUOTE_IT}")


def _pair(cells: list[str], header: _Header, places: list[int]) -> TextPair | BadRecord:
    if len(cells) < header.width or any(map(str.strip, cells[header.width :])):
        return BadRecord(f"{len(cells)} cells, where the header has {header.width}. {_QUOTE_IT}")
    return row_of(cells[place] for place in places)

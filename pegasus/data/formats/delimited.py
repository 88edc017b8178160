"""CSV and TSV with a header, as spreadsheets and scripts write them."""

import collections
import contextlib
import csv
import dataclasses
import functools
import io
import itertools
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import IO

from pegasus import text_files
from pegasus.data.formats import MOST_RECORD_BYTES, BadFile, BadRecord, Row, too_large
from pegasus.data.formats.fields import Choose, NoSuchFields

_log = logging.getLogger(__name__)

MOST_LINES_ABOVE = 50
# What a spreadsheet would run, after any apostrophes. A plain number such as -5 does no harm.
_FORMULA = re.compile(r"'*\s*(?![-+]?[0-9]+(\.[0-9]+)?\Z)[-+=@]")
# How the tables that we write begin: with a byte-order mark, and a name in quotes.
_OWN_START = '\ufeff"'


def guarded(text: str) -> str:
    """Puts an apostrophe before a formula, so that a spreadsheet shows it as text.

    A text that looks guarded already gets another, so that reading can always take one off.
    """
    return f"'{text}" if _FORMULA.match(text) else text


def _unguarded(cell: str) -> str:
    return cell[1:] if cell[:1] == "'" and _FORMULA.match(cell) else cell


@dataclasses.dataclass(frozen=True)
class Header:
    lines_above: int
    delimiter: str
    cells: list[str]
    titles: int = 0  # How many of the lines above hold text.
    is_quoted: bool = False
    is_guarded: bool = False  # Its formulas have an apostrophe in front.

    @functools.cached_property
    def width(self) -> int:
        """The number of columns, without the unused ones that a sheet may have at its right."""
        return max((at + 1 for at, cell in enumerate(self.cells) if cell.strip()), default=0)

    @property
    def shape(self) -> tuple[str, int]:
        return self.delimiter, sum(bool(cell.strip()) for cell in self.cells)


def _find_header(head: str, delimiters: str, choose: Choose) -> Header | Row | None:
    lines = [line.removeprefix("\ufeff") for line in io.StringIO(head, newline="")]
    told = re.fullmatch(r'(?i)"?sep=(.)"?[,;\t]*[\r\n]*', lines[0]) if lines else None
    delimiters, is_guarded = told[1] if told else delimiters, head.startswith(_OWN_START)
    candidates = [
        Header(at, delimiter, list(map(_unguarded, cells)) if is_guarded else cells)
        for at in itertools.islice(_row_starts(lines, delimiters), bool(told), MOST_LINES_ABOVE)
        for delimiter in delimiters
        if any(map(str.strip, cells := _cells(itertools.islice(lines, at, None), delimiter)))
    ]
    if not isinstance(header := choose_header(candidates, choose), Header):
        return header
    above = lines[bool(told) : header.lines_above]
    titles = sum(bool(line.strip(",;\t\r\n ")) for line in above)
    is_quoted = lines[header.lines_above].startswith('"')
    return dataclasses.replace(header, titles=titles, is_quoted=is_quoted, is_guarded=is_guarded)


def _row_starts(lines: list[str], delimiters: str) -> Iterator[int]:
    """Yields the number of each line that does not lie within a quoted cell."""
    at = 0
    while at < len(lines):
        yield at
        spans = [1]
        for delimiter in delimiters:
            reader = csv.reader(itertools.islice(lines, at, None), delimiter=delimiter, strict=True)
            with contextlib.suppress(csv.Error):  # A title may have a quote that is never closed.
                next(reader)
                spans.append(reader.line_num)
        at += max(spans)


def choose_header(candidates: Sequence[Header], choose: Choose) -> Header | Row | None:
    """Returns the first line that names the fields, or a row with the error if none does."""
    refused: dict[tuple[str, int], Row] = {}  # The first line of each shape.
    for header in sorted(candidates, key=lambda h: (h.lines_above, -h.width)):
        try:
            chosen = choose(header.cells)
        except NoSuchFields as error:
            refused.setdefault(header.shape, Row("line", header.lines_above + 1, error))
            continue
        except BadFile as error:
            return Row("line", header.lines_above + 1, error)
        # Below a line like itself, it is a row that happens to hold a word such as "article".
        if header.shape in refused and len(chosen.names) < header.shape[1]:
            return refused[header.shape]
        return header
    # The likeliest header is the first line of the commonest shape.
    counts = collections.Counter(header.shape for header in candidates)
    return refused[max(counts, key=lambda s: (s[1] > 1, counts[s]))] if counts else None


def _cells(lines: Iterable[str], delimiter: str) -> list[str]:
    with contextlib.suppress(csv.Error):
        cells = next(csv.reader(lines, delimiter=delimiter))
        # The quotes of `a, "b"`, which only skipinitialspace would take off.
        return [re.sub(r'^( +)"(.*)"$', r"\1\2", cell) for cell in cells]
    return []


_QUOTE_IT = "Put a cell with a delimiter, quote or line break in quotes, and double its own quotes."
_WELL_QUOTED = re.compile(r'"[^"]*(?:""[^"]*)*"')


@dataclasses.dataclass
class _Seen:
    """What the CSV reader has consumed of the current record."""

    lines: int = 0
    characters: int = 0
    last: str = ""
    bad_byte: int = 0  # The number of its first line that has one, from 1.


@dataclasses.dataclass(frozen=True)
class Table:
    name: str
    text: IO[str]  # Its lines end at CR, LF or CRLF, and keep their ends.
    encoding: str
    is_tsv: bool

    def rows(self, choose: Choose) -> Iterator[Row]:
        csv.field_size_limit(max(csv.field_size_limit(), MOST_RECORD_BYTES + 2))
        delimiters = "\t,;|" if self.is_tsv else ",;\t|"
        header = _find_header(head := self.text.read(text_files.CHUNK), delimiters, choose)
        # A name with a bad byte cannot be found, and "no such column" would not say why.
        end = header.lines_above + 1 if isinstance(header, Header) else header and header.number
        for number, text in enumerate(itertools.islice(io.StringIO(head, newline=""), end), 1):
            if text_files.BAD_BYTE in text:
                yield Row("line", number, BadFile(text_files.not_text(self.encoding)))
                return
        if not isinstance(header, Header):
            yield from filter(None, [header])
            return
        if header.titles:
            _log.info("%s: %d lines above the header are not data.", self.name, header.titles)
        selection = choose(header.cells)
        places = {name: header.cells.index(name) for name in selection.among(header.cells)}
        quoted, ambiguous_line = self._quoting(header)
        if ambiguous_line:
            problem = BadFile(
                "a quote does not enclose its cell, so this could be one row or "
                f"several. If quotes enclose cells, name the file as csv:{self.name}. "
                "If they are text, save it with quoted cells."
            )
            yield Row("line", ambiguous_line, problem)
            return
        for line, cells in self._records(header, quoted):
            if isinstance(cells, BadRecord):
                yield Row("line", line, cells)
            else:
                row = {name: cells[at] for name, at in places.items()}
                yield Row.of("line", line, selection.record, row)

    def _lines(self, header: Header) -> Iterator[str]:
        """Yields the header's line and all the lines after it."""
        self.text.seek(0)
        lines = iter(lambda: self.text.readline(MOST_RECORD_BYTES + 2), "")
        return itertools.islice(lines, header.lines_above, None)

    def _quoting(self, header: Header) -> tuple[bool, int]:
        """Returns whether quotes enclose cells, and any line that makes that ambiguous."""
        if header.delimiter != "\t" or header.is_quoted or not self.is_tsv:
            return True, 0
        first_odd = bad_as_text = 0
        for number, line in enumerate(self._lines(header), header.lines_above + 1):
            if len(line) > MOST_RECORD_BYTES:
                break
            cells = line.rstrip("\r\n").split("\t")
            is_bad = text_files.BAD_BYTE in line or not _fits(cells, header)
            bad_as_text += is_bad and bool(line.strip())
            if not first_odd and any(c[:1] == '"' and not _WELL_QUOTED.fullmatch(c) for c in cells):
                first_odd = number
        if not first_odd:
            return True, 0
        # Some quote does not enclose its cell, so the reading with fewer bad rows is the one.
        bad_as_quoted = sum(isinstance(c, BadRecord) for _, c in self._records(header, True))
        return bad_as_quoted <= bad_as_text, first_odd * (bad_as_quoted == bad_as_text)

    def _records(self, header: Header, quoted: bool) -> Iterator[tuple[int, list[str] | BadRecord]]:
        """Yields each row below the header, with its first line."""
        seen = _Seen()

        def lines() -> Iterator[str]:
            for line in self._lines(header):
                seen.lines += 1
                seen.characters += len(line)
                seen.last = line
                if seen.characters > MOST_RECORD_BYTES + 1:
                    raise too_large(", or a quote is not closed")
                seen.bad_byte = seen.bad_byte or seen.lines * (text_files.BAD_BYTE in line)
                yield line.removeprefix("\ufeff") if seen.lines == 1 else line

        names = list(map(str.strip, header.cells))
        reader = csv.reader(
            lines(),
            delimiter=header.delimiter,
            quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
            strict=True,
            skipinitialspace={cell[:1] for cell in header.cells[1 : header.width]} == {" "},
        )
        line, line_end = header.lines_above + 1, ""
        blank: list[int] = []  # Blank rows count only if more rows follow.
        while True:
            cells: list[str] | BadRecord
            try:
                cells = list(map(_unguarded, next(reader))) if header.is_guarded else next(reader)
            except StopIteration:
                return
            except BadFile as error:
                yield line, error
                return
            except csv.Error as error:
                cells = _misquoted(error, line, seen)
            if not line_end:  # This is the header.
                line_end = seen.last[len(seen.last.rstrip("\r\n")) :] or "\n"
            elif isinstance(cells, list) and not any(map(str.strip, cells)):
                # A sheet saves an empty row as its delimiters, of which one column has none.
                if len(cells) >= header.width or (header.width == 1 and seen.last == line_end):
                    blank.append(line)
                if cells == [""] and header.width == 1:  # A lone "" is surely an empty cell.
                    yield from ((number, [""]) for number in blank)
                    blank.clear()
            elif isinstance(cells, BadRecord) or list(map(str.strip, cells)) != names:
                # The header is left out where `cat` has repeated it.
                yield from ((number, [""] * header.width) for number in blank)
                blank.clear()
                if isinstance(cells, BadRecord):
                    # An open quote may have swallowed rows, so each of its lines counts.
                    yield from ((line + number, cells) for number in range(seen.lines))
                elif seen.bad_byte:
                    yield line + seen.bad_byte - 1, BadRecord(text_files.not_text(self.encoding))
                elif not _fits(cells, header):
                    count = f"{len(cells)} cells, where the header has {header.width}"
                    yield line, BadRecord(f"{count}. {_QUOTE_IT}")
                else:
                    yield line, [cell.replace(line_end, "\n") for cell in cells[: header.width]]
            line, seen = line + seen.lines, _Seen()


def _fits(cells: list[str], header: Header) -> bool:
    beyond = itertools.islice(cells, header.width, None)
    return len(cells) >= header.width and not any(map(str.strip, beyond))


def _misquoted(error: csv.Error, first_line: int, seen: _Seen) -> BadRecord:
    if "unexpected end" in str(error):
        return BadRecord(
            f"a quote is still open where the file ends, {seen.lines} lines on. "
            "Close it, or copy the file again."
        )
    if '\\"' in seen.last:
        return BadFile(
            'quotes are escaped as \\", where CSV doubles them. Write it again, in Spark with '
            'escape=\'"\' and in R with qmethod="double".'
        )
    if seen.lines > 1:
        # A stray quote has swallowed the rows up to the next one, so it is not just one bad row.
        last_line = first_line + seen.lines - 1
        return BadFile(f"a quote opens here and is closed wrongly on line {last_line}. {_QUOTE_IT}")
    return BadRecord(f"text follows a closing quote. {_QUOTE_IT}")

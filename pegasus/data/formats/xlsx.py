"""Excel workbooks. A sheet is a table with a header, as a CSV file is."""

import itertools
import logging
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, Any

from pegasus.data.formats import BadFile, BadRecord, Record, Row, delimited, several_tables
from pegasus.data.formats.delimited import Header
from pegasus.data.formats.fields import Choose
from pegasus.data.formats.selection import Selection

_log = logging.getLogger(__name__)

# The limit of a cell. Excel and pandas cut a longer text without an error.
MOST_CHARACTERS = 32_767
# What openpyxl passes on from a damaged archive, or from the XML in it.
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    SyntaxError,
    LookupError,
    ValueError,
    TypeError,
)


def rows(name: str, stream: IO[bytes], choose: Choose, title: str = "") -> Iterator[Row]:
    """`title` is that of the sheet, if the user has named it."""
    import openpyxl  # Late, since it takes a fifth of a second.

    try:
        with warnings.catch_warnings(action="ignore"):  # They are about styles.
            book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
        sheet, header = _find_sheet(name, book.worksheets, choose, title)
        if isinstance(header, Header):
            yield from _rows_below(name, header, sheet, choose(header.cells))
        elif header:
            yield header._replace(unit="row")
    except _DAMAGE as error:
        raise BadFile(f"damaged, or not a workbook ({error}). Save it again as .xlsx.") from None


def _find_sheet(
    name: str, sheets: list[Any], choose: Choose, title: str
) -> tuple[Any, Header | Row | None]:
    wanted = [s for s in sheets if (s.title == title if title else s.sheet_state == "visible")]
    if not wanted:
        titles = ", ".join(sheet.title for sheet in sheets)
        raise BadFile(f'no sheet "{title}" (found: {titles}). Correct what follows the @.')
    headers = [(sheet, _header(sheet, choose)) for sheet in wanted]
    fitting = [entry for entry in headers if isinstance(entry[1], Header)]
    if len(fitting) > 1:
        raise several_tables(name, "sheets", [sheet.title for sheet, _ in fitting])
    return (fitting or [entry for entry in headers if entry[1]] or headers)[0]


def _header(sheet: Any, choose: Choose) -> Header | Row | None:
    sheet.reset_dimensions()  # Some programs record too few rows.
    first_rows = itertools.islice(sheet.iter_rows(values_only=True), delimited.MOST_LINES_ABOVE)
    candidates = [
        Header(at, "", ["" if value is None else str(value) for value in values])
        for at, values in enumerate(first_rows)
    ]
    return delimited.choose_header([header for header in candidates if header.width], choose)


def _rows_below(name: str, header: Header, sheet: Any, selection: Selection) -> Iterator[Row]:
    blank: list[Row] = []  # They count only if more rows follow.
    first, cut = header.lines_above + 2, 0
    for number, cells in enumerate(sheet.iter_rows(min_row=first), first):
        blank.append(Row.of("row", number, _record, header, cells, selection))
        if any(cell.value is not None for cell in cells):
            yield from blank
            blank.clear()
        cut += any(len(str(cell.value)) == MOST_CHARACTERS for cell in cells)
    if cut:
        _log.warning(
            f"{cut:,} rows of {name} have a cell that was cut at Excel's limit of "
            f"{MOST_CHARACTERS:,} characters. CSV and JSON lines hold longer texts."
        )


def _record(header: Header, cells: tuple[Any, ...], selection: Selection) -> Record:
    row = dict(zip(header.cells, cells, strict=False))
    needed = selection._replace(labels=()).among(header.cells)
    sound = [name for name in selection.labels if name in row and row[name].data_type != "e"]
    return selection.record({name: _value(row.get(name)) for name in (*needed, *sound)})


def _value(cell: Any) -> Any:
    """Returns text, but for a value such as a date, which only Excel knows how to show."""
    from openpyxl.utils.escape import unescape

    if cell is None or cell.value is None:
        return None
    if cell.data_type == "e":
        raise BadRecord(f"cell {cell.coordinate} holds the error {cell.value}. Repair it.")
    if not isinstance(cell.value, str):
        is_plain = cell.data_type == "n" and cell.number_format in ("General", "@")
        return str(cell.value) if is_plain else cell.value
    return unescape(cell.value).replace("\r\n", "\n")

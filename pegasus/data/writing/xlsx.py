"""An Excel workbook of one sheet. A text is marked as one, so it is never run as a formula."""

import contextlib
import itertools
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any

from pegasus.data.formats.xlsx import MOST_CHARACTERS
from pegasus.data.sources.spool import spooling
from pegasus.data.writing.values import Row, Write, cell
from pegasus.errors import UserError

_MOST_ROWS = 2**20 - 1  # Below the header.
_MOST_DIGITS = 15
# XML cannot hold these, so Excel spells them as _x001B_. A text that looks so is spelled too.
_SPELLED = re.compile("[\0-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4})")
_FIX = "Write JSON lines, CSV or Parquet."


@contextlib.contextmanager
def workbook(file: IO[bytes], columns: Sequence[str]) -> Iterator[Write]:
    import openpyxl  # Late, since it takes a fifth of a second.
    from openpyxl.cell import WriteOnlyCell

    book, numbers = openpyxl.Workbook(write_only=True), itertools.count(1)
    sheet = book.create_sheet()

    def append(values: Iterable[Any]) -> None:
        cells = [WriteOnlyCell(sheet, value) for value in values]
        for each in cells:
            if isinstance(each.value, str):
                each.data_type = "s"
        with spooling():
            sheet.append(cells)

    def write(row: Row) -> None:
        if (number := next(numbers)) == 1 and not columns:
            append(map(_value, row))
        append(_values(row, number))

    with contextlib.closing(sheet):
        if columns:
            append(map(_value, columns))
        yield write
    with tempfile.TemporaryFile() as archive:  # Writing one seeks, which a bucket's file cannot.
        with spooling():
            book.save(archive)
        archive.seek(0)
        shutil.copyfileobj(archive, file)


def check(rows: Iterable[Row]) -> None:
    for number, row in enumerate(rows, 1):
        _values(row, number)


def _values(row: Row, number: int) -> list[Any]:
    if number > _MOST_ROWS:
        raise UserError(f"A sheet of Excel holds only {_MOST_ROWS:,} rows. {_FIX}")
    values = list(map(_value, row.values()))
    for name, value in zip(row, values, strict=True):
        if isinstance(value, str) and len(value) > MOST_CHARACTERS:
            raise UserError(
                f'"{name}" of row {number:,} is over the {MOST_CHARACTERS:,} characters that a '
                f"cell of Excel holds. {_FIX}"
            )
    return values


def _value(value: Any) -> Any:
    value = cell(value)
    if isinstance(value, int) and abs(value) >= 10**_MOST_DIGITS:  # Excel would round it.
        return str(value)
    if isinstance(value, str):
        return _SPELLED.sub(lambda found: f"_x{ord(found[0]):04X}_", value)
    return value

"""The formats that are UTF-8 text. Each takes a file and its columns, and yields a writer."""

import contextlib
import csv
import functools
import io
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any

from pegasus.data.formats import delimited
from pegasus.data.writing.values import Row, Write, cell, json_line


@contextlib.contextmanager
def json_lines(file: IO[bytes], columns: Sequence[str]) -> Iterator[Write]:
    yield lambda row: file.write(f"{json_line(row)}\n".encode())


@contextlib.contextmanager
def json_array(file: IO[bytes], columns: Sequence[str]) -> Iterator[Write]:
    commas = itertools.chain([""], itertools.repeat(","))
    file.write(b"[")
    yield lambda row: file.write(f"{next(commas)}\n{json_line(row)}".encode())
    file.write(b"\n]\n")


@contextlib.contextmanager
def lines(file: IO[bytes], columns: Sequence[str]) -> Iterator[Write]:
    """A row's only text takes one line, so its own line breaks become spaces."""

    def write(row: Row) -> None:
        (text,) = row.values()
        file.write(" ".join(text.splitlines()).encode() + b"\n")

    yield write


@contextlib.contextmanager
def _table(delimiter: str, file: IO[bytes], columns: Sequence[str]) -> Iterator[Write]:
    has_header = False

    def start(names: Sequence[str]) -> None:
        nonlocal has_header
        if names and not has_header:
            file.write("\ufeff".encode())  # Without it, Excel garbles UTF-8.
            file.write(_line(names, delimiter))
            has_header = True

    def write(row: Row) -> None:
        start(list(row))
        file.write(_line(row.values(), delimiter))

    start(columns)
    yield write


csv_table, tsv_table = functools.partial(_table, ","), functools.partial(_table, "\t")


def _line(values: Iterable[Any], delimiter: str) -> bytes:
    line = io.StringIO()
    # A text is always quoted, or a spreadsheet that splits at ";" could find a formula in it.
    writer = csv.writer(line, delimiter=delimiter, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(delimited.guarded(v) if isinstance(v, str) else v for v in map(cell, values))
    return line.getvalue().encode()

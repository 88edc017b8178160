"""Writes rows as JSON lines, CSV, TSV or Parquet, by the ending of the file's name."""

import contextlib
import csv
import functools
import io
import itertools
import json
import logging
import pickle
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import IO, Any

from pegasus import files
from pegasus.data.sources import patterns
from pegasus.data.sources.spool import spooling
from pegasus.errors import UserError

_log = logging.getLogger(__name__)

Row = Mapping[str, Any]
Write = Callable[[Row], object]

_ROWS_AT_ONCE = 4096
# What a spreadsheet would run. A plain number such as -5 does no harm.
_FORMULA = re.compile(r"\s*(?![-+]?[0-9]+(\.[0-9]+)?\Z)[-+=@]")


def kind_of(output: files.Output) -> str:
    kinds = ("csv", "tsv", "parquet")
    endings = {kind: patterns.FILE_KINDS[kind] + "$" for kind in kinds}
    return next((k for k in kinds if re.search(endings[k], output.path.name, re.I)), "jsonl")


@contextlib.contextmanager
def rows_into(output: files.Output, columns: Sequence[str] = ()) -> Iterator[Write]:
    """Yields a function that adds a row. Without `columns`, the first row's are taken."""
    kind = kind_of(output)
    if kind == "jsonl" and re.search(r"(?i)\.(xlsx?|arrow|feather|gz|zst|zip)$", output.path.name):
        _log.warning(
            "%s gets plain JSON lines. Name it .jsonl, .csv, .tsv or .parquet.", output.path
        )
    with output.open() as file:
        if kind == "parquet":
            with _parquet(file, columns) as write:
                yield write
        elif kind == "jsonl":
            yield functools.partial(_write_line, file, output.is_stream)
        else:
            table = _Delimited(file, kind, columns)
            yield table.write
            if table.guarded:
                _log.info(
                    f"{table.guarded:,} cells of %s got a ' in front, so that no spreadsheet "
                    "takes them for formulas. JSON lines and Parquet keep every text as it is.",
                    output.path,
                )


def json_line(row: Row) -> str:
    return json.dumps(row, default=str)  # A date or a decimal of Parquet becomes text.


def _write_line(file: IO[bytes], flushes: bool, row: Row) -> None:
    file.write(json_line(row).encode() + b"\n")
    if flushes:
        file.flush()


class _Delimited:
    def __init__(self, file: IO[bytes], kind: str, columns: Sequence[str]) -> None:
        self._file, self._delimiter = file, "," if kind == "csv" else "\t"
        self._has_header, self.guarded = False, 0
        self._start(columns)

    def write(self, row: Row) -> None:
        self._start(list(row))
        self._line(row.values())

    def _start(self, columns: Sequence[str]) -> None:
        if columns and not self._has_header:
            self._file.write("\ufeff".encode())  # Without it, Excel garbles UTF-8.
            self._line(columns)
            self._has_header = True

    def _line(self, values: Iterable[Any]) -> None:
        line = io.StringIO()
        # A text is always quoted, or a spreadsheet that splits at ";" could find a formula in it.
        writer = csv.writer(line, delimiter=self._delimiter, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(map(self._cell, values))
        self._file.write(line.getvalue().encode())

    def _cell(self, value: Any) -> Any:
        if isinstance(value, list | dict):
            return json.dumps(value, default=str, ensure_ascii=False)
        if isinstance(value, str) and _FORMULA.match(value):
            self.guarded += 1
            return f"'{value}"
        return value


@contextlib.contextmanager
def _parquet(file: IO[bytes], columns: Sequence[str]) -> Iterator[Write]:
    """Holds the rows in a temporary file, since a column's type is known only after the last."""
    import pyarrow.parquet

    rows: list[Row] = []
    schema, groups = pyarrow.schema([(name, pyarrow.null()) for name in columns]), 0

    def put_aside() -> None:
        nonlocal schema, groups
        schema, groups = _widened(schema, rows), groups + 1
        with spooling():
            pickle.dump(rows, spool)
        rows.clear()

    def write(row: Row) -> None:
        rows.append(row)
        if len(rows) == _ROWS_AT_ONCE:
            put_aside()

    with tempfile.TemporaryFile() as spool:
        yield write
        put_aside()
        spool.seek(0)
        with pyarrow.parquet.ParquetWriter(file, schema) as writer:
            for _ in range(groups):
                writer.write_table(pyarrow.Table.from_pylist(pickle.load(spool), schema))


def check_types(output: files.Output, rows: Iterable[Row]) -> None:
    """Raises now what writing these rows would raise after all the work."""
    if kind_of(output) == "parquet":
        import pyarrow.parquet

        schema, rest = pyarrow.schema([]), iter(rows)
        while some := list(itertools.islice(rest, _ROWS_AT_ONCE)):
            schema = _widened(schema, some)


def _widened(schema: Any, rows: list[Row]) -> Any:
    import pyarrow.parquet

    for name in rows[0] if rows else ():
        try:
            own = pyarrow.schema([(name, pyarrow.array([row[name] for row in rows]).type)])
            pyarrow.parquet.ParquetWriter(io.BytesIO(), own).close()
            schema = pyarrow.unify_schemas([schema, own], promote_options="permissive")
        except (pyarrow.ArrowException, OverflowError) as error:
            raise UserError(
                f'The values of "{name}" fit no one type of Parquet ({str(error)[:200]}). Write '
                "JSON lines or CSV."
            ) from None
    return schema

"""Writes rows in the format that the file's name says, or refuses the name before any work."""

import bz2
import contextlib
import functools
import gzip
import lzma
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any, NamedTuple

from pegasus import files
from pegasus.data.writing import arrow, text, xlsx
from pegasus.data.writing.values import Row as Row
from pegasus.data.writing.values import Write as Write
from pegasus.data.writing.values import json_line as json_line
from pegasus.errors import UserError


class Format(NamedTuple):
    open: Callable[[IO[bytes], Sequence[str]], contextlib.AbstractContextManager[Write]]
    # Raises what writing these rows would. Only the formats that are not text have limits.
    check: Callable[[Iterable[Row]], None] | None = None


_FORMATS = {
    **dict.fromkeys(("", ".jsonl", ".ndjson"), Format(text.json_lines)),
    ".json": Format(text.json_array),
    ".csv": Format(text.csv_table),
    **dict.fromkeys((".tsv", ".tab"), Format(text.tsv_table)),
    ".txt": Format(text.lines),
    **dict.fromkeys((".parquet", ".pq"), Format(arrow.parquet, arrow.check)),
    **dict.fromkeys((".arrow", ".feather"), Format(arrow.ipc, arrow.check)),
    ".xlsx": Format(xlsx.workbook, xlsx.check),
}


def _gzip(file: IO[bytes]) -> Any:
    return gzip.GzipFile("", "wb", 6, file, mtime=0)  # The same rows give the same bytes.


def _zstd(file: IO[bytes]) -> Any:
    import pyarrow

    return pyarrow.CompressedOutputStream(file, "zstd")


_COMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    **dict.fromkeys((".gz", ".gzip"), _gzip),
    ".bz2": functools.partial(bz2.BZ2File, mode="wb"),
    ".xz": functools.partial(lzma.LZMAFile, mode="wb"),
    **dict.fromkeys((".zst", ".zstd"), _zstd),
}


def _ending(name: str) -> str:
    """What follows the dot in rate-0.01, out.jsonl-2 or a name from mktemp names no format."""
    found = re.search(r"(?<=.)\.([a-z][a-z0-9]{0,8}|7z)$", name.lower())
    return found[0] if found else ""


def check_ending(output: files.Output, content: str, *endings: str) -> None:
    """For a file that has only one format. A name without an ending promises nothing."""
    if (ending := _ending(output.path.name)) and ending not in endings:
        raise UserError(
            f"{output.path} would hold {content}, which {ending} does not say. End its name in "
            f"{endings[0]}."
        )


def format_of(output: files.Output) -> tuple[Format, str]:
    """Returns the format, and the ending of the compression if there is one."""
    name, compression = output.path.name, ""
    if (ending := _ending(name)) in _COMPRESSORS:
        compression, ending = ending, _ending(name[: -len(ending)])
    if ending not in _FORMATS or (compression and (not ending or _FORMATS[ending].check)):
        raise UserError(
            f"Cannot write {output.path} as {ending}{compression}. End its name in .jsonl, .json, "
            ".csv, .tsv or .txt, with .gz, .bz2, .xz or .zst after it if you like, or in .parquet, "
            ".arrow or .xlsx."
        )
    return _FORMATS[ending], compression


def check_columns(output: files.Output, columns: Sequence[str]) -> None:
    if format_of(output)[0].open is text.lines and len(columns) > 1:
        raise UserError(
            f"{output.path} is plain text, which cannot hold several columns. End its name in "
            ".jsonl or .csv."
        )


def check_rows(output: files.Output, rows: Iterable[Row]) -> None:
    """Raises now what writing these rows would raise after all the work."""
    if check := format_of(output)[0].check:
        check(rows)


@contextlib.contextmanager
def rows_into(output: files.Output, columns: Sequence[str] = ()) -> Iterator[Write]:
    """Yields a function that adds a row. Without `columns`, the first row's are taken."""
    file_format, compression = format_of(output)
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(output.open())
        if compression:
            file = stack.enter_context(_COMPRESSORS[compression](file))
        write = stack.enter_context(file_format.open(file, columns))

        def add(row: Row) -> None:
            write(row)
            if output.is_stream and not compression:
                file.flush()

        yield add

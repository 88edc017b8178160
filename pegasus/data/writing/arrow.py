"""Parquet and Arrow files, whose columns have types."""

import contextlib
import functools
import io
import itertools
import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import IO, Any

from pegasus.data.formats.arrow import Nanoseconds
from pegasus.data.sources.spool import spooling
from pegasus.data.writing.values import Row, Write
from pegasus.errors import UserError

_ROWS_AT_ONCE = 4096


def _parquet_writer(file: IO[bytes], schema: Any) -> Any:
    import pyarrow.parquet

    return pyarrow.parquet.ParquetWriter(file, schema)


def _ipc_writer(file: IO[bytes], schema: Any) -> Any:
    import pyarrow.ipc

    return pyarrow.ipc.new_file(file, schema)


@contextlib.contextmanager
def _table(
    make_writer: Callable[[IO[bytes], Any], Any], file: IO[bytes], columns: Sequence[str]
) -> Iterator[Write]:
    """Holds the rows in a temporary file, since a column's type is known only after the last."""
    import pyarrow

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
        with make_writer(file, schema) as writer:
            for _ in range(groups):
                writer.write_table(
                    pyarrow.Table.from_pylist(_for_arrow(pickle.load(spool)), schema)
                )


parquet, ipc = functools.partial(_table, _parquet_writer), functools.partial(_table, _ipc_writer)


def check(rows: Iterable[Row]) -> None:
    import pyarrow

    schema, rest = pyarrow.schema([]), iter(rows)
    while some := list(itertools.islice(rest, _ROWS_AT_ONCE)):
        schema = _widened(schema, some)


def _for_arrow(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _for_arrow(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return list(map(_for_arrow, value))
    return value.scalar if isinstance(value, Nanoseconds) else value


def _widened(schema: Any, rows: list[Row]) -> Any:
    import pyarrow

    for name in rows[0] if rows else ():
        values = [_for_arrow(row[name]) for row in rows]
        try:
            own = pyarrow.schema([(name, pyarrow.array(values).type)])
            _parquet_writer(io.BytesIO(), own).close()
            schema = pyarrow.unify_schemas([schema, own], promote_options="permissive")
        except (pyarrow.ArrowException, OverflowError) as error:
            raise UserError(
                f'The values of "{name}" fit no one type of Parquet or Arrow ({str(error)[:200]}). '
                "Write JSON lines or CSV."
            ) from None
    return schema

"""Parquet and Arrow files. Only the wanted columns are unpacked, a few rows at a time."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import IO, Any

from pegasus.data.formats import MOST_RECORD_BYTES, BadFile, Record, Row, too_large
from pegasus.data.formats.fields import Choose
from pegasus.data.formats.selection import Selection, without_indexes

PARQUET_MAGIC, ARROW_MAGIC = b"PAR1", b"ARROW1\0"
_ROWS_AT_ONCE = 16

# A file's schema, and a function that yields batches of the columns that it is given.
_Opened = tuple[Any, Callable[[list[str]], Iterator[Any]]]


@dataclasses.dataclass(frozen=True)
class Nanoseconds:
    """A time or a duration that is finer than Python's own can be."""

    count: int
    arrow_type: Any

    @property
    def scalar(self) -> Any:
        """It is made when needed, since it cannot be pickled."""
        import pyarrow

        return pyarrow.scalar(self.count, self.arrow_type)

    def __str__(self) -> str:
        return str((self.scalar.cast("string") if self.count % 1000 else self.scalar).as_py())


def rows(stream: IO[bytes], kind: str, choose: Choose) -> Iterator[Row]:
    import pyarrow  # Late, since it takes a tenth of a second and 50 MB.

    number = 1
    try:
        schema, batches = (_open_parquet if kind == "parquet" else _open_arrow)(stream)
        types = dict(columns := list(_columns(schema)))
        selection = choose([name for name, _ in columns])
        for name in selection.names[len(selection.inputs) * bool(selection.template) :]:
            found = types.get(name, types.get(without_indexes(name)))  # A role has no type.
            if found is not None and not _may_be_text(found):
                raise BadFile(f'"{name}" holds {found}, not text. Cast it to string.')
        for batch in batches(selection.among(schema.names)):
            for values in zip(*map(_values, batch.columns), strict=True):
                row = dict(zip(batch.schema.names, values, strict=True))
                yield Row.of("row", number, _record, row, selection)
                number += 1
    except (pyarrow.ArrowException, UnicodeDecodeError, OSError) as error:
        if getattr(error, "errno", None):
            raise  # The disk's fault, and not the file's.
        cause = " ".join(str(error).split())[:200].rstrip(".")
        problem = f"damaged, cut short or not {kind.capitalize()} ({cause}). Copy it again."
        yield Row("row", number, BadFile(problem))


def _values(column: Any) -> list[Any]:
    return list(map(_value, column) if "[ns" in str(column.type) else column.to_pylist())


def _value(scalar: Any) -> Any:
    import pyarrow

    if not scalar.is_valid or "[ns" not in str(scalar.type):
        return scalar.as_py()
    if isinstance(scalar, pyarrow.StructScalar):
        return {name: _value(inner) for name, inner in scalar.items()}
    if isinstance(scalar, pyarrow.ListScalar):
        return _values(scalar.values)
    if isinstance(scalar, pyarrow.DictionaryScalar):
        return _value(scalar.value)
    return Nanoseconds(scalar.value, scalar.type)


def _open_parquet(stream: IO[bytes]) -> _Opened:
    import pyarrow.parquet

    file = pyarrow.parquet.ParquetFile(
        stream, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
    )

    def batches(names: list[str]) -> Iterator[Any]:
        _check_sizes(file.metadata, names)
        yield from file.iter_batches(_ROWS_AT_ONCE, columns=names, use_threads=False)

    return file.schema_arrow, batches


def _open_arrow(stream: IO[bytes]) -> _Opened:
    """Opens Arrow's file format, which is also Feather, or the stream that `datasets` saves."""
    import pyarrow.ipc

    is_a_file = stream.read(len(ARROW_MAGIC)) == ARROW_MAGIC
    stream.seek(0)
    reader = (pyarrow.ipc.open_file if is_a_file else pyarrow.ipc.open_stream)(stream)

    def batches(names: list[str]) -> Iterator[Any]:
        for whole in (
            map(reader.get_batch, range(reader.num_record_batches)) if is_a_file else reader
        ):
            batch = whole.select(names)
            batch.validate(full=True)  # Arrow has no checksums, and trusts a file's offsets.
            for start in range(0, len(batch), _ROWS_AT_ONCE):
                yield batch.slice(start, _ROWS_AT_ONCE)

    return reader.schema, batches


def _columns(fields: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    import pyarrow

    for field in fields:
        if not pyarrow.types.is_struct(field.type):
            yield prefix + field.name, field.type
        if pyarrow.types.is_struct(inner := _innermost(field.type)):
            yield from _columns(inner, f"{prefix}{field.name}.")


def _innermost(arrow_type: Any) -> Any:
    inner = getattr(arrow_type, "value_type", None)  # Lists and dictionaries have one.
    return arrow_type if inner is None else _innermost(inner)


def _may_be_text(arrow_type: Any) -> bool:
    """A struct passes, since the error about a row of one names the fields in it."""
    name = str(_innermost(arrow_type)).removeprefix("large_").removesuffix("_view")
    return name in ("string", "binary", "null") or name.startswith("struct")


def _check_sizes(metadata: Any, names: list[str]) -> None:
    """Refuses what is sure to hold a record over the limit before it is unpacked."""
    for group, at in itertools.product(range(metadata.num_row_groups), range(metadata.num_columns)):
        chunk = metadata.row_group(group).column(at)
        if any(f"{chunk.path_in_schema}.".startswith(f"{name}.") for name in names) and (
            chunk.total_uncompressed_size
            > (MOST_RECORD_BYTES + 2**20) * max(metadata.row_group(group).num_rows, 1)
        ):
            raise too_large()


def _record(row: dict[str, Any], selection: Selection) -> Record:
    record = selection.record(row)
    if sum(map(len, record)) > MOST_RECORD_BYTES:
        raise too_large()
    return record

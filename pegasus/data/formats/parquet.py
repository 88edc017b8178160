"""Parquet. Only the wanted columns are read, a few rows at a time."""

import itertools
from collections.abc import Callable, Iterator
from typing import IO, Any

from pegasus.data.formats import (
    MOST_RECORD_BYTES,
    BadFile,
    BadRecord,
    Row,
    TextPair,
    jsonl,
    too_large,
)

MAGIC = b"PAR1"
_ROWS_AT_ONCE = 16


def rows(stream: IO[bytes], choose: Callable[[list[str]], tuple[str, ...]]) -> Iterator[Row]:
    import pyarrow  # Late, since it takes a tenth of a second and 50 MB.
    import pyarrow.parquet

    number = 1
    try:
        file = pyarrow.parquet.ParquetFile(
            stream, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
        )
        types = dict(columns := list(_columns(file.schema_arrow)))
        names = choose([name for name, _ in columns])
        for name in names:
            if not _is_text(types[name]):
                raise BadFile(f'"{name}" holds {types[name]}, not text. Cast it to string.')
        _check_sizes(file.metadata, names)
        for batch in file.iter_batches(_ROWS_AT_ONCE, columns=names, use_threads=False):
            for row in batch.to_pylist():
                yield Row("row", number, _pair(row, names))
                number += 1
    except (pyarrow.ArrowException, UnicodeDecodeError, OSError) as error:
        if getattr(error, "errno", None):
            raise  # The disk's fault, and not the file's.
        cause = " ".join(str(error).split())[:200].rstrip(".")
        yield Row(
            "row", number, BadFile(f"damaged, cut short or not Parquet ({cause}). Copy it again.")
        )


def _columns(fields: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    import pyarrow

    for field in fields:
        if pyarrow.types.is_struct(field.type):
            yield from _columns(field.type, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, field.type


def _is_text(arrow_type: Any) -> bool:
    inner = getattr(arrow_type, "value_type", arrow_type)  # Lists and dictionaries have one.
    return str(inner).removeprefix("large_").removesuffix("_view") in ("string", "binary", "null")


def _check_sizes(metadata: Any, names: tuple[str, ...]) -> None:
    """Refuses what is sure to hold a record over the limit before it is unpacked."""
    for group, at in itertools.product(range(metadata.num_row_groups), range(metadata.num_columns)):
        chunk = metadata.row_group(group).column(at)
        if any(f"{chunk.path_in_schema}.".startswith(f"{name}.") for name in names) and (
            chunk.total_uncompressed_size
            > (MOST_RECORD_BYTES + 2**20) * max(metadata.row_group(group).num_rows, 1)
        ):
            raise too_large()


def _pair(row: dict[str, Any], names: tuple[str, ...]) -> TextPair | BadRecord:
    try:
        pair = jsonl.pair_from(_decoded(row), names)
    except UnicodeDecodeError:
        return BadRecord("not UTF-8 text. Store it as a string.")
    except BadRecord as error:
        return error
    return too_large() if sum(map(len, pair)) > MOST_RECORD_BYTES else pair


def _decoded(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _decoded(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return list(map(_decoded, value))
    return value.decode() if isinstance(value, bytes) else value

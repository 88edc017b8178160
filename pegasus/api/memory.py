"""Writes data that is in memory to a file, so that it is read as any other data is."""

import contextlib
import datetime
import decimal
import hashlib
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from pegasus import files
from pegasus.checkpoints.run_directory import RunDirectory
from pegasus.data.sources.spool import spooling
from pegasus.data.writing.values import plain
from pegasus.errors import UserError

# A pattern, a list of dicts, a pandas DataFrame or a datasets.Dataset.
Data = str | os.PathLike[str] | Iterable[Any]

_KINDS = "Pass a pattern, a list of dicts, a DataFrame or one split of a Dataset."


@contextlib.contextmanager
def as_pattern(name: str, data: Data) -> Iterator[str]:
    """Yields a pattern that holds while the block runs. `name` is the argument's."""
    if isinstance(data, str | os.PathLike):
        yield os.fspath(data)
        return
    with _written(name, data) as path:
        yield f"jsonl:{path}"


@contextlib.contextmanager
def kept_in(run: RunDirectory, name: str, data: Data) -> Iterator[str]:
    """Like `as_pattern`, but the run keeps the file, unless it never came to use it."""
    if isinstance(data, str | os.PathLike):
        yield os.fspath(data)
        return
    with _written(name, data) as written, open(written, "rb") as file:
        # Named by its content, so that other rows never replace those of a run.
        path = run.data_file(name, hashlib.file_digest(file, "sha256").hexdigest())
        with run.writing():
            if is_new := not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                file.seek(0)
                with files.replacing(path, private=True) as copy:
                    shutil.copyfileobj(file, copy)
    try:
        yield f"jsonl:{path}"
    finally:
        with contextlib.suppress(UserError, OSError):  # It must not hide the block's own error.
            if is_new and path.name not in repr(run.saved_params()):
                path.unlink()


def with_texts(name: str, values: Data, column: str) -> Data:
    """Makes rows of a list of texts, or of lists of them. Other data stays as it is."""
    if isinstance(values, str | os.PathLike) or hasattr(values, "columns"):
        return values
    return [v if isinstance(v, Mapping) else {column: v} for v in _entries(name, values)]


@contextlib.contextmanager
def _written(name: str, data: Iterable[Any]) -> Iterator[str]:
    with tempfile.TemporaryDirectory(prefix="pegasus-") as directory:
        path = os.path.join(directory, f"{name}.jsonl")
        with spooling(), open(path, "w") as file:
            for number, row in enumerate(_entries(name, data)):
                if not isinstance(row, Mapping):
                    raise UserError(f"{name}[{number}] is a {type(row).__name__}. {_KINDS}")
                print(json.dumps(plain(row, _converted)), file=file)
            if not file.tell():
                raise UserError(f"{name} has no rows. Pass data that has some.")
        yield path


def _entries(name: str, data: Any) -> Iterable[Any]:
    if hasattr(data, "itertuples"):  # A DataFrame would give the names of its columns.
        columns = list(data.columns)
        for repeated in (column for column in columns if columns.count(column) > 1):
            raise UserError(f'{name} has the column "{repeated}" twice. Rename or drop one.')
        return (dict(zip(columns, row, strict=True)) for row in data.itertuples(False, None))
    # A set has another order in each process.
    if isinstance(data, Mapping | set | frozenset | bytes) or not _is_iterable(data):
        raise UserError(f"{name} is a {type(data).__name__}. {_KINDS}")
    entries: Iterable[Any] = data
    return entries


def _is_iterable(data: object) -> bool:
    return isinstance(data, Iterable) or hasattr(data, "__getitem__")


def _converted(value: Any) -> Any:
    """Stands in for a value that JSON lacks, and never makes a text of something that is none."""
    if isinstance(value, bytes):  # If they are not UTF-8, the reader reports the row.
        return value.decode(errors="surrogateescape")
    if hasattr(value, "tolist"):  # NumPy's and PyTorch's values.
        return plain(value.tolist(), _converted)
    if type(value).__name__ in ("NAType", "NaTType"):  # pandas' missing values.
        return None
    if isinstance(value, datetime.date | decimal.Decimal | uuid.UUID | os.PathLike):
        return str(value)
    return {"type": type(value).__name__}

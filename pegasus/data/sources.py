"""Opens the source that a pattern names."""

import gzip
import io
import json
import os
import tempfile
import zlib
from typing import IO, cast

from pegasus import files
from pegasus.data import blocks, patterns, synthetic, tfds_source, tfrecord
from pegasus.data.blocks import DataFile, Part, Source
from pegasus.data.jsonl import JsonLines
from pegasus.data.records import Format
from pegasus.data.spool import Spool
from pegasus.errors import UserError

_FORMATS: dict[str, Format] = {"jsonl": JsonLines(), "tfrecord": tfrecord.TfRecords()}
_GZIP_MAGIC = b"\x1f\x8b"


def open_source(pattern: str) -> Source:
    match patterns.parse(pattern):
        case patterns.TfdsPattern() as parsed:
            source = tfds_source.open_source(parsed)
        case patterns.SyntheticPattern(split):
            lines = "\n".join(json.dumps(pair._asdict()) for pair in synthetic.generate(split))
            source = _whole([_spooled(pattern, io.BytesIO(lines.encode()), JsonLines(), Spool())])
        case patterns.FilePattern(kind, glob):
            spool = Spool()
            source = _whole([_open_file(path, _FORMATS[kind], spool) for path in _match(glob)])
    if not source:
        raise UserError(f'The pattern "{pattern}" has no examples. Name data that has some.')
    return source


def _whole(data_files: list[DataFile]) -> Source:
    return Source([Part(file, range(file.index.examples)) for file in data_files])


def _match(glob: str) -> list[files.Path]:
    path = files.user_path(glob)
    if "**" in glob:
        raise UserError(f'"{glob}" uses **. Write one * for each level of directories.')
    with blocks.reading(path):
        # A file whose own name holds brackets needs no escaping.
        matches = [path] if path.exists() else files.glob(path)
        paths = [match for match in matches if not match.is_dir()]
    if matches and not paths:
        raise UserError(f'"{glob}" is a directory. Name its files, as in {matches[0]}/*.')
    if not paths:
        raise UserError(f'No file matches "{glob}" (looked for {path.resolve()}). Check the path.')
    return paths


def _open_file(path: files.Path, file_format: Format, spool: Spool) -> DataFile:
    if os.path.exists(path) and not os.path.isfile(path):
        raise UserError(f"{path} is a pipe, and training reads many times. Save it to a file.")
    with blocks.reading(path), path.open("rb") as stream:
        head = stream.read(16)
        # A record's length can begin with the same two bytes.
        if not head.startswith(_GZIP_MAGIC) or tfrecord.is_header(head):
            return DataFile.at(path, file_format)
        stream.seek(0)
        return _spooled(str(path), cast(IO[bytes], gzip.open(stream)), file_format, spool)


def _spooled(name: str, stream: IO[bytes], file_format: Format, spool: Spool) -> DataFile:
    with files.reported(f"unpack {name} in {tempfile.gettempdir()}", "Point TMPDIR at more room."):
        try:
            copy = spool.add(stream)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise UserError(f"{name} is a damaged gzip file ({error}). Copy it again.") from None
    index = blocks.scan(name, copy, file_format)
    return DataFile(name, file_format, lambda: index, spool.read)

"""Opens the source that a pattern names."""

import gzip
import hashlib
import json
import tempfile
import zlib
from collections.abc import Iterable, Mapping
from typing import IO, cast

from pegasus import files
from pegasus.data import blocks, patterns, registered, synthetic, tfds_source, tfrecord
from pegasus.data.blocks import DataFile, Index, Part, Source
from pegasus.data.jsonl import JsonLines
from pegasus.data.lines import TextLines
from pegasus.data.records import Format, TextPair
from pegasus.data.spool import Spool
from pegasus.errors import UserError
from pegasus.params.schema import Params

_GZIP_MAGIC = b"\x1f\x8b"


def open_source(
    pattern: str, params: Params | None = None, known: Mapping[str, Index] | None = None
) -> Source:
    """Opens examples that have targets, of which there must be some."""
    source = _open(pattern, params or Params(), known or {}, labelled=True)
    if not source:
        raise UserError(f'The pattern "{pattern}" has no examples. Name data that has some.')
    return source


def open_inputs(pattern: str, params: Params | None = None) -> Source:
    """Opens texts to be read once, so they may come from a pipe, and need no targets."""
    return _open(pattern, params or Params(), {}, labelled=False)


def files_of(*named: str | None) -> list[files.Path]:
    """Returns the files that the patterns name directly."""
    parsed = [patterns.parse(pattern) for pattern in named if pattern]
    return [path for p in parsed if isinstance(p, patterns.FilePattern) for path in _match(p.glob)]


def _open(pattern: str, params: Params, known: Mapping[str, Index], labelled: bool) -> Source:
    match patterns.parse(pattern):
        case patterns.TfdsPattern() as parsed:
            return tfds_source.open_source(parsed)
        case patterns.SyntheticPattern(split):
            return _generated(pattern, synthetic.generate(split))
        case patterns.RegisteredPattern(name, rest):
            return _generated(pattern, registered.pairs(name, rest, params))
        case patterns.FilePattern(kind, glob):
            file_format, spool = _format(kind, labelled), Spool()
            return _whole(
                [_open_file(path, file_format, spool, known, labelled) for path in _match(glob)]
            )


def _generated(name: str, pairs: Iterable[TextPair]) -> Source:
    with tempfile.TemporaryFile() as lines:
        with files.reported(
            f"keep {name} in {tempfile.gettempdir()}", "Point TMPDIR at more room."
        ):
            lines.writelines(json.dumps(pair._asdict()).encode() + b"\n" for pair in pairs)
            lines.seek(0)
        return _whole([_spooled(name, lines, JsonLines(), Spool())])


def _format(kind: str, labelled: bool) -> Format:
    fields = TextPair._fields if labelled else TextPair._fields[:1]
    if kind != "text":
        return JsonLines(fields) if kind == "jsonl" else tfrecord.TfRecords(fields)
    if labelled:
        raise UserError(
            "Plain text has no targets to train on or score against. Write JSON lines with "
            '"inputs" and "targets".'
        )
    return TextLines()


def _whole(data_files: list[DataFile]) -> Source:
    return Source([Part(file, range(file.index.examples)) for file in data_files])


def _match(glob: str) -> list[files.Path]:
    path = files.user_path(glob)
    if "**" in glob:
        raise UserError(f'"{glob}" uses **. Write one * for each level of directories.')
    with blocks.reading(path):
        # A file whose own name holds brackets needs no escaping.
        matches = [path] if path.exists() else files.matches(path)
        paths = [match for match in matches if not match.is_dir()]
    if matches and not paths:
        raise UserError(f'"{glob}" is a directory. Name its files, as in {matches[0]}/*.')
    if not paths:
        where = "" if "://" in glob else f" (looked for {path.resolve()})"
        raise UserError(f'No file matches "{glob}"{where}. Check the path.')
    return paths


def _open_file(
    path: files.Path,
    file_format: Format,
    spool: Spool,
    known: Mapping[str, Index],
    read_again: bool,
) -> DataFile:
    is_pipe = files.is_stream(path)
    if is_pipe and read_again:
        raise UserError(f"{path} is a pipe, and examples are read many times. Save it to a file.")
    with blocks.reading(path), path.open("rb") as opened:
        held = Spool()
        stream = held.add(opened) if is_pipe else opened
        head = stream.read(16)
        stream.seek(0)
        # A record's length can begin with the same two bytes.
        if head.startswith(_GZIP_MAGIC) and not tfrecord.is_header(head):
            return _spooled(str(path), cast(IO[bytes], gzip.open(stream)), file_format, spool)
        if is_pipe:
            return _spooled(str(path), stream, file_format, spool)
        identity = hashlib.sha256(f"{files.version(path)} {file_format}".encode()).hexdigest()
        file = DataFile.at(path, file_format, known.get(identity))
        file.identity = identity
        return file


def _spooled(name: str, stream: IO[bytes], file_format: Format, spool: Spool) -> DataFile:
    with files.reported(f"unpack {name} in {tempfile.gettempdir()}", "Point TMPDIR at more room."):
        try:
            copy = spool.add(stream)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise UserError(f"{name} is a damaged gzip file ({error}). Copy it again.") from None
    index = blocks.scan(name, copy, file_format)
    return DataFile(name, file_format, lambda: index, spool.read)

"""Opens and indexes a user's files, which may be gzipped, in any encoding, or pipes.

A file is read in place if its records can be found again by offset. Otherwise it is spooled.
"""

import contextlib
import dataclasses
import functools
import gzip
import hashlib
import io
import logging
import tempfile
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, Any, cast

from pegasus import charsets, files
from pegasus.data.formats import (
    BadRecord,
    Document,
    Fields,
    Format,
    Row,
    delimited,
    jsonl,
    lines,
    parquet,
    rows_of,
    tfrecord,
)
from pegasus.data.formats.jsonl import JsonLines
from pegasus.data.formats.tfrecord import TfRecords
from pegasus.data.sources.blocks import (
    DataFile,
    Index,
    RowFilter,
    Skipped,
    build_index,
    well_formed,
)
from pegasus.data.sources.spool import Spool, spooling
from pegasus.errors import UserError

_log = logging.getLogger(__name__)

_GZIP_MAGIC = b"\x1f\x8b"
_OTHER_KINDS = {
    b"PK\x03\x04": "a workbook or a zip archive. Save the sheet as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "an Office file. Save the sheet as CSV",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip",
    b"\xfd7zXZ\0": "compressed with xz. Unpack it, or use gzip",
    b"BZh91AY&SY": "compressed with bzip2. Unpack it, or use gzip",
    b"ARROW1\0": "an Arrow file. Save it as Parquet",
    b"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull`",
}


@contextlib.contextmanager
def _open_bytes(path: files.Path, kind: str) -> Iterator[tuple[IO[bytes], bool]]:
    """Yields a stream that can seek, and whether its offsets are those of the file on disk."""
    with contextlib.ExitStack() as stack:
        stream = stack.enter_context(path.open("rb"))
        if is_pipe := files.is_stream(path):
            stream = stack.enter_context(_copy(stream.read))
        elif files.is_remote(path):
            stream = io.BufferedReader(_Raw(stream), charsets.CHUNK)
        head = _head(stream)
        # A TFRecord's first length can begin with the same two bytes.
        is_gzip = head.startswith(_GZIP_MAGIC) and not tfrecord.is_header(head)
        try:
            if is_gzip:
                stream = cast(IO[bytes], gzip.GzipFile(fileobj=stream))
                if kind == "parquet":  # Parquet is read from its end.
                    stream = stack.enter_context(_copy(stream.read))
            _check_kind(path, _head(stream), kind)
            yield stream, not (is_pipe or is_gzip)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise UserError(f"{path} is a damaged gzip file ({error}). Copy it again.") from None


def _as_utf8(stream: IO[bytes], form: charsets.Form) -> IO[bytes]:
    """Returns a temporary copy with line feeds, in which a bad byte is still a bad byte."""
    text = charsets.opened(stream, form, "")
    copy = _copy(
        lambda size: text.read(size).replace(form.line_end, "\n").encode(errors="surrogateescape")
    )
    text.detach()
    return copy


def _copy(read: Callable[[int], bytes]) -> IO[bytes]:
    with spooling():
        copy = tempfile.TemporaryFile()  # noqa: SIM115
    while chunk := read(charsets.CHUNK):  # An error in reading is not TMPDIR's fault.
        with spooling():
            copy.write(chunk)
            copy.flush()
    copy.seek(0)
    return copy


def _head(stream: IO[bytes]) -> bytes:
    head = stream.read(32)
    stream.seek(0)
    return head


def _check_kind(path: files.Path, head: bytes, kind: str) -> None:
    if tfrecord.is_header(head):
        if kind != "tfrecord":
            raise UserError(f"{path} is a TFRecord file. Name it as tfrecord:{path}.")
        return
    if kind != "parquet" and head.startswith(parquet.MAGIC + b"\x15"):
        raise UserError(f"{path} is a Parquet file. Name it as parquet:{path}.")
    for magic, advice in _OTHER_KINDS.items():
        if head.startswith(magic):
            raise UserError(f"{path} is {advice}.")


class _Raw(io.RawIOBase):
    """Makes a standard stream of a file in a bucket, so that it can be buffered and decoded."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._inner.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = 0) -> int:
        self._inner.seek(offset, whence)
        return self.tell()

    def tell(self) -> int:
        return int(self._inner.tell())


_IN_PLACE = ("jsonl", "text", "tfrecord")
# The held-out examples of a file that is open for training need no second pass.
_open_files: weakref.WeakValueDictionary[str, DataFile] = weakref.WeakValueDictionary()


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """The settings that decide which examples a file yields."""

    kind: str
    fields: Fields
    row_filter: RowFilter
    most_bad: int = 0
    encoding: str = ""


def reported(path: files.Path) -> contextlib.AbstractContextManager[None]:
    return files.reported(f"read {path}", "Check the file and the pattern.")


def read_spans(path: files.Path, bounds: Sequence[int]) -> bytes:
    pieces = []
    with reported(path), path.open("rb") as stream:
        for start, end in zip(bounds[::2], bounds[1::2], strict=True):
            stream.seek(start)
            pieces.append(stream.read(end - start))
    return b"".join(pieces)


class FileOpener:
    def __init__(self, reading: ReadOptions, known: Mapping[str, Index]) -> None:
        """`known` has the indexes of an earlier start, by `DataFile.identity`."""
        self._reading, self._known = reading, known
        self._chosen: tuple[str, ...] = ()
        self._said: set[object] = set()

    def open(self, path: files.Path, targets: files.Path | None = None) -> DataFile:
        """Indexes a file. For line-aligned text, `targets` is the second file."""
        paths, reading = [path, *filter(None, [targets])], self._reading
        if pipes := list(filter(files.is_stream, paths)):
            if reading.fields.labelled:
                raise UserError(
                    f"{pipes[0]} is a pipe, and examples are read many times. Save it to a file."
                )
            with reported(path):
                return self._read(path, targets, "")
        with reported(path):
            # Whether the fields had to be those named makes no difference once they are found.
            alike = dataclasses.replace(
                reading, fields=dataclasses.replace(reading.fields, insists=True)
            )
            identity = hashlib.sha256(
                f"{list(map(files.version, paths))} {alike}".encode()
            ).hexdigest()
            if known := self._known.get(identity):
                file = self._in_place(
                    path, _format(reading.kind, tuple(known.fields)), known, identity
                )
            else:
                file = _open_files.get(identity) or self._read(path, targets, identity)
        _open_files[identity] = file
        return file

    def _read(self, path: files.Path, targets: files.Path | None, identity: str) -> DataFile:
        reading, name, skipped = self._reading, str(path), Skipped()
        self._chosen = ()
        try:
            with contextlib.ExitStack() as stack:
                opened, rows, in_place = self._rows(path, stack)
                if targets:
                    rows = lines.side_by_side(rows, self._rows(targets, stack)[1], str(targets))
                pairs = well_formed(name, rows, reading.most_bad, skipped)
                if reading.most_bad and not reading.fields.labelled:
                    # A bad row gets an empty answer, so that the others line up.
                    pairs, in_place = (pair or Document("") for pair in pairs), None
                if in_place and not targets:
                    made = build_index(pairs, opened.tell, reading.row_filter, skipped)
                    made.fields = list(self._chosen)
                    file = self._in_place(path, in_place, made, identity)
                else:
                    file = self._spool.add(name, pairs, reading.row_filter, skipped)
        except BadRecord as error:
            raise UserError(f"{name}: {error}") from None
        except UnicodeError as error:
            raise UserError(f"{name} cannot be decoded ({error}). Check text_encoding.") from None
        if self._chosen and self._is_news(self._chosen):
            reading.fields.warn_of_others(name, self._chosen)
        return file

    def _rows(
        self, path: files.Path, stack: contextlib.ExitStack
    ) -> tuple[IO[bytes], Iterator[Row], Format | None]:
        """Returns a stream, its rows, and their format if they can be read again from the file."""
        kind = self._reading.kind
        stream, is_the_file = stack.enter_context(_open_bytes(path, kind))
        if kind == "parquet":
            return stream, parquet.rows(stream, self._choose), None
        form = charsets.Form("utf-8", "\n") if kind == "tfrecord" else self._form(path, stream)
        if kind in ("json", "jsonl"):
            kind = _json_kind(stream, form, kind)
        if kind in _IN_PLACE:
            if not form.is_plain:
                stream = stack.enter_context(_as_utf8(stream, form))
            file_format = self._fitted(kind, stream, form.encoding)
            rows = rows_of(stream, file_format)
            if is_the_file and form.is_plain:
                return stream, rows, file_format
        elif kind == "json":
            text = stack.enter_context(charsets.opened(stream, form, None))
            rows = jsonl.array_rows(text, form.encoding, self._choose)
        else:
            text = stack.enter_context(charsets.opened(stream, form, ""))
            rows = delimited.Table(str(path), text, form.encoding, kind == "tsv").rows(self._choose)
        return stream, rows, None

    def _form(self, path: files.Path, stream: IO[bytes]) -> charsets.Form:
        try:
            form = charsets.sniff(stream, self._reading.encoding)
        except charsets.UnknownEncoding as error:
            raise UserError(
                f"{path} is {error} Or name its encoding, as in text_encoding=cp1251."
            ) from None
        if form.encoding == charsets.WINDOWS and not self._reading.encoding and self._is_news(form):
            _log.warning(
                f"{path} is not UTF-8, so it is read as Windows-1252. "
                "If it is not that either, set text_encoding."
            )
        return form

    def _fitted(self, kind: str, stream: IO[bytes], encoding: str) -> Format:
        if kind == "text":
            return lines.TextLines(encoding)
        unfitted = JsonLines(encoding) if kind == "jsonl" else TfRecords()
        file_format = unfitted.fitted(stream, self._choose)
        stream.seek(0)
        return file_format

    def _choose(self, columns: list[str]) -> tuple[str, ...]:
        self._chosen = self._reading.fields.choose(columns)
        return self._chosen

    def _in_place(
        self, path: files.Path, file_format: Format, made: Index, identity: str
    ) -> DataFile:
        read = functools.partial(read_spans, path)
        return DataFile(
            str(path), file_format, self._reading.row_filter, read, lambda: made, identity
        )

    def _is_news(self, fact: object) -> bool:
        """Tells whether this is the first time, so that a thousand files get one warning."""
        is_new = fact not in self._said
        self._said.add(fact)
        return is_new

    @functools.cached_property
    def _spool(self) -> Spool:
        return Spool()


def _format(kind: str, fields: tuple[str, ...]) -> Format:
    if kind == "text":
        return lines.TextLines()
    return TfRecords(fields) if kind == "tfrecord" else JsonLines(fields=fields)


def _json_kind(stream: IO[bytes], form: charsets.Form, named: str) -> str:
    """Tells JSON lines from a JSON array by the content, since the file's name may mislead."""
    head = stream.read(charsets.CHUNK).decode(form.encoding, "replace").lstrip("\ufeff \t\r\n")
    stream.seek(0)
    first_line = head.partition(form.line_end)[0].rstrip()
    if named == "jsonl":
        return "json" if first_line == "{" or head[:1] == "[" else "jsonl"
    return "jsonl" if head[:1] == "{" and first_line.endswith("}") else "json"

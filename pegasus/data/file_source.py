"""Indexes a user's files: in place if their records can be found again, or else in a spool."""

import contextlib
import dataclasses
import functools
import hashlib
import logging
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import IO

from pegasus import charsets, files
from pegasus.data import index, streams
from pegasus.data.blocks import DataFile
from pegasus.data.fields import Fields, NoSuchFields
from pegasus.data.formats import delimited, json_array, lines, parquet
from pegasus.data.formats.jsonl import JsonLines
from pegasus.data.formats.tfrecord import TfRecords
from pegasus.data.index import Index
from pegasus.data.records import BadFile, BadRecord, Document, Format, Row, rows_of
from pegasus.data.selection import Selection
from pegasus.data.spool import Spool
from pegasus.errors import UserError

_log = logging.getLogger(__name__)

_IN_PLACE = ("jsonl", "text", "tfrecord")
# The held-out examples of a file that is open for training need no second pass.
_open_files: weakref.WeakValueDictionary[str, DataFile] = weakref.WeakValueDictionary()


@dataclasses.dataclass(frozen=True)
class Reading:
    """All that decides what a file yields."""

    kind: str
    fields: Fields
    selection: Selection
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


class Opener:
    def __init__(self, reading: Reading, known: Mapping[str, Index]) -> None:
        """`known` has indexes from an earlier start, by `DataFile.identity`."""
        self._reading, self._known = reading, known
        self._chosen: tuple[str, ...] = ()
        self._said: set[object] = set()

    def open(self, path: files.Path, targets: files.Path | None = None) -> DataFile:
        """`targets` is the partner of a line-aligned file."""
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
        reading, name, skipped = self._reading, str(path), index.Skipped()
        self._chosen = ()
        try:
            with contextlib.ExitStack() as stack:
                opened, rows, in_place = self._rows(path, stack)
                if targets:
                    rows = lines.side_by_side(rows, self._rows(targets, stack)[1], str(targets))
                pairs = index.well_formed(name, rows, reading.most_bad, skipped)
                if reading.most_bad and not reading.fields.labelled:
                    # A bad row gets an empty answer, so that the others line up.
                    pairs, in_place = (pair or Document("") for pair in pairs), None
                if in_place and not targets:
                    made = index.build(pairs, opened.tell, reading.selection, skipped)
                    made.fields = list(self._chosen)
                    file = self._in_place(path, in_place, made, identity)
                else:
                    file = self._spool.add(name, pairs, reading.selection, skipped)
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
        opened = stack.enter_context(streams.opened(path, self._reading.kind))
        stream, kind = opened.stream, self._reading.kind
        if kind == "parquet":
            return stream, parquet.rows(stream, self._choose), None
        form = charsets.Form("utf-8", "\n") if kind == "tfrecord" else self._form(path, stream)
        if kind in ("json", "jsonl"):
            kind = _json_kind(stream, form, kind)
        if kind in _IN_PLACE:
            if not form.is_plain:
                stream = stack.enter_context(streams.as_utf8(stream, form))
            file_format = self._fitted(kind, stream, form.encoding)
            rows = rows_of(stream, file_format)
            if opened.is_the_file and form.is_plain:
                return stream, rows, file_format
        elif kind == "json":
            text = stack.enter_context(charsets.opened(stream, form, None))
            rows = json_array.rows(text, form.encoding, self._choose)
        else:
            text = stack.enter_context(charsets.opened(stream, form, ""))
            rows = delimited.Table(str(path), text, form.encoding, kind == "tsv").rows(self._choose)
        return stream, _checked_for_a_cut(rows, opened), None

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
            str(path), file_format, self._reading.selection, read, lambda: made, identity
        )

    def _is_news(self, fact: object) -> bool:
        """So that a thousand files alike get one warning."""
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
    """People save either form under either name."""
    head = stream.read(charsets.CHUNK).decode(form.encoding, "replace").lstrip("\ufeff \t\r\n")
    stream.seek(0)
    first_line = head.partition(form.line_end)[0].rstrip()
    if named == "jsonl":
        return "json" if first_line == "{" or head[:1] == "[" else "jsonl"
    return "jsonl" if head[:1] == "{" and first_line.endswith("}") else "json"


def _checked_for_a_cut(rows: Iterator[Row], opened: streams.Opened) -> Iterator[Row]:
    """The last row of a gzip file that was cut may look whole, and is not."""
    last = None
    for row in rows:
        if last:
            yield last
        last = row
        # Damage can be the cut's doing, but wrong columns cannot.
        is_fatal = isinstance(row.content, NoSuchFields if opened.is_cut_short else BadFile)
        if is_fatal:
            yield row
            return
    if opened.is_cut_short:
        cut = BadRecord("the gzip file ends in the middle, about here. Copy it again.")
        yield (last or Row("line", 1, cut))._replace(content=cut)
    elif last:
        yield last

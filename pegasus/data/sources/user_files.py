"""Opens and indexes a user's files, which may be compressed, in any encoding, or pipes.

A file is read in place if its records can be found again by offset. Otherwise it is spooled.
"""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import logging
import os
import re
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import IO

from pegasus import files, terminal, text_files
from pegasus.data.formats import (
    BadFile,
    BadRecord,
    Document,
    Format,
    Row,
    TextPair,
    arrow,
    delimited,
    json_file,
    lines,
    rows_of,
    xlsx,
)
from pegasus.data.formats.fields import Fields, NoSuchFields, refuse_answers_in_inputs
from pegasus.data.formats.jsonl import JsonLines
from pegasus.data.formats.selection import Selection
from pegasus.data.formats.tfrecord import TfRecords
from pegasus.data.sources import cache, unpacking
from pegasus.data.sources.blocks import DataFile
from pegasus.data.sources.index import Index, RowFilter, Skipped, build_index, well_formed
from pegasus.data.sources.spool import Spool
from pegasus.errors import UserError

_log = logging.getLogger(__name__)


def _as_utf8(stream: IO[bytes], encoding: str, line_end: str) -> IO[bytes]:
    """Returns a temporary copy with line feeds, in which a bad byte is still a bad byte."""
    text = text_files.opened(stream, encoding, "")
    copy = unpacking.copy(
        lambda size: text.read(size).replace(line_end, "\n").encode(errors="surrogateescape")
    )
    text.detach()
    return copy


_IN_PLACE = ("jsonl", "text", "tfrecord")
_ROWS_TO_JUDGE = 100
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
    table: str = ""  # The key or the sheet that holds the rows.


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
    """Opens the files of one pattern."""

    def __init__(
        self,
        name: str,
        paths: Sequence[Sequence[files.Path]],
        reading: ReadOptions,
        known: Mapping[str, Index],
    ) -> None:
        """Each of `paths` is one file, or for line-aligned text the inputs and the targets.

        `known` has the indexes of the run's earlier start, by `DataFile.identity`.
        """
        self._paths, self._reading, self._known = paths, reading, known
        where = name if files.is_remote(name) else os.path.abspath(files.user_path(name))
        self._cache = cache.Cache(name, f"{where} {reading}")
        self._chosen: Selection | None = None
        self._columns: Sequence[str] = ()
        self._said: set[object] = set()
        self._warnings: dict[str, list[str]] = {}

    def open(self) -> list[DataFile]:
        identities = list(map(self._identity, self._paths))
        opened = list(map(self._open, identities, self._paths))
        # Inputs to be summarized are read once, so a copy of them would only take room.
        if self._reading.fields.labelled:
            self._cache.save(dict(zip(identities, opened, strict=True)), self._warnings)
        return opened

    def _identity(self, paths: Sequence[files.Path]) -> str:
        """A pipe has none."""
        if pipes := list(filter(files.is_stream, paths)):
            if self._reading.fields.labelled:
                raise UserError(
                    f"{pipes[0]} is a pipe, and examples are read many times. Save it to a file."
                )
            return ""
        with reported(paths[0]):
            versions = list(map(files.version, paths))
        return hashlib.sha256(f"{versions} {self._reading}".encode()).hexdigest()

    def _open(self, identity: str, paths: Sequence[files.Path]) -> DataFile:
        path, cached = paths[0], self._cache.contents.get(identity)
        if cached:
            self._warnings[identity] = cached.warnings
        if known := self._known.get(identity):
            file = self._indexed(path, known, identity)
        elif is_open := _open_files.get(identity):
            file = is_open
        elif cached := self._cache.sound(identity):
            for warning in cached.warnings:
                _log.warning(warning)
            if cached.shift is None:
                file = self._indexed(path, cached.index, identity)
            else:
                file = self._cache.spooled(str(path), cached, self._reading.row_filter)
        else:
            with reported(path), cache.recorded_warnings() as self._warnings[identity]:
                file = self._read(identity, *paths)
        if identity:
            _open_files[identity] = file
        return file

    def check_fields(self) -> None:
        """Reads no further than the first row, and leaves any other fault to `open`."""
        path = self._paths[0][0]
        # Reaching the first row may mean unpacking the whole file.
        if files.is_stream(path) or self._identity(self._paths[0]) in self._cache.contents:
            return
        with reported(path), contextlib.ExitStack() as stack:
            try:
                first = next(self._rows(path, stack)[1], None)
            except NoSuchFields as error:
                raise UserError(f"{path}: {error}") from None
            except (BadFile, UnicodeError):
                return
        if first and isinstance(first.content, NoSuchFields):
            raise UserError(f"{path}, {first.unit} {first.number}: {first.content}")

    def _read(self, identity: str, path: files.Path, targets: files.Path | None = None) -> DataFile:
        reading, name, skipped = self._reading, str(path), Skipped()
        self._chosen = None
        try:
            with terminal.busy(f"reading {name}"), contextlib.ExitStack() as stack:
                opened, rows, in_place = self._rows(path, stack)
                rows = _counted(name, rows, stack)
                if targets:
                    rows = lines.side_by_side(rows, self._rows(targets, stack)[1], str(targets))
                pairs = well_formed(name, rows, reading.most_bad, skipped)
                if reading.fields.guesses_inputs:
                    pairs = self._without_answers(pairs)
                if reading.most_bad and not reading.fields.labelled:
                    # A bad row gets an empty answer, so that the others line up.
                    pairs, in_place = (pair or Document("") for pair in pairs), None
                if in_place and not targets:
                    made = build_index(pairs, opened.tell, reading.row_filter, skipped)
                    made.selection = list(self._chosen or ())
                    file = self._in_place(path, in_place, made, identity)
                else:
                    file = self._spool.add(name, pairs, reading.row_filter, skipped)
        except BadRecord as error:
            raise UserError(f"{name}: {error}") from None
        except UnicodeError as error:
            raise UserError(f"{name} cannot be decoded ({error}). Check text_encoding.") from None
        if self._chosen and self._is_news(self._chosen):
            reading.fields.log_substitutes(name, self._chosen)
        return file

    def _without_answers(self, pairs: Iterator[TextPair | None]) -> Iterator[TextPair | None]:
        """Passes the pairs on one by one, and refuses a column that holds their targets."""
        first = []
        for pair in itertools.islice(pairs, _ROWS_TO_JUDGE):
            first.append(pair)
            yield pair
        if self._chosen:
            refuse_answers_in_inputs(filter(None, first), self._chosen, self._columns)
        yield from pairs

    def _rows(
        self, path: files.Path, stack: contextlib.ExitStack
    ) -> tuple[IO[bytes], Iterator[Row], Format | None]:
        """Returns a stream, its rows, and their format if they can be read again from the file."""
        kind, table, name = self._reading.kind, self._reading.table, str(path)
        stream, is_the_file = stack.enter_context(unpacking.open_bytes(path, kind))
        if kind in ("parquet", "arrow"):
            return stream, arrow.rows(stream, kind, self._choose), None
        if kind == "xlsx":
            return stream, xlsx.rows(name, stream, self._choose, table), None
        head, encoding = ("", "utf-8") if kind == "tfrecord" else self._head(name, stream)
        line_end = text_files.line_end(head)
        if kind in ("json", "jsonl"):
            kind = "json" if table else _json_kind(head, line_end, kind)
        if kind in _IN_PLACE:
            if not (is_plain := (encoding, line_end) == ("utf-8", "\n")):
                stream = stack.enter_context(_as_utf8(stream, encoding, line_end))
            file_format = self._fitted(kind, stream, encoding)
            rows = rows_of(stream, file_format)
            if is_the_file and is_plain:
                return stream, rows, file_format
        elif kind == "json":
            text = stack.enter_context(text_files.opened(stream, encoding, None))
            rows = json_file.rows(name, text, encoding, self._choose, table)
        else:
            text = stack.enter_context(text_files.opened(stream, encoding, ""))
            rows = delimited.Table(name, text, encoding, kind == "tsv").rows(self._choose)
        return stream, rows, None

    def _head(self, name: str, stream: IO[bytes]) -> tuple[str, str]:
        """Returns the start of a text file and its encoding, and rewinds the stream."""
        data = stream.read(text_files.CHUNK)
        stream.seek(0)
        head, encoding = text_files.text_and_encoding(data, self._reading.encoding)
        # UTF-16 without a mark can be valid UTF-8, but no header or JSON has a zero byte.
        if self._reading.kind != "text" and re.match("[^\r\n\0]*\0", head):
            raise UserError(f"{name}, line 1: {text_files.not_text(encoding)}")
        return head, encoding

    def _fitted(self, kind: str, stream: IO[bytes], encoding: str) -> Format:
        if kind == "text":
            return lines.TextLines(encoding)
        unfitted = JsonLines(encoding) if kind == "jsonl" else TfRecords()
        file_format = unfitted.fitted(stream, self._choose)
        stream.seek(0)
        return file_format

    def _choose(self, columns: Sequence[str]) -> Selection:
        self._chosen, self._columns = self._reading.fields.choose(columns), columns
        return self._chosen

    def _indexed(self, path: files.Path, index: Index, identity: str) -> DataFile:
        file_format = _format(self._reading.kind, Selection(*index.selection))
        return self._in_place(path, file_format, index, identity)

    def _in_place(
        self, path: files.Path, file_format: Format, made: Index, identity: str
    ) -> DataFile:
        read = functools.partial(read_spans, path)
        return DataFile(
            str(path), file_format, self._reading.row_filter, read, lambda: made, identity
        )

    def _is_news(self, fact: object) -> bool:
        """Tells whether this is the first time, so that a thousand files get one line."""
        is_new = fact not in self._said
        self._said.add(fact)
        return is_new

    @functools.cached_property
    def _spool(self) -> Spool:
        return Spool(is_private=not self._reading.fields.labelled)


def _counted(name: str, rows: Iterator[Row], stack: contextlib.ExitStack) -> Iterator[Row]:
    row = Row("row", 0, Document(""))
    stack.enter_context(terminal.activity(lambda: f"Reading {name}, {row.unit} {row.number:,}."))
    for row in rows:
        yield row


def _format(kind: str, selection: Selection) -> Format:
    if kind == "text":
        return lines.TextLines()
    return TfRecords(selection) if kind == "tfrecord" else JsonLines(selection=selection)


def _json_kind(head: str, line_end: str, named: str) -> str:
    """Tells JSON lines from a JSON array by the content, since the file's name may mislead."""
    head = head.lstrip("\ufeff \t\r\n")
    first_line, _, rest = head.partition(line_end)
    is_an_object = head[:1] == "{" and first_line.rstrip().endswith("}")
    if (
        is_an_object
        and not rest.strip()
        and len(head.encode(errors="replace")) < text_files.CHUNK // 4
    ):
        return "json"  # The file's only object may hold the rows.
    if named == "jsonl":
        return "json" if first_line.rstrip() == "{" or head[:1] == "[" else "jsonl"
    return "jsonl" if is_an_object and rest.strip() else "json"

"""Opens a file as a stream of bytes that can seek, though it be compressed, remote or a pipe."""

import bz2
import contextlib
import gzip
import io
import lzma
import re
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any, cast

from pegasus import files, text_files
from pegasus.data.formats import OTHER_SHAPES, arrow, tfrecord
from pegasus.data.sources.spool import spooling
from pegasus.errors import UserError

_ZIP = b"PK\x03\x04"
# How the files of each kind of compression begin.
_COMPRESSIONS = {
    "gzip": rb"\x1f\x8b",
    "bzip2": rb"BZh[1-9]1AY&SY",
    "xz": rb"\xfd7zXZ\0",
    "zstd": rb"\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18",
    "zip": _ZIP,
}
_OTHER_KINDS = {
    b"\xd0\xcf\x11\xe0": "an old or encrypted Office file. Save it as .xlsx, without a password",
    b"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull`",
}
_READ_FROM_THE_END = ("parquet", "arrow", "xlsx")
_DAMAGE = (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)


@contextlib.contextmanager
def open_bytes(path: files.Path, kind: str) -> Iterator[tuple[IO[bytes], bool]]:
    """Yields the stream, and whether its offsets are those of the file on disk."""
    with contextlib.ExitStack() as stack:
        stream = stack.enter_context(_seekable(path))
        compression = _compression(stream, kind)
        with _damage_reported(path, compression):
            if compression:
                stream = stack.enter_context(_unpacked(path, stream, compression))
                if kind in _READ_FROM_THE_END:
                    stream = stack.enter_context(copy(stream.read))
            _check_kind(path, _head(stream), kind)
            yield stream, not (compression or files.is_stream(path))


def name_in_zip(path: files.Path) -> str:
    with _seekable(path) as stream, _damage_reported(path, "zip"):
        return _only_member(path, zipfile.ZipFile(stream)).filename


def copy(read: Callable[[int], bytes]) -> IO[bytes]:
    """Returns a temporary file with all that `read` gives."""
    with spooling():
        file = tempfile.TemporaryFile()  # noqa: SIM115
    while chunk := read(text_files.CHUNK):  # An error in reading is not TMPDIR's fault.
        with spooling():
            file.write(chunk)
            file.flush()
    file.seek(0)
    return file


@contextlib.contextmanager
def _seekable(path: files.Path) -> Iterator[IO[bytes]]:
    with path.open("rb") as stream:
        if files.is_stream(path):
            with copy(stream.read) as copied:
                yield copied
        else:
            yield (
                io.BufferedReader(_Raw(stream), text_files.CHUNK)
                if files.is_remote(path)
                else stream
            )


def _compression(stream: IO[bytes], kind: str) -> str:
    head = _head(stream)
    if tfrecord.is_header(head):  # Its first length can begin with any bytes.
        return ""
    if kind == "xlsx" and head.startswith(_ZIP):
        with contextlib.suppress(zipfile.BadZipFile):
            if not _is_a_workbook(zipfile.ZipFile(stream)):
                return "zip"
        stream.seek(0)
        return ""
    return next((name for name, start in _COMPRESSIONS.items() if re.match(start, head)), "")


def _unpacked(path: files.Path, stream: IO[bytes], compression: str) -> IO[bytes]:
    if compression == "zip":
        archive = zipfile.ZipFile(stream)
        try:
            return archive.open(_only_member(path, archive))
        except RuntimeError as error:  # It needs a password, or a method that Python lacks.
            raise UserError(f"Cannot open {path} ({error}). Unpack it yourself.") from None
    if compression == "zstd":
        import pyarrow

        return copy(pyarrow.CompressedInputStream(stream, "zstd").read)  # Which cannot seek.
    openers: dict[str, Any] = {"gzip": gzip.open, "bzip2": bz2.open, "xz": lzma.open}
    return cast(IO[bytes], openers[compression](stream))


@contextlib.contextmanager
def _damage_reported(path: files.Path, compression: str) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        if not compression or getattr(error, "errno", None) or files.may_pass(error):
            raise
        raise UserError(
            f"{path} is a damaged {compression} file ({error}). Copy it again, or unpack it."
        ) from None


def _is_a_workbook(archive: zipfile.ZipFile) -> bool:
    return "[Content_Types].xml" in archive.namelist()


def _only_member(path: files.Path, archive: zipfile.ZipFile) -> zipfile.ZipInfo:
    if _is_a_workbook(archive):
        raise UserError(f"{path} is a workbook. Name it as xlsx:{path}.")
    # macOS adds hidden files to an archive.
    members = [m for m in archive.infolist() if not re.search(r"(^|/)(\.[^/]*)?$", m.filename)]
    if len(members) != 1:
        listed = ", ".join(member.filename for member in members[:5]) or "nothing"
        raise UserError(f"{path} holds {len(members)} files ({listed}). Unpack it, and name one.")
    return members[0]


def _head(stream: IO[bytes]) -> bytes:
    head = stream.read(32)
    stream.seek(0)
    return head


def _check_kind(path: files.Path, head: bytes, kind: str) -> None:
    found = {
        "tfrecord": ("a TFRecord file", tfrecord.is_header(head)),
        "parquet": ("a Parquet file", head.startswith(arrow.PARQUET_MAGIC + b"\x15")),
        "arrow": ("an Arrow file", head.startswith((arrow.ARROW_MAGIC, b"\xff" * 4))),
    }
    for real_kind, (what, is_one) in found.items():
        if is_one and kind != real_kind:
            raise UserError(f"{path} is {what}. Name it as {real_kind}:{path}.")
        if is_one:
            return
    for magic, advice in _OTHER_KINDS.items():
        if head.startswith(magic):
            raise UserError(f"{path} is {advice}.")
    if kind != "xlsx" and any(re.match(start, head) for start in _COMPRESSIONS.values()):
        raise UserError(f"{path} is compressed twice. Unpack it once. {OTHER_SHAPES}")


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

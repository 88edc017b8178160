"""Opens the bytes of a file, whether it is gzipped or a pipe."""

import contextlib
import gzip
import io
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from pegasus import charsets, files
from pegasus.data.formats import parquet, tfrecord
from pegasus.errors import UserError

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


class Opened(NamedTuple):
    stream: IO[bytes]  # Can seek, though perhaps slowly.
    is_the_file: bool  # Its offsets are those of the file on disk.
    unzipper: "_Unzipper | None" = None

    @property
    def is_cut_short(self) -> bool:
        """Is known once all has been read."""
        return bool(self.unzipper and self.unzipper.is_cut_short)


@contextlib.contextmanager
def opened(path: files.Path, kind: str) -> Iterator[Opened]:
    with contextlib.ExitStack() as stack:
        stream = stack.enter_context(path.open("rb"))
        if is_pipe := files.is_stream(path):
            stream = stack.enter_context(_copy(stream))
        elif files.is_remote(path):
            stream = io.BufferedReader(_Raw(stream), charsets.CHUNK)
        unzipper = None
        # A record's length can begin with the same two bytes.
        if _head(stream).startswith(_GZIP_MAGIC) and not tfrecord.is_header(_head(stream)):
            unzipper = _Unzipper(gzip.GzipFile(fileobj=stream), str(path))
            stream = io.BufferedReader(unzipper, charsets.CHUNK)
            if kind == "parquet":  # Which is read from its end.
                stream = stack.enter_context(_copy(stream))
        _check_kind(path, _head(stream), kind)
        yield Opened(stream, not (is_pipe or unzipper), unzipper)


def as_utf8(stream: IO[bytes], form: charsets.Form) -> IO[bytes]:
    """Returns a temporary copy with line feeds, in which a bad byte is still one."""
    copy = tempfile.TemporaryFile()  # noqa: SIM115
    text = charsets.opened(stream, form, "")
    with spooling():
        while chunk := text.read(charsets.CHUNK):
            copy.write(chunk.replace(form.line_end, "\n").encode(errors="surrogateescape"))
        copy.seek(0)
    text.detach()
    return copy


def spooling() -> contextlib.AbstractContextManager[None]:
    return files.reported(f"keep data in {tempfile.gettempdir()}", "Point TMPDIR at more room.")


def _copy(stream: IO[bytes]) -> IO[bytes]:
    with spooling():
        copy = tempfile.TemporaryFile()  # noqa: SIM115
        shutil.copyfileobj(stream, copy)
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
    """Makes a standard stream of anything that can read and seek."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = 0) -> int:
        self._inner.seek(offset, whence)
        return self.tell()

    def tell(self) -> int:
        return int(self._inner.tell())

    def _read(self, size: int) -> bytes:
        return bytes(self._inner.read(size))


class _Unzipper(_Raw):
    """Ends quietly where a cut file does, so that the records before the cut can be used."""

    def __init__(self, inner: gzip.GzipFile, name: str) -> None:
        super().__init__(inner)
        self._name, self.is_cut_short = name, False

    def _read(self, size: int) -> bytes:
        try:
            return bytes(self._inner.read1(size))
        except EOFError:
            self.is_cut_short = True
            return b""
        except (gzip.BadGzipFile, zlib.error) as error:
            raise UserError(
                f"{self._name} is a damaged gzip file ({error}). Copy it again."
            ) from None

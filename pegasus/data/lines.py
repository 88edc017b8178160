"""Plain text: one document a line, with no targets. A blank line is an empty document."""

from collections.abc import Iterator
from typing import IO, ClassVar

from pegasus.data.records import BadRecord, TextPair


class TextLines:
    unit: ClassVar[str] = "line"

    def split(self, stream: IO[bytes]) -> Iterator[bytes]:
        return iter(stream.readline, b"")

    def parse(self, record: bytes) -> TextPair:
        if b"\r" in record.rstrip() and not record.endswith(b"\n"):
            raise BadRecord("lines end in a bare carriage return. Save it with LF or CRLF.")
        return TextPair(plain_text(record), "")


def plain_text(data: bytes) -> str:
    """Returns the text without its byte-order mark, carriage returns and last line end."""
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise BadRecord("not UTF-8 text. Save it as UTF-8.")
    return text.replace("\r\n", "\n").rstrip("\r\n")

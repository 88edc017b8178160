"""Text files as people save them: UTF-8, UTF-16, UTF-32 or Windows-1252, with any line ends."""

import codecs
import io
import re
from typing import IO, NamedTuple

CHUNK = 2**20
WINDOWS = "cp1252"
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_UNDECODED = re.compile("[\udc80-\udcff]")
# What UTF-8's accents and punctuation look like when they are read as Windows-1252.
_MISREAD_UTF8 = re.compile("Ã[\xa1-\xbf]|â€[™œ“”\u02dc¦¢]")


class Form(NamedTuple):
    encoding: str
    line_end: str  # "\n", which covers CRLF too, or "\r".
    overrules: bool = False  # The text is Unicode, though another encoding was named.

    @property
    def is_plain(self) -> bool:
        return self[:2] == ("utf-8", "\n")


class UnknownEncoding(ValueError):
    pass


def sniff(stream: IO[bytes], encoding: str = "") -> Form:
    """Finds the encoding and the line end, and rewinds the stream.

    `encoding` applies unless the file is clearly Unicode, since a run's files may differ.
    """
    head = stream.read(CHUNK)
    marked = next((name for mark, name in _MARKS.items() if head.startswith(mark)), "")
    found = marked or _unmarked_utf16(head[:4096]) or _eight_bit(head, stream, encoding)
    stream.seek(0)
    text = head.decode(found, "replace")
    # A stray CR in a file of LFs is part of its line.
    line_end = "\r" if "\r" in text and "\n" not in text else "\n"
    differs = encoding and not text.isascii() and head.decode(encoding, "replace") != text
    return Form(found, line_end, bool(differs))


def opened(stream: IO[bytes], form: Form, newline: str | None) -> io.TextIOWrapper:
    """Decodes the stream. A bad byte becomes a character that `fault` finds."""
    return io.TextIOWrapper(stream, form.encoding, "pegasus.marked", newline)


def fault(text: str, encoding: str) -> str:
    """Says why a text is not what its file's encoding promised, if it is not."""
    if text.isascii():
        return ""
    if _UNDECODED.search(text):
        return f"not {encoding.upper()} text, as the rest is. Save it as UTF-8."
    if encoding == WINDOWS and _MISREAD_UTF8.search(text):
        return "UTF-8 text among Windows-1252. Save it all as UTF-8."
    return ""


def decode(data: bytes, encoding: str = "") -> str:
    """Returns a whole small file, with line feeds and no byte-order mark."""
    stream = io.BytesIO(data)
    form = sniff(stream, encoding)
    text = opened(stream, form, "").read()
    if problem := fault(text, form.encoding) or ("not text. Save it as UTF-8." * ("\0" in text)):
        raise UnknownEncoding(problem)
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace(form.line_end, "\n")


def _unmarked_utf16(head: bytes) -> str:
    """Recognises UTF-16 without a byte-order mark: in Latin text, every other byte is zero."""
    even, odd = head[::2].count(0), head[1::2].count(0)
    if (
        2 * max(even, odd) > len(head) / 2
        and 10 * min(even, odd) < max(even, odd)
        and not len(head) % 2
    ):
        return "utf-16-le" if odd > even else "utf-16-be"
    return ""


def _eight_bit(chunk: bytes, stream: IO[bytes], named: str) -> str:
    """Chooses between UTF-8 and an 8-bit encoding, by the first chunk that is not ASCII."""
    while chunk and chunk.isascii():
        if named and _hides_in_ascii(chunk, named):
            return named
        chunk = stream.read(CHUNK)
    rest = stream.read(4)  # The chunk may end within a character.
    text, _ = codecs.utf_8_decode(chunk + rest, "surrogateescape", len(rest) < 4)
    wrong = len(_UNDECODED.findall(text))
    right = len(text) - len(text.encode("ascii", "ignore")) - wrong
    if not wrong or (right >= wrong and not named):
        return "utf-8"
    if named:
        return named
    # Western text has a few accents among plain letters. Other scripts have nothing else.
    runs = list(map(len, re.findall(rb"[\x80-\xff]+", chunk)))
    if 2 * sum(run for run in runs if run > 3) > max(sum(runs), 8):
        raise UnknownEncoding("neither Unicode nor Windows-1252 text. Save it as UTF-8.")
    return WINDOWS


def _hides_in_ascii(chunk: bytes, named: str) -> bool:
    """ISO-2022-JP and UTF-7 write any text with ASCII's bytes, and UTF-16 does so for Russian."""
    if b"text".decode(named, "replace") != "text":
        return b"\0" in chunk
    return chunk.decode(named, "replace") != chunk.decode()


codecs.register_error("pegasus.marked", lambda error: ("\udc80", error.end))

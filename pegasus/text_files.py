"""Turns the bytes of a text file into text. An encoding is never guessed.

A byte-order mark decides. Without one, the encoding is the one that was named, or else UTF-8.
"""

import codecs
import io
import re
from typing import IO

from pegasus.errors import UserError

CHUNK = 2**20
# A byte that cannot be decoded becomes this, so that the error can name its line.
BAD_BYTE = "\udc80"
_MARK_BAD_BYTES = "pegasus.mark"
codecs.register_error(_MARK_BAD_BYTES, lambda error: (BAD_BYTE, error.end))

SAVE_AS_UTF8 = "Save it as UTF-8."
_OR_NAME_IT = "Save it as UTF-8, or name its encoding, as in text_encoding=cp1252."


def text_and_encoding(data: bytes, named: str) -> tuple[str, str]:
    """Returns the text, with any bad bytes marked, and the name of the encoding that applied."""
    import webencodings  # Preflight's toolchain imports this module, and reads no text.

    # Python's own names, since it knows encodings that the web does not.
    unmarked = webencodings.Encoding(named, codecs.lookup(named or "utf-8"))
    text, applied = webencodings.decode(data, unmarked, _MARK_BAD_BYTES)
    return text, applied.codec_info.name


def opened(stream: IO[bytes], encoding: str, newline: str | None) -> io.TextIOWrapper:
    """Decodes a stream by the encoding that applied to its start, with any bad bytes marked."""
    return io.TextIOWrapper(stream, encoding, _MARK_BAD_BYTES, newline)


def line_end(text: str) -> str:
    """Returns LF, which covers CRLF too, or CR. A stray CR in a file of LFs is part of its line."""
    return "\r" if "\r" in text and "\n" not in text else "\n"


def not_text(encoding: str, fix: str = _OR_NAME_IT) -> str:
    return f"not {encoding.upper()} text. {fix}"


def checked(text: str, name: str, encoding: str, fix: str = _OR_NAME_IT, line: int = 1) -> str:
    """Returns the text with line feeds, or refuses a bad or zero byte. It begins at `line`."""
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace(line_end(text), "\n")
    if bad := re.search(f"[\0{BAD_BYTE}]", text):
        line += text.count("\n", 0, bad.start())
        raise UserError(f"{name}, line {line}: {not_text(encoding, fix)}")
    return text


def decode(data: bytes, name: str, encoding: str = "", fix: str = _OR_NAME_IT) -> str:
    """Returns a whole small file, with line feeds. `name` is what an error calls the file."""
    text, applied = text_and_encoding(data, encoding)
    return checked(text, name, applied, fix)

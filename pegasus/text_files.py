"""Turns the bytes of a text file into text. An encoding is never guessed.

A byte-order mark decides. Without one, the encoding is the one that was named, or else UTF-8.
"""

import codecs
import re

import webencodings

from pegasus.errors import UserError

# A byte that cannot be decoded becomes this, so that the error can name its line.
_BAD_BYTE = "\udc80"
MARK_BAD_BYTES = "pegasus.mark"
codecs.register_error(MARK_BAD_BYTES, lambda error: (_BAD_BYTE, error.end))

_FIX = "Save it as UTF-8, or name its encoding, as in text_encoding=cp1252."


def decode_leniently(data: bytes, encoding: str) -> tuple[str, str]:
    """Returns the text, with any bad bytes marked, and the name of the encoding that applied."""
    # Python's own names, since it knows encodings that the web does not.
    named = webencodings.Encoding(encoding, codecs.lookup(encoding or "utf-8"))
    text, applied = webencodings.decode(data, named, MARK_BAD_BYTES)
    return text, applied.codec_info.name


def has_bad_bytes(text: str) -> bool:
    return _BAD_BYTE in text


def not_text(encoding: str, fix: str = _FIX) -> str:
    return f"not {encoding.upper()} text. {fix}"


def decode(data: bytes, name: str, encoding: str = "", fix: str = _FIX, first_line: int = 1) -> str:
    """Returns a whole small file, with line feeds. `name` is what an error calls the file."""
    text, applied = decode_leniently(data, encoding)
    text = text.replace("\r\n", "\n") if "\n" in text else text.replace("\r", "\n")
    if bad := re.search(f"[\0{_BAD_BYTE}]", text):
        line = first_line + text.count("\n", 0, bad.start())
        raise UserError(f"{name}, line {line}: {not_text(applied, fix)}")
    return text

"""Finds a document's sentences, and the terms by which they are compared."""

import itertools
import re
from collections.abc import Iterator

from pegasus.text import words

_SEPARATOR = "[SEP]"
_BREAK = re.compile(
    r"\[SEP\]"
    rf"|[{words.STOPS}]\s+"
    # Chinese and Japanese close their quotes after a stop.
    rf"|(?:[{words.UNSPACED_STOPS}]+|\uff0e(?!\d))[\u300d\u300f\u201d\u2019\uff09\u3011]*\s*"
)
_ASCII_WORD = re.compile("[a-z0-9]+")


def split(text: str) -> Iterator[str]:
    """Reads no further than is asked for. White space stays with the sentence before it."""
    start = 0
    for found in _BREAK.finditer(text):
        if sentence := text[start : found.start() if found[0] == _SEPARATOR else found.end()]:
            yield sentence
        start = found.end()
    if start < len(text):
        yield text[start:]


def has_an_end(text: str) -> bool:
    return bool(_BREAK.search(text + " "))


def first_words(text: str, count: int) -> str:
    found = [word[0] for word in itertools.islice(re.finditer("[^ ]+", text), count + 1)]
    return " ".join(found[:count]) if len(found) > count else text


def terms(sentence: str, stop_words: frozenset[str]) -> list[str]:
    # The same words either way, and ten times as fast.
    found = _ASCII_WORD.findall(sentence.lower()) if sentence.isascii() else words.words(sentence)
    return [word for word in found if word not in stop_words]

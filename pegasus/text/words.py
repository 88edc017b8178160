"""Finds words and sentences in any script."""

import itertools
import unicodedata

import regex

# Scripts that put no spaces between words. Each of their characters counts as one.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_CHARACTER = regex.compile(_UNSPACED + r"\p{M}*")
_WORD = regex.compile(r"[\p{L}\p{N}][\p{L}\p{N}\p{M}]*")
_NON_LATIN_LETTER = regex.compile(r"(?![\p{Latin}\p{Common}])\p{L}")
# Latin and Cyrillic, Devanagari, Arabic, Armenian, Ethiopic, Burmese and Khmer.
STOPS = ".!?\u0964\u0965\u061f\u06d4\u0589\u1362\u104b\u17d4"
UNSPACED_STOPS = "\u3002\uff01\uff1f\uff61"  # Chinese and Japanese put no space after one.
_SENTENCE_END = regex.compile(rf"(?<=[{STOPS}])\s+|(?<=[{UNSPACED_STOPS}])\s*|\n")


def spaced(text: str) -> str:
    """Puts spaces around each character of a script that has none."""
    return _CHARACTER.sub(r" \g<0> ", text)


def is_unspaced(character: str) -> bool:
    return bool(_CHARACTER.match(character))


def words(text: str) -> list[str]:
    """Returns runs of letters and digits, without case."""
    return _WORD.findall(spaced(unicodedata.normalize("NFKC", text).casefold()))


def non_latin_share(text: str) -> float:
    """Returns the share of words that are not in Latin script. Numbers do not count."""
    lettered = [word for word in words(text) if not word.isnumeric()]
    return sum(bool(_NON_LATIN_LETTER.search(word)) for word in lettered) / max(len(lettered), 1)


def sentences(text: str) -> list[str]:
    """Splits at stops and line ends, and leaves out the pieces that have no word."""
    return [piece for piece in _SENTENCE_END.split(text) if _WORD.search(piece)]


def after_sentences(text: str) -> list[str]:
    """Splits where `sentences` does, and keeps every character."""
    ends = [0, *(found.end() for found in _SENTENCE_END.finditer(text)), len(text)]
    return [text[start:end] for start, end in itertools.pairwise(ends) if start < end]

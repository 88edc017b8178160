"""Finds words and sentences in any script."""

import itertools
import unicodedata
from collections.abc import Sequence

import regex

# Scripts that put no spaces between words. Each of their characters counts as one.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_CHARACTER = regex.compile(_UNSPACED + r"\p{M}*")
_WORD = regex.compile(r"[\p{L}\p{N}][\p{L}\p{N}\p{M}]*")
_WRITTEN_WORD = regex.compile(rf"{_CHARACTER.pattern}|(?:(?!{_UNSPACED})\S)+")
_NON_LATIN_WORD = regex.compile(r"((?![\p{Latin}\p{Common}])\p{L}(?:(?!\p{Latin})[\p{L}\p{M}])*)")
_CASED_LETTER = regex.compile(r"[\p{Lu}\p{Ll}]")
_LOWER_AFTER_A_STOP = regex.compile(r"\.[^\p{L}.\s]*+\s[^\p{L}.]*+\K\p{Ll}")
_OPENING_AFTER_A_WIDE_STOP = regex.compile(
    r"[\u3002\uff01\uff0e\uff1f\uff61][\p{Pe}\p{Pf}]*+\K[\p{Ps}\p{Pi}]"
)
_LAST_STOP = regex.compile(r"(?r)\p{Sentence_Terminal}[\p{Sentence_Break=Close}\s]*")


def spaced(text: str) -> str:
    """Puts spaces around each character of a script that has none."""
    return text if text.isascii() else _CHARACTER.sub(r" \g<0> ", text)


def is_unspaced(character: str) -> bool:
    return bool(_CHARACTER.match(character))


def words(text: str) -> list[str]:
    """Returns runs of letters and digits, without case."""
    return _WORD.findall(spaced(unicodedata.normalize("NFKC", text).casefold()))


def ngrams(items: Sequence[str], size: int) -> list[tuple[str, ...]]:
    return [tuple(items[at : at + size]) for at in range(len(items) - size + 1)]


def as_long_as(text: str, other: str) -> str:
    """Returns the start of `text`, with as many words as `other` has."""
    some = itertools.islice(_WRITTEN_WORD.finditer(text), len(_WRITTEN_WORD.findall(other)))
    return text[: max((word.end() for word in some), default=0)].strip()


def has_non_latin_words(text: str) -> bool:
    return not text.isascii() and bool(_NON_LATIN_WORD.search(text))


def split_at_non_latin_words(text: str) -> list[str]:
    """Every second piece is in another script than Latin."""
    return _NON_LATIN_WORD.split(text)


def ends_with_a_stop(text: str) -> bool:
    return bool(_LAST_STOP.match(text))


def sentences(text: str) -> list[str]:
    """Returns the sentences that have a word, without the white space around them."""
    return [piece.strip() for piece in after_sentences(text) if _WORD.search(piece)]


def after_sentences(text: str) -> list[str]:
    """Splits at Unicode's sentence boundaries (UAX #29), and keeps every character."""
    # Late, because preflight's environment imports this module and has no use for ICU.
    from icu4py.breakers import SentenceBreaker

    # Unicode takes a stop before a small letter for an abbreviation's. That tells nothing in a
    # text that begins with a small letter itself, as those of many corpora do.
    first = _CASED_LETTER.search(text)
    shown = _LOWER_AFTER_A_STOP.sub("A", text) if first and first[0].islower() else text
    # It would also leave an opening quote with the sentence before, if no space parts them.
    shown = _OPENING_AFTER_A_WIDE_STOP.sub("A", shown)
    ends = itertools.accumulate(map(len, SentenceBreaker(shown, "root")), initial=0)
    return [text[start:end] for start, end in itertools.pairwise(ends)]

"""Shortens texts that are too long for a model, by summarizing their parts."""

import math
from collections.abc import Callable, Iterator, Sequence

from pegasus.text import words

Length = Callable[[str], int]  # Counts a text's ids. It need not count far beyond the room.


def shortened(
    texts: Sequence[str], room: int, length: Length, summarize: Callable[[list[str]], list[str]]
) -> list[str]:
    """Replaces each text by the summaries of its parts, again and again until it fits.

    A text that a round does not shorten is returned as it then is, so this always ends.
    """
    texts = list(texts)
    parts = {at: chunks(text, room, length) for at, text in enumerate(texts)}
    while parts := {at: own for at, own in parts.items() if len(own) > 1}:
        summaries = iter(summarize([part for own in parts.values() for part in own]))
        for at, own in parts.items():
            texts[at] = " ".join(next(summaries).strip() for _ in own)
            fewer = chunks(texts[at], room, length)
            parts[at] = fewer if len(fewer) < len(own) else []
    return texts


def chunks(text: str, room: int, length: Length) -> list[str]:
    """Splits a text at sentence ends, into parts of about the same length that each fit."""
    if length(text) <= room:
        return [text]
    pieces = [
        piece
        for sentence in words.after_sentences(text)
        for piece in fitting(sentence, room, length)
    ]
    sizes = list(map(length, pieces))
    parts, rest, at = [], sum(sizes), 0
    while at < len(pieces):
        # An even share, since a model makes something up when a last part is only a few words.
        share, end, size = rest / math.ceil(max(rest, 1) / room), at + 1, sizes[at]
        while end < len(pieces) and size < share and size + sizes[end] <= room:
            end, size = end + 1, size + sizes[end]
        # Sentences can take more ids together than apart.
        while end > at + 1 and length("".join(pieces[at:end]).strip()) > room:
            end -= 1
        parts.append("".join(pieces[at:end]).strip())
        rest, at = rest - sum(sizes[at:end]), end
    return list(filter(None, parts))


def fitting(sentence: str, room: int, length: Length) -> Iterator[str]:
    """Halves a sentence until its pieces fit, at a space if it has one."""
    if len(sentence) < 2 or max(length(sentence), length(sentence.strip())) <= room:
        yield sentence
        return
    middle = len(sentence) // 2
    cut = sentence.rfind(" ", middle // 2, middle) + 1 or middle
    for half in (sentence[:cut], sentence[cut:]):
        yield from fitting(half, room, length)

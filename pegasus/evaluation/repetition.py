"""How much of a text repeats itself."""

import collections
from collections.abc import Sequence


def ngram_share(words: Sequence[str], size: int) -> float:
    """Returns the share of n-grams that occur more than once."""
    counts = collections.Counter(
        tuple(words[at : at + size]) for at in range(len(words) - size + 1)
    )
    return sum(count for count in counts.values() if count > 1) / max(counts.total(), 1)


def consecutive_share(words: Sequence[str]) -> float:
    """Returns the share of words in back-to-back repeats, counted as the original counts them."""
    words = tuple(words)
    marked: set[int] = set()
    known: set[Sequence[str]] = set()
    for period in range(1, len(words) // 2 + 1):
        start = 0
        while start <= len(words) - 2 * period:
            if known and words[start : start + period] in known:
                start += period
                continue
            end = start + period
            while end < len(words) and words[end] == words[end - period]:
                end += 1
            copies, extra = divmod(end - start, period)
            if copies > 1:
                marked.update(range(start, end))
                known.update(
                    words[at : at + count * period]
                    for count in range(1, copies)
                    for at in range(start, start + extra + 1)
                )
            start = max(start, end - period) + 1
    return len(marked) / max(len(words), 1)

"""How much of a summary is copied from its input (Grusky, Naaman and Artzi, 2018)."""

from collections.abc import Sequence


def coverage_and_density(document: Sequence[str], summary: Sequence[str]) -> tuple[float, float]:
    """Returns the share of words in copied fragments, and a word's mean fragment length."""
    # As one string, so that the search for a fragment runs in C.
    text = f" {' '.join(document)} "
    lengths, start = [], 0
    while start < len(summary):
        end, found_at = start, 0
        while end < len(summary):
            found_at = text.find(f" {' '.join(summary[start : end + 1])} ", found_at)
            if found_at < 0:
                break
            end += 1
        lengths.append(end - start)
        start = max(end, start + 1)
    count = max(len(summary), 1)
    return sum(lengths) / count, sum(length**2 for length in lengths) / count

"""Which set of a mixture gives each example: a function of the seed and the position alone.

In each round every set has its due, rounded so that no error builds up, in a shuffled order.
"""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from fractions import Fraction

import numpy as np

_ROUND_EXAMPLES = 256


def turns_from(
    weights: Sequence[float], seed: int, position: int
) -> tuple[list[int], Iterator[int]]:
    """Returns how many examples each set has given before `position`, and whose turns follow."""
    exact = list(map(Fraction, weights))
    dues = [_ROUND_EXAMPLES * weight / sum(exact) for weight in exact]

    def given(rounds: int) -> np.ndarray:
        return np.array([int(rounds * due) for due in dues])

    def turns(number: int) -> np.ndarray:
        owners = np.repeat(np.arange(len(dues)), given(number + 1) - given(number))
        return np.random.default_rng([seed, number, 2]).permutation(owners)

    rounds = range(position + len(dues) + 1)
    first = bisect.bisect_right(rounds, position, key=lambda r: given(r).sum()) - 1
    past, rest = np.split(turns(first), [position - given(first).sum()])
    later = itertools.chain.from_iterable(map(turns, itertools.count(first + 1)))
    counts = given(first) + np.bincount(past, minlength=len(dues))
    return counts.tolist(), map(int, itertools.chain(rest, later))

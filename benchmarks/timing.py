"""One clock for both sides of the decoding benchmark."""

import statistics
import time
from collections.abc import Callable

_PASSES = 3


def seconds_when_warm(work: Callable[[], object]) -> float:
    """Returns the median of a few passes, after one that is not timed."""
    work()
    seconds = []
    for _ in range(_PASSES):
        began = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds)

"""How fast steps go, by the wall clock."""

import contextlib
import time
from collections.abc import Iterator

from pegasus.training.feed import Call


class Speedometer:
    """Runs from when it is made."""

    def __init__(self, global_batch_size: int, peak_flops_per_sec: float | None) -> None:
        self._global_batch_size, self._peak = global_batch_size, peak_flops_per_sec
        self._began = time.perf_counter()
        self._steps = self._tokens = 0
        self._flops = self._seconds_waited = 0.0

    def add(self, call: Call, steps: int) -> None:
        self._steps += steps
        self._tokens += int(call.feed.real_tokens[:steps].sum())
        self._flops += sum(call.flops[:steps])
        self._seconds_waited += call.seconds_waited

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._began += time.perf_counter() - began

    def figures(self) -> dict[str, float]:
        seconds = time.perf_counter() - self._began
        figures = {
            "examples_per_sec": self._steps * self._global_batch_size / seconds,
            "tokens_per_sec": self._tokens / seconds,
            "input_wait_share": self._seconds_waited / seconds,
            "flops_per_sec": self._flops / seconds,
        }
        return figures | ({"utilization": self._flops / seconds / self._peak} if self._peak else {})

"""Shows a run's progress: a bar on a terminal, plain lines anywhere else."""

import logging
import time
from collections.abc import Mapping

from tqdm import tqdm

_log = logging.getLogger(__name__)

# A slow run says that it is alive even when no figures are due.
_LONGEST_SILENCE_SECONDS = 60


class Progress:
    def __init__(self, step: int, last_step: int) -> None:
        self._first_step, self._last_step = step, last_step
        self._began = self._spoke = time.monotonic()
        self._bar = tqdm(
            initial=step,
            total=last_step,
            unit="step",
            dynamic_ncols=True,
            smoothing=0.05,
            disable=None,  # Which tqdm reads as: unless on a terminal.
        )

    def advance(self, step: int) -> None:
        if not self._bar.disable:
            if step > self._bar.n:
                self._bar.update(step - self._bar.n)
        elif time.monotonic() - self._spoke > _LONGEST_SILENCE_SECONDS:
            self._say(step)

    def report(self, step: int, figures: Mapping[str, float]) -> None:
        loss, speed = f"loss {figures['loss']:.4f}", f"{figures['examples_per_sec']:.1f} examples/s"
        if self._bar.disable:
            rate = f"learning rate {figures['learning_rate']:.3g}"
            self._say(step, loss, rate, speed, f"{figures['tokens_per_sec']:.0f} tokens/s")
        else:
            self._bar.set_postfix_str(f"{loss}, {speed}")

    def close(self) -> None:
        self._bar.close()

    def _say(self, step: int, *figures: str) -> None:
        self._spoke = time.monotonic()
        parts = [f"step {step}/{self._last_step}", *figures]
        if self._first_step < step < self._last_step:
            pace = (self._spoke - self._began) / (step - self._first_step)
            parts.append(f"ETA {tqdm.format_interval(pace * (self._last_step - step))}")
        _log.info("  ".join(parts))

"""What a terminal shows: progress bars, and a user's text with control characters escaped."""

import json
import logging
import re
import time
from typing import Self

from tqdm import tqdm

_log = logging.getLogger(__name__)

# Control characters but tab and line feed. They could move the cursor or give the terminal orders.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def json_line(value: object) -> str:
    """Returns JSON on one line, with control characters and Unicode line breaks escaped."""
    text = json.dumps(value, ensure_ascii=False)
    return re.sub("[\x7f-\x9f\u2028\u2029]", lambda match: f"\\u{ord(match[0]):04x}", text)


ON_THE_BAR = "on_the_bar"  # Marks a line that a terminal can do without.
# Slow work says that it is alive even when no figures are due.
_LONGEST_SILENCE_SECONDS = 60


class Progress:
    def __init__(self, unit: str, last: int, first: int = 0, *, fleeting: bool = False) -> None:
        """A `fleeting` bar appears only if the work takes a while, and is then wiped."""
        self._unit, self._first, self._done, self._last = unit, first, first, last
        self._began = self._spoke = time.monotonic()
        self._bar = tqdm(
            initial=first,
            total=last,
            unit=unit,
            dynamic_ncols=True,
            smoothing=0.05,
            leave=not fleeting,
            delay=2 if fleeting else 0,
            disable=None,  # None shows the bar only on a terminal.
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def add(self, count: int) -> None:
        self.reach(self._done + count)

    def reach(self, done: int) -> None:
        self._done = done
        if not self._bar.disable:
            if done > self._bar.n:
                self._bar.update(done - self._bar.n)
        elif time.monotonic() - self._spoke > _LONGEST_SILENCE_SECONDS:
            self._say()

    def report(self, brief: list[str], full: list[str]) -> None:
        """Shows the `brief` figures beside the bar, and logs the `full` ones."""
        self._say(*full)
        self._bar.set_postfix_str(", ".join(brief))

    def _say(self, *figures: str) -> None:
        self._spoke = time.monotonic()
        parts = [f"{self._unit} {self._done}/{self._last}", *figures]
        if self._first < self._done < self._last:
            pace = (self._spoke - self._began) / (self._done - self._first)
            parts.append(f"ETA {tqdm.format_interval(pace * (self._last - self._done))}")
        _log.info("  ".join(parts), extra={ON_THE_BAR: not self._bar.disable})

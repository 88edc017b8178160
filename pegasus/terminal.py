"""What a terminal shows: progress, and a user's text with control characters escaped."""

import contextlib
import json
import logging
import re
import sys
import time
from collections.abc import Callable, Iterator
from typing import Self, TextIO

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


def _is_a_notebook() -> bool:
    return type(sys.stdout).__module__.startswith("ipykernel")


def _stream() -> TextIO:
    return sys.stdout if _is_a_notebook() else sys.stderr  # A notebook paints errors red.


def complain(text: str) -> None:
    tqdm.write(printable(text), file=_stream())


ON_THE_BAR = "on_the_bar"  # Marks a line that a terminal can do without.


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not getattr(record, ON_THE_BAR, False):
            complain("Warning: " * (record.levelno >= logging.WARNING) + record.getMessage())


@contextlib.contextmanager
def log_shown(level: int | None = None) -> Iterator[None]:
    """Without a `level`, it leaves the log to a calling program that has set it up."""
    ours = logging.getLogger("pegasus")
    if level is None and (ours.level or ours.handlers or ours.isEnabledFor(logging.INFO)):
        yield
        return
    handler = _AboveTheBar(logging.INFO if level is None else level)
    before = ours.level, ours.propagate
    ours.addHandler(handler)
    ours.setLevel(min(handler.level, logging.INFO))
    ours.propagate = False
    try:
        yield
    finally:
        ours.removeHandler(handler)
        ours.setLevel(before[0])
        ours.propagate = before[1]


# Each describes some work that is under way. The last one began last.
_activities: list[Callable[[], str]] = []


def status() -> str:
    """Says what the program is busy with, or nothing if it needs no telling."""
    return next((describe() for describe in _activities[-1:]), "Still working.")


@contextlib.contextmanager
def activity(describe: Callable[[], str]) -> Iterator[None]:
    """Makes `describe` the source of the status while the block runs."""
    _activities.append(describe)
    try:
        yield
    finally:
        _activities.remove(describe)


def busy(what: str) -> contextlib.AbstractContextManager[None]:
    """Surrounds work that cannot tell how far it is. `what` is like "saving step 10"."""
    began = time.monotonic()
    return activity(lambda: f"Still {what}, after {time.monotonic() - began:.0f} s.")


def idle() -> contextlib.AbstractContextManager[None]:
    """Surrounds a wait for the user or for another program, during which nothing is said."""
    return activity(lambda: "")


class Progress:
    """A bar on a terminal or in a notebook. Elsewhere, it is the status."""

    def __init__(self, unit: str, last: int, first: int = 0, *, fleeting: bool = False) -> None:
        """A `fleeting` bar appears only if the work takes a while, and is then wiped."""
        self._unit, self._first, self._done, self._last = unit, first, first, last
        self._began = self._moved = time.monotonic()
        self._activity = activity(self._status)
        self._bar = tqdm(
            initial=first,
            total=last,
            unit=unit,
            dynamic_ncols=True,
            smoothing=0.05,
            leave=not fleeting,
            delay=2 if fleeting else 0,
            file=_stream(),
            disable=False if _is_a_notebook() else None,  # None shows the bar only on a terminal.
        )

    def __enter__(self) -> Self:
        self._activity.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._activity.__exit__(None, None, None)
        self._bar.close()

    def add(self, count: int) -> None:
        self.reach(self._done + count)

    def reach(self, done: int) -> None:
        if done != self._done:
            self._done, self._moved = done, time.monotonic()
        if not self._bar.disable and done > self._bar.n:
            self._bar.update(done - self._bar.n)

    def report(self, brief: list[str], full: list[str]) -> None:
        """Shows the `brief` figures beside the bar, and logs the `full` ones."""
        _log.info(self._line(*full), extra={ON_THE_BAR: not self._bar.disable})
        self._bar.set_postfix_str(", ".join(brief))

    def _status(self) -> str:
        if self._bar.disable:
            return self._line()
        self._bar.refresh()  # Its clock shows that the program is alive.
        return ""

    def _line(self, *figures: str) -> str:
        parts = [f"{self._unit} {self._done}/{self._last}", *figures]
        if self._first < self._done < self._last:
            pace = (self._moved - self._began) / (self._done - self._first)
            parts.append(f"ETA {tqdm.format_interval(pace * (self._last - self._done))}")
        return "  ".join(parts)

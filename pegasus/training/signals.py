"""Holds SIGINT and SIGTERM back until training is at a point where it can stop."""

import contextlib
import signal
import threading
from collections.abc import Callable
from typing import Any, NoReturn, Self


class _Abandoned(BaseException):
    pass


class StopSignal:
    """Is true once a signal has come while it was entered."""

    def __init__(self) -> None:
        self._received: int | None = None
        self._abandons = False
        self._handlers: dict[int, Any] = {}

    def __bool__(self) -> bool:
        return self._received is not None

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._handlers[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        while self._handlers:
            signal.signal(*self._handlers.popitem())

    def unless_received(self, work: Callable[[], None]) -> None:
        """Does long work that a signal may cut short without loss."""
        with contextlib.suppress(_Abandoned):
            try:
                self._abandons = True
                if not self:
                    work()
            finally:
                self._abandons = False

    def deliver(self) -> NoReturn:
        """Passes the signal to its usual handler. If none came here, another host got it."""
        self.__exit__()
        if self._received is not None:
            signal.raise_signal(self._received)
        raise KeyboardInterrupt

    def _note(self, number: int, _: object) -> None:
        if self._received == number == signal.SIGINT:  # A second Ctrl-C does not wait.
            raise KeyboardInterrupt
        self._received = number
        if self._abandons:
            self._abandons = False
            raise _Abandoned

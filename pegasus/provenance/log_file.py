"""Copies the trainer's log into a file, whatever the caller has chosen to be shown."""

import contextlib
import logging
import time
import traceback
from collections.abc import Iterator

from pegasus import files, redaction
from pegasus.errors import Failure, UserError

# Appending to a file in a bucket uploads all of it again.
_REMOTE_SECONDS = 60


class LogFile(logging.Handler):
    """Holds lines back until it is given a path."""

    def __init__(self) -> None:
        super().__init__()
        self._path: files.Path | None = None
        self._lines: list[str] = []
        self._written = 0.0

    def write_to(self, path: files.Path) -> None:
        self._path = path
        self.flush()

    def emit(self, record: logging.LogRecord) -> None:
        self._add(record.levelname, record.getMessage())
        is_remote = self._path and files.is_remote(self._path)
        if not is_remote or time.monotonic() > self._written + _REMOTE_SECONDS:
            self.flush()

    def flush(self) -> None:
        assert self.lock
        # A run does not stop for its log. The lines wait, and a full disk is reported by a save.
        with self.lock, contextlib.suppress(UserError, Failure), files.reported("log", ""):
            if self._path and self._lines:
                self._written = time.monotonic()
                files.append(self._path, "".join(self._lines).encode(errors="backslashreplace"))
                self._lines.clear()

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        logger = logging.getLogger("pegasus")
        level, propagates = logger.level, logger.propagate
        handlers: list[logging.Handler] = [self]
        if not logger.isEnabledFor(logging.INFO):
            handlers += [_Forwarder(logger.getEffectiveLevel())] * propagates
            logger.propagate = False
            logger.setLevel(logging.INFO)
        for handler in handlers:
            logger.addHandler(handler)
        try:
            yield
        except (UserError, Failure) as error:
            self._add("ERROR", str(error))
            raise
        except KeyboardInterrupt:
            self._add("INFO", "Interrupted.")
            raise
        except Exception:
            self._add("ERROR", traceback.format_exc())
            raise
        finally:
            self.flush()
            for handler in handlers:
                logger.removeHandler(handler)
            logger.propagate = propagates
            logger.setLevel(level)

    def _add(self, level: str, message: str) -> None:
        self._lines.append(f"{timestamp()} {level} {redaction.redacted(message)}\n")


class _Forwarder(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        logging.getLogger().callHandlers(record)


def timestamp() -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())

"""Standard output and standard error: results, the log, and a sign of life during long work.

Either may be closed at any time, as when ssh drops, and that must not stop the work.
"""

import contextlib
import io
import logging
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from absl import flags
from absl import logging as absl_logging
from tqdm import tqdm

from pegasus import environment, files, terminal

_LONGEST_SILENCE_SECONDS = 7


class _Stream(io.FileIO):
    """Remembers an error in writing, and drops what could not be written."""

    error: OSError | None = None
    last_write = time.monotonic()

    def write(self, data: Any) -> int:
        _Stream.last_write = time.monotonic()
        try:
            return super().write(data)
        except OSError as error:
            self.error = self.error or error
            return len(data)


_streams: dict[str, _Stream] = {}


def set_up() -> None:
    # A descriptor that was closed at the start would be given to the next file that is opened.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    sys.stdin = sys.stdin or open(0)  # noqa: SIM115
    for descriptor, name in enumerate(("stdout", "stderr"), 1):
        _streams[name] = _Stream(descriptor, "w", closefd=False)
        encoding = getattr(getattr(sys, name), "encoding", None)
        buffer = io.BufferedWriter(_streams[name])
        setattr(sys, name, io.TextIOWrapper(buffer, encoding, "backslashreplace", None, True))


def say(text: str) -> None:
    """Writes a line, as UTF-8 whatever the locale and above any progress bar."""
    with tqdm.external_write_mode():
        sys.stdout.buffer.write(text.encode(errors="surrogateescape") + b"\n")
        sys.stdout.flush()


def answer(text: str) -> None:
    """Like `say`, for lines that are all that the work yields. If nobody reads them, it ends."""
    say(text)
    if isinstance(error := _output_error(), BrokenPipeError):
        raise error
    check_output()


def check_output() -> None:
    """Raises if lines were lost for another reason than that their reader had left."""
    error = _output_error()
    if error and not isinstance(error, BrokenPipeError) and error.errno in files.NO_ROOM:
        with files.reported("write to standard output", "Check where it goes."):
            raise error


def _output_error() -> OSError | None:
    return _streams["stdout"].error if _streams else None


@contextlib.contextmanager
def logged() -> Iterator[None]:
    """Shows the log, and the status whenever nothing else has been shown for a while."""
    level = logging.INFO
    if flags.FLAGS["verbosity"].present:
        environment.set_verbosity(flags.FLAGS.verbosity)
        level = logging.getLogger().level
        logging.getLogger("tensorflow").setLevel(level)
    else:
        absl_logging.set_verbosity(absl_logging.ERROR)  # TFDS narrates every file that it opens.
    is_over = threading.Event()
    if level <= logging.INFO and _streams:
        # With a descriptor of its own, since standard error is held back while TensorFlow starts.
        stream = _Stream(os.dup(2), "w")
        threading.Thread(target=_show_status, args=(stream, is_over), daemon=True).start()
    try:
        with terminal.log_shown(level):
            yield
    finally:
        is_over.set()


def _show_status(stream: _Stream, is_over: threading.Event) -> None:
    with stream:
        while not is_over.wait(0.5):
            is_due = time.monotonic() - _Stream.last_write > _LONGEST_SILENCE_SECONDS
            if is_due and (status := terminal.status()):
                with tqdm.external_write_mode():
                    stream.write(f"{terminal.printable(status)}\n".encode(errors="replace"))

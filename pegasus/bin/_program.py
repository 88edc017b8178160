"""What every verb shares: flag parsing, logging and exit statuses."""

import contextlib
import logging
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from absl import app, flags
from absl import logging as absl_logging
from tqdm import tqdm

from pegasus import environment, files, terminal
from pegasus.errors import Failure, LostContact, UserError

FAILURE = 1
BAD_INPUT = 2


def run(main: Callable[[list[str]], None], max_arguments: int = 0) -> NoReturn:
    """Calls `main` with the arguments that are not flags."""

    signals = _Signals()

    def guarded(argv: list[str]) -> int:
        signals.listen()
        _set_up_logging()
        try:
            if extra := argv[1 + max_arguments :]:
                raise UserError(
                    f'Unexpected argument "{extra[0]}". Write each flag as --name=value, '
                    "and quote a value that holds spaces."
                )
            with signals.kept_apart():
                main(argv[1:])
        except (UserError, Failure) as error:
            if flags.FLAGS.verbosity > 0:
                traceback.print_exc()
            print(f"Error: {error}", file=sys.stderr, flush=True)
            if isinstance(error, LostContact):
                # TensorFlow's own shutdown would wait for the host that has gone.
                os._exit(FAILURE)
            return FAILURE if isinstance(error, Failure) else BAD_INPUT
        except KeyboardInterrupt:
            print("Interrupted.", file=sys.stderr)
            return 128 + (signals.received or signal.SIGINT)
        except BrokenPipeError:  # As after `| head`. The last flush must not meet it again.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 128 + signal.SIGPIPE
        return 0

    app.run(guarded, flags_parser=_parse_flags)


class _Signals:
    """Makes SIGTERM act as Ctrl-C does, and sees to it that neither gets lost."""

    def __init__(self) -> None:
        self.received = 0

    def listen(self) -> None:
        signal.signal(signal.SIGTERM, self._interrupt)
        if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
            signal.signal(signal.SIGINT, self._interrupt)
        sys.unraisablehook = self._try_again

    @contextlib.contextmanager
    def kept_apart(self) -> Iterator[None]:
        """Treats an error after a signal as the signal: an interrupted import may raise one."""
        try:
            yield
        except Exception as error:
            if self.received and not isinstance(error, Failure):
                raise KeyboardInterrupt from None
            raise

    def _interrupt(self, number: int, _: object) -> NoReturn:
        self.received = number
        raise KeyboardInterrupt

    def _try_again(self, unraisable: Any) -> None:
        """Sends the signal again if it came during a finalizer, where Python drops exceptions."""
        if unraisable.exc_type is KeyboardInterrupt and self.received:
            threading.Timer(0.1, os.kill, (os.getpid(), self.received)).start()
        else:
            sys.__unraisablehook__(unraisable)


def say(text: str) -> None:
    """Writes a line of the result, as UTF-8 whatever the locale and above any progress bar."""
    with (
        files.reported("write to standard output", "Check where it goes."),
        tqdm.external_write_mode(),
    ):
        sys.stdout.buffer.write(text.encode(errors="surrogateescape") + b"\n")
        sys.stdout.flush()


def _parse_flags(argv: list[str]) -> list[str]:
    # absl's own --help exits with status 1, and heads the flags with a file's path.
    if {"-h", "--help"} & set(argv):
        _, _, flag_help = flags.FLAGS.main_module_help().strip().partition("\n")
        print(sys.modules["__main__"].__doc__, flag_help, sep="\n")
        sys.exit(0)
    try:
        return flags.FLAGS(argv)
    except flags.Error as error:
        print(f"Error: {error}\nPass --help to see the flags.", file=sys.stderr)
        sys.exit(BAD_INPUT)


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        if not getattr(record, terminal.ON_THE_BAR, False):
            tqdm.write(prefix + record.getMessage(), file=sys.stderr)


def _set_up_logging() -> None:
    ours, level = logging.getLogger("pegasus"), logging.INFO
    if flags.FLAGS["verbosity"].present:
        environment.set_verbosity(flags.FLAGS.verbosity)
        level = logging.getLogger().level
        logging.getLogger("tensorflow").setLevel(level)
    else:
        absl_logging.set_verbosity(absl_logging.ERROR)  # TFDS narrates every file that it opens.
    ours.addHandler(_AboveTheBar(level))
    ours.setLevel(min(level, logging.INFO))
    ours.propagate = False

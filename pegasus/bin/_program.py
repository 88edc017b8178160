"""What every verb shares: flag parsing, logging and exit statuses."""

import logging
import os
import signal
import sys
from collections.abc import Callable
from typing import NoReturn

from absl import app, flags
from absl import logging as absl_logging
from tqdm import tqdm

from pegasus import files
from pegasus.errors import LostContact, UserError

FAILURE = 1
BAD_INPUT = 2


def run(main: Callable[[list[str]], None], max_arguments: int = 0) -> NoReturn:
    """Calls `main` with the arguments that are not flags."""

    received: list[int] = []

    def stop_as_for_ctrl_c(number: int, _: object) -> NoReturn:
        received.append(number)
        raise KeyboardInterrupt

    def guarded(argv: list[str]) -> int:
        signal.signal(signal.SIGTERM, stop_as_for_ctrl_c)
        _set_up_logging()
        try:
            if extra := argv[1 + max_arguments :]:
                raise UserError(
                    f'Unexpected argument "{extra[0]}". Write each flag as --name=value, '
                    "and quote a value that holds spaces."
                )
            main(argv[1:])
        except UserError as error:
            _fail(str(error))
        except LostContact as error:
            print(f"Error: {error}", file=sys.stderr, flush=True)
            os._exit(FAILURE)  # TensorFlow's own shutdown would wait for the host that has gone.
        except KeyboardInterrupt:
            print("Interrupted.", file=sys.stderr)
            return 128 + (received[0] if received else signal.SIGINT)
        except BrokenPipeError:  # As after `| head`. The last flush must not meet it again.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 128 + signal.SIGPIPE
        return 0

    app.run(guarded, flags_parser=_parse_flags)


def say(text: str) -> None:
    """Writes a line of the result, as UTF-8 whatever the locale and above any progress bar."""
    with (
        files.reported("write to standard output", "Check where it goes."),
        tqdm.external_write_mode(),
    ):
        sys.stdout.buffer.write(text.encode() + b"\n")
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
        _fail(f"{error}\nPass --help to see the flags.")


def _fail(message: str) -> NoReturn:
    print(f"Error: {message}", file=sys.stderr)
    sys.exit(BAD_INPUT)


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + record.getMessage(), file=sys.stderr)


def _set_up_logging() -> None:
    ours = logging.getLogger("pegasus")
    ours.addHandler(_AboveTheBar())
    ours.propagate = False
    if not flags.FLAGS["verbosity"].present:
        absl_logging.set_verbosity(absl_logging.ERROR)  # TFDS narrates every file that it opens.
        ours.setLevel(logging.INFO)

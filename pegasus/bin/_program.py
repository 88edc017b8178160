"""What every verb shares: flag parsing, signals and exit statuses."""

import atexit
import contextlib
import gc
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from absl import app, flags

from pegasus import environment
from pegasus.bin import _flag_files, _streams
from pegasus.errors import Failure, LostContact, UserError, suggest
from pegasus.params import transformers_names
from pegasus.params.schema import PretrainParams

FAILURE = 1
BAD_INPUT = 2


def run(main: Callable[[list[str]], None], max_arguments: int = 0) -> NoReturn:
    """Calls `main` with the arguments that are not flags."""
    _streams.set_up()
    signals = _Signals()

    def guarded(argv: list[str]) -> int:
        signals.listen()
        try:
            if extra := argv[1 + max_arguments :]:
                raise UserError(
                    f'Unexpected argument "{extra[0]}". Write each flag as --name=value, '
                    "and quote a value that holds spaces."
                )
            with signals.kept_apart(), _streams.logged():
                main(argv[1:])
            _streams.check_output()
        except (UserError, Failure) as error:
            if flags.FLAGS.verbosity > 0:
                traceback.print_exc()
            _streams.complain(f"Error: {error}")
            if isinstance(error, LostContact):
                # The engine's own shutdown would wait for the host that has gone.
                os._exit(FAILURE)
            return FAILURE if isinstance(error, Failure) else BAD_INPUT
        except KeyboardInterrupt:
            _streams.complain("Interrupted.")
            return 128 + (signals.received or signal.SIGINT)
        except BrokenPipeError:  # As after `| head`.
            return 128 + signal.SIGPIPE
        return 0

    # Importing an engine and tracing make many objects that stay, which each collection would walk.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)  # Or Python would spend a second collecting the engine's objects.
    app.run(guarded, flags_parser=_parse_flags)


class _Signals:
    """Makes the signals that end a job act as Ctrl-C does, and sees to it that none gets lost."""

    def __init__(self) -> None:
        self.received = 0

    def listen(self) -> None:
        for number in (*environment.STOP_SIGNALS, *environment.WARNING_SIGNALS):
            # nohup and a shell's background jobs ask for a signal to be ignored.
            if number == signal.SIGTERM or signal.getsignal(number) is not signal.SIG_IGN:
                signal.signal(number, self._interrupt)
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


def _parse_flags(argv: list[str]) -> list[str]:
    # absl's own --help exits with status 1, and heads the flags with a file's path.
    if {"-h", "--help"} & set(argv):
        _, _, flag_help = flags.FLAGS.main_module_help().strip().partition("\n")
        print(sys.modules["__main__"].__doc__, flag_help, sep="\n")
        sys.exit(0)
    try:
        return flags.FLAGS([argv[0], *_flag_files.expanded(argv[1:])])
    except (flags.Error, UserError, Failure) as error:
        unknown = isinstance(error, flags.UnrecognizedFlagError) and _meant_by(error.flagname)
        _streams.complain(f"Error: {unknown or error}\nPass --help to see the flags.")
        sys.exit(BAD_INPUT)


def _meant_by(name: str) -> str:
    if PretrainParams.has(name):
        return f"{name} is a param, not a flag. Write --param_overrides={name}=VALUE."
    own = [flag.name for flag in flags.FLAGS.get_key_flags_for_module(sys.argv[0])]
    advice = transformers_names.advice(name) or suggest(name, own)
    return f"Unknown command line flag '{name}'. {advice}"

"""What every verb shares: flag parsing, signals and exit statuses."""

import atexit
import contextlib
import dataclasses
import gc
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn, Self

from absl import app, flags

from pegasus import environment, files, terminal, text_files
from pegasus.backend.hosts import leaving_promptly
from pegasus.bin import _flags, _streams
from pegasus.errors import Failure, LostContact, UserError, suggest
from pegasus.params import resolver, schema, transformers_names

FLAGS = flags.FLAGS
FAILURE = 1
BAD_INPUT = 2


@dataclasses.dataclass(frozen=True)
class Program:
    define_flags: Callable[[], None]
    run: Callable[[list[str]], None]  # Takes the arguments that are not flags.
    max_arguments: int = 0

    def __call__(self, arguments: Sequence[str]) -> int:
        """Runs the verb in this process, and returns its exit status."""
        with self.flags_defined():
            try:
                FLAGS["only_check_args"].unparse()  # It may be left from an earlier call.
                argv = self._parse(["pegasus", *arguments])
                return 0 if FLAGS.only_check_args else self._status(argv, _Signals())
            except SystemExit as error:
                return int(error.code or 0)

    @contextlib.contextmanager
    def flags_defined(self) -> Iterator[list[str]]:
        """The verbs share absl's one set of flags, so each removes its own afterwards."""
        others = set(FLAGS)
        self.define_flags()
        own = [name for name in FLAGS if name not in others]
        try:
            yield own
        finally:
            FLAGS.remove_flag_values(own)

    def run_as_process(self) -> NoReturn:
        """Also takes over the process's streams and signals."""
        _streams.set_up()
        self.define_flags()
        # An engine and its traces are many objects that stay, which each collection would walk.
        gc.set_threshold(50_000)
        atexit.register(
            gc.freeze
        )  # Or Python would spend a second collecting the engine's objects.
        with leaving_promptly():
            app.run(lambda argv: self._status(argv, _Signals().listen()), flags_parser=self._parse)

    def _status(self, argv: list[str], signals: "_Signals") -> int:
        try:
            if extra := argv[1 + self.max_arguments :]:
                raise UserError(
                    f'Unexpected argument "{extra[0]}". Write each flag as --name=value, '
                    "and quote a value that holds spaces."
                )
            with signals.kept_apart(), _streams.logged():
                self.run(argv[1:])
            _streams.check_output()
        except (UserError, Failure) as error:
            if FLAGS.verbosity > 0:
                traceback.print_exc()
            terminal.complain(f"Error: {error}")
            if isinstance(error, LostContact):
                # The engine's own shutdown would wait for the host that has gone.
                os._exit(FAILURE)
            return FAILURE if isinstance(error, Failure) else BAD_INPUT
        except KeyboardInterrupt:
            terminal.complain("Interrupted.")
            return 128 + (signals.received or signal.SIGINT)
        except BrokenPipeError:  # As after `| head`.
            return 128 + signal.SIGPIPE
        return 0

    def _parse(self, argv: list[str]) -> list[str]:
        module, _flags.command[:] = sys.modules[self.run.__module__], argv[1:]
        # absl's own --help exits with status 1, and heads the flags with a file's path.
        if {"-h", "--help"} & set(argv):
            print(module.__doc__, FLAGS.module_help(module).strip().partition("\n")[2], sep="\n")
            sys.exit(0)
        try:
            return FLAGS([argv[0], *_expanded(argv[1:])])
        except (flags.Error, UserError, Failure) as error:
            own = [flag.name for flag in FLAGS.get_key_flags_for_module(module)]
            unknown = isinstance(error, flags.UnrecognizedFlagError) and _meant_by(
                error.flagname, own
            )
            terminal.complain(f"Error: {unknown or error}\nPass --help to see the flags.")
            sys.exit(BAD_INPUT)


class _Signals:
    """Makes the signals that end a job act as Ctrl-C does, and sees to it that none gets lost."""

    def __init__(self) -> None:
        self.received = 0

    def listen(self) -> Self:
        for number in (*environment.STOP_SIGNALS, *environment.WARNING_SIGNALS):
            # nohup and a shell's background jobs ask for a signal to be ignored.
            if number == signal.SIGTERM or signal.getsignal(number) is not signal.SIG_IGN:
                signal.signal(number, self._interrupt)
        sys.unraisablehook = self._try_again
        return self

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


def _meant_by(name: str, own: list[str]) -> str:
    if name in schema.declarations() or name in resolver.SPELLINGS:
        return f"{name} is a param, not a flag. Write --param_overrides={name}=VALUE."
    advice = transformers_names.advice(name) or suggest(name, own)
    return f"Unknown command line flag '{name}'. {advice}"


def _expanded(arguments: Iterable[str], within: Sequence[str] = ()) -> Iterator[str]:
    """Yields the arguments, with each flag file's in its place. They came from those `within`.

    absl would decode such a file by the locale, and without a byte-order mark.
    """
    rest = iter(arguments)
    for argument in rest:
        flag, equals, location = argument.partition("=")
        if flag not in ("--flagfile", "-flagfile"):
            yield argument
        elif not (equals or (location := next(rest, ""))):
            raise UserError("--flagfile names no file. Write --flagfile=FILE.")
        elif location := os.path.expanduser(location):
            if os.path.realpath(location) in within:
                raise UserError(f"{location} includes itself. Remove that --flagfile from it.")
            yield from _expanded(_lines(location), [*within, os.path.realpath(location)])


def _lines(location: str) -> list[str]:
    with files.reported(f"read --flagfile={location}", "Name a file with one flag a line."):
        data = files.Path(location).read_bytes()
    lines = text_files.decode(data, location, fix=text_files.SAVE_AS_UTF8).split("\n")
    return [line for line in map(str.strip, lines) if line and not line.startswith(("#", "//"))]

"""Summarizes --text, the documents in --input, or else all of standard input as one document.

Usage: pegasus summarize --model_dir=DIR [--text=TEXT | --input=PATTERN] [--output=FILE.jsonl]
"""

import os
import sys

if not __package__:  # Run as a file: the checkout need not be installed.
    sys.path.insert(0, os.path.abspath(f"{__file__}/../../.."))

import contextlib
import itertools
import json
import logging
from collections.abc import Callable, Iterable, Iterator

from absl import flags

from pegasus import charsets, files, terminal
from pegasus.backend.engines import open_device
from pegasus.backend.options import DeviceOptions
from pegasus.bin import _flags, _program, _streams
from pegasus.checkpoints.hub import is_hub_model
from pegasus.data import sources
from pegasus.errors import UserError
from pegasus.params.schema import Params
from pegasus.terminal import Progress

FLAGS = flags.FLAGS
_log = logging.getLogger("pegasus.summarize")

_flags.define_checkpoint_flags()
_flags.define_options(DeviceOptions)
flags.DEFINE_string("text", None, "One document.")
flags.DEFINE_string("input", None, "A file or pattern of documents. It needs no targets.")
flags.DEFINE_bool("interactive", False, "Answer each line of standard input as it arrives.")
flags.DEFINE_string(
    "output", None, 'A file for one {"summary": ...} line an input. If not given: plain text.'
)
flags.DEFINE_bool("keep_inputs", False, "Put each input into --output too, which train can read.")


def main(_: list[str]) -> None:
    options = _flags.device_options()
    _check_flags()
    selector = _flags.checkpoint_selector(best=FLAGS.best)
    from pegasus.inference.predictor import LengthCounts, Predictor

    params = selector.params_at(place := selector.find())
    output = _flags.output("output", params)
    _flags.check_fields([FLAGS.input], params, labelled=False)
    device = open_device(options)
    if not is_hub_model(FLAGS.model_dir):  # A trainer may have saved while the engine started.
        place = selector.find()
    # The weights are read first, since a trainer may delete them while we wait for input.
    trained = selector.open(place, device)
    batches, count = _documents(trained.params)
    predictor, counts = Predictor(trained, device), LengthCounts()
    _log.info("Summarizing with %s.", trained)
    with (
        _writer(output, trained.params) as write,
        Progress("input", count, fleeting=True) as progress,
    ):
        on_progress = progress.add if FLAGS.input else lambda count: None
        for texts in _awaited(batches):
            to_summarize, to_write = itertools.tee(texts)
            predictions = predictor.predict(trained.weights, to_summarize, counts, on_progress)
            for prediction, text in zip(predictions, to_write, strict=True):
                write(text, prediction.text)
    _log.info(counts.describe(trained.params))


def _check_flags() -> None:
    given = [f"--{name}" for name in ("text", "input") if FLAGS[name].value is not None]
    given += ["--interactive"] * FLAGS.interactive
    if len(given) > 1:
        raise UserError(f"{given[0]} and {given[1]} both name the input. Keep one.")
    if not given and sys.stdin.isatty():
        raise UserError(
            "Nothing to summarize. Pass --text, --input or --interactive, or pipe it in."
        )
    if FLAGS.interactive and FLAGS.output:
        raise UserError("--interactive answers on standard output. Remove --output.")
    if FLAGS.keep_inputs and not FLAGS.output:
        raise UserError("--keep_inputs would do nothing. Pass --output, or remove it.")
    if FLAGS.input == "":
        raise UserError("--input is empty. Name a file or a pattern.")


def _documents(params: Params) -> tuple[Iterable[Iterable[str]], int]:
    """Returns groups of documents, each to be answered before the next is read, and their count."""
    if FLAGS.input:
        source = sources.open_inputs(FLAGS.input, params)
        return [(pair.inputs for pair in source.texts())], len(source)
    encoding = params.text_encoding
    if FLAGS.interactive:
        return ([text] for text in _typed_lines(encoding)), 0
    if FLAGS.text is not None:
        return [[_text(os.fsencode(FLAGS.text), "--text")]], 1
    with terminal.idle():
        return [[_text(sys.stdin.buffer.read(), "Standard input", encoding)]], 1


def _awaited(batches: Iterable[Iterable[str]]) -> Iterator[Iterable[str]]:
    """Yields the batches, and keeps the status from interrupting a user who is typing one."""
    rest = iter(batches)
    while True:
        with terminal.idle():
            texts = next(rest, None)
        if texts is None:
            return
        yield texts


def _typed_lines(encoding: str) -> Iterator[str]:
    if not sys.stdin.isatty():
        yield from (_text(line, "Standard input", encoding) for line in sys.stdin.buffer)
        return
    # Besides editing, this lifts the terminal's limit of 4,096 characters a line.
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401
    _log.info("Enter one document a line. Ctrl-D ends.")
    with contextlib.suppress(EOFError):
        while True:
            yield _text(os.fsencode(input("> " * sys.stdout.isatty())), "That line")
    print(file=sys.stderr)


def _text(data: bytes, origin: str, encoding: str = "") -> str:
    try:
        return charsets.decode(data, encoding).rstrip("\r\n")
    except charsets.UnknownEncoding as error:
        raise UserError(f"{origin} is {error}") from None


@contextlib.contextmanager
def _writer(output: files.Output | None, params: Params) -> Iterator[Callable[[str, str], None]]:
    if not output:
        # If there are several summaries, each takes one line so that they can be told apart.
        shown = terminal.one_line if FLAGS.input or FLAGS.interactive else terminal.printable
        yield lambda _, summary: _streams.answer(shown(summary))
        return
    # Under the run's own names, so that its config can train on the file.
    input_field, target_field = params.input_field or "text", params.target_field or "summary"
    with output.open() as file:

        def write(text: str, summary: str) -> None:
            row = {input_field: text, target_field: summary}
            row = row if FLAGS.keep_inputs else {"summary": summary}
            file.write(json.dumps(row).encode() + b"\n")
            if not files.is_remote(FLAGS.output):  # There, each flush would upload the whole file.
                file.flush()

        yield write


if __name__ == "__main__":
    _program.run(main)

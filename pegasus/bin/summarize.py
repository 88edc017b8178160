"""Summarizes --text, the documents in --input, or else all of standard input as one document.

Usage: pegasus summarize --model_dir=DIR [--text=TEXT | --input=PATTERN] [--output=FILE]
"""

import os
import sys

if not __package__:  # Run as a file: the checkout need not be installed.
    sys.path.insert(0, os.path.abspath(f"{__file__}/../../.."))

import contextlib
import io
import logging
import re
from collections.abc import Iterable, Iterator
from typing import cast

from absl import flags

from pegasus import files, terminal, text_files
from pegasus.api.request import Selection, check_fields
from pegasus.backend.options import DeviceOptions
from pegasus.bin import _flags, _program, _streams
from pegasus.data import sources, writing
from pegasus.data.formats import Document, TextPair
from pegasus.data.sources.blocks import Source
from pegasus.errors import UserError
from pegasus.evaluation.sets import with_named_encoding
from pegasus.inference.batch_job import BatchJob, Columns
from pegasus.inference.predictor import check_candidates
from pegasus.inference.summarizer import warn_if_only_pretrained
from pegasus.params.schema import Params
from pegasus.terminal import Progress

FLAGS = flags.FLAGS
_log = logging.getLogger("pegasus.summarize")


def define_flags() -> None:
    _flags.define_checkpoint_flags()
    _flags.define_options(DeviceOptions)
    flags.DEFINE_string("text", None, "One document.")
    flags.DEFINE_string("input", None, "A file or pattern of documents. It needs no targets.")
    flags.DEFINE_bool("interactive", False, "Answer each line of standard input as it arrives.")
    flags.DEFINE_string(
        "output", None, "A file with a row for each input, in the format that its ending names."
    )
    flags.DEFINE_list("keep_fields", [], "Fields of --input to put into each row as they are.")
    flags.DEFINE_bool(
        "keep_inputs", False, "Put each input into its row, so that train can read it."
    )
    flags.DEFINE_integer(
        "candidates",
        0,
        "Above 0, give this many summaries of each input, with their scores.",
        0,
        256,
    )
    flags.DEFINE_string(
        "shard", None, "K/N: summarize part K of N parts of --input. K counts from 0."
    )
    flags.DEFINE_bool("faithfulness", False, "Add how well each input supports its summary.")


def run(_: list[str]) -> None:
    options = _flags.device_options()
    _check_flags()
    shard = _shard()
    selector = _flags.checkpoint_selector(best=FLAGS.best)
    model = Selection(_flags.request(), selector, options)
    params = model.params
    output, kept = _flags.output("output", params), FLAGS.keep_fields
    columns = Columns(params, kept, FLAGS.keep_inputs, FLAGS.candidates, FLAGS.faithfulness)
    check_candidates(FLAGS.candidates, params)
    if output:
        writing.check_columns(output, columns.names)
    reading = with_named_encoding(params)
    check_fields([FLAGS.input], reading, labelled=False, kept=kept)
    # The weights are read first, since a trainer may delete them while we wait for input.
    trained, device = model.trained, model.device
    selector.say_if_another_is_best(trained.place)
    warn_if_only_pretrained(trained)
    source = _source(with_named_encoding(trained.params), *shard) if FLAGS.input else None
    if source and output:
        writing.check_rows(output, map(columns.copied, source.texts()))
    groups = [source.texts()] if source is not None else _documents(reading.text_encoding)
    job = BatchJob(trained, device, columns)
    _log.info("Summarizing with %s.", trained)
    saved = job.saved_work(source, output) if source and output and not output.is_stream else None
    with (
        saved.resumed() if saved else contextlib.nullcontext(),
        _writer(output, columns.names) as write,
        Progress("input", len(source or ()), fleeting=True) as progress,
    ):
        on_progress = progress.add if source else lambda count: None
        for records in _awaited(groups):
            for row in job.rows(records, on_progress, saved):
                write(row)
    _log.info(job.counts.describe(trained.params))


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
    for name in ("keep_fields", "shard"):
        if FLAGS[name].value and not FLAGS.input:
            raise UserError(f"--{name} is for the rows of a file. Pass --input, or remove it.")
    if FLAGS.input == "":
        raise UserError("--input is empty. Name a file or a pattern.")


def _shard() -> tuple[int, int]:
    found = re.fullmatch(
        r"([0-9]{1,9})/([0-9]{1,9})", "0/1" if FLAGS.shard is None else FLAGS.shard
    )
    if not found or int(found[1]) >= int(found[2]):
        raise UserError(
            f"Cannot use --shard={FLAGS.shard}. Write K/N with K from 0 to N - 1, as in 0/4 to 3/4."
        )
    return int(found[1]), int(found[2])


def _source(params: Params, shard: int, shards: int) -> Source:
    whole = sources.open_inputs(FLAGS.input, params, FLAGS.keep_fields)
    return whole.between(len(whole) * shard // shards, len(whole) * (shard + 1) // shards)


def _documents(encoding: str) -> Iterable[Iterable[TextPair]]:
    """Returns groups of documents, each to be answered before the next is read."""
    if FLAGS.interactive:
        return ([Document(text)] for text in _typed_lines(encoding))
    if FLAGS.text is not None:
        return [[Document(_typed(FLAGS.text, "--text"))]]
    with terminal.idle():
        data = sys.stdin.buffer.read()
    return [[Document(text_files.decode(data, "Standard input", encoding).rstrip("\r\n"))]]


def _awaited(groups: Iterable[Iterable[TextPair]]) -> Iterator[Iterable[TextPair]]:
    """Yields the groups, and keeps the status from interrupting a user who is typing one."""
    rest = iter(groups)
    while True:
        with terminal.idle():
            records = next(rest, None)
        if records is None:
            return
        yield records


def _typed_lines(encoding: str) -> Iterator[str]:
    if not sys.stdin.isatty():
        stream = cast(io.BufferedReader, sys.stdin.buffer)
        _, encoding = text_files.text_and_encoding(stream.peek(), encoding)
        for number, line in enumerate(text_files.opened(stream, encoding, "\n"), 1):
            yield text_files.checked(line, "Standard input", encoding, line=number).rstrip("\r\n")
        return
    # Besides editing, this lifts the terminal's limit of 4,096 characters a line.
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401
    _log.info("Enter one document a line. Ctrl-D ends.")
    with contextlib.suppress(EOFError):
        while True:
            yield _typed(input("> " * sys.stdout.isatty()), "What you typed")
    print(file=sys.stderr)


def _typed(text: str, name: str) -> str:
    """Python has decoded it by the locale, and has escaped the bytes that did not fit."""
    data, fix = text.encode(errors="surrogateescape"), "Set your terminal to UTF-8."
    return text_files.decode(data, name, fix=fix).rstrip("\r\n")


def _writer(
    output: files.Output | None, columns: list[str]
) -> contextlib.AbstractContextManager[writing.Write]:
    if output:
        return writing.rows_into(output, columns)
    if len(columns) > 1:
        return contextlib.nullcontext(lambda row: _streams.answer(writing.json_line(row)))
    # If there are several summaries, each takes one line so that they can be told apart.
    shown = terminal.one_line if FLAGS.input or FLAGS.interactive else terminal.printable
    return contextlib.nullcontext(lambda row: _streams.answer(shown(row["summary"])))


main = _program.Program(define_flags, run)
if __name__ == "__main__":
    main.run_as_process()

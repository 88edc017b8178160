"""Reports on the training data, or prints its first examples.

Usage: pegasus data --params=NAME [--param_overrides=name=value,...] [--limit=N]
"""

import os
import sys

if not __package__:  # Run as a file: the checkout need not be installed.
    sys.path.insert(0, os.path.abspath(f"{__file__}/../../.."))

import dataclasses
import itertools
from collections.abc import Iterator, Mapping

from absl import flags

from pegasus import files, terminal
from pegasus.bin import _flags, _program, _streams
from pegasus.data import inspection, sources
from pegasus.data.formats import TextPair
from pegasus.data.inspection import DataStatistics
from pegasus.data.overlap import TrainingData, named_sets
from pegasus.data.sources.blocks import RawBlock, Source
from pegasus.data.tokenizing import ExampleEncoder, new_vocabulary
from pegasus.errors import UserError
from pegasus.evaluation import sets
from pegasus.params.schema import Params
from pegasus.terminal import Progress
from pegasus.text.vocabulary import Vocabulary
from pegasus.training.options import RunOptions, ValidationOptions
from pegasus.training.start import Start

FLAGS = flags.FLAGS


def define_flags() -> None:
    _flags.define_param_flags()
    _flags.define_options(RunOptions, "train_init_checkpoint")
    _flags.define_options(ValidationOptions, "eval_sets")
    flags.DEFINE_integer(
        "limit", None, "Print this many examples from the start, as JSON lines.", lower_bound=0
    )
    flags.DEFINE_string("results", None, "A JSON file for the figures of the report.")


def run(_: list[str]) -> None:
    if FLAGS.limit is not None and FLAGS.results is not None:
        raise UserError("--limit prints examples in place of the report. Remove it, or --results.")
    run = _flags.new_run()
    params, vocabulary = run.params, run.vocabulary
    output = _flags.output("results", params)
    eval_sets = sets.parse(FLAGS.eval_sets)
    whole = sources.open_source(params.train_pattern, params)
    data = TrainingData.of_new_run(whole, params.train_pattern, params, eval_sets)
    if FLAGS.limit is None:
        others = _other_sets(params, eval_sets)
        _report(whole, data, others, run.fitted(data.source), output)
        return
    pair = None
    for pair in itertools.islice(_examples(data.source, params, vocabulary), FLAGS.limit):
        _streams.answer(terminal.json_line(pair._asdict()))
    if FLAGS.limit and not pair:
        raise UserError("No document gives an example. Lower pretrain_target_filter_min.")


def _examples(source: Source, params: Params, vocabulary: Vocabulary | None) -> Iterator[TextPair]:
    if not params.pretrains:
        yield from source.texts()
        return
    first = _encoder(source, params, vocabulary)
    for task, of_task in enumerate([member.source for member in source.members] or [source]):
        encoder = dataclasses.replace(first, task_id=task)
        for item in encoder.kept_items(of_task, epoch=0):
            inputs, targets = encoder.readable(item)
            if item.masked:
                targets = encoder.vocabulary.decode(item.masked.targets[: params.max_target_len])
            yield TextPair(inputs, targets)


def _encoder(source: Source, params: Params, vocabulary: Vocabulary | None) -> ExampleEncoder:
    return ExampleEncoder.from_params(params, vocabulary or new_vocabulary(source, params))


def _other_sets(params: Params, eval_sets: Mapping[str, str | None]) -> dict[str, Source]:
    held_out = sources.held_out_pattern(params)
    opened = {
        name: sources.open_held_out(params) if own == held_out else sources.open_source(own, params)
        for name, own in named_sets(params.train_pattern, params, eval_sets).items()
    }
    return {name: source for name, source in opened.items() if source}


def _report(
    whole: Source,
    data: TrainingData,
    others: Mapping[str, Source],
    run: Start,
    output: files.Output | None,
) -> None:
    source = data.source
    encoder = _encoder(source, run.params, run.vocabulary)
    with Progress("example", len(source), fleeting=True) as progress:
        statistics = DataStatistics(_counted(source, progress), encoder)
    found = inspection.report_figures(whole, data, statistics, others)
    _streams.say("\n".join(inspection.report_lines(found)))
    statistics.warn(run.params)
    if output:
        output.write(files.json_text(found))


def _counted(source: Source, progress: Progress) -> Iterator[RawBlock]:
    for block in source.blocks():
        yield block.read()
        progress.add(len(block.examples))


main = _program.Program(define_flags, run)
if __name__ == "__main__":
    main.run_as_process()

"""Reports on the training data, or prints its first examples.

Usage: pegasus data --params=NAME [--param_overrides=name=value,...] [--limit=N]
"""

import os
import sys

if not __package__:  # Run as a file: the checkout need not be installed.
    sys.path.insert(0, os.path.abspath(f"{__file__}/../../.."))

import itertools
import json
import logging
from collections.abc import Iterator

from absl import flags

from pegasus import files
from pegasus.bin import _flags, _program
from pegasus.data import sources, stream, survey_report
from pegasus.data.blocks import Source
from pegasus.data.records import TextPair
from pegasus.data.survey import Survey
from pegasus.errors import UserError
from pegasus.params.schema import Params
from pegasus.progress import Progress
from pegasus.text import display
from pegasus.text.vocabulary import Vocabulary

FLAGS = flags.FLAGS
_log = logging.getLogger("pegasus.data")

_flags.define_param_flags()
flags.DEFINE_integer(
    "limit", None, "Print the first so many examples, as JSON lines.", lower_bound=0
)
flags.DEFINE_string("results", None, "A JSON file for the figures of the report.")


def main(_: list[str]) -> None:
    if FLAGS.limit is not None and FLAGS.results is not None:
        raise UserError("--limit prints examples in place of the report. Remove it, or --results.")
    params = _flags.chosen_params(FLAGS.params)
    params.validate()
    source = sources.open_source(params.train_pattern, params)
    if FLAGS.limit is None:
        _report(source, params)
        return
    for pair in itertools.islice(source.texts(), FLAGS.limit):
        _program.say(display.json_line(pair._asdict()))


def _report(source: Source, params: Params) -> None:
    named = {"dev": sources.dev_pattern(params), "test": params.test_pattern}
    others = {name: sources.open_source(p, params) for name, p in named.items() if p}
    output = None
    if FLAGS.results is not None:
        precious = sources.files_of(params.train_pattern, *named.values())
        output = files.Output(FLAGS.results, "--results", precious)
    if params.vocab_filename:
        vocabulary = Vocabulary.load(files.user_path(params.vocab_filename), params.encoder_type)
    else:
        vocabulary = stream.new_vocabulary(source, params)

    with Progress("example", len(source), fleeting=True) as progress:
        survey = Survey(_counted(source, progress), params, vocabulary)
    found = survey_report.figures(source, survey, others)
    _program.say("\n".join(survey_report.lines(found)))
    shares = [(name, s["also_in_train"] / s["examples"]) for name, s in found["sets"].items()]
    for warning in survey.warnings(shares):
        _log.warning(warning)
    if output:
        output.write(json.dumps(found, indent=2) + "\n")


def _counted(source: Source, progress: Progress) -> Iterator[TextPair]:
    for pair in source.texts():
        progress.add(1)
        yield pair


if __name__ == "__main__":
    _program.run(main)

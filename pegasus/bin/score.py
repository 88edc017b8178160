"""Scores the summaries that any system has written, as evaluate scores a model's.

Usage: pegasus score --predictions=FILE --references=PATTERN [--results=FILE] [--report=FILE]
"""

import os
import sys

if not __package__:  # Run as a file: the checkout need not be installed.
    sys.path.insert(0, os.path.abspath(f"{__file__}/../../.."))

from absl import flags

from pegasus.api import evaluation
from pegasus.backend.options import DeviceOptions
from pegasus.bin import _flags, _program, _streams
from pegasus.evaluation.outputs import format_table

FLAGS = flags.FLAGS


def define_flags() -> None:
    flags.DEFINE_string(
        "predictions", None, "Lines of text, or a table with a summary field.", required=True
    )
    flags.DEFINE_string("references", None, "The examples, or lines of references.", required=True)
    _flags.define_param_flags("A preset. If not given: the config's base, or fine_tune.")
    _flags.define_result_flags("An HTML report.")
    _flags.define_per_example_flag()
    _flags.define_metric_flags()
    _flags.define_options(DeviceOptions, "engine", "device")


def run(_: list[str]) -> None:
    evaluation.score(
        _flags.request(),
        FLAGS.predictions,
        FLAGS.references,
        _flags.metric_names(),
        DeviceOptions(engine=FLAGS.engine, device=FLAGS.device),
        on_evaluation=lambda scored: _streams.say(format_table(scored)),
        **_flags.values("group_by", "results", "report", "per_example"),
    )


main = _program.Program(define_flags, run)
if __name__ == "__main__":
    main.run_as_process()

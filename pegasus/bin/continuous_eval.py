"""Scores each new checkpoint of a run, and at its end all of the test and dev sets.

Usage: pegasus continuous_eval --model_dir=DIR
"""

import os
import sys

if not __package__:  # Run as a file: the checkout need not be installed.
    sys.path.insert(0, os.path.abspath(f"{__file__}/../../.."))


from absl import flags

from pegasus.backend.engines import open_device
from pegasus.backend.options import DeviceOptions
from pegasus.bin import _flags, _program, _streams
from pegasus.errors import require_at_least
from pegasus.evaluation import sets
from pegasus.evaluation.jobs import ContinuousEvaluator
from pegasus.evaluation.outputs import format_table

FLAGS = flags.FLAGS


def define_flags() -> None:
    _flags.define_model_flags("The run's directory. It need not exist yet.")
    _flags.define_options(DeviceOptions)
    _flags.define_score_file_flags()
    flags.DEFINE_float(
        "min_interval_secs", 60, "Least time from one evaluation's start to the next."
    )
    flags.DEFINE_float(
        "timeout_secs", 0, "Above 0, give up after so long without a new checkpoint."
    )


def run(_: list[str]) -> None:
    options = _flags.device_options()
    require_at_least(FLAGS, min_interval_secs=0, timeout_secs=0)
    entries = FLAGS.eval_sets or ["dev"]
    sets.parse(entries)
    selector = _flags.checkpoint_selector(eval_dir=FLAGS.eval_dir)
    evaluator = ContinuousEvaluator(
        selector, open_device(options), entries, FLAGS.enable_logging, FLAGS.store_samples
    )
    for evaluation in evaluator.follow(FLAGS.min_interval_secs, FLAGS.timeout_secs):
        _streams.say(format_table(evaluation))


main = _program.Program(define_flags, run)
if __name__ == "__main__":
    main.run_as_process()

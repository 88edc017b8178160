"""Scores a checkpoint's summaries against references, and writes a report.

Usage: pegasus evaluate --model_dir=DIR [--eval_sets=dev,NAME=PATTERN] [--results=FILE]
"""

import os
import sys

if not __package__:  # Run as a file: the checkout need not be installed.
    sys.path.insert(0, os.path.abspath(f"{__file__}/../../.."))

import re

from absl import flags

from pegasus.api import evaluation
from pegasus.api.request import Selection
from pegasus.backend.options import DeviceOptions
from pegasus.bin import _flags, _program, _streams
from pegasus.errors import UserError
from pegasus.evaluation import sets
from pegasus.evaluation.outputs import format_table

FLAGS = flags.FLAGS


def define_flags() -> None:
    _flags.define_checkpoint_flags()
    _flags.define_options(DeviceOptions)
    _flags.define_score_file_flags()
    flags.DEFINE_bool("evaluate_test", False, "Score the test set instead of dev.")
    flags.DEFINE_bool(
        "full", False, "Score every example, even if the run has eval_max_predictions."
    )
    flags.DEFINE_bool("wait", False, "Wait until there is a checkpoint.")
    flags.DEFINE_string("eval_tag", "", "Goes into the names of the files.")
    flags.DEFINE_string(
        "text_metrics_pattern", None, "Files whose scores --best chooses by, in place of the run's."
    )
    _flags.define_result_flags("The HTML report. If not given: among the other files.")
    _flags.define_per_example_flag()
    _flags.define_metric_flags()


def run(_: list[str]) -> None:
    options = _flags.device_options()
    entries = _entries()
    selector = _flags.checkpoint_selector(
        best=FLAGS.best, text_metrics_pattern=FLAGS.text_metrics_pattern, eval_dir=FLAGS.eval_dir
    )
    if FLAGS.eval_tag and not (selector.is_of_a_run or FLAGS.eval_dir):
        raise UserError("--eval_tag names the files of --eval_dir. Add that, or remove the tag.")
    if FLAGS.wait and not selector.is_of_a_run:
        raise UserError(f"--wait is for a run, and {FLAGS.model_dir} is none. Remove it.")
    if FLAGS.wait:
        selector.wait()
    evaluation.evaluate(
        Selection(_flags.request(), selector, options),
        entries,
        _flags.metric_names(),
        on_evaluation=lambda scored: _streams.say(format_table(scored)),
        **_flags.values("group_by", "full", "eval_tag", "enable_logging", "store_samples"),
        **_flags.values("results", "report", "per_example"),
    )


def _entries() -> list[str]:
    if FLAGS.evaluate_test and FLAGS.eval_sets:
        raise UserError("--evaluate_test and --eval_sets both name sets. List test in --eval_sets.")
    if FLAGS.text_metrics_pattern and not FLAGS.best:
        raise UserError("--text_metrics_pattern is for --best to choose by. Add --best.")
    if re.search(r"[/\0]", FLAGS.eval_tag):
        raise UserError("--eval_tag goes into file names. Remove its slash.")
    entries: list[str] = FLAGS.eval_sets or ["test" if FLAGS.evaluate_test else "dev"]
    sets.parse(entries)
    return entries


main = _program.Program(define_flags, run)
if __name__ == "__main__":
    main.run_as_process()

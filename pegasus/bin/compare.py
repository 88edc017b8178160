"""Tells whether systems are better than the first of them, on the same examples.

Usage: pegasus compare A B ... [--references=PATTERN] [--results=FILE] [--report=FILE]

Each is a run, a checkpoint, hf:NAME, a file of predictions, or the word lead for that baseline.
"""

import os
import sys

if not __package__:  # Run as a file: the checkout need not be installed.
    sys.path.insert(0, os.path.abspath(f"{__file__}/../../.."))

from absl import flags

from pegasus import terminal
from pegasus.api import comparison
from pegasus.backend.options import DeviceOptions
from pegasus.bin import _flags, _program, _streams


def define_flags() -> None:
    flags.DEFINE_string("references", None, "The examples. If not given: the runs' dev set.")
    flags.DEFINE_bool("evaluate_test", False, "Compare on the runs' test set instead of dev.")
    flags.DEFINE_bool("best", False, "Take each run's best checkpoint instead of its newest.")
    flags.DEFINE_string(
        "best_metric",
        "",
        "The score that ranks the systems. If not given: the first of --metrics, or else ROUGE.",
    )
    _flags.define_param_flags("A preset. If not given: each run's params, and fine_tune for files.")
    _flags.define_result_flags("An HTML report, with the summaries side by side.")
    _flags.define_metric_flags()
    _flags.define_options(DeviceOptions)


def run(names: list[str]) -> None:
    options = _flags.device_options()
    comparison.check_names(names)
    comparison.compare(
        _flags.request(),
        {name: name for name in names},
        _flags.metric_names(),
        options,
        on_comparison=lambda outcome: _streams.say(terminal.printable(outcome.table())),
        **_flags.values("references", "evaluate_test", "best", "best_metric", "group_by"),
        **_flags.values("results", "report"),
    )


main = _program.Program(define_flags, run, max_arguments=sys.maxsize - 1)
if __name__ == "__main__":
    main.run_as_process()

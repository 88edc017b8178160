"""Trains a summarizer, or resumes the run in --model_dir.

Usage: pegasus train --params=NAME --model_dir=DIR [--param_overrides=name=value,...]
       pegasus train --config=FILE.yaml --model_dir=DIR
"""

import os
import sys

if not __package__:  # Run as a file: the checkout need not be installed.
    sys.path.insert(0, os.path.abspath(f"{__file__}/../../.."))

import json

from absl import flags

from pegasus.api import training
from pegasus.bin import _flags, _program, _streams
from pegasus.data import infeed
from pegasus.errors import UserError

FLAGS = flags.FLAGS

_NOT_FOR_A_BENCHMARK = (
    *("save_profiling_steps", "results", "export_format", "eval_every_steps", "eval_sets"),
    "metrics",
    *("best_set", "best_metric", "best_direction", "early_stopping_patience"),
    *("continue_learning", "overwrite_params", "overwrite_output", "callbacks"),
    *("store_samples", "store_diff"),
)


def define_flags() -> None:
    _flags.define_param_flags()
    for group in training.OPTIONS:
        _flags.define_options(group)
    flags.DEFINE_integer(
        "train_infeed_parallelism",
        infeed.DEFAULT_PARALLELISM,
        "Input worker processes, up to one for each core.",
    )
    flags.DEFINE_list(
        "train_steps_overrides", [], "Steps to reach in turn, saving at each. Replaces train_steps."
    )
    flags.DEFINE_integer(
        "tfds_train_examples", -1, "Above 0, train on only this many TFDS examples, from the start."
    )
    flags.DEFINE_bool(
        "benchmark", False, "Time steps, print the figures as JSON, and write nothing."
    )
    flags.DEFINE_integer("bench_start", 10, "Steps before the timing begins.", lower_bound=0)
    flags.DEFINE_integer("bench_steps", 50, "Steps to time.", lower_bound=1)


def run(_: list[str]) -> None:
    _check_benchmark_flags()
    request, options = _flags.request(), _flags.option_values(*training.OPTIONS)
    options |= _flags.values(*training.OF_THE_INPUT)
    training.check_options(request, options)
    if not FLAGS.benchmark:
        return training.prepare(request, **options).run()
    options["model_dir"] = os.devnull
    estimator, input_fn, _ends = training.prepare(request, **options)
    _streams.say(json.dumps(estimator.benchmark(input_fn, FLAGS.bench_start, FLAGS.bench_steps)))


def _check_benchmark_flags() -> None:
    for name in ("bench_start", "bench_steps"):
        if FLAGS[name].present and not FLAGS.benchmark:
            raise UserError(f"--{name} is for a benchmark. Add --benchmark, or remove it.")
    for name in _NOT_FOR_A_BENCHMARK:
        if FLAGS[name].value and FLAGS.benchmark:
            raise UserError(
                f"--benchmark writes nothing, and only times steps. Remove it, or --{name}."
            )


main = _program.Program(define_flags, run)
if __name__ == "__main__":
    main.run_as_process()

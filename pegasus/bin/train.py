"""Trains a summarizer, or resumes the run in --model_dir.

Usage: pegasus train --params=NAME --model_dir=DIR [--param_overrides=name=value,...]
       pegasus train --config=FILE.yaml --model_dir=DIR
"""

import os
import sys

if not __package__:  # Run as a file: the checkout need not be installed.
    sys.path.insert(0, os.path.abspath(f"{__file__}/../../.."))

import inspect
import json

from absl import flags

from pegasus.bin import _flags, _program
from pegasus.data import infeed, patterns
from pegasus.errors import UserError
from pegasus.export import formats
from pegasus.params import estimator_utils
from pegasus.training.options import ExportOptions, RunOptions

FLAGS = flags.FLAGS

_flags.define_param_flags()
flags.DEFINE_string("model_dir", None, "The run's directory.")
_flags.define_device_flags()
flags.DEFINE_integer(
    "train_infeed_parallelism",
    infeed.DEFAULT_PARALLELISM,
    "Input worker processes, up to one for each core.",
)
_flags.define_init_checkpoint_flag()
flags.DEFINE_integer(
    "train_warmup_steps",
    RunOptions.train_warmup_steps,
    "Steps of linear warm-up. If not given: the set's warmup_ratio if it has one, else 10000 "
    "with --train_init_checkpoint and none without.",
)
flags.DEFINE_integer(
    "save_checkpoints_steps", RunOptions.save_checkpoints_steps, "Steps between checkpoints."
)
flags.DEFINE_integer(
    "keep_checkpoint_max", RunOptions.keep_checkpoint_max, "Checkpoints to keep; 0 keeps all."
)
flags.DEFINE_integer(
    "save_summary_steps", RunOptions.save_summary_steps, "Steps between logged figures."
)
flags.DEFINE_list(
    "train_steps_overrides", [], "Steps to reach in turn, saving at each. Replaces train_steps."
)
flags.DEFINE_integer(
    "tfds_train_examples", -1, "Above 0, train on only the first so many TFDS examples."
)
flags.DEFINE_integer(
    "eval_every_steps",
    None,
    "Steps between evaluations; 0 for none. If not given: the set's eval_every_ratio of the run.",
)
_flags.define_eval_sets_flag()
flags.DEFINE_string("best_set", None, "The set that decides the best. If not given: the first.")
flags.DEFINE_string("best_metric", None, "The score that does. If not given: rouge-combined.")
flags.DEFINE_enum("best_direction", None, ["max", "min"], "If not given: what suits the score.")
flags.DEFINE_integer(
    "early_stopping_patience", 0, "Above 0, stop after so many evaluations without a new best."
)
flags.DEFINE_string("results", None, "A JSON file for the scores of the last step.")
flags.DEFINE_list("export_format", [], f"Formats to export: {', '.join(formats.NAMES)}.")
flags.DEFINE_enum(
    "export_when", ExportOptions.export_when, ["end", "best"], "At the end, or at each new best."
)
flags.DEFINE_integer(
    "keep_export_max", ExportOptions.keep_export_max, "Exports to keep of a format; 0 keeps all."
)
flags.DEFINE_bool(
    "continue_learning",
    None,
    "Insist that --model_dir has a checkpoint; or negated, that it has none.",
)
flags.DEFINE_bool(
    "overwrite_params", False, "Resume even with params that change what the run means."
)
flags.DEFINE_bool("overwrite_output", False, "Clear the run in --model_dir, and start again.")
flags.DEFINE_integer(
    "save_profiling_steps", 0, "Above 0, trace one step in so many, for TensorBoard."
)
flags.DEFINE_bool("eager", False, "Run the steps uncompiled, for a debugger.")
flags.DEFINE_bool("benchmark", False, "Time steps, print the figures as JSON, and write nothing.")
flags.DEFINE_integer("bench_start", 10, "Steps before the timing begins.", lower_bound=0)
flags.DEFINE_integer("bench_steps", 50, "Steps to time.", lower_bound=1)

# Each keyword of `create_estimator` is the flag of that name.
_KEYWORDS = [
    name
    for name in inspect.signature(estimator_utils.create_estimator).parameters
    if name not in ("model_dir", "params")
]
_NOT_FOR_A_BENCHMARK = (
    *("save_profiling_steps", "results", "export_format", "eval_every_steps", "eval_sets"),
    *("best_set", "best_metric", "best_direction", "early_stopping_patience"),
    *("continue_learning", "overwrite_params", "overwrite_output"),
)


def main(_: list[str]) -> None:
    _check_benchmark_flags()
    _flags.device_options()
    params = _flags.chosen_params(FLAGS.params)
    if FLAGS.tfds_train_examples > 0:
        params.train_pattern = _first_examples(params.train_pattern, FLAGS.tfds_train_examples)
    segment_ends = _segment_ends(FLAGS.train_steps_overrides)
    if segment_ends:
        params.train_steps = max(segment_ends)
    input_fn = infeed.get_input_fn(
        params.parser, params.train_pattern, "train", parallelism=FLAGS.train_infeed_parallelism
    )
    estimator = estimator_utils.create_estimator(
        model_dir=os.devnull if FLAGS.benchmark else FLAGS.model_dir or "",
        params=params,
        **_flags.values_of(_KEYWORDS),
    )
    if FLAGS.benchmark:
        _program.say(
            json.dumps(estimator.benchmark(input_fn, FLAGS.bench_start, FLAGS.bench_steps))
        )
    else:
        estimator.train_segments(input_fn, segment_ends)


def _check_benchmark_flags() -> None:
    for name in ("bench_start", "bench_steps"):
        if FLAGS[name].present and not FLAGS.benchmark:
            raise UserError(f"--{name} is for a benchmark. Add --benchmark, or remove it.")
    for name in _NOT_FOR_A_BENCHMARK:
        if FLAGS[name].value and FLAGS.benchmark:
            raise UserError(
                f"--benchmark writes nothing, and only times steps. Remove it, or --{name}."
            )


def _first_examples(pattern: str, count: int) -> str:
    if not isinstance(patterns.parse(pattern), patterns.TfdsPattern):
        raise UserError(
            f'--tfds_train_examples needs a TFDS train_pattern, not "{pattern}". Remove the flag.'
        )
    return f"{pattern}-take_{count}"


def _segment_ends(entries: list[str]) -> list[int]:
    try:
        ends = [end for end in map(int, filter(None, entries)) if end > 0]
    except ValueError:
        ends = []
    if entries and not ends:
        raise UserError(
            f"--train_steps_overrides={','.join(entries)} must list whole numbers, at least one "
            "above 0, as in 1000,5000."
        )
    return ends


if __name__ == "__main__":
    _program.run(main)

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

from pegasus import files
from pegasus.backend.hosts import Hosts
from pegasus.backend.options import HostOptions, slurm_tasks
from pegasus.bin import _flags, _program, _streams
from pegasus.checkpoints.run_directory import RunDirectory
from pegasus.data import infeed
from pegasus.data.sources import patterns
from pegasus.errors import UserError
from pegasus.params import resolver
from pegasus.params.fields import Options
from pegasus.params.schema import FLAG
from pegasus.training.estimator import create_estimator
from pegasus.training.options import GROUPS, RunOptions
from pegasus.training.start import with_data_of_run

FLAGS = flags.FLAGS


_OPTIONS: list[type[Options]] = [RunOptions, *GROUPS.values()]


_NOT_FOR_A_BENCHMARK = (
    *("save_profiling_steps", "results", "export_format", "eval_every_steps", "eval_sets"),
    "metrics",
    *("best_set", "best_metric", "best_direction", "early_stopping_patience"),
    *("continue_learning", "overwrite_params", "overwrite_output", "callbacks"),
    *("store_samples", "store_diff"),
)


def define_flags() -> None:
    _flags.define_param_flags()
    for group in _OPTIONS:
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
    hosts = HostOptions(**_flags.option_values(HostOptions))
    _flags.device_options(hosts)
    is_new = FLAGS.overwrite_output or FLAGS.benchmark or not FLAGS.model_dir
    own = None if is_new else RunDirectory(files.user_path(FLAGS.model_dir))
    params = with_data_of_run(_flags.chosen_params(FLAGS.params), FLAGS.train_init_checkpoint, own)
    if FLAGS.tfds_train_examples > 0:
        pattern = _first_examples(params.train_pattern, FLAGS.tfds_train_examples)
        params = params.replace(FLAG, train_pattern=pattern)
    segment_ends = _segment_ends(FLAGS.train_steps_overrides)
    if segment_ends:
        params = resolver.assign(params, {"train_steps": max(segment_ends)}, FLAG)
    input_fn = infeed.get_input_fn(
        params.parser, params.train_pattern, "train", parallelism=FLAGS.train_infeed_parallelism
    )
    options = _flags.option_values(*_OPTIONS)
    if FLAGS.results:
        _flags.output("results", params)  # The trainer checks it too, but knows of no config.
    if FLAGS.benchmark:
        options["model_dir"] = os.devnull
    listed = 1 if FLAGS.use_tpu else len(Hosts.from_environment())
    if max(listed, hosts.num_processes or slurm_tasks()) == 1:  # Several hosts fail together.
        _flags.check_fields([params.train_pattern], params)
    estimator = create_estimator(params=params, **options)
    if FLAGS.benchmark:
        _streams.say(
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


main = _program.Program(define_flags, run)
if __name__ == "__main__":
    main.run_as_process()

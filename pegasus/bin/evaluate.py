"""Scores a checkpoint's summaries against references, and writes a report.

Usage: pegasus evaluate --model_dir=DIR [--eval_sets=dev,NAME=PATTERN] [--results=FILE]
"""

import os
import sys

if not __package__:  # Run as a file: the checkout need not be installed.
    sys.path.insert(0, os.path.abspath(f"{__file__}/../../.."))

import contextlib
import logging
import re

from absl import flags

from pegasus import files
from pegasus.backend.engines import open_device
from pegasus.backend.options import DeviceOptions
from pegasus.bin import _flags, _program, _streams
from pegasus.checkpoints.run_directory import run_of
from pegasus.data import writing
from pegasus.errors import UserError
from pegasus.evaluation import metrics, run_data, sets
from pegasus.evaluation.jobs import EvaluationJob
from pegasus.evaluation.outputs import ScoreFiles, format_table

FLAGS = flags.FLAGS
_log = logging.getLogger("pegasus.evaluate")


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
    place, score_files = selector.find(), None
    if FLAGS.eval_dir or selector.is_of_a_run:
        score_files = ScoreFiles(selector.output_directory(run_of(place).path))
        score_files.check_writable()
    params = run_data.located(selector.params_at(place), run_of(place))
    may_lack = metrics.need_no_references(metrics.build(_flags.metric_names(), params), params)
    results = _flags.output("results", params)
    report = _flags.output("report", params, results)
    per_example = _flags.output("per_example", params, results, report)
    for name, own in sets.parse(entries).items():
        if own:
            _flags.check_fields([own], sets.for_named_data(params, own), labelled=not may_lack)
        else:
            run_data.require_files(params, name)
            _flags.check_fields([getattr(params, f"{name}_pattern")], params, labelled=not may_lack)
    device = open_device(options, params=params)
    if selector.is_of_a_run:  # A trainer may have saved while the engine started.
        place = selector.find()
    # The weights are read first, since a trainer may delete them while the sets are opened.
    trained = selector.open(place, device)
    params = run_data.located(trained.params, trained.run)
    cap = 0 if FLAGS.full else params.eval_max_predictions
    opened = sets.open_all(entries, params, FLAGS.group_by, may_lack)
    datasets = [dataset.capped(cap) for dataset in opened]

    evaluations = []
    job = EvaluationJob(
        trained,
        device,
        score_files,
        FLAGS.enable_logging,
        FLAGS.store_samples,
        _flags.metric_names(),
    )
    with writing.rows_into(per_example) if per_example else contextlib.nullcontext() as write:
        for dataset in datasets:
            evaluations.append(job.evaluate(trained, dataset, _tag(dataset.name), write))
            _streams.say(format_table(evaluations[-1]))
    if results:
        results.write(files.json_text({e.dataset.name: e.results() for e in evaluations}))
    job.write_report(trained, evaluations, _tag("+".join(sets.parse(entries))[:100]), report)
    if any(len(dataset.source) < dataset.available for dataset in datasets):
        _log.info("eval_max_predictions=%d took a sample. Pass --full to score every example.", cap)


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


def _tag(set_name: str) -> str:
    weights = ".best" * FLAGS.best + ".live" * (FLAGS.averaged is False)
    return f"{FLAGS.eval_tag}{weights}.{set_name}{'.full' * FLAGS.full}"


main = _program.Program(define_flags, run)
if __name__ == "__main__":
    main.run_as_process()

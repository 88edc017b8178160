"""Scores the summaries that any system has written, as evaluate scores a model's.

Usage: pegasus score --predictions=FILE --references=PATTERN [--results=FILE] [--report=FILE]
"""

import os
import sys

if not __package__:  # Run as a file: the checkout need not be installed.
    sys.path.insert(0, os.path.abspath(f"{__file__}/../../.."))

import contextlib
import logging

from absl import flags

from pegasus import files
from pegasus.backend.engines import open_device
from pegasus.backend.options import DeviceOptions
from pegasus.bin import _flags, _program, _streams
from pegasus.data import writing
from pegasus.errors import UserError
from pegasus.evaluation import metrics, report, scoring
from pegasus.evaluation.outputs import format_table
from pegasus.evaluation.predictions import References, paired
from pegasus.terminal import Progress

FLAGS = flags.FLAGS
_log = logging.getLogger("pegasus.score")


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
    params = _flags.chosen_params(FLAGS.params, "fine_tune").for_evaluation()
    params.validate()
    chosen = metrics.build(_flags.metric_names(), params)
    needs_device = any(metric.runs_a_model for metric in chosen.values())
    for name in ("engine", "device"):
        if FLAGS[name].present and not needs_device:
            raise UserError(
                f"--{name} would do nothing. Add a metric that runs a model, or remove it."
            )
    results = _flags.output("results", params)
    page = _flags.output("report", params, results)
    per_example = _flags.output("per_example", params, results, page)
    may_lack = metrics.need_no_references(chosen, params)
    if may_lack and FLAGS.references == FLAGS.predictions:  # Its summaries are no references.
        references = References.of_inputs(FLAGS.references, params, "predictions", FLAGS.group_by)
    else:
        references = References.open(
            FLAGS.references, params, "predictions", FLAGS.group_by, may_lack
        )
    found = {FLAGS.predictions: references.summaries_in(FLAGS.predictions, params)}
    dataset, summaries = references.lined_up(found, params.eval_max_predictions)
    pairs = paired(dataset, summaries[FLAGS.predictions])
    chosen = metrics.for_data(chosen, dataset.has_inputs, dataset.has_references)
    if needs_device:
        metrics.opened(chosen, open_device(DeviceOptions(engine=FLAGS.engine, device=FLAGS.device)))
    with (
        writing.rows_into(per_example) if per_example else contextlib.nullcontext() as write,
        Progress("example", len(dataset.source), fleeting=True) as progress,
    ):

        def keep(example: scoring.ScoredExample) -> None:
            progress.add(1)
            if write:
                write(example.row(dataset.name))

        settings = scoring.settings_of(params, dataset, chosen)
        evaluation = scoring.score(dataset, settings, pairs, chosen, keep)
    _streams.say(format_table(evaluation))
    if results:
        results.write(files.json_text({dataset.name: evaluation.results()}))
    if page:
        page.write(report.render(FLAGS.predictions, [evaluation], []))
        _log.info("The report is %s.", page.path)


main = _program.Program(define_flags, run)
if __name__ == "__main__":
    main.run_as_process()

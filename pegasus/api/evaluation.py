"""Scores a model's summaries, or those that any system has written."""

import contextlib
import logging
from collections.abc import Callable, Sequence

from pegasus import files
from pegasus.api.request import Location, Request, Selection, check_fields
from pegasus.backend.engines import open_device
from pegasus.backend.options import DeviceOptions
from pegasus.checkpoints.run_directory import run_of
from pegasus.data import writing
from pegasus.errors import UserError
from pegasus.evaluation import metrics, run_data, scoring, sets
from pegasus.evaluation import report as reports
from pegasus.evaluation.jobs import EvaluationJob
from pegasus.evaluation.outputs import ScoreFiles
from pegasus.evaluation.predictions import References, paired
from pegasus.evaluation.scoring import Evaluation
from pegasus.terminal import Progress

_log = logging.getLogger(__name__)


def evaluate(
    model: Selection,
    entries: Sequence[str],
    metric_names: Sequence[str],
    *,
    on_evaluation: Callable[[Evaluation], object] = lambda evaluation: None,
    group_by: str = "",
    full: bool = False,
    eval_tag: str = "",
    enable_logging: bool = True,
    store_samples: bool = False,
    results: Location | None = None,
    report: Location | None = None,
    per_example: Location | None = None,
) -> list[Evaluation]:
    """`entries` are those of --eval_sets. Each is given to `on_evaluation` once it is scored."""
    named, selector, run = sets.parse(entries), model.selector, run_of(model.place)
    score_files = None
    if selector.eval_dir or selector.is_of_a_run:
        score_files = ScoreFiles(selector.output_directory(run.path))
        score_files.check_writable()
    params = run_data.located(model.params, run)
    may_lack = metrics.need_no_references(metrics.build(metric_names, params), params)
    request = model.request.reading(named.values())
    results_file = request.output("results", results, params)
    page = request.output("report", report, params, results_file)
    rows = request.output("per_example", per_example, params, results_file, page)
    for name, own in named.items():
        if own:
            check_fields([own], sets.for_named_data(params, own), labelled=not may_lack)
        else:
            run_data.require_files(params, name)
            check_fields([getattr(params, f"{name}_pattern")], params, labelled=not may_lack)
    # The weights are read first, since a trainer may delete them while the sets are opened.
    trained = model.trained
    params = run_data.located(trained.params, trained.run)
    cap = 0 if full else params.eval_max_predictions
    datasets = [each.capped(cap) for each in sets.open_all(entries, params, group_by, may_lack)]

    def tag(set_name: str) -> str:
        weights = ".best" * selector.best + ".live" * (selector.averaged is False)
        return f"{eval_tag}{weights}.{set_name}{'.full' * full}"

    evaluations = []
    job = EvaluationJob(
        trained, model.device, score_files, enable_logging, store_samples, metric_names
    )
    with writing.rows_into(rows) if rows else contextlib.nullcontext() as write:
        for dataset in datasets:
            evaluations.append(job.evaluate(trained, dataset, tag(dataset.name), write))
            on_evaluation(evaluations[-1])
    if results_file:
        results_file.write(files.json_text({e.dataset.name: e.results() for e in evaluations}))
    job.write_report(trained, evaluations, tag("+".join(named)[:100]), page)
    if any(len(dataset.source) < dataset.available for dataset in datasets):
        _log.info("eval_max_predictions=%d took a sample. Pass --full to score every example.", cap)
    return evaluations


def score(
    request: Request,
    predictions: str,
    references: str,
    metric_names: Sequence[str],
    device: DeviceOptions,
    *,
    on_evaluation: Callable[[Evaluation], object] = lambda evaluation: None,
    group_by: str = "",
    results: Location | None = None,
    report: Location | None = None,
    per_example: Location | None = None,
) -> Evaluation:
    request = request.reading([predictions, references])
    params = request.chosen_params("fine_tune").for_evaluation()
    params.validate()
    chosen = metrics.build(metric_names, params)
    needs_device = any(metric.runs_a_model for metric in chosen.values())
    for name in () if needs_device else device.changed():
        raise UserError(f"--{name} would do nothing. Add a metric that runs a model, or remove it.")
    results_file = request.output("results", results, params)
    page = request.output("report", report, params, results_file)
    rows = request.output("per_example", per_example, params, results_file, page)
    may_lack = metrics.need_no_references(chosen, params)
    if may_lack and references == predictions:  # Its summaries are no references.
        examples = References.of_inputs(references, params, "predictions", group_by)
    else:
        examples = References.open(references, params, "predictions", group_by, may_lack)
    found = {predictions: examples.summaries_in(predictions, params)}
    dataset, summaries = examples.lined_up(found, params.eval_max_predictions)
    pairs = paired(dataset, summaries[predictions])
    chosen = metrics.for_data(chosen, dataset.has_inputs, dataset.has_references)
    if needs_device:
        metrics.opened(chosen, open_device(device))
    with (
        writing.rows_into(rows) if rows else contextlib.nullcontext() as write,
        Progress("example", len(dataset.source), fleeting=True) as progress,
    ):

        def keep(example: scoring.ScoredExample) -> None:
            progress.add(1)
            if write:
                write(example.row(dataset.name))

        settings = scoring.settings_of(params, dataset, chosen)
        evaluation = scoring.score(dataset, settings, pairs, chosen, keep)
    on_evaluation(evaluation)
    if results_file:
        results_file.write(files.json_text({dataset.name: evaluation.results()}))
    if page:
        page.write(reports.render(predictions, [evaluation], []))
        _log.info("The report is %s.", page.path)
    return evaluation

"""Opens or runs the systems of a comparison, on the same examples and with the same settings."""

import dataclasses
import functools
import logging
import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pegasus import files, terminal
from pegasus.api.request import Location, Request
from pegasus.backend.device import Device
from pegasus.backend.engines import open_device
from pegasus.backend.options import DeviceOptions
from pegasus.checkpoints import store
from pegasus.checkpoints.hub import is_hub_model
from pegasus.checkpoints.hub.model import HubModel
from pegasus.checkpoints.run_directory import run_of
from pegasus.checkpoints.trained import OpenModel
from pegasus.data import sources
from pegasus.errors import UserError
from pegasus.evaluation import comparison, metrics, run_data, sets
from pegasus.evaluation import report as reports
from pegasus.evaluation.comparison import Comparison
from pegasus.evaluation.evaluator import model_settings, score_settings
from pegasus.evaluation.metrics import text as text_metric
from pegasus.evaluation.predictions import References
from pegasus.evaluation.selector import CheckpointSelector
from pegasus.inference.predictor import LengthCounts, Predictor
from pegasus.params import overrides
from pegasus.params.schema import Params

_log = logging.getLogger(__name__)

_LEAD = "lead"


def check_names(names: Sequence[str]) -> None:
    if not 2 <= len(set(names)) == len(names) <= comparison.MOST_SYSTEMS:
        raise UserError(
            f"Name from 2 to {comparison.MOST_SYSTEMS} different systems, as in: pegasus compare "
            "runs/a runs/b"
        )


def compare(
    request: Request,
    systems: Mapping[str, str | CheckpointSelector],
    metric_names: Sequence[str],
    options: DeviceOptions,
    *,
    on_comparison: Callable[[Comparison], object] = lambda outcome: None,
    references: str | None = None,
    evaluate_test: bool = False,
    best: bool = False,
    best_metric: str = "",
    group_by: str = "",
    results: Location | None = None,
    report: Location | None = None,
) -> Comparison:
    """`systems` maps each name to a model, a pattern of predictions, or the word lead."""
    config = request.load_config()
    given = {n: own for n, own in systems.items() if isinstance(own, str)}
    selectors = {
        name: CheckpointSelector(own, request.params, request.param_overrides, best, config=config)
        if isinstance(own, str)
        else own
        for name, own in systems.items()
        if not isinstance(own, str) or _is_a_model(own)
    }
    leads = [name for name, own in given.items() if own == _LEAD]
    written = {n: own for n, own in given.items() if n not in (*selectors, *leads)}
    places = {name: selector.find() for name, selector in selectors.items()}
    of_models = {
        name: run_data.located(selectors[name].params_at(place), run_of(place))
        for name, place in places.items()
    }
    runs = [name for name, selector in selectors.items() if selector.is_of_a_run]
    # The params that say how each model's examples are read and scored.
    scoring_params = dict(of_models)
    for name, selector in selectors.items() if runs else ():
        if isinstance(places[name], HubModel) and not (selector.params or selector.config.base):
            values = comparison.as_the_run_does(of_models[runs[0]], of_models[name])
            changes = overrides.parse(values) | overrides.parse(selector.param_overrides)
            selectors[name] = dataclasses.replace(selector, param_overrides=changes)
            of_models[name] = selectors[name].params_at(places[name])
            scoring_params[name] = of_models[runs[0]]
            if values:
                _log.info("%s decodes as %s does, with %s.", name, runs[0], overrides.join(values))
    params = next(iter(scoring_params.values()), None) or request.chosen_params("fine_tune")
    best_metric = _best_metric(best_metric)
    owner = [metrics.owners()[best_metric]] if best_metric else []
    chosen = metrics.build([*metric_names, *owner], params)
    may_lack = metrics.need_no_references(chosen, params) and metrics.ALWAYS not in owner
    needs_device = bool(selectors) or any(metric.runs_a_model for metric in chosen.values())
    if references and evaluate_test:
        raise UserError("--references and --evaluate_test both name the examples. Keep one.")
    idle = [] if needs_device else options.changed()
    for name in idle + ["best"] * (best and not selectors.keys() & given.keys()):
        raise UserError(f"--{name} is for runs, and none is named. Remove it.")
    request = request.reading(
        [references, *written.values()], [selector.model_dir for selector in selectors.values()]
    )
    results_file = request.output("results", results, params)
    page = request.output("report", report, params, results_file)

    # Each run has its own patterns and fields, which must come to the same examples.
    set_name = "test" if evaluate_test else "dev"
    opened = functools.partial(_references, references, set_name, group_by, may_lack)
    examples = {name: opened(own) for name, own in scoring_params.items()}
    shared = next(iter(examples.values()), None) or opened(params)
    if (selectors or leads) and not shared.dataset.has_inputs:
        raise UserError("A model and lead need the inputs. Set input_field to their column.")
    if selectors:
        comparison.require_same_settings(
            {
                n: _settings(own, scoring_params[n], examples[n].dataset)
                for n, own in of_models.items()
            },
            of_models,
        )
    chosen = metrics.for_data(chosen, shared.dataset.has_inputs, shared.dataset.has_references)
    if not metrics.criteria(chosen):
        raise UserError("No score says which system is better. Name references, or another metric.")
    reading = sets.for_named_data(params)
    found = {name: shared.summaries_in(pattern, reading) for name, pattern in written.items()}
    # A limit that a run has stored was meant for its training.
    limit = params.eval_max_predictions if "eval_max_predictions" in params.assigned else 0
    dataset, summaries = shared.lined_up(found, limit)
    for name in leads:
        summaries[name] = [text_metric.lead(*row) for row in dataset.source.texts()]
    speeds = {}
    if needs_device:
        device = open_device(options, params=params if len(selectors) < 2 else None)
        for name, selector in selectors.items():
            summaries[name], speeds[name] = _summarize(
                selector.open(places[name], device), device, dataset
            )
        metrics.opened(chosen, device)
    of_runs = {n: saved for n in runs if (saved := run_of(places[n]).saved_params())}
    with terminal.busy("scoring"):
        in_order = {name: summaries[name] for name in systems}
        outcome = Comparison(dataset, params, chosen, in_order, speeds, best_metric, of_runs)
    on_comparison(outcome)
    if results_file:
        results_file.write(files.json_text(outcome.results()))
    if page:
        page.write(reports.render_comparison(outcome))
        _log.info("The report is %s.", page.path)
    return outcome


def _is_a_model(name: str) -> bool:
    if is_hub_model(name):
        return True
    if name == _LEAD or ("://" not in name and ":" in name and not os.path.exists(name)):
        return False
    path = files.user_path(name)
    return bool(path.is_dir()) or store.exists(path) or path.name.startswith("model.ckpt")


def _best_metric(given: str) -> str:
    name = given and metrics.score_named(given)
    if name and (name in metrics.LIKELIHOOD or not metrics.directions()[name]):
        raise UserError(
            f"{name} cannot tell which summaries are better. Name another --best_metric."
        )
    return str(name)


def _settings(decoding: Params, scoring: Params, dataset: sets.EvalSet) -> dict[str, Any]:
    own = model_settings(decoding, False)["params"]
    return score_settings(scoring, dataset, False) | {"params": own}


def _references(
    given: str | None, name: str, group_by: str, may_lack: bool, params: Params
) -> References:
    pattern = given or getattr(params, f"{name}_pattern")
    if not pattern and name == "dev" and sources.open_held_out(params):
        pattern = sources.held_out_pattern(params)
    if not pattern:
        raise UserError(f"There is no {name} set to compare on. Name one with --references.")
    if given:
        name, params = "references", sets.for_named_data(params, pattern)
    return References.open(pattern, params, name, group_by, may_lack)


def _summarize(
    trained: OpenModel, device: Device, dataset: sets.EvalSet
) -> tuple[list[str], float]:
    """Also returns the inputs a second."""
    source, counts = dataset.source, LengthCounts()
    _log.info("Summarizing with %s.", trained)
    start = time.perf_counter()
    with terminal.Progress("input", len(source), fleeting=True) as progress:
        inputs = (row.inputs for row in source.texts())
        predictor = Predictor(trained, device)
        found = predictor.predict(predictor.weights_of(trained), inputs, counts, progress.add)
        summaries = [prediction.text for prediction in found]
    _log.info(counts.describe(trained.params))
    return summaries, len(summaries) / (time.perf_counter() - start)

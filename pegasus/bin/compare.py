"""Tells whether systems are better than the first of them, on the same examples.

Usage: pegasus compare A B ... [--references=PATTERN] [--results=FILE] [--report=FILE]

Each is a run, a checkpoint, hf:NAME, a file of predictions, or the word lead for that baseline.
"""

import os
import sys

if not __package__:  # Run as a file: the checkout need not be installed.
    sys.path.insert(0, os.path.abspath(f"{__file__}/../../.."))

import dataclasses
import logging
import time
from typing import Any

from absl import flags

from pegasus import files, terminal
from pegasus.backend.device import Device
from pegasus.backend.engines import open_device
from pegasus.backend.options import DeviceOptions
from pegasus.bin import _flags, _program, _streams
from pegasus.checkpoints import in_use, store
from pegasus.checkpoints.hub import is_hub_model
from pegasus.checkpoints.run_directory import run_of
from pegasus.checkpoints.trained import OpenModel
from pegasus.data import sources
from pegasus.errors import UserError
from pegasus.evaluation import comparison, metrics, report, run_data, sets
from pegasus.evaluation.evaluator import score_settings
from pegasus.evaluation.metrics import text as text_metric
from pegasus.evaluation.predictions import References
from pegasus.evaluation.selector import CheckpointSelector
from pegasus.inference.predictor import LengthCounts, Predictor
from pegasus.params import overrides
from pegasus.params.schema import Params

FLAGS = flags.FLAGS
_log = logging.getLogger("pegasus.compare")


_LEAD = "lead"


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
    if not 2 <= len(set(names)) == len(names) <= comparison.MOST_SYSTEMS:
        raise UserError(
            f"Name from 2 to {comparison.MOST_SYSTEMS} different systems, as in: pegasus compare "
            "runs/a runs/b"
        )
    config = _flags.load_config()
    selectors = {
        name: CheckpointSelector(
            name, FLAGS.params, FLAGS.param_overrides, FLAGS.best, config=config
        )
        for name in filter(_is_a_model, names)
    }
    places = {name: selector.find() for name, selector in selectors.items()}
    of_models = {
        name: run_data.located(selectors[name].params_at(place), run_of(place))
        for name, place in places.items()
    }
    runs = [name for name, selector in selectors.items() if selector.is_of_a_run]
    # The params that say how each model's examples are read and scored.
    scoring_params = dict(of_models)
    for name in (
        filter(is_hub_model, selectors) if runs and not (FLAGS.params or config.base) else ()
    ):
        values = comparison.as_the_run_does(of_models[runs[0]], of_models[name])
        changes = overrides.parse(values) | overrides.parse(FLAGS.param_overrides)
        selectors[name] = dataclasses.replace(selectors[name], param_overrides=changes)
        of_models[name], scoring_params[name] = (
            selectors[name].params_at(places[name]),
            of_models[runs[0]],
        )
        if values:
            _log.info("%s decodes as %s does, with %s.", name, runs[0], overrides.join(values))
    params = next(iter(scoring_params.values()), None) or _flags.chosen_params(
        FLAGS.params, "fine_tune"
    )
    best_metric = _best_metric()
    owner = [metrics.owners()[best_metric]] if best_metric else []
    chosen = metrics.build([*_flags.metric_names(), *owner], params)
    may_lack = metrics.need_no_references(chosen, params) and metrics.ALWAYS not in owner
    needs_device = bool(selectors) or any(metric.runs_a_model for metric in chosen.values())
    _check_flags(bool(selectors), needs_device)
    read = in_use.of_patterns(name for name in names if name not in selectors)
    read += [file for name in selectors for file in in_use.of_model(name)]
    results = _flags.output("results", params, read=read)
    page = _flags.output("report", params, results, read=read)

    # Each run has its own patterns and fields, which must come to the same examples.
    examples = {name: _references(own, may_lack) for name, own in scoring_params.items()}
    references = next(iter(examples.values()), None) or _references(params, may_lack)
    if (selectors or _LEAD in names) and not references.dataset.has_inputs:
        raise UserError("A model and lead need the inputs. Set input_field to their column.")
    if selectors:
        comparison.require_same_settings(
            {
                n: _settings(own, scoring_params[n], examples[n].dataset)
                for n, own in of_models.items()
            },
            of_models,
        )
    chosen = metrics.for_data(
        chosen, references.dataset.has_inputs, references.dataset.has_references
    )
    if not metrics.criteria(chosen):
        raise UserError("No score says which system is better. Name references, or another metric.")
    reading = sets.for_named_data(params)
    found = {n: references.summaries_in(n, reading) for n in names if n not in (*selectors, _LEAD)}
    # A limit that a run has stored was meant for its training.
    limit = params.eval_max_predictions if "eval_max_predictions" in params.assigned else 0
    dataset, summaries = references.lined_up(found, limit)
    if _LEAD in names:
        summaries[_LEAD] = [text_metric.lead(*row) for row in dataset.source.texts()]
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
        outcome = comparison.Comparison(
            dataset, params, chosen, {n: summaries[n] for n in names}, speeds, best_metric, of_runs
        )
    _streams.say(terminal.printable(outcome.table()))
    if results:
        results.write(files.json_text(outcome.results()))
    if page:
        page.write(report.render_comparison(outcome))
        _log.info("The report is %s.", page.path)


def _is_a_model(name: str) -> bool:
    if is_hub_model(name):
        return True
    if name == _LEAD or ("://" not in name and ":" in name and not os.path.exists(name)):
        return False
    path = files.user_path(name)
    return bool(path.is_dir()) or store.exists(path) or path.name.startswith("model.ckpt")


def _check_flags(has_models: bool, needs_device: bool) -> None:
    if FLAGS.references and FLAGS.evaluate_test:
        raise UserError("--references and --evaluate_test both name the examples. Keep one.")
    idle = [] if needs_device else list(_flags.option_values(DeviceOptions))
    for name in idle + ["best"] * (not has_models):
        if FLAGS[name].value != FLAGS[name].default:
            raise UserError(f"--{name} is for runs, and none is named. Remove it.")


def _best_metric() -> str:
    name = FLAGS.best_metric and metrics.score_named(FLAGS.best_metric)
    if name and (name in metrics.LIKELIHOOD or not metrics.directions()[name]):
        raise UserError(
            f"{name} cannot tell which summaries are better. Name another --best_metric."
        )
    return str(name)


def _settings(decoding: Params, scoring: Params, dataset: sets.EvalSet) -> dict[str, Any]:
    own = score_settings(decoding, dataset, False)["params"]
    return score_settings(scoring, dataset, False) | {"params": own}


def _references(params: Params, may_lack: bool) -> References:
    name = "test" if FLAGS.evaluate_test else "dev"
    pattern = FLAGS.references or getattr(params, f"{name}_pattern")
    if not pattern and name == "dev" and sources.open_held_out(params):
        pattern = sources.held_out_pattern(params)
    if not pattern:
        raise UserError(f"There is no {name} set to compare on. Name one with --references.")
    if FLAGS.references:
        name, params = "references", sets.for_named_data(params, pattern)
    return References.open(pattern, params, name, FLAGS.group_by, may_lack)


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


main = _program.Program(define_flags, run, max_arguments=sys.maxsize - 1)
if __name__ == "__main__":
    main.run_as_process()

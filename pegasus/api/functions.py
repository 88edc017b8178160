"""The functions that the package `pegasus` offers. Their keywords are the flags of the verbs."""

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pegasus import files, terminal
from pegasus.api import comparison, evaluation, memory, training
from pegasus.api.memory import Data
from pegasus.api.model import Model
from pegasus.api.request import Location, Request, Selection, listed
from pegasus.api.results import Results
from pegasus.backend.options import DeviceOptions
from pegasus.checkpoints.run_directory import RunDirectory
from pegasus.errors import UserError
from pegasus.evaluation.selector import CheckpointSelector
from pegasus.params import overrides

Overrides = str | Mapping[str, Any] | None
System = Model | Data


def load(
    model_dir: Location,
    *,
    best: bool = False,
    averaged: bool | None = None,
    params: str | None = None,
    param_overrides: Overrides = None,
    device: str = "auto",
    engine: str = "auto",
) -> Model:
    """Opens a run, a checkpoint, hf:NAME or an export."""
    request = Request(params, None, param_overrides)
    selector = request.selector(model_dir, best=best, averaged=averaged)
    return Model(Selection(request, selector, DeviceOptions(device=device, engine=engine)))


def train(
    *,
    model_dir: Location,
    params: str | None = None,
    train: Data | None = None,
    dev: Data | None = None,
    test: Data | None = None,
    param_overrides: Overrides = None,
    config: Location | None = None,
    import_modules: Sequence[str] = (),
    **options: Any,
) -> Model:
    """Trains or resumes the run in `model_dir`, and returns its newest model.

    Data is a pattern, a list of dicts, a DataFrame or a Dataset. The other keywords are flags of
    `pegasus train`, such as `train_init_checkpoint`.
    """
    changes = overrides.parse(param_overrides)
    request, options["model_dir"] = Request(params, config, changes, import_modules), model_dir
    training.check_options(request, options)
    if not model_dir:
        raise UserError("model_dir is empty. Name the directory for the run.")
    run = RunDirectory(files.user_path(os.fspath(model_dir)))
    with contextlib.ExitStack() as stack:
        stack.enter_context(terminal.log_shown())
        for name, data in ("train", train), ("dev", dev), ("test", test):
            if data is not None and (param := f"{name}_pattern") in changes:
                raise UserError(f"Both {name} and {param} are given. Keep one.")
            if data is not None:
                changes = changes | {param: stack.enter_context(memory.kept_in(run, name, data))}
        request = dataclasses.replace(request, param_overrides=changes)
        start = training.prepare(request, **options)
        start.run()
    selector = CheckpointSelector(os.fspath(model_dir))
    return Model(Selection(request, selector, start.estimator.device))


def score(
    predictions: Data,
    references: Data,
    *,
    metrics: Sequence[str] = (),
    group_by: str = "",
    params: str | None = None,
    param_overrides: Overrides = None,
    results: Location | None = None,
    report: Location | None = None,
    per_example: Location | None = None,
    device: str = "auto",
    engine: str = "auto",
) -> Results:
    """Scores summaries. Each side is a list of texts, or else data as for `train`."""
    with (
        terminal.log_shown(),
        _of_texts("predictions", predictions, "summary") as written,
        _of_texts("references", references, "targets") as examples,
    ):
        scored = evaluation.score(
            Request(params, None, param_overrides),
            written,
            examples,
            listed(metrics),
            DeviceOptions(device=device, engine=engine),
            group_by=group_by,
            results=results,
            report=report,
            per_example=per_example,
        )
        return Results.of_evaluation(scored)


def compare(
    systems: Iterable[System] | Mapping[Any, System],
    references: Data | None = None,
    *,
    evaluate_test: bool = False,
    best: bool = False,
    metrics: Sequence[str] = (),
    best_metric: str = "",
    group_by: str = "",
    params: str | None = None,
    param_overrides: Overrides = None,
    results: Location | None = None,
    report: Location | None = None,
    device: str = "auto",
    engine: str = "auto",
) -> Results:
    """Compares systems with the first. Each is a model, its directory, or a list of summaries.

    A dict gives them names. Without `references`, they are compared on the runs' dev set.
    """
    request, named = Request(params, None, param_overrides), _named(systems)
    comparison.check_names([name for name, _ in named])
    with contextlib.ExitStack() as stack:
        stack.enter_context(terminal.log_shown())
        opened = {
            name: _selector(system, request)
            if isinstance(system, Model)
            else stack.enter_context(_of_texts(f"system_{number}", system, "summary"))
            for number, (name, system) in enumerate(named, 1)
        }
        if references is not None:
            references = stack.enter_context(_of_texts("references", references, "targets"))
        outcome = comparison.compare(
            request,
            opened,
            listed(metrics),
            DeviceOptions(device=device, engine=engine),
            references=references,
            evaluate_test=evaluate_test,
            best=best,
            best_metric=best_metric,
            group_by=group_by,
            results=results,
            report=report,
        )
        return Results.of_comparison(outcome)


def _of_texts(name: str, data: Data, column: str) -> contextlib.AbstractContextManager[str]:
    return memory.as_pattern(name, memory.with_texts(name, data, column))


def _named(systems: Iterable[System] | Mapping[Any, System]) -> list[tuple[str, System]]:
    if isinstance(systems, Mapping):
        return [(str(name), system) for name, system in systems.items()]

    def name(number: int, system: System) -> str:
        if isinstance(system, Model):
            return str(system.selection.place)
        return os.fspath(system) if isinstance(system, str | os.PathLike) else f"system {number}"

    each = [systems] if isinstance(systems, str) else systems
    return [(name(number, system), system) for number, system in enumerate(each, 1)]


def _selector(model: Model, request: Request) -> CheckpointSelector:
    """Names the very checkpoint that was loaded, with the comparison's params on top."""
    model.check_unchanged()
    own = model.selection.selector
    return dataclasses.replace(
        own,
        model_dir=str(model.selection.place) if own.is_of_a_run else own.model_dir,
        best=False,
        params=request.params or own.params,
        param_overrides=overrides.parse(own.param_overrides)
        | overrides.parse(request.param_overrides),
    )

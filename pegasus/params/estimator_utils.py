"""Where programs written for the original PEGASUS get their estimator."""

import dataclasses
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from pegasus.backend import selection
from pegasus.backend.options import DeviceOptions
from pegasus.hub.location import is_published
from pegasus.optim import schedule
from pegasus.params.schema import Params
from pegasus.training.options import ExportOptions, RunOptions, ValidationOptions

if TYPE_CHECKING:
    from pegasus.training.estimator import Estimator


def create_estimator(
    master: str | None,
    model_dir: str | os.PathLike[str],
    use_tpu: bool,
    iterations_per_loop: int,
    num_shards: int,
    params: Params,
    *,
    train_init_checkpoint: str | os.PathLike[str] | None = None,
    train_warmup_steps: int | None = None,
    save_checkpoints_steps: int = RunOptions.save_checkpoints_steps,
    keep_checkpoint_max: int | None = RunOptions.keep_checkpoint_max,
    save_summary_steps: int = RunOptions.save_summary_steps,
    xla: bool | None = None,
    device: str = DeviceOptions.device,
    cpu_replicas: int = DeviceOptions.cpu_replicas,
    tpu_zone: str | None = None,
    gcp_project: str | None = None,
    connect_timeout_secs: float = DeviceOptions.connect_timeout_secs,
    eval_every_steps: int | None = None,
    eval_sets: Sequence[str] = (),
    best_set: str | None = None,
    best_metric: str | None = None,
    best_direction: str | None = None,
    early_stopping_patience: int = 0,
    results: str | os.PathLike[str] | None = None,
    continue_learning: bool | None = None,
    overwrite_params: bool = False,
    overwrite_output: bool = False,
    save_profiling_steps: int = 0,
    eager: bool = False,
    export_format: Sequence[str] = (),
    export_when: str = ExportOptions.export_when,
    keep_export_max: int = ExportOptions.keep_export_max,
    engine: str = DeviceOptions.engine,
) -> "Estimator":
    """Each argument means what the train flag of its name does. Nothing is written yet."""
    options = RunOptions(
        model_dir=os.fspath(model_dir),
        device=DeviceOptions(
            master or "",
            use_tpu,
            num_shards,
            iterations_per_loop,
            False if eager and xla is None and not use_tpu and engine != "jax" else xla,
            device,
            cpu_replicas,
            tpu_zone or "",
            gcp_project or "",
            connect_timeout_secs,
            engine,
        ),
        validation=ValidationOptions(
            eval_every_steps=eval_every_steps,
            eval_sets=_listed(eval_sets),
            best_set=best_set or "",
            best_metric=best_metric or "",
            best_direction=best_direction or "",
            early_stopping_patience=early_stopping_patience,
            results=os.fspath(results or ""),
        ),
        exports=ExportOptions(_listed(export_format), export_when, keep_export_max),
        train_init_checkpoint=os.fspath(train_init_checkpoint or ""),
        train_warmup_steps=train_warmup_steps,
        save_checkpoints_steps=save_checkpoints_steps,
        keep_checkpoint_max=keep_checkpoint_max or 0,
        save_summary_steps=save_summary_steps,
        save_profiling_steps=save_profiling_steps,
        eager=eager,
        continue_learning=continue_learning,
        overwrite_params=overwrite_params,
        overwrite_output=overwrite_output,
    )
    if not is_published(options.train_init_checkpoint):  # Or they are not whole yet.
        params.validate()
        params.for_evaluation().validate()
    schedule.check(params)
    if use_tpu:
        selection.check_tpu_params(params)
    prepared = selection.prepared(options.device, join_hosts=True)
    # The rest of the package is slow to import, so the mistakes above are reported without it.
    from pegasus.training.estimator import Estimator

    return Estimator(params, dataclasses.replace(options, device=prepared))


def _listed(names: Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)

"""Readies a start of training from the flags of `train`."""

import os
from collections.abc import Iterable
from typing import Any, NamedTuple

from pegasus import files
from pegasus.api.request import Request, check_fields
from pegasus.backend.hosts import Hosts
from pegasus.backend.options import DeviceOptions, HostOptions, slurm_tasks
from pegasus.checkpoints.run_directory import RunDirectory
from pegasus.data import infeed
from pegasus.data.infeed import InputFn
from pegasus.data.sources import patterns
from pegasus.errors import UserError, suggest
from pegasus.params import resolver, schema, transformers_names
from pegasus.params.fields import Options
from pegasus.params.schema import FLAG
from pegasus.training.estimator import Estimator, create_estimator
from pegasus.training.options import GROUPS, RunOptions
from pegasus.training.start import with_data_of_run

OPTIONS: list[type[Options]] = [RunOptions, *GROUPS.values()]
OF_THE_INPUT = ("train_steps_overrides", "tfds_train_examples", "train_infeed_parallelism")


class Training(NamedTuple):
    estimator: Estimator
    input_fn: InputFn
    segment_ends: list[int]

    def run(self) -> None:
        self.estimator.train_segments(self.input_fn, self.segment_ends)


def check_options(request: Request, options: dict[str, Any]) -> None:
    """Also readies the process for the engine, so it comes before any file is read."""
    known = [*OF_THE_INPUT, *(field.name for group in OPTIONS for field in group.declared())]
    for name in options.keys() - set(known):
        if name in schema.declarations() or name in resolver.SPELLINGS:
            raise UserError(f'{name} is a param. Pass param_overrides={{"{name}": VALUE}}.')
        advice = transformers_names.advice(name) or suggest(name, known)
        raise UserError(f"train has no keyword {name}. {advice}")
    request.device_options(DeviceOptions.among(options), options, HostOptions.among(options))


def prepare(
    request: Request,
    *,
    train_steps_overrides: Iterable[int | str] = (),
    tfds_train_examples: int = -1,
    train_infeed_parallelism: int = infeed.DEFAULT_PARALLELISM,
    **options: Any,
) -> Training:
    """Takes options that `check_options` has seen. Nothing is written yet."""
    model_dir, start = (
        os.fspath(options.get(name) or "") for name in ("model_dir", "train_init_checkpoint")
    )
    is_new = options.get("overwrite_output") or not model_dir
    own = None if is_new else RunDirectory(files.user_path(model_dir))
    params = with_data_of_run(request.chosen_params(), start, own)
    if tfds_train_examples > 0:
        pattern = _first_examples(params.train_pattern, tfds_train_examples)
        params = params.replace(FLAG, train_pattern=pattern)
    segment_ends = _segment_ends(train_steps_overrides)
    if segment_ends:
        params = resolver.assign(params, {"train_steps": max(segment_ends)}, FLAG)
    input_fn = infeed.get_input_fn(
        params.parser, params.train_pattern, "train", parallelism=train_infeed_parallelism
    )
    if results := options.get("results"):  # The trainer checks it too, but knows of no config.
        request.reading(models=[model_dir, start]).output("results", results, params)
    device, hosts = DeviceOptions.among(options), HostOptions.among(options)
    listed = 1 if device.use_tpu else len(Hosts.from_environment())
    if max(listed, hosts.num_processes or slurm_tasks()) == 1:  # Several hosts fail together.
        check_fields([params.train_pattern], params)
    options = vars(device) | options | {"model_dir": model_dir}
    return Training(create_estimator(params=params, **options), input_fn, segment_ends)


def _first_examples(pattern: str, count: int) -> str:
    if not isinstance(patterns.parse(pattern), patterns.TfdsPattern):
        raise UserError(
            f'--tfds_train_examples needs a TFDS train_pattern, not "{pattern}". Remove the flag.'
        )
    return f"{pattern}-take_{count}"


def _segment_ends(given: Iterable[int | str]) -> list[int]:
    entries = str(given).split(",") if isinstance(given, int | str) else list(map(str, given))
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

"""Holds what is in --model_dir against what the flags say should be."""

import os
import pathlib

from pegasus import files
from pegasus.checkpoints.origin import Origin
from pegasus.checkpoints.run_directory import RunDirectory
from pegasus.errors import UserError
from pegasus.hub.location import PREFIX
from pegasus.training.options import RunOptions


def find_origin(run: RunDirectory, options: RunOptions) -> Origin:
    """Changes nothing. A run is cleared only once its successor is ready for its first step."""
    if options.overwrite_output:
        return _replacing(run, options.train_init_checkpoint)
    newest = run.checkpoints.newest()
    if options.continue_learning and not newest:
        raise UserError(
            f"--continue_learning, but {run.path} has no checkpoint. Check --model_dir, or remove "
            "the flag to start a run."
        )
    if options.continue_learning is False and newest:
        raise UserError(
            f"--nocontinue_learning, but there is {newest}. Remove the flag to resume, pass "
            "--overwrite_output to start again, or choose another --model_dir."
        )
    return Origin.find(run, options.train_init_checkpoint)


def _replacing(run: RunDirectory, init_checkpoint: str) -> Origin:
    others = [path for path in files.named(run.path, "*") if path.suffix != ".partial"]
    if not run.facts() and others:
        raise UserError(
            f"--overwrite_output clears only a run, and {run.path} has no run.json. Empty it "
            "yourself, or choose another --model_dir."
        )
    origin = Origin.afresh(run, init_checkpoint)
    if _is_of_the_run(origin, init_checkpoint):
        raise UserError(
            "--overwrite_output would delete --train_init_checkpoint. Choose another --model_dir."
        )
    return origin


def _is_of_the_run(origin: Origin, init_checkpoint: str) -> bool:
    home = pathlib.Path(os.path.realpath(origin.run.path))
    if origin.prefix:
        return pathlib.Path(os.path.realpath(origin.prefix.parent)) == home
    if not origin.bundle:
        return False
    model = files.user_path(init_checkpoint.removeprefix(PREFIX))
    return pathlib.Path(os.path.realpath(model)).is_relative_to(home / "export")

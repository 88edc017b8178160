"""Holds what is in --model_dir against what the flags say should be."""

import os

from pegasus import files
from pegasus.checkpoints.origin import Origin
from pegasus.checkpoints.run_directory import RunDirectory
from pegasus.errors import UserError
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
    home = origin.prefix and origin.prefix.parent
    if home and os.path.realpath(home) == os.path.realpath(run.path):
        raise UserError(
            "--overwrite_output would delete --train_init_checkpoint. Choose another --model_dir."
        )
    return origin

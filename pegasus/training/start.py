"""Finds what a run starts from: a checkpoint, its params, a vocabulary and its data."""

import dataclasses
import os
import pathlib
from typing import Any, Self

from pegasus import files, locks
from pegasus.checkpoints.hub import PREFIX
from pegasus.checkpoints.initial import InitialCheckpoint, find_vocabulary
from pegasus.checkpoints.resume import ResumeState
from pegasus.checkpoints.run_directory import RunDirectory
from pegasus.data import sources
from pegasus.data.overlap import TrainingData
from pegasus.data.sources.blocks import Source, read_index_cache
from pegasus.data.tokenizing import new_vocabulary
from pegasus.errors import UserError
from pegasus.evaluation import sets
from pegasus.params import resolver
from pegasus.params.schema import Params
from pegasus.text.vocabulary import Vocabulary
from pegasus.training.fitting import fit
from pegasus.training.options import RunOptions


@dataclasses.dataclass(frozen=True)
class Start:
    params: Params
    vocabulary: Vocabulary | None  # Without one, the run trains one.
    initial: InitialCheckpoint | None
    resume: ResumeState | None

    @classmethod
    def of(
        cls,
        params: Params,
        initial: InitialCheckpoint | None,
        resume: ResumeState | None = None,
        run: RunDirectory | None = None,
    ) -> Self:
        """Takes the requested params through the resolver's second stage."""
        if initial and resume:
            params = resolver.with_run(params, initial.saved_params)
        params = initial.adopt_architecture(params) if initial else params
        params.validate()
        return cls(params, find_vocabulary(params, initial, run), initial, resume)

    @property
    def facts(self) -> dict[str, Any]:
        return self.initial.facts if self.initial else {}

    def fitted(self, source: Source) -> Self:
        """Takes the params through the third stage."""
        if self.resume or not self.params.fit_to_data:
            return self
        vocabulary = self.vocabulary or new_vocabulary(source, self.params)
        params, vocabulary = fit(self.params, source, vocabulary, self.facts)
        return dataclasses.replace(self, params=params, vocabulary=vocabulary)


def find_checkpoints(
    run: RunDirectory, options: RunOptions
) -> tuple[InitialCheckpoint | None, ResumeState | None]:
    """Finds the checkpoint to start from. The run's own comes before --train_init_checkpoint.

    Changes nothing: --overwrite_output clears a run only when the new one is ready to train.
    """
    if options.overwrite_output:
        others = [path for path in files.named(run.path, "*") if path.suffix != ".partial"]
        if not run.facts() and not all(map(locks.is_lock, others)):
            raise UserError(
                f"--overwrite_output clears only a run, and {run.path} has no run.json. Empty it "
                "yourself, or choose another --model_dir."
            )
    else:
        _check_continue_learning(run, options.continue_learning)
        if resume := ResumeState.find(run):
            _check_same_start(run, options.train_init_checkpoint)
            return InitialCheckpoint(resume.bundle), resume
    if not (location := options.train_init_checkpoint):
        return None, None
    initial = InitialCheckpoint.open(location)
    if options.overwrite_output and _is_in_the_run(run, initial, location):
        raise UserError(
            "--overwrite_output would delete --train_init_checkpoint. Choose another --model_dir."
        )
    return initial, None


def open_data(pattern: str, start: Start, options: RunOptions, run: RunDirectory) -> TrainingData:
    """A resumed run keeps its rows, whichever evaluation sets are named now."""
    params, earlier = start.params, start.facts if start.resume else None
    indexes = {} if earlier is None else read_index_cache(run.data_index_file)
    whole = sources.open_source(pattern, params, indexes)
    if earlier is not None and (same := TrainingData.as_recorded(whole, earlier)):
        return same
    data = TrainingData.of_new_run(whole, pattern, params, sets.parse(options.validation.eval_sets))
    return data.continuing(earlier) if earlier else data


def _check_same_start(run: RunDirectory, location: str) -> None:
    """Refuses a --train_init_checkpoint that the run did not begin with, and would not read."""
    had = []
    for start in run.first_starts() if location else ():
        had.append(was := start["options"]["train_init_checkpoint"])
        if was == location or _located(was, start["working_directory"]) == _located(location, ""):
            return
    if had:
        raise UserError(
            f"{run.path} was started from {had[0] or 'random weights'}, not from {location}. "
            "Remove --train_init_checkpoint to resume it, or choose another --model_dir."
        )


def _located(location: str, directory: str) -> str:
    name = location.removeprefix(PREFIX)
    return name and os.path.realpath(os.path.join(directory, os.path.expanduser(name)))


def _check_continue_learning(run: RunDirectory, continue_learning: bool | None) -> None:
    newest = run.checkpoints.newest()
    if continue_learning and not newest:
        raise UserError(
            f"--continue_learning, but {run.path} has no checkpoint. Check --model_dir, or remove "
            "the flag to start a run."
        )
    if continue_learning is False and newest:
        raise UserError(
            f"--nocontinue_learning, but there is {newest}. Remove the flag to resume, pass "
            "--overwrite_output to start again, or choose another --model_dir."
        )


def _is_in_the_run(run: RunDirectory, initial: InitialCheckpoint, location: str) -> bool:
    home = pathlib.Path(os.path.realpath(run.path))
    if initial.prefix:
        return pathlib.Path(os.path.realpath(initial.prefix.parent)) == home
    model = files.user_path(location.removeprefix(PREFIX))
    return pathlib.Path(os.path.realpath(model)).is_relative_to(home / "export")

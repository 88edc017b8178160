"""Finds what a run starts from: a checkpoint, its params, a vocabulary and its data."""

import dataclasses
import logging
import os
import pathlib
from typing import Any, Self

from pegasus import files
from pegasus.checkpoints.hub import PREFIX, is_hub_model
from pegasus.checkpoints.initial import InitialCheckpoint, find_vocabulary
from pegasus.checkpoints.resume import ResumeState
from pegasus.checkpoints.run_directory import RunDirectory, run_of
from pegasus.checkpoints.store import find_checkpoint
from pegasus.checkpoints.trained import saved_params
from pegasus.data import sources
from pegasus.data.formats.fields import REJECTED
from pegasus.data.overlap import TrainingData
from pegasus.data.sources.blocks import Source, read_index_cache
from pegasus.data.sources.index import BLOCK_EXAMPLES
from pegasus.data.tokenizing import new_vocabulary
from pegasus.errors import UserError
from pegasus.evaluation import run_data, sets
from pegasus.params import resolver
from pegasus.params.extensions import DATASETS, EVALUATION_PREFIX
from pegasus.params.schema import CHECKPOINT, DATA, PRETRAINING, Params, declarations
from pegasus.text.vocabulary import Vocabulary
from pegasus.training.fitting import fit
from pegasus.training.options import RunOptions

_log = logging.getLogger(__name__)

_NOT_INHERITED = ("rejected_field", "candidate_fields", "vocab_filename", "eval_every_ratio")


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
        params = resolver.with_objective(params)
        return cls(params, find_vocabulary(params, initial, run), initial, resume)

    @property
    def facts(self) -> dict[str, Any]:
        return self.initial.facts if self.initial else {}

    def fitted(self, source: Source) -> Self:
        """Takes the params through the third stage."""
        params = _with_rejected_field(self.params, source)
        if self.resume or not params.fit_to_data:
            return dataclasses.replace(self, params=params)
        vocabulary = self.vocabulary or new_vocabulary(source, params)
        params, vocabulary = fit(params, source, vocabulary, self.facts)
        return dataclasses.replace(self, params=params, vocabulary=vocabulary)


def _with_rejected_field(params: Params, source: Source) -> Params:
    """Names the well-known column of preference data, if it was read."""
    if params.rejected_field or params.candidate_fields or params.rank_by:
        return params
    # To read a row of TFDS, a whole shard would have to be indexed first.
    first_rows = () if source.files_at_once else source.between(0, BLOCK_EXAMPLES).texts()
    if not any(getattr(row, "rejected", "") for row in first_rows):
        return params
    if not (params.ranks or params.objective):
        _log.warning("The rejected summaries are not trained on. For that, set objective=dpo.")
    return params.replace(DATA, rejected_field=REJECTED) if params.ranks else params


def with_data_of_run(params: Params, location: str, own: RunDirectory | None = None) -> Params:
    """Gives a calibration that names no data that of the run it starts from, and its decoding.

    A run that is resumed has them in its `own` directory.
    """
    if params.train_pattern or not params.rank_by:
        return params
    run = own if own and own.facts() else None
    if location and not (run or is_hub_model(location)):
        run = run_of(find_checkpoint(location, "--train_init_checkpoint"))
    if not (run and run.facts()):
        raise UserError(
            "Calibration takes its data from a run. Pass one as --train_init_checkpoint, or set "
            "train_pattern."
        )
    its, known = run_data.located(saved_params(run), run), declarations()
    run_data.require_files(its, "train")
    of_data_sets = {name for entry in DATASETS.all().values() for name in entry.params}
    names = {name for name, param in known.items() if param.use in ("shared", "evaluation")}
    names |= {"train_pattern", "max_input_len", "max_target_len", *of_data_sets}
    names -= {*_NOT_INHERITED, *PRETRAINING, *params.assigned}
    names -= {EVALUATION_PREFIX + name for name in params.assigned}
    values = {name: value for name, value in its.values().items() if name in names}
    return params.replace(CHECKPOINT, **values, fit_to_data=False)


def find_checkpoints(
    run: RunDirectory, options: RunOptions
) -> tuple[InitialCheckpoint | None, ResumeState | None]:
    """Finds the checkpoint to start from. The run's own comes before --train_init_checkpoint.

    Changes nothing: --overwrite_output clears a run only when the new one is ready to train.
    """
    if options.overwrite_output:
        if not (run.facts() or run.is_unused()):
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
    doomed = run.candidate_files() if options.overwrite_output else []
    if doomed and any(files.is_among(file, doomed) for file in sources.files_of(pattern)):
        raise UserError(
            "--overwrite_output would delete train_pattern. Choose another --model_dir."
        )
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

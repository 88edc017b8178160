"""TPUEstimator's contract on current TensorFlow: checks what is asked, then has it trained."""

import contextlib
import copy
import dataclasses
import functools
import itertools
import logging
import operator
import os
from collections.abc import Iterable, Iterator
from typing import Any, Self

from pegasus import files
from pegasus.backend.selection import open_device
from pegasus.checkpoints import lock
from pegasus.checkpoints.checkpoint_list import find_checkpoint
from pegasus.checkpoints.origin import Origin
from pegasus.checkpoints.run_directory import RunDirectory
from pegasus.checkpoints.trained import TrainedModel
from pegasus.data import index_cache, sampling, sources
from pegasus.data.blocks import Source
from pegasus.data.infeed import InputFn
from pegasus.decoding.predictor import Predictor, Tally
from pegasus.errors import UserError
from pegasus.evaluation import sets
from pegasus.evaluation.evaluator import Evaluator
from pegasus.models.selection import build_model
from pegasus.params.schema import Params
from pegasus.provenance.log_file import LogFile
from pegasus.text.vocabulary import Vocabulary
from pegasus.training import benchmark, data_check, resuming
from pegasus.training.beginning import find_origin
from pegasus.training.exports import Exports
from pegasus.training.learner import Learner
from pegasus.training.options import RunOptions
from pegasus.training.plan import Plan
from pegasus.training.trainer import Trainer
from pegasus.training.validation import Validation

_log = logging.getLogger(__name__)

_MEMORY_FIX = (
    "Set micro_batch_size lower, use_bfloat16=true or remat=true, which keep the batch as it is; "
    "or lower max_input_len or the model's size. For a TPU, `pegasus preflight` finds what fits."
)


class Estimator:
    """Made by `estimator_utils.create_estimator`."""

    def __init__(self, params: Params, options: RunOptions) -> None:
        self._params = copy.copy(params)
        self._options = options
        self._run = RunDirectory(files.user_path(options.model_dir))
        self._device = open_device(options.device, join_hosts=True)
        self._exports = Exports(self._run, options.exports, self._device.hosts.is_chief)
        self._sources: dict[str, Source] = {}
        self._learner: Learner | None = None

    def train(self, input_fn: InputFn, *, max_steps: int | None = None) -> Self:
        """Trains until the global step is `max_steps`, or to the params' own length, and saves."""
        self.train_segments(input_fn, [] if max_steps is None else [max_steps])
        return self

    def train_segments(self, input_fn: InputFn, segment_ends: Iterable[int]) -> None:
        """Like `train` for each step in turn, with one progress bar and unbroken log intervals."""
        _require_mode(input_fn, "train")
        # An end that has been passed by the time its turn comes has nothing to do.
        ends = list(itertools.accumulate(map(operator.index, segment_ends), max))
        if ends and ends[-1] < 1:
            raise UserError(f"max_steps must be at least 1, not {ends[-1]}.")
        is_chief, log = self._device.hosts.is_chief, LogFile()
        with lock.claimed(self._run) if is_chief else contextlib.nullcontext(), log.listening():
            origin = find_origin(self._run, self._options)
            input_fn = self._settle(origin, input_fn)
            plan, vocabulary = self._plan(input_fn, origin, ends)
            resuming.check(plan)
            with contextlib.closing(self._validation):
                self._carry_out(input_fn, plan, vocabulary, log)
        # They are about what was there before this estimator.
        self._options = dataclasses.replace(
            self._options, overwrite_output=False, continue_learning=None
        )

    def benchmark(self, input_fn: InputFn, untimed_steps: int, steps: int) -> dict[str, float]:
        """Times the steps of a new run, and leaves the directory alone."""
        origin = Origin.afresh(self._run, self._options.train_init_checkpoint)
        input_fn = self._settle(origin, input_fn)
        plan, vocabulary = self._plan(input_fn, origin, [untimed_steps, untimed_steps + steps])
        with self._device.failures_explained(_MEMORY_FIX):
            figures = benchmark.time_steps(self._take_learner(plan, vocabulary), input_fn, plan)
        self._device.hosts.part()
        return figures

    def evaluate(
        self, input_fn: InputFn, *, checkpoint_path: str | os.PathLike[str] | None = None
    ) -> dict[str, Any]:
        """Scores every example, with the newest checkpoint unless one is named. Writes nothing."""
        _require_mode(input_fn, "eval")
        trained = self._open(self._find(checkpoint_path))
        (dataset,) = sets.open_all([f"eval={input_fn.pattern}"], trained.params)
        return Evaluator(trained, self._device).evaluate(trained, dataset).results()

    def predict(
        self, input_fn: InputFn, *, checkpoint_path: str | os.PathLike[str] | None = None
    ) -> Iterator[dict[str, str]]:
        """Yields {"summary": ...} for each input, in order. The inputs need no targets."""
        _require_mode(input_fn, "infer")
        trained = self._open(self._find(checkpoint_path))
        texts = (
            pair.inputs for pair in sources.open_inputs(input_fn.pattern, trained.params).texts()
        )
        predictions = Predictor(trained, self._device).predict(trained.weights, texts, Tally())
        return ({"summary": prediction.text} for prediction in predictions)

    @functools.cached_property
    def _validation(self) -> Validation:
        return Validation(self._run, self._params.for_evaluation(), self._options, self._device)

    def _settle(self, origin: Origin, input_fn: InputFn) -> InputFn:
        self._params = origin.settle(self._params)
        self._params.validate()
        return dataclasses.replace(input_fn, params=origin.settle(input_fn.params))

    def _plan(
        self, input_fn: InputFn, origin: Origin, ends: list[int]
    ) -> tuple[Plan, Vocabulary | None]:
        params, pattern = self._params, input_fn.pattern
        if vocabulary := origin.vocabulary(params):
            origin.check(params, build_model(params, vocabulary.num_ids).weight_specs())
        if pattern not in self._sources:
            known = index_cache.read(self._run.data_index_file) if origin.resumes else {}
            self._sources = {pattern: sources.open_source(pattern, input_fn.params, known)}
        return Plan.make(params, self._options, origin, self._sources[pattern], ends), vocabulary

    def _carry_out(
        self, input_fn: InputFn, plan: Plan, vocabulary: Vocabulary | None, log: LogFile
    ) -> None:
        hosts, validation, step = self._device.hosts, self._validation, plan.first_step
        validation.begin(step, plan.end, plan.planned_steps)
        hosts.require_same(
            {
                "the step that they see in --model_dir": step,
                "their params": self._params.values(),
                "their flags": (plan.segment_ends, validation.every_steps, self._options.timing),
                "their examples": plan.facts()["data"],
            },
            "Give every host the same command, and the same files on storage that they share.",
        )
        # A kill can fall between a save and its evaluation, or between that and its record.
        if plan.origin.prefix and validation.is_due(step):
            validation.evaluate(self._open(plan.origin.prefix))
        validation.keep_best()
        if step >= plan.end:
            _log.info("%s is at step %d already: nothing to do.", self._run.path, step)
        elif not hosts.any(validation.out_of_patience):
            _log.info(
                f"Training from step {step} to {plan.end} on {len(plan.source):,} examples of %s, "
                f"{plan.global_batch_size} a step.",
                input_fn.pattern,
            )
            plan.warn_of_rates()
            with self._device.failures_explained(_MEMORY_FIX):
                learner = self._take_learner(plan, vocabulary)
                self._exports.check(self._params, learner.vocabulary)
                if not step and hosts.is_chief:
                    data_check.check(
                        plan.source, validation.datasets, input_fn.params, learner.vocabulary
                    )
                Trainer(learner, plan, validation, self._exports).train(input_fn, log)
            self._learner, step = learner, learner.state.step
        hosts.part()
        validation.finish(step)
        self._exports.of_the_best(self._open)
        self._exports.of_the_end(step, self._open)

    def _take_learner(self, plan: Plan, vocabulary: Vocabulary | None) -> Learner:
        """The caller puts it back on success. After a failure, its weights are those of no step."""
        learner, self._learner = self._learner, None
        # The state in memory is good for as long as it is the one that was saved last.
        if learner and plan.origin.resumes and learner.state.step == plan.first_step:
            return learner
        del learner  # Frees the old weights before the new ones are made.
        params = self._params
        vocabulary = vocabulary or sampling.new_vocabulary(plan.source, params)
        return Learner(plan, self._device, build_model(params, vocabulary.num_ids), vocabulary)

    def _find(self, checkpoint_path: str | os.PathLike[str] | None) -> files.Path:
        return find_checkpoint(os.fspath(checkpoint_path or self._run.path), "checkpoint_path")

    def _open(self, prefix: files.Path) -> TrainedModel:
        averaged = None if self._params.weight_averaging_decay else False
        return TrainedModel.open(prefix, self._params.for_evaluation(), averaged, self._device)


def _require_mode(input_fn: InputFn, mode: str) -> None:
    if input_fn.mode != mode:
        raise UserError(f'This input is for "{input_fn.mode}". Make it with the mode "{mode}".')

"""TPUEstimator's contract on current TensorFlow: checks what is asked, then has it trained."""

import contextlib
import copy
import functools
import itertools
import logging
import math
import operator
import os
from collections.abc import Iterable, Iterator
from typing import Any, Self

from pegasus import files
from pegasus.checkpoints import bundles
from pegasus.checkpoints.origin import Origin
from pegasus.checkpoints.run_directory import RunDirectory, find_checkpoint
from pegasus.checkpoints.trained import TrainedModel
from pegasus.data import sources, stream
from pegasus.data.blocks import Source
from pegasus.data.infeed import InputFn
from pegasus.decoding.predictor import Predictor, Tally
from pegasus.devices.selection import open_device
from pegasus.errors import UserError
from pegasus.evaluation import sets
from pegasus.evaluation.evaluator import Evaluator
from pegasus.models.transformer import Transformer
from pegasus.params.schema import Params
from pegasus.text.vocabulary import Vocabulary
from pegasus.text.vocabulary_training import train_vocabulary
from pegasus.training.options import RunOptions
from pegasus.training.schedule import Schedule
from pegasus.training.trainer import Plan, Trainer
from pegasus.training.validation import Validation

_log = logging.getLogger(__name__)

_WARM_START_WARMUP_STEPS = 10_000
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
        self._batch_size = self._device.global_batch_size(params)
        self._open_source = functools.lru_cache(maxsize=1)(sources.open_source)
        self._trainer: Trainer | None = None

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
        hosts = self._device.hosts
        if hosts.is_chief:
            self._run.check_writable()
        origin = Origin.find(self._run, self._options.train_init_checkpoint)
        vocabulary = origin.vocabulary(self._params)
        if vocabulary:
            origin.check(self._params, self._model(vocabulary).weight_specs())
        source = self._open_source(input_fn.pattern)
        planned_steps = self._planned_steps(source) or max(ends, default=0)
        if not planned_steps:
            raise UserError("The run has no length. Set train_steps or num_epochs.")
        ends = ends or [planned_steps]

        step = origin.counter(bundles.STEP)
        with contextlib.closing(self._validation) as validation:
            validation.begin(step, ends[-1], planned_steps)
            hosts.require_same(
                {
                    "the step that they see in --model_dir": step,
                    "their params": self._params.values(),
                    "their flags": (ends, validation.every_steps, self._options.timing),
                    "the number of their examples": len(source),
                },
                "Give every host the same command, and the same files on storage that they share.",
            )
            # A kill can fall between a save and its evaluation, or between that and its record.
            if origin.bundle and validation.is_due(step):
                validation.evaluate(self._open(origin.bundle.prefix))
            validation.keep_best()
            if step >= ends[-1]:
                _log.info("%s is at step %d already: nothing to do.", self._run.path, step)
            elif not hosts.any(validation.out_of_patience):
                _log.info(
                    f"Training from step {step} to {ends[-1]} on {len(source):,} examples of %s, "
                    f"{self._batch_size} a step.",
                    input_fn.pattern,
                )
                plan = Plan(
                    ends, self._schedule(planned_steps, ends[-1]), max(planned_steps, ends[-1])
                )
                with self._device.failures_explained(_MEMORY_FIX):
                    trainer = self._trainer_at(origin, vocabulary, source)
                    self._trainer = None  # After a failure, its weights are those of no step.
                    trainer.train(input_fn, source, plan, validation)
                    self._trainer = trainer
                step = trainer.step
            hosts.part()
            validation.finish(step)

    def evaluate(
        self, input_fn: InputFn, *, checkpoint_path: str | os.PathLike[str] | None = None
    ) -> dict[str, Any]:
        """Scores every example, with the newest checkpoint unless one is named. Writes nothing."""
        _require_mode(input_fn, "eval")
        trained = self._open(self._find(checkpoint_path))
        (dataset,) = sets.open_all([f"eval={input_fn.pattern}"], self._params)
        return Evaluator(trained, self._device).evaluate(trained, dataset).results()

    def predict(
        self, input_fn: InputFn, *, checkpoint_path: str | os.PathLike[str] | None = None
    ) -> Iterator[dict[str, str]]:
        """Yields {"summary": ...} for each input, in order. The inputs need no targets."""
        _require_mode(input_fn, "infer")
        trained = self._open(self._find(checkpoint_path))
        texts = (pair.inputs for pair in sources.open_inputs(input_fn.pattern).texts())
        predictions = Predictor(trained, self._device).predict(trained.weights, texts, Tally())
        return ({"summary": prediction.text} for prediction in predictions)

    @functools.cached_property
    def _validation(self) -> Validation:
        return Validation(self._run, self._params, self._options, self._device)

    def _find(self, checkpoint_path: str | os.PathLike[str] | None) -> files.Path:
        return find_checkpoint(os.fspath(checkpoint_path or self._run.path), "checkpoint_path")

    def _open(self, prefix: files.Path) -> TrainedModel:
        averaged = None if self._params.weight_averaging_decay else False
        return TrainedModel.open(prefix, self._params, averaged)

    def _trainer_at(self, origin: Origin, vocabulary: Vocabulary | None, source: Source) -> Trainer:
        # The state in memory is good for as long as it is the one that was saved last.
        step = origin.counter(bundles.STEP)
        if not (self._trainer and origin.resumes and self._trainer.step == step):
            self._trainer = None  # Frees the old weights before the new ones are made.
            vocabulary = vocabulary or self._new_vocabulary(source)
            model = self._model(vocabulary)
            self._trainer = Trainer(
                self._params, self._options, self._device, model, vocabulary, origin
            )
        return self._trainer

    def _model(self, vocabulary: Vocabulary) -> Transformer:
        return Transformer.from_params(self._params, vocabulary.num_ids)

    def _planned_steps(self, source: Source) -> int:
        # Rounded first, or 0.07 epochs of 100 examples would be more than 7 of them.
        examples = round(self._params.num_epochs * len(source), 6)
        return self._params.train_steps or math.ceil(examples / self._batch_size)

    def _schedule(self, planned_steps: int, last_step: int) -> Schedule:
        if self._options.train_warmup_steps is not None:
            warmup = self._options.train_warmup_steps
        elif self._params.warmup_ratio:
            warmup = round(self._params.warmup_ratio * planned_steps)
        else:
            warmup = _WARM_START_WARMUP_STEPS if self._options.train_init_checkpoint else 0
        if warmup > last_step:
            _log.warning(
                f"The warm-up of {warmup} steps is longer than the run of {last_step}, so the "
                f"learning rate reaches only {100 * last_step / warmup:.3g}% of its peak. "
                "Lower --train_warmup_steps."
            )
        return Schedule(self._params.learning_rate, warmup)

    def _new_vocabulary(self, source: Source) -> Vocabulary:
        params = self._params
        _log.info("Training a vocabulary of up to %d pieces.", params.vocab_size)
        texts = stream.sample_texts(source, params.seed)
        return train_vocabulary(texts, params.vocab_size, params.encoder_type)


def _require_mode(input_fn: InputFn, mode: str) -> None:
    if input_fn.mode != mode:
        raise UserError(f'This input is for "{input_fn.mode}". Make it with the mode "{mode}".')

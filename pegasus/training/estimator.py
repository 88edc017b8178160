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
from pegasus.decoding.predictor import Predictor
from pegasus.devices.device import memory_explained
from pegasus.errors import UserError
from pegasus.evaluation import sets
from pegasus.evaluation.evaluator import Evaluator
from pegasus.models.transformer import Transformer
from pegasus.params.schema import Params
from pegasus.text.vocabulary import Vocabulary
from pegasus.text.vocabulary_training import train_vocabulary
from pegasus.training.options import RunOptions
from pegasus.training.schedule import Schedule
from pegasus.training.trainer import Trainer
from pegasus.training.validation import Validation

_log = logging.getLogger(__name__)

_WARM_START_WARMUP_STEPS = 10_000
_MEMORY_FIX = "Lower max_input_len or the model's size, or on a GPU batch_size."


class Estimator:
    """Made by `estimator_utils.create_estimator`."""

    def __init__(self, params: Params, options: RunOptions) -> None:
        self._params = copy.copy(params)
        self._options = options
        self._run = RunDirectory(files.user_path(options.model_dir))
        self._batch_size = params.batch_size * options.device.num_shards
        self._open_source = functools.lru_cache(maxsize=1)(sources.open_source)
        self._trainer: Trainer | None = None
        if params.use_bfloat16:
            _log.warning("use_bfloat16 applies to TPUs only. This run computes in float32.")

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
            # A kill can fall between a save and its evaluation, or between that and its record.
            if origin.bundle and validation.is_due(step):
                validation.evaluate(self._open(origin.bundle.prefix))
            validation.keep_best()
            if step >= ends[-1]:
                _log.info("%s is at step %d already: nothing to do.", self._run.path, step)
            elif not validation.out_of_patience:
                _log.info(
                    f"Training from step {step} to {ends[-1]} on {len(source):,} examples of %s, "
                    f"{self._batch_size} a step.",
                    input_fn.pattern,
                )
                schedule = self._schedule(planned_steps, ends[-1])
                with memory_explained(_MEMORY_FIX):
                    trainer = self._trainer_at(origin, vocabulary, source)
                    last_step = max(planned_steps, ends[-1])
                    trainer.train(input_fn, source, ends, schedule, validation, last_step)
                step = trainer.step
            validation.finish(step)

    def evaluate(
        self, input_fn: InputFn, *, checkpoint_path: str | os.PathLike[str] | None = None
    ) -> dict[str, Any]:
        """Scores every example, with the newest checkpoint unless one is named. Writes nothing."""
        _require_mode(input_fn, "eval")
        trained = self._open(self._find(checkpoint_path))
        (dataset,) = sets.open_all([f"eval={input_fn.pattern}"], self._params)
        return Evaluator(trained, self._options.device).evaluate(trained, dataset).results()

    def predict(
        self, input_fn: InputFn, *, checkpoint_path: str | os.PathLike[str] | None = None
    ) -> Iterator[dict[str, str]]:
        """Yields {"summary": ...} for each input, in order. The inputs need no targets."""
        _require_mode(input_fn, "infer")
        trained = self._open(self._find(checkpoint_path))
        texts = (pair.inputs for pair in sources.open_inputs(input_fn.pattern).texts())
        predictions = Predictor(trained, self._options.device).predict(trained.weights, texts)
        return ({"summary": prediction.text} for prediction in predictions)

    @functools.cached_property
    def _validation(self) -> Validation:
        return Validation(self._run, self._params, self._options)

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
            self._trainer = Trainer(self._params, self._options, model, vocabulary, origin)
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

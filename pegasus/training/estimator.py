"""TPUEstimator's interface, for programs written for the original PEGASUS."""

import dataclasses
import itertools
import operator
import os
from collections.abc import Iterable, Iterator
from typing import Any, Self

from pegasus.backend import engines
from pegasus.checkpoints.hub import is_hub_model
from pegasus.checkpoints.store import find_checkpoint
from pegasus.checkpoints.trained import TrainedModel
from pegasus.data import sources
from pegasus.data.infeed import InputFn
from pegasus.errors import UserError
from pegasus.evaluation import sets
from pegasus.evaluation.evaluator import Evaluator
from pegasus.inference.predictor import LengthCounts, Predictor
from pegasus.params.extensions import OBJECTIVES, OPTIMIZERS, SCHEDULES
from pegasus.params.schema import Params
from pegasus.training.options import RunOptions
from pegasus.training.trainer import Trainer


def create_estimator(
    master: str | None,
    model_dir: str | os.PathLike[str],
    use_tpu: bool,
    iterations_per_loop: int,
    num_shards: int,
    params: Params,
    **options: Any,
) -> "Estimator":
    """Checks the arguments and opens the devices. Nothing is written until `train` is called.

    Each argument but `params` means what the train flag of its name does. The keywords are the
    options in pegasus/training/options.py, and docs/reference/flags.md lists them.
    """
    checked = RunOptions.from_keywords(
        master=master,
        model_dir=model_dir,
        use_tpu=use_tpu,
        iterations_per_loop=iterations_per_loop,
        num_shards=num_shards,
        **options,
    )
    if not is_hub_model(checked.train_init_checkpoint):  # A hub model completes the params later.
        params.validate()
        params.for_evaluation().validate()
    for registry in SCHEDULES, OPTIMIZERS, OBJECTIVES:  # A run that is only used needs none.
        registry.find(params.choice(registry))
    if use_tpu:
        engines.check_tpu_params(params)
    device = engines.choose_engine(checked.device, checked.hosts, params)
    resolved = dataclasses.replace(checked, device=device)
    return Estimator(Trainer(params.replace(), resolved))


class Estimator:
    """Made by `create_estimator`."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self.device = trainer, trainer.device

    def train(self, input_fn: InputFn, *, max_steps: int | None = None) -> Self:
        """Trains until the global step is `max_steps`, or to the params' own length, and saves."""
        self.train_segments(input_fn, [] if max_steps is None else [max_steps])
        return self

    def train_segments(self, input_fn: InputFn, segment_ends: Iterable[int]) -> None:
        """Like `train` for each step in turn, with one progress bar and unbroken log intervals."""
        _require_mode(input_fn, "train")
        # A segment whose end an earlier one has passed is left with nothing to do.
        ends = list(itertools.accumulate(map(operator.index, segment_ends), max))
        if ends and ends[-1] < 1:
            raise UserError(f"max_steps must be at least 1, not {ends[-1]}.")
        self._trainer.train(input_fn, ends)

    def benchmark(self, input_fn: InputFn, untimed_steps: int, steps: int) -> dict[str, float]:
        return self._trainer.benchmark(input_fn, untimed_steps, steps)

    def evaluate(
        self, input_fn: InputFn, *, checkpoint_path: str | os.PathLike[str] | None = None
    ) -> dict[str, Any]:
        """Scores the newest checkpoint, unless one is named. Writes nothing."""
        _require_mode(input_fn, "eval")
        trained = self._open(checkpoint_path, input_fn)
        (dataset,) = sets.open_all([f"eval={input_fn.pattern}"], trained.params)
        dataset = dataset.capped(trained.params.eval_max_predictions)
        return Evaluator(trained, self.device).evaluate(trained, dataset).results()

    def predict(
        self, input_fn: InputFn, *, checkpoint_path: str | os.PathLike[str] | None = None
    ) -> Iterator[dict[str, str]]:
        """Yields {"summary": ...} for each input, in order. The inputs need no targets."""
        _require_mode(input_fn, "infer")
        trained = self._open(checkpoint_path, input_fn)
        pairs = sources.open_inputs(input_fn.pattern, trained.params).texts()
        predictor, texts = Predictor(trained, self.device), (pair.inputs for pair in pairs)
        predictions = predictor.predict(predictor.weights_of(trained), texts, LengthCounts())
        return ({"summary": prediction.text} for prediction in predictions)

    def _open(
        self, checkpoint_path: str | os.PathLike[str] | None, input_fn: InputFn
    ) -> TrainedModel:
        trainer = self._trainer
        prefix = find_checkpoint(os.fspath(checkpoint_path or trainer.run.path), "checkpoint_path")
        params = input_fn.applied_to(trainer.params).for_evaluation()
        averaged = None if params.weight_averaging_decay else False
        return TrainedModel.open(prefix, params, averaged, trainer.device)


def _require_mode(input_fn: InputFn, mode: str) -> None:
    if input_fn.mode != mode:
        raise UserError(f'This input is for "{input_fn.mode}". Make it with the mode "{mode}".')

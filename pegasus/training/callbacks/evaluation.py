"""The callbacks that evaluate during training, keep the best checkpoint, and stop early."""

import contextlib
import itertools
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from pegasus import files, redaction
from pegasus.checkpoints import in_use
from pegasus.checkpoints.trained import TrainedModel
from pegasus.data import sources
from pegasus.errors import UserError
from pegasus.evaluation import metrics, sets
from pegasus.evaluation.evaluator import Evaluator, are_comparable, score_settings
from pegasus.evaluation.outputs import (
    TensorBoardWriter,
    format_headline,
    format_samples,
    tensorboard_values,
)
from pegasus.evaluation.pairs import pairs_of
from pegasus.evaluation.scoring import Evaluation
from pegasus.models.architectures import build_model
from pegasus.params.schema import Params
from pegasus.training.callbacks import Callback, RunContext
from pegasus.training.callbacks.saving import Saving, StopSignal
from pegasus.training.options import RunOptions

_log = logging.getLogger(__name__)

# Without a floor, a very short run would spend most of its time evaluating.
_LEAST_DEFAULT_INTERVAL = 50
_RATIO_WHILE_RANKING = 0.1
_EXAMPLES_TO_A_PAUSE = 256
_RUINED_BY = 2


class ValidationSets:
    """The sets that a run scores. They are opened once, and serve every later call of `train`.

    The hosts share the work, and each gets the scores.
    """

    def __init__(self, context: RunContext) -> None:
        params, options = context.params.for_evaluation(), context.options.validation
        self.is_periodic = _is_periodic(params, context.options)
        results = options.results if context.is_chief else ""
        wanted = options.entries if self.is_periodic or options.results else []
        cap = params.eval_max_predictions or sets.SAMPLE_WHILE_TRAINING * self.is_periodic
        self.datasets = [dataset.capped(cap) for dataset in sets.open_all(wanted, params)]
        set_name, metric, _ = options.criterion
        for dataset in self.datasets if metric in metrics.OF_PAIRS else ():
            if dataset.name == set_name and not any(pairs_of(dataset.source)):
                raise UserError(
                    f"The {set_name} set has no pairs for {metric}. Set rejected_field, or choose "
                    "another --best_metric."
                )
        self.results_file = None
        if results:
            named = [
                *in_use.of_params(context.params.values()),
                *in_use.of_eval_sets(options.eval_sets),
                *in_use.of_model(context.options.train_init_checkpoint),
                *in_use.of_run(context.run),
            ]
            self.results_file = files.Output(results, "--results", named)
        averaged = params.weight_averaging_decay > 0
        self._metric_names = options.metric_names
        chosen = metrics.build(self._metric_names, params)
        self.settings = {s.name: score_settings(params, s, averaged, chosen) for s in self.datasets}
        self._device = context.device
        self._evaluator: Evaluator | None = None

    @property
    def marks(self) -> dict[str, str]:
        return {name: settings["data"]["fingerprint"] for name, settings in self.settings.items()}

    def evaluate(self, trained: TrainedModel, pause: Callable[[], None]) -> list[Evaluation]:
        """Calls `pause` now and then, at the same places on all hosts."""
        device, scored = self._device, itertools.count()
        self._evaluator = self._evaluator or Evaluator(
            trained, device, self._metric_names, device.hosts
        )

        def on_example(_: object) -> None:
            if next(scored) % _EXAMPLES_TO_A_PAUSE == 0:
                pause()

        return [self._evaluator.evaluate(trained, each, on_example) for each in self.datasets]


class Validation(Callback):
    """Evaluates and marks the best checkpoint. Its history is the run's evaluations.jsonl."""

    def __init__(
        self, context: RunContext, datasets: ValidationSets, saving: Saving, signal: StopSignal
    ) -> None:
        self._run, self._options = context.run, context.options.validation
        self._sets, self._saving, self._signal = datasets, saving, signal
        self._tensorboard = TensorBoardWriter(context.run.path)
        step, options = context.step, self._options
        if datasets.is_periodic:
            ratio = context.params.eval_every_ratio or _RATIO_WHILE_RANKING * context.params.ranks
            share = round(ratio * context.plan.planned_steps)
            self.every_steps = options.eval_every_steps or max(share, _LEAST_DEFAULT_INTERVAL)
        self._history: dict[int, dict[str, Any]] = {}
        for line in self._run.evaluations.read() if context.resume else ():
            for name, results in line.get("results", {}).items() if line["step"] <= step else ():
                if are_comparable(results, datasets.settings.get(name, {}), options.criterion[1]):
                    self._history.setdefault(line["step"], {})[name] = results
        # Scoring a finished run on its test set must not let that set choose the best.
        best = self._marked_best(step)
        asked = options.best_set or options.best_metric or options.best_direction
        may_change = step < context.plan.end or asked or not best or self._is_comparable(best)
        self._marks_best = bool(context.is_chief and datasets.is_periodic and may_change)

    def on_train_begin(self, context: RunContext) -> None:
        # A kill can fall between a save and its evaluation, or between that and best.json.
        if self._is_due(context):
            self._evaluate(context)
        self._mark_best(context.step)

    @contextlib.contextmanager
    def around_loop(self, context: RunContext) -> Iterator[None]:
        if not context.step and context.params.ranks and self._is_due(context):
            self._saving.wait()
            self._evaluate(context)
        yield

    def on_step_end(self, context: RunContext) -> None:
        if self._is_due(context):
            self._saving.save(context)
            self._saving.wait()  # Only weights that have been saved can become the best.
            hosts, signal = context.device.hosts, self._signal
            with context.paused():
                signal.unless_received(
                    lambda: self._evaluate(context, lambda: signal.pause(hosts)), hosts
                )

    def on_train_end(self, context: RunContext) -> None:
        if self._is_due(context):  # A registered callback has stopped the run.
            self._evaluate(context)
        if self._sets.results_file and context.step:
            self._sets.results_file.write(files.json_text(self._history[context.step]))

    def results(self) -> dict[int, dict[str, Any]]:
        """Returns each step's results on the set that decides which is best."""
        set_name = self._options.criterion[0]
        return {step: self._history[step][set_name] for step in self._scores()}

    def best_step(self) -> int | None:
        scores = self._scores()
        return max(scores, key=scores.__getitem__, default=None)

    def evaluations_since_best(self) -> int:
        best = self.best_step() or 0
        return sum(step > best for step in self._scores())

    def _is_due(self, context: RunContext) -> bool:
        step = context.step
        is_periodic = self.every_steps and step % self.every_steps == 0
        is_end = step >= context.plan.end or context.should_stop
        is_done = self._history.get(step, {}).keys() >= self._sets.settings.keys()
        # A run that ranks can make its model worse, so the first weights compete for the best.
        counts = step or (context.params.ranks and context.saved_step == 0)
        context.device.hosts.check()
        # A registered callback asks for a stop on the chief alone.
        return context.device.hosts.any(bool(counts and (is_periodic or is_end) and not is_done))

    def _evaluate(self, context: RunContext, pause: Callable[[], None] = lambda: None) -> None:
        step = context.step
        evaluations = self._sets.evaluate(model_at(context, step, on_devices=True), pause)
        self._history[step] = results = {e.dataset.name: e.results() for e in evaluations}
        if not context.is_chief:
            return
        with self._run.writing():
            for e in evaluations:
                _log.info("Scored %s", format_headline(e))
                _log.info("%s", format_samples(e), extra=redaction.QUOTES_DATA)
                samples = e.sample.samples() if context.options.store_samples else ()
                values = tensorboard_values(e.scores, samples)
                self._tensorboard.write(f"validation_{e.dataset.name}", step, values)
            self._run.evaluations.drop_after(step)
            self._run.evaluations.append(step, {"results": results})
        self._mark_best(step)
        context.notify("on_evaluate", results)

    def _mark_best(self, now: int) -> None:
        """Names the best checkpoint that still exists in best.json, so rotation spares it."""
        scores = self._scores()
        left = [step for step in scores if self._run.checkpoints.has(step)]
        if not (left and self._marks_best):
            return
        step = max(left, key=scores.__getitem__)
        set_name, metric, direction = self._options.criterion
        value = self._history[step][set_name][metric]
        best = {"step": step, "set": set_name, "metric": metric, "direction": direction}
        best["value"], before = value, self._marked_best(now)
        if best == before:
            return
        if before and before["step"] != step and not self._is_comparable(before):
            with self._run.writing():
                self._run.checkpoints.release(before["step"])
            _log.warning(
                "Step %d was the best under other settings, which cannot be compared with these. "
                "Its checkpoint stays until you delete it.",
                before["step"],
            )
        self._run.mark_best(best)
        _log.info("Best so far: step %d, with %s %.4f on %s.", step, metric, value, set_name)

    def _marked_best(self, now: int) -> dict[str, Any] | None:
        """Returns best.json, unless it names a step that is to be taken again."""
        best = self._run.best() if now else None
        return best if best and best["step"] <= now else None

    def _is_comparable(self, best: dict[str, Any]) -> bool:
        criterion = tuple(best.get(key) for key in ("set", "metric", "direction"))
        return criterion == self._options.criterion and best["step"] in self._scores()

    def _scores(self) -> dict[int, float]:
        """Higher is better. The steps are in order, so `max` takes the earlier of two equals."""
        set_name, metric, direction = self._options.criterion
        return {
            step: results[set_name][metric] * (1 if direction == "max" else -1)
            for step, results in sorted(self._history.items())
            if self._sets.is_periodic and metric in results.get(set_name, ())
        }


class EarlyStopping(Callback):
    """Stops after `patience` evaluations without a new best, and records any early end."""

    def __init__(self, patience: int, validation: Validation) -> None:
        self._patience, self._validation = patience, validation

    def wants_to_stop(self) -> bool:
        return bool(self._patience) and self._validation.evaluations_since_best() >= self._patience

    def on_train_end(self, context: RunContext) -> None:
        if not (context.is_chief and context.step < context.plan.end):
            return
        context.run.end_at(context.step)  # Otherwise `continuous_eval` would wait for ever.
        reason = "a callback asked for it."
        if self.wants_to_stop():
            reason = (
                f"{context.options.validation.criterion[1]} has not improved in {self._patience} "
                "evaluations. To go on, raise --early_stopping_patience."
            )
        _log.info("Stopped early at step %d: %s", context.step, reason)


class CollapseGuard(Callback):
    """Ranking can be learned by writing nothing, or by never ending. This stops such a run."""

    def __init__(self, validation: Validation) -> None:
        self._validation = validation

    def on_train_begin(self, context: RunContext) -> None:
        if not context.options.overwrite_params:
            self.on_step_end(context)

    def on_step_end(self, context: RunContext) -> None:
        results = self._validation.results()
        if {0, context.step} <= results.keys() and (
            fault := collapse(results[0], results[context.step])
        ):
            raise UserError(
                f"Stopped at step {context.step}, since {fault}. --best still gives step "
                f"{self._validation.best_step()}. Start a new run with a learning_rate below "
                f"{context.params.learning_rate:g}."
            )

    def on_train_end(self, context: RunContext) -> None:
        results, (set_name, metric, direction) = (
            self._validation.results(),
            context.options.validation.criterion,
        )
        if not (context.step and {0, context.step} <= results.keys()):
            return
        first, last = results[0][metric], results[context.step][metric]
        is_worse = last < first if direction == "max" else last > first
        _log.log(
            logging.WARNING if is_worse else logging.INFO,
            f"The run has taken {metric} on {set_name} from {first:.4f} to {last:.4f}"
            + ", which is worse" * is_worse
            + f". --best gives step {self._validation.best_step()}.",
        )


def collapse(first: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """Says how the summaries have been ruined since the `first` scores, or returns ""."""
    words, usual = now["word-P"], (first["word-P"], now["word-T"])
    lengths = (
        f"{words:.1f} words, against {usual[0]:.1f} at first and {usual[1]:.1f} in the references"
    )
    if words < min(usual) / _RUINED_BY:
        return f"the summaries have collapsed to {lengths}"
    if words > max(usual) * _RUINED_BY:
        return f"the summaries have grown to {lengths}"
    if now["rouge1-F"] < first["rouge1-F"] / _RUINED_BY:
        return f"ROUGE-1 has fallen from {first['rouge1-F']:.1%} to {now['rouge1-F']:.1%}"
    return ""


def model_at(context: RunContext, step: int, on_devices: bool = False) -> TrainedModel:
    """Returns the model of a saved step, from memory if that holds it as it was saved.

    Its weights are sharded only if they are wanted `on_devices`.
    """
    params, state = context.params.for_evaluation(), context.state
    prefix = context.run.checkpoints.at(step)
    is_sharded = context.device.options.is_sharded
    if state and step == state.step and state.trains_all and (on_devices or not is_sharded):
        weights, vocabulary = state.weights_to_evaluate(), context.get_vocabulary()
        model = build_model(params, vocabulary.num_ids)  # Without training's attention kernel.
        return TrainedModel(params, vocabulary, model, weights, state.averaged, prefix, step)
    if context.resume and step == context.resume.step:
        prefix = context.resume.bundle.prefix
    averaged = None if params.weight_averaging_decay else False
    if on_devices and not context.is_chief:
        context.run.checkpoints.shows(step)  # The chief has written it, perhaps only just.
    device = context.device if on_devices and is_sharded else None
    return TrainedModel.open(prefix, params, averaged, device)


def _is_periodic(params: Params, options: RunOptions) -> bool:
    own = options.validation
    names = ["best_set", "best_metric", "best_direction", "early_stopping_patience"]
    names += [] if own.results else ["eval_sets", "metrics"]
    dependents = [f"--{name}" for name in names if getattr(own, name)]
    dependents += ["--export_when=best"] * (options.exports.export_when == "best")
    if own.is_turned_off(params):
        periodic = False
    elif own.eval_every_steps:
        periodic = True
    elif params.ranks:
        if not (own.eval_sets or params.dev_pattern or sources.open_held_out(params)):
            raise UserError(
                "Ranking can make a model worse, and there is no dev set to show that. Set "
                "dev_pattern, or pass --eval_every_steps=0 to do without."
            )
        periodic = True
    elif params.eval_every_ratio and not (
        own.eval_sets or dependents or params.dev_pattern or sources.open_held_out(params)
    ):
        _log.info(
            "There is no dev_pattern and nothing is held out, so the run will not be evaluated."
        )
        periodic = False
    else:
        periodic = params.eval_every_ratio > 0
    if dependents and not periodic:
        raise UserError(
            f"{dependents[0]} needs evaluations during training. Set --eval_every_steps."
        )
    return periodic

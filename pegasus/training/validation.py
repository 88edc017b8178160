"""Evaluation during training, and what follows from it: the best checkpoint, and when to stop."""

import logging
from typing import Any

from pegasus import files
from pegasus.backend.device import Device
from pegasus.checkpoints.boards import Boards
from pegasus.checkpoints.run_directory import RunDirectory
from pegasus.checkpoints.trained import TrainedModel
from pegasus.data import sources
from pegasus.errors import UserError
from pegasus.evaluation import console, evaluator, sets, settings
from pegasus.evaluation.tensorboard import tagged
from pegasus.params.schema import Params
from pegasus.training.options import RunOptions

_log = logging.getLogger(__name__)

# A share of a very short run would spend it evaluating.
_LEAST_DEFAULT_INTERVAL = 50


class Validation:
    """Knows the past only from the run's evaluations.jsonl, so a restart loses nothing."""

    def __init__(
        self, run: RunDirectory, params: Params, options: RunOptions, device: Device
    ) -> None:
        """Opens the sets, so that a mistake in one shows before the first step.

        The chief alone evaluates, so each example counts once. Other hosts get no sets.
        """
        self._run, self._params, self._device = run, params, device
        self._flags = flags = options.validation
        self._periodic = _is_periodic(params, options)
        results = flags.results if device.hosts.is_chief else ""
        wanted = flags.entries if device.hosts.is_chief and (self._periodic or results) else []
        self._sets = [s.capped(params.eval_max_predictions) for s in sets.open_all(wanted, params)]
        precious = (
            sources.files_of(params.train_pattern, *(s.pattern for s in self._sets))
            if results
            else []
        )
        self._output = (
            files.Output(results, "--results", precious + run.own_files()) if results else None
        )
        averaged = params.weight_averaging_decay > 0
        self._settings = {s.name: settings.of(params, s, averaged) for s in self._sets}
        self._evaluator: evaluator.Evaluator | None = None
        self._boards = Boards(run.path)
        self._history: dict[int, dict[str, Any]] = {}
        self._step = self._last_step = self.every_steps = 0
        self._chooses = False

    @property
    def datasets(self) -> list[sets.EvalSet]:
        return self._sets

    def begin(self, step: int, last_step: int, planned_steps: int) -> None:
        """Recalls the evaluations up to `step`. Writes nothing."""
        self._step, self._last_step = step, last_step
        if self._periodic:
            share = round(self._params.eval_every_ratio * planned_steps)
            self.every_steps = self._flags.eval_every_steps or max(share, _LEAST_DEFAULT_INTERVAL)
        self._history = {}
        for line in self._run.evaluations.read() if step else ():
            for name, results in line.get("results", {}).items() if line["step"] <= step else ():
                if settings.comparable(results.get("settings"), self._settings.get(name, {})):
                    self._history.setdefault(line["step"], {})[name] = results
        # Scoring a finished run on its test set must not make that set choose the best.
        flags, best = self._flags, self._best()
        asked = flags.best_set or flags.best_metric or flags.best_direction
        self._chooses = self._periodic and bool(
            step < last_step or asked or not best or self._was_compared(best)
        )

    def is_due(self, step: int) -> bool:
        on_the_beat = self.every_steps and step % self.every_steps == 0
        is_end = step >= self._last_step or self.out_of_patience
        done = self._history.get(step, {}).keys() >= self._settings.keys()
        return bool(step and (on_the_beat or is_end) and not done)

    def evaluate(self, trained: TrainedModel) -> None:
        """Takes weights that have been saved, so that any of them can become the best."""
        self._evaluator = self._evaluator or evaluator.Evaluator(trained, self._device)
        evaluations = [self._evaluator.evaluate(trained, dataset) for dataset in self._sets]
        results = {e.dataset.name: e.results() for e in evaluations}
        with self._run.writing():
            for e in evaluations:
                _log.info("Scored %s\n%s", console.headline(e), console.samples(e))
                self._boards.write(
                    f"validation_{e.dataset.name}", e.step, tagged(e.scores, e.gallery.samples())
                )
            self._run.evaluations.drop_after(trained.step)
            self._run.evaluations.append(trained.step, {"results": results})
        self._step, self._history[trained.step] = trained.step, results
        self.keep_best()

    def keep_best(self) -> None:
        """Protects the best checkpoint that there still is from rotation."""
        merits = self._merits()
        left = [step for step in merits if self._run.checkpoints.has(step)]
        if not (left and self._chooses):
            return
        step = max(left, key=merits.__getitem__)
        set_name, metric, direction = self._flags.criterion
        value = self._history[step][set_name][metric]
        best = {
            "step": step,
            "set": set_name,
            "metric": metric,
            "direction": direction,
            "value": value,
        }
        before = self._best()
        if best == before:
            return
        if before and before["step"] != step and not self._was_compared(before):
            with self._run.writing():
                self._run.checkpoints.release(before["step"])
            _log.warning(
                "Step %d was the best under other settings, which cannot be compared with these. "
                "Its checkpoint stays until you delete it.",
                before["step"],
            )
        self._run.mark_best(best)
        _log.info("Best so far: step %d, with %s %.4f on %s.", step, metric, value, set_name)

    @property
    def out_of_patience(self) -> bool:
        merits = self._merits()
        best = max(merits, key=merits.__getitem__, default=0)
        return 0 < self._flags.early_stopping_patience <= sum(step > best for step in merits)

    def finish(self, step: int) -> None:
        """Takes the step at which the run ended."""
        if self.out_of_patience and step < self._last_step:
            self._run.end_at(step)
            _log.info(
                "Stopped early at step %d: %s has not improved in %d evaluations. To go on, raise "
                "--early_stopping_patience.",
                step,
                self._flags.criterion[1],
                self._flags.early_stopping_patience,
            )
        if self._output:
            self._output.write(files.json_text(self._history[step]))

    def close(self) -> None:
        self._boards.close()

    def _best(self) -> dict[str, Any] | None:
        """Not one of a step that is to be taken again."""
        best = self._run.best() if self._step else None
        return best if best and best["step"] <= self._step else None

    def _was_compared(self, best: dict[str, Any]) -> bool:
        criterion = tuple(best.get(key) for key in ("set", "metric", "direction"))
        return criterion == self._flags.criterion and best["step"] in self._merits()

    def _merits(self) -> dict[int, float]:
        """Higher is better. In order of steps, so that `max` takes the earlier of two equals."""
        set_name, metric, direction = self._flags.criterion
        return {
            step: results[set_name][metric] * (1 if direction == "max" else -1)
            for step, results in sorted(self._history.items())
            if self._periodic and set_name in results
        }


def _is_periodic(params: Params, options: RunOptions) -> bool:
    flags = options.validation
    needy = flags.flags_that_need_periodic()
    needy += ["--export_when=best"] * (options.exports.export_when == "best")
    if flags.eval_every_steps is not None:
        periodic = flags.eval_every_steps > 0
    elif params.eval_every_ratio and not (
        flags.eval_sets or needy or params.dev_pattern or sources.open_held_out(params)
    ):
        _log.info(
            "There is no dev_pattern and nothing is held out, so the run will not be evaluated."
        )
        periodic = False
    else:
        periodic = params.eval_every_ratio > 0
    if needy and not periodic:
        raise UserError(f"{needy[0]} needs evaluations during training. Set --eval_every_steps.")
    return periodic

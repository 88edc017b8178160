"""What `evaluate` and `continuous_eval` do: score checkpoints, and file the results."""

import contextlib
import logging
import time
from collections.abc import Iterator, Mapping, Sequence

from pegasus import files, terminal
from pegasus.backend.device import Device
from pegasus.checkpoints import store
from pegasus.checkpoints.loading import TrainedModel
from pegasus.checkpoints.run_directory import RunDirectory
from pegasus.checkpoints.store import DamagedCheckpoint, step_in_name
from pegasus.data.writing import Write
from pegasus.errors import UserError
from pegasus.evaluation import metrics, report, sets
from pegasus.evaluation.evaluator import Evaluator
from pegasus.evaluation.outputs import ScoreFiles, format_samples
from pegasus.evaluation.scoring import Evaluation, ScoredExample
from pegasus.evaluation.selector import CheckpointSelector
from pegasus.evaluation.sets import EvalSet
from pegasus.params.schema import Params

_log = logging.getLogger(__name__)

_POLL_SECONDS = 1


class EvaluationJob:
    """Scores checkpoints that share their params, and writes the files if there is a place."""

    def __init__(
        self,
        first: TrainedModel,
        device: Device,
        score_files: ScoreFiles | None,
        dumps: bool,
        faithfulness: bool = False,
    ) -> None:
        self._evaluator = Evaluator(first, device, faithfulness)
        self._files, self._dumps = score_files, dumps

    def evaluate(
        self, trained: TrainedModel, dataset: EvalSet, tag: str, per_example: Write | None = None
    ) -> Evaluation:
        _log.info(
            f"Evaluating %s on {len(dataset.source):,} examples of %s.", trained, dataset.pattern
        )
        own = self._files
        with own.dumps(trained.step, tag, self._dumps) if own else contextlib.nullcontext() as dump:

            def keep(example: ScoredExample) -> None:
                if dump:
                    dump(example)
                if per_example:
                    per_example(example.row(dataset.name, self._dumps))

            evaluation = self._evaluator.evaluate(trained, dataset, keep)
            if own:
                samples = evaluation.sample.samples() if self._dumps else ()
                own.plot(tag, trained.step, evaluation.scores, samples)
        if own:
            own.write_scores(evaluation, trained.step, tag)
        if self._dumps:
            _log.info(format_samples(evaluation))
        assert evaluation.counts
        _log.info(evaluation.counts.describe(trained.params))
        return evaluation

    def measure(self, trained: TrainedModel, dataset: EvalSet) -> Mapping[str, float]:
        return self._evaluator.measure(trained, dataset.source)

    def write_report(
        self,
        trained: TrainedModel,
        evaluations: Sequence[Evaluation],
        tag: str,
        output: files.Output | None = None,
    ) -> None:
        """Writes the HTML report. It holds the texts, so without dumps it needs an `output`."""
        if not output and self._files and self._dumps:
            path = self._files.path("report", trained.step, tag, "html")
            output = files.Output(str(path), "--report")
        if not output:
            return
        charts = report.charts_of_run(trained.run, self._files, evaluations) if self._files else []
        output.write(report.render(str(trained), evaluations, charts))
        _log.info("The report is %s.", output.path)


class ContinuousEvaluator:
    """Follows a run from another process, and scores each newest checkpoint."""

    def __init__(
        self, selector: CheckpointSelector, device: Device, eval_sets: list[str], dumps: bool
    ) -> None:
        self._selector, self._device, self._entries, self._dumps = (
            selector,
            device,
            eval_sets,
            dumps,
        )
        self._run = RunDirectory(files.user_path(selector.model_dir))
        is_one = not selector.is_of_a_run or store.exists(self._run.path)
        if is_one or self._run.path.is_file():
            raise UserError(
                f"{selector.model_dir} is no run's directory. Set --model_dir to the run's."
            )
        self._files = ScoreFiles(selector.output_directory(self._run.path))
        self._files.check_writable()
        self._params: Params | None = None
        self._job: EvaluationJob | None = None
        self._sets: dict[str, sets.EvalSet] = {}
        self._complained_of: files.Path | None = None

    def follow(self, min_interval_secs: float, timeout_secs: float) -> Iterator[Evaluation]:
        """Yields evaluations until the run's last checkpoint. A timeout of 0 waits for ever."""
        _log.info("Watching %s.", self._run.path)
        seen, idle_since = None, time.monotonic()
        while True:
            began = time.monotonic()
            # Asked once, so that all that follows is about one checkpoint.
            prefix = self._run.checkpoints.newest()
            # An early stop can make a checkpoint the last one after it has been scored.
            is_last = prefix is not None and self._is_last(prefix)
            if prefix and (prefix != seen or is_last) and (trained := self._open(prefix, is_last)):
                yield from self._evaluate(trained, is_last)
                # Asked again, in case a trainer has since been started that takes the run further.
                if is_last and self._is_last(prefix):
                    _log.info(
                        "The run ends at step %d. Start again if it is taken further.", trained.step
                    )
                    return
                del trained
                seen, idle_since = prefix, time.monotonic()
                _sleep(max(began + min_interval_secs - idle_since, 0))
            elif timeout_secs and time.monotonic() - idle_since > timeout_secs:
                raise UserError(
                    f"{self._run.path} has had no new checkpoint for {timeout_secs:g} s, and its "
                    "run is not over. Check the trainer, or raise --timeout_secs."
                )
            else:
                _sleep(_POLL_SECONDS)

    def _is_last(self, prefix: files.Path) -> bool:
        ends = [self._selector.params_at(prefix).train_steps, self._run.last_step()]
        return any(end and (step_in_name(prefix) or 0) >= end for end in ends)

    def _open(self, prefix: files.Path, is_last: bool) -> TrainedModel | None:
        """Returns None for a checkpoint that is gone, or that may still be being copied."""
        try:
            return self._selector.open(prefix, self._device)
        except DamagedCheckpoint as error:
            deleted = not store.exists(prefix)
            if is_last and not deleted:
                raise
            if prefix != self._complained_of:
                _log.warning(f"{prefix} was deleted before it could be read." if deleted else error)
            self._complained_of = prefix
            return None

    def _evaluate(self, trained: TrainedModel, is_last: bool) -> Iterator[Evaluation]:
        job, step, cap = self._job_for(trained), trained.step, trained.params.eval_max_predictions
        watched = [self._sets[name] for name in sets.parse(self._entries)]
        unscored = [
            dataset.capped(cap)
            for dataset in watched
            if not self._files.has_scores(
                trained, dataset.capped(cap), f"eval_decode_{dataset.name}"
            )
        ]
        if unscored and "train" in self._sets and self._sets["train"] not in watched:
            self._files.plot(
                "eval_train", step, job.measure(trained, self._sets["train"].capped(cap))
            )
        for dataset in unscored:
            evaluation = job.evaluate(trained, dataset, f"eval_decode_{dataset.name}")
            self._files.plot(
                f"eval_{dataset.name}", step, {n: evaluation.scores[n] for n in metrics.LIKELIHOOD}
            )
            yield evaluation
        final = {
            f"eval_decode_final_{s.name}": s
            for s in self._sets.values()
            if s.name == "test" or s in watched
        }
        if is_last and not all(self._files.has_scores(trained, s, tag) for tag, s in final.items()):
            evaluations = []
            for tag, dataset in final.items():
                evaluations.append(job.evaluate(trained, dataset, tag))
                yield evaluations[-1]
            job.write_report(trained, evaluations, "eval_decode_final")

    def _job_for(self, trained: TrainedModel) -> EvaluationJob:
        """Returns the job, which is made again if a restarted trainer has changed the params."""
        if not self._job or trained.params != self._params:
            self._params = params = trained.params
            opened = sets.open_all(self._entries, params)
            for name in ("train", "test"):
                if name not in sets.parse(self._entries) and getattr(params, f"{name}_pattern"):
                    try:
                        opened = sets.open_all([name], params) + opened
                    except UserError as error:
                        _log.warning("Leaving the %s set out: %s", name, error)
            self._sets = {dataset.name: dataset for dataset in opened}
            self._job = EvaluationJob(trained, self._device, self._files, self._dumps)
        return self._job


def _sleep(seconds: float) -> None:
    with terminal.idle():
        time.sleep(seconds)

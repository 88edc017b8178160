"""What `evaluate` and `continuous_eval` do: score checkpoints, and file the results."""

import contextlib
import dataclasses
import functools
import logging
import time
from collections.abc import Iterator, Mapping, Sequence

from pegasus import files, redaction, terminal
from pegasus.backend.device import Device
from pegasus.checkpoints import store
from pegasus.checkpoints.run_directory import RunDirectory
from pegasus.checkpoints.store import DamagedCheckpoint, step_in_name
from pegasus.checkpoints.trained import OpenModel
from pegasus.data.writing import Write
from pegasus.errors import Outage, UserError
from pegasus.evaluation import metrics, report, run_data, sets
from pegasus.evaluation.contamination import count_trained_on
from pegasus.evaluation.evaluator import Evaluator
from pegasus.evaluation.outputs import Dumps, ScoreFiles, format_samples
from pegasus.evaluation.scoring import Evaluation, ScoredExample
from pegasus.evaluation.selector import CheckpointSelector
from pegasus.evaluation.sets import EvalSet
from pegasus.params.schema import Params

_log = logging.getLogger(__name__)

_POLL_SECONDS, _OUTAGE_SECONDS = 1, 10


class EvaluationJob:
    """Scores checkpoints that share their params, and writes the files if there is a place."""

    def __init__(
        self,
        first: OpenModel,
        device: Device,
        score_files: ScoreFiles | None,
        dumps: bool,
        store_samples: bool = False,
        metric_names: Sequence[str] = (),
    ) -> None:
        self._evaluator = Evaluator(first, device, metric_names)
        self._files, self._dumps, self._stores_samples = score_files, dumps, store_samples
        self._suffixes: dict[str, str] = {}  # Of each set's latest files.
        self._trained_on: dict[tuple[str, int], int | None] = {}

    def evaluate(
        self, trained: OpenModel, dataset: EvalSet, tag: str, per_example: Write | None = None
    ) -> Evaluation:
        _log.info(
            f"Evaluating %s on {len(dataset.source):,} examples of %s.", trained, dataset.pattern
        )
        trained_on = self._count_trained_on(trained, dataset)
        with contextlib.closing(Dumps()) as dumps:

            def keep(example: ScoredExample) -> None:
                if self._files and self._dumps:
                    dumps.add(example)
                if per_example:
                    per_example(example.row(dataset.name, self._dumps))

            evaluation = self._evaluator.evaluate(trained, dataset, keep)
            evaluation = dataclasses.replace(evaluation, trained_on=trained_on)
            if self._files:
                self._file(self._files, evaluation, dumps, trained.step, tag)
        if self._dumps:
            _log.info(format_samples(evaluation), extra=redaction.QUOTES_DATA)
        assert evaluation.counts
        _log.info(evaluation.counts.describe(trained.params))
        return evaluation

    def _count_trained_on(self, trained: OpenModel, dataset: EvalSet) -> int | None:
        """Counts once for each set, since it may take a pass over the training data."""
        if (key := (dataset.fingerprint, len(dataset.source))) not in self._trained_on:
            params = run_data.located(trained.params, trained.run)
            self._trained_on[key] = count_trained_on(
                trained.run, params, dataset.source, dataset.fingerprint
            )
        return self._trained_on[key]

    def _file(
        self, own: ScoreFiles, evaluation: Evaluation, dumps: Dumps, step: int, tag: str
    ) -> None:
        self._suffixes[evaluation.dataset.name] = suffix = own.suffix_for(evaluation, step, tag)
        if suffix:
            _log.info(
                "The tag %s has scores of other settings, so these get %s.", tag, tag + suffix
            )
        if self._dumps:
            own.write_dumps(dumps, step, tag + suffix)
        samples = evaluation.sample.samples() if self._stores_samples else ()
        own.plot(tag + suffix, step, evaluation.scores, samples)
        own.write_scores(evaluation, step, tag + suffix)

    def measure(self, trained: OpenModel, dataset: EvalSet) -> Mapping[str, float]:
        return self._evaluator.measure(trained, dataset.source)

    def write_report(
        self,
        trained: OpenModel,
        evaluations: Sequence[Evaluation],
        tag: str,
        output: files.Output | None = None,
    ) -> None:
        """Writes the HTML report. It holds the texts, so without dumps it needs an `output`."""
        own = self._files
        if not (output or (own and self._dumps)):
            return
        charts = report.charts_of_run(trained.run, own, evaluations) if own else []
        page = report.render(str(trained), evaluations, charts)
        if output:
            output.write(page)
            _log.info("The report is %s.", output.path)
        elif own:
            suffixes = [self._suffixes[evaluation.dataset.name] for evaluation in evaluations]
            tag += "".join(suffix or ".1" for suffix in suffixes) * any(suffixes)
            _log.info("The report is %s.", own.write_report(page, trained.step, tag))


class ContinuousEvaluator:
    """Follows a run from another process, and scores each newest checkpoint."""

    def __init__(
        self,
        selector: CheckpointSelector,
        device: Device,
        eval_sets: list[str],
        dumps: bool,
        store_samples: bool = False,
    ) -> None:
        self._selector, self._device, self._entries = selector, device, eval_sets
        self._dumps, self._stores_samples = dumps, store_samples
        self._params: Params | None = None
        self._job: EvaluationJob | None = None
        self._sets: dict[str, sets.EvalSet] = {}
        self._complained_of: files.Path | None = None
        self._was_cut_short = False  # An outage may have kept the last files from being written.
        self._down_since: float | None = None

    @functools.cached_property
    def _run(self) -> RunDirectory:
        run = RunDirectory(files.user_path(self._selector.model_dir))
        if not self._selector.is_of_a_run or store.exists(run.path) or run.path.is_file():
            raise UserError(
                f"{self._selector.model_dir} is no run's directory. Set --model_dir to the run's."
            )
        return run

    @functools.cached_property
    def _files(self) -> ScoreFiles:
        return ScoreFiles(self._selector.output_directory(self._run.path))

    def follow(self, min_interval_secs: float, timeout_secs: float) -> Iterator[Evaluation]:
        """Yields evaluations until the run's last checkpoint. A timeout of 0 waits for ever."""
        while True:
            try:
                with files.reported(f"follow {self._selector.model_dir}", "Check --model_dir."):
                    yield from self._follow(min_interval_secs, timeout_secs)
                return
            except Outage as error:
                if self._down_since is None:
                    self._down_since = time.monotonic()
                    _log.warning("%s Trying again every %d s.", error, _OUTAGE_SECONDS)
                elif timeout_secs and time.monotonic() - self._down_since > timeout_secs:
                    raise
                _sleep(_OUTAGE_SECONDS)

    def _follow(self, min_interval_secs: float, timeout_secs: float) -> Iterator[Evaluation]:
        self._files.check_writable()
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
            self._down_since = None

    def _is_last(self, prefix: files.Path) -> bool:
        ends = [self._selector.params_at(prefix).train_steps, self._run.last_step()]
        return any(end and (step_in_name(prefix) or 0) >= end for end in ends)

    def _open(self, prefix: files.Path, is_last: bool) -> OpenModel | None:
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

    def _evaluate(self, trained: OpenModel, is_last: bool) -> Iterator[Evaluation]:
        job, step = self._job_for(trained), trained.step
        cap = trained.params.eval_max_predictions or sets.SAMPLE_WHILE_TRAINING
        redo, self._was_cut_short = self._was_cut_short, True

        def is_due(dataset: EvalSet, tag: str) -> bool:
            return redo or not self._files.has_scores(trained, dataset, tag)

        names = sets.parse(self._entries)
        watched = (self._sets[name].capped(cap) for name in names)
        unscored = [
            dataset for dataset in watched if is_due(dataset, f"eval_decode_{dataset.name}")
        ]
        if unscored and "train" in self._sets and "train" not in names:
            some = self._sets["train"].capped(cap if cap > 0 else sets.SAMPLE_WHILE_TRAINING)
            self._files.plot("eval_train", step, job.measure(trained, some))
        for dataset in unscored:
            evaluation = job.evaluate(trained, dataset, f"eval_decode_{dataset.name}")
            figures = {n: x for n, x in evaluation.scores.items() if n in metrics.LIKELIHOOD}
            self._files.plot(f"eval_{dataset.name}", step, figures)
            yield evaluation
        final = {
            f"eval_decode_final_{name}": dataset
            for name, dataset in self._sets.items()
            if name == "test" or name in names
        }
        if is_last and any(is_due(dataset, tag) for tag, dataset in final.items()):
            evaluations = []
            for tag, dataset in final.items():
                evaluations.append(job.evaluate(trained, dataset, tag))
                yield evaluations[-1]
            job.write_report(trained, evaluations, "eval_decode_final")
        self._was_cut_short = False

    def _job_for(self, trained: OpenModel) -> EvaluationJob:
        """Returns the job, which is made again if a restarted trainer has changed the params."""
        if not self._job or trained.params != self._params:
            params = run_data.located(trained.params, trained.run)
            opened = sets.open_all(self._entries, params)
            for name in ("train", "test"):
                if name not in sets.parse(self._entries) and getattr(params, f"{name}_pattern"):
                    try:
                        opened = sets.open_all([name], params) + opened
                    except UserError as error:
                        _log.warning("Leaving the %s set out: %s", name, error)
            self._sets, self._params = {dataset.name: dataset for dataset in opened}, trained.params
            self._job = EvaluationJob(
                trained, self._device, self._files, self._dumps, self._stores_samples
            )
        return self._job


def _sleep(seconds: float) -> None:
    with terminal.idle():
        time.sleep(seconds)

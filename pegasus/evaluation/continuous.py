"""Follows a run from another process, and evaluates its newest checkpoint again and again."""

import logging
import time
from collections.abc import Iterator

from pegasus import files
from pegasus.backend.device import Device
from pegasus.checkpoints import bundles
from pegasus.checkpoints.bundles import DamagedCheckpoint
from pegasus.checkpoints.checkpoint_list import step_in_name
from pegasus.checkpoints.run_directory import RunDirectory
from pegasus.checkpoints.trained import TrainedModel
from pegasus.errors import UserError
from pegasus.evaluation import names, sets
from pegasus.evaluation.choice import ModelChoice
from pegasus.evaluation.evaluator import Evaluation
from pegasus.evaluation.job import Job
from pegasus.evaluation.score_files import ScoreFiles
from pegasus.hub.location import is_published
from pegasus.params.schema import Params

_log = logging.getLogger(__name__)

_POLL_SECONDS = 1


class Follower:
    def __init__(
        self, choice: ModelChoice, device: Device, eval_sets: list[str], dumps: bool
    ) -> None:
        self._choice, self._device, self._entries, self._dumps = choice, device, eval_sets, dumps
        self._run = RunDirectory(files.user_path(choice.model_dir))
        is_one = is_published(choice.model_dir) or bundles.exists(self._run.path)
        if is_one or self._run.path.is_file():
            raise UserError(f"{choice.model_dir} is no directory. Set --model_dir to the run's.")
        self._files = ScoreFiles(choice.output_directory(self._run.path))
        self._files.check_writable()
        self._params: Params | None = None
        self._job: Job | None = None
        self._sets: dict[str, sets.EvalSet] = {}
        self._complained_of: files.Path | None = None

    def follow(self, min_interval_secs: float, timeout_secs: float) -> Iterator[Evaluation]:
        """Ends after the run's last checkpoint. `timeout_secs` of 0 waits for ever."""
        _log.info("Watching %s.", self._run.path)
        seen, idle_since = None, time.monotonic()
        while True:
            began = time.monotonic()
            # Asked once, so that all that follows is about one checkpoint.
            prefix = self._run.checkpoints.newest()
            # It can become the last after it was scored, by an early stop.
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
                time.sleep(max(began + min_interval_secs - idle_since, 0))
            elif timeout_secs and time.monotonic() - idle_since > timeout_secs:
                raise UserError(
                    f"{self._run.path} has had no new checkpoint for {timeout_secs:g} s, and its "
                    "run is not over. Check the trainer, or raise --timeout_secs."
                )
            else:
                time.sleep(_POLL_SECONDS)

    def close(self) -> None:
        if self._job:
            self._job.close()

    def _is_last(self, prefix: files.Path) -> bool:
        ends = [self._choice.params_at(prefix).train_steps, self._run.last_step()]
        return any(end and (step_in_name(prefix) or 0) >= end for end in ends)

    def _open(self, prefix: files.Path, is_last: bool) -> TrainedModel | None:
        """Returns None for a checkpoint that is gone, or that may still be being copied."""
        try:
            return self._choice.open(prefix, self._device)
        except DamagedCheckpoint as error:
            deleted = not bundles.exists(prefix)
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
            job.plot("eval_train", step, job.measure(trained, self._sets["train"].capped(cap)))
        for dataset in unscored:
            evaluation = job.evaluate(trained, dataset, f"eval_decode_{dataset.name}")
            job.plot(
                f"eval_{dataset.name}", step, {n: evaluation.scores[n] for n in names.LIKELIHOOD}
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

    def _job_for(self, trained: TrainedModel) -> Job:
        """A trainer that is started again may have other params."""
        if not self._job or trained.params != self._params:
            self.close()
            self._params = params = trained.params
            opened = sets.open_all(self._entries, params)
            for name in ("train", "test"):
                if name not in sets.parse(self._entries) and getattr(params, f"{name}_pattern"):
                    try:
                        opened = sets.open_all([name], params) + opened
                    except UserError as error:
                        _log.warning("Leaving the %s set out: %s", name, error)
            self._sets = {dataset.name: dataset for dataset in opened}
            self._job = Job(trained, self._device, self._files, self._dumps)
        return self._job

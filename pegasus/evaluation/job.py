"""Evaluates checkpoints on named sets, and files every result."""

import logging
from collections.abc import Mapping, Sequence

from pegasus import files
from pegasus.backend.device import Device
from pegasus.checkpoints.boards import Boards
from pegasus.checkpoints.trained import TrainedModel
from pegasus.evaluation import console, curves, report
from pegasus.evaluation.evaluator import Evaluation, Evaluator
from pegasus.evaluation.score_files import ScoreFiles
from pegasus.evaluation.sets import EvalSet
from pegasus.evaluation.tensorboard import tagged

_log = logging.getLogger(__name__)


class Job:
    """Serves every checkpoint that has the params of the first. Files are optional."""

    def __init__(
        self, first: TrainedModel, device: Device, score_files: ScoreFiles | None, dumps: bool
    ) -> None:
        self._evaluator = Evaluator(first, device)
        self._files, self._dumps = score_files, dumps
        self._boards = Boards(score_files.directory) if score_files else None

    def evaluate(self, trained: TrainedModel, dataset: EvalSet, tag: str) -> Evaluation:
        _log.info(
            f"Evaluating %s on {len(dataset.source):,} examples of %s.", trained, dataset.pattern
        )
        if self._files and self._boards:
            with self._files.dumps(trained.step, tag, self._dumps) as dump:
                evaluation = self._evaluator.evaluate(trained, dataset, dump)
                samples = evaluation.gallery.samples() if self._dumps else ()
                self._boards.write(tag, trained.step, tagged(evaluation.scores, samples))
            self._files.write_scores(evaluation, tag)
        else:
            evaluation = self._evaluator.evaluate(trained, dataset)
        if self._dumps:
            _log.info(console.samples(evaluation))
        _log.info(evaluation.tally.describe(trained.params))
        return evaluation

    def measure(self, trained: TrainedModel, dataset: EvalSet) -> Mapping[str, float]:
        """Takes only the figures that need no decoding."""
        return self._evaluator.likelihood.measure(trained.weights, dataset.source)

    def plot(self, name: str, step: int, figures: Mapping[str, float]) -> None:
        if self._files and self._boards:
            with self._files.writing():
                self._boards.write(name, step, tagged(figures))

    def write_report(
        self,
        trained: TrainedModel,
        evaluations: Sequence[Evaluation],
        tag: str,
        output: files.Output | None = None,
    ) -> None:
        """Without an `output`, only if dumps are wanted, since it holds the texts too."""
        if not output and self._files and self._dumps:
            path = self._files.path("report", trained.step, tag, "html")
            output = files.Output(str(path), "--report")
        if not output:
            return
        charts = curves.of_run(trained.run, self._files, evaluations) if self._files else []
        output.write(report.render(str(trained), evaluations, charts))
        _log.info("The report is %s.", output.path)

    def close(self) -> None:
        if self._boards:
            self._boards.close()

"""Figures for each interval of steps: in metrics.jsonl, for TensorBoard and in the log."""

import logging
from collections.abc import Callable, Mapping

from pegasus.backend.loop import Outcome
from pegasus.checkpoints.boards import Boards
from pegasus.checkpoints.run_directory import RunDirectory
from pegasus.progress import Progress
from pegasus.training.feed import Call
from pegasus.training.speed import Speedometer
from pegasus.training.sums import Sums

_log = logging.getLogger(__name__)

_SHOWN: dict[str, Callable[[float], str]] = {
    "loss": "loss {:.4f}".format,
    "gradient_norm": "gradient norm {:.3g}".format,
    "learning_rate": "learning rate {:.3g}".format,
    "examples_per_sec": "{:.1f} examples/s".format,
    "tokens_per_sec": "{:.0f} tokens/s".format,
    "padding_share": "padding {:.0%}".format,
    "input_wait_share": "input wait {:.1%}".format,
    "flops_per_sec": lambda n: f"{n / 1e12:.4g} TFLOP/s" if n >= 1e12 else f"{n / 1e9:.3g} GFLOP/s",
    "utilization": "{:.1%} of peak".format,
}


class MetricsLog:
    def __init__(
        self, run: RunDirectory | None, sums: Sums, new_speedometer: Callable[[], Speedometer]
    ) -> None:
        """Goes on with the interval that `sums` has begun. Without a run, writes no file."""
        self._run, self._new_speedometer = run, new_speedometer
        self._boards = Boards(run.path) if run else None
        self.sums, self.speed = sums, new_speedometer()

    def add(self, call: Call, outcome: Outcome) -> None:
        self.sums.add(call, outcome)
        self.speed.add(call, outcome.steps)

    def write(self, step: int, progress: Progress) -> None:
        """Ends the interval."""
        figures = self.sums.figures() | self.speed.figures()
        self.sums, self.speed = Sums(), self._new_speedometer()
        if self._run and self._boards:
            with self._run.writing():
                self._run.metrics.append(step, figures)
                self._boards.write("", step, figures)
        brief = {name: figures[name] for name in figures.keys() & {"loss", "examples_per_sec"}}
        progress.report(described(brief), described(figures))
        if skipped := figures["skipped_steps"]:
            _log.warning(
                "Skipped %d of the last steps, whose loss or gradient was not finite.", skipped
            )

    def close(self) -> None:
        if self._boards:
            self._boards.close()


def described(figures: Mapping[str, float]) -> list[str]:
    return [show(figures[name]) for name, show in _SHOWN.items() if name in figures]

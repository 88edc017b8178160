"""Figures for each interval of steps, written to metrics.jsonl and for TensorBoard."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator

import numpy as np

from pegasus.checkpoints.boards import Boards
from pegasus.checkpoints.run_directory import RunDirectory
from pegasus.training.device_loop import Outcome
from pegasus.training.feed import Feed


@dataclasses.dataclass
class _Interval:
    began: float = dataclasses.field(default_factory=time.perf_counter)
    steps: int = 0
    input_tokens: int = 0
    target_tokens: int = 0
    skipped_steps: int = 0
    scored_tokens: int = 0  # Of the targets, in the steps that were not skipped.
    summed_loss: float = 0.0
    summed_learning_rate: float = 0.0


class MetricsLog:
    def __init__(self, run: RunDirectory | None, global_batch_size: int) -> None:
        """Without a run, only works the figures out."""
        self._run = run
        self._global_batch_size = global_batch_size
        self._boards = Boards(run.path) if run else None
        self._interval = _Interval()

    def add(self, feed: Feed, outcome: Outcome) -> None:
        interval = self._interval
        inputs, targets = feed.real_tokens[: outcome.steps].sum(axis=0).tolist()
        interval.steps += outcome.steps
        interval.input_tokens += inputs
        interval.target_tokens += targets
        taken = np.isfinite(outcome.gradient_norms)
        interval.skipped_steps += int(np.count_nonzero(~taken))
        interval.summed_loss += outcome.summed_losses[taken].sum(dtype=float)
        interval.scored_tokens += int(feed.real_tokens[: outcome.steps, 1][taken].sum())
        interval.summed_learning_rate += sum(feed.learning_rates[: outcome.steps].tolist())

    @property
    def has_steps(self) -> bool:
        return self._interval.steps > 0

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Keeps other work out of the speeds."""
        began = time.perf_counter()
        yield
        self._interval.began += time.perf_counter() - began

    def write(self, step: int) -> dict[str, float]:
        """Ends the interval and returns its figures."""
        interval, self._interval = self._interval, _Interval()
        seconds = self._interval.began - interval.began
        figures = {
            **(
                {"loss": interval.summed_loss / interval.scored_tokens}
                if interval.scored_tokens
                else {}
            ),
            "learning_rate": float(f"{interval.summed_learning_rate / interval.steps:.7g}"),
            "examples_per_sec": interval.steps * self._global_batch_size / seconds,
            "tokens_per_sec": (interval.input_tokens + interval.target_tokens) / seconds,
            "skipped_steps": interval.skipped_steps,
        }
        if self._run and self._boards:
            with self._run.writing():
                self._run.metrics.append(step, figures)
                self._boards.write("", step, figures)
        return figures

    def close(self) -> None:
        if self._boards:
            self._boards.close()

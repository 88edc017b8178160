"""Figures for each interval of steps, written to metrics.jsonl and for TensorBoard."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator

from pegasus.backend import tf
from pegasus.checkpoints.run_directory import RunDirectory
from pegasus.training.device_loop import Outcome
from pegasus.training.feed import Feed


@dataclasses.dataclass
class _Interval:
    began: float = dataclasses.field(default_factory=time.perf_counter)
    steps: int = 0
    input_tokens: int = 0
    target_tokens: int = 0
    summed_loss: float = 0.0
    summed_learning_rate: float = 0.0


class MetricsLog:
    def __init__(self, run: RunDirectory, global_batch_size: int) -> None:
        self._run = run
        self._global_batch_size = global_batch_size
        self._tensorboard = tf.summary.create_file_writer(str(run.path))
        self._write_scalar = tf.summary.scalar  # Loads TensorBoard now, outside any interval.
        self._interval = _Interval()

    def add(self, feed: Feed, outcome: Outcome) -> None:
        interval = self._interval
        inputs, targets = feed.real_tokens[: outcome.steps].sum(axis=0).tolist()
        interval.steps += outcome.steps
        interval.input_tokens += inputs
        interval.target_tokens += targets
        interval.summed_loss += outcome.summed_loss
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
            "loss": interval.summed_loss / interval.target_tokens,
            "learning_rate": float(f"{interval.summed_learning_rate / interval.steps:.7g}"),
            "examples_per_sec": interval.steps * self._global_batch_size / seconds,
            "tokens_per_sec": (interval.input_tokens + interval.target_tokens) / seconds,
        }
        with self._run.writing():
            self._run.metrics.append(step, figures)
        with self._tensorboard.as_default(step):
            for name, value in figures.items():
                self._write_scalar(name, value)
        self._tensorboard.flush()
        return figures

    def close(self) -> None:
        self._tensorboard.close()

"""The callbacks that watch training: its metrics, its speed, and profiles of single steps."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Callable, Iterator, Mapping

from pegasus.backend.loop import StepResults
from pegasus.checkpoints.tensorboard import TensorBoardWriter
from pegasus.terminal import Progress
from pegasus.training.batches import LoopInput
from pegasus.training.callbacks import Callback, RunContext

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


class Logging(Callback):
    """Reports each interval of steps in metrics.jsonl, to TensorBoard and in the log."""

    def __init__(self, every_steps: int) -> None:
        self.every_steps = every_steps

    @contextlib.contextmanager
    def around_loop(self, context: RunContext) -> Iterator[None]:
        names = (field.name for field in dataclasses.fields(_Sums))
        self._start(context, _Sums(**{name: context.counters.get(name, 0) for name in names}))
        # An early stop logs its last interval after the checkpoint has been saved.
        if self._sums.steps and any(n["step"] == context.step for n in context.run.metrics.read()):
            self._start(context, _Sums())
        self._tensorboard = TensorBoardWriter(context.run.path)
        with Progress("step", context.plan.end, context.step) as self._progress:
            context.on_progress = self._progress.reach
            yield
            if context.should_stop and self._sums.steps:
                self._write(context)

    def on_step_end(self, context: RunContext) -> None:
        assert context.last_steps
        self._sums.add(*context.last_steps)
        self._speed.add(*context.last_steps)
        context.counters |= dataclasses.asdict(self._sums)
        self._progress.reach(context.step)
        if context.step % self.every_steps == 0 or context.step == context.plan.end:
            self._write(context)

    def _start(self, context: RunContext, sums: "_Sums") -> None:
        self._sums, self._speed = sums, _Speed(context)
        context.counters |= dataclasses.asdict(sums)

    def _write(self, context: RunContext) -> None:
        metrics = self._sums.metrics() | self._speed.metrics()
        self._start(context, _Sums())
        if context.is_chief:
            with context.run.writing():
                context.run.metrics.append(context.step, metrics)
                self._tensorboard.write("", context.step, metrics)
        brief = {name: metrics[name] for name in metrics.keys() & {"loss", "examples_per_sec"}}
        self._progress.report(_formatted(brief), _formatted(metrics))
        if skipped := metrics["skipped_steps"]:
            _log.warning(
                "Skipped %d of the last steps, whose loss or gradient was not finite.", skipped
            )
        context.notify("on_log", metrics)


class Timing(Callback):
    """Times the second of a plan's two segments, for --benchmark. The first one warms up."""

    def __init__(self, every_steps: int) -> None:
        self.every_steps = every_steps
        self.results: dict[str, float] = {}

    @contextlib.contextmanager
    def around_loop(self, context: RunContext) -> Iterator[None]:
        untimed, end = context.plan.segment_ends
        self._sums, self._speed = _Sums(), _Speed(context)
        yield
        if context.step == end:
            metrics = self._sums.metrics() | self._speed.metrics()
            seconds = context.plan.global_batch_size / metrics["examples_per_sec"]
            shown = "  ".join(_formatted(metrics))
            _log.info("Steps %d to %d took %.4g s each: %s", untimed + 1, end, seconds, shown)
            self.results = {"steps": end - untimed, "seconds_per_step": seconds, **metrics}

    def on_step_end(self, context: RunContext) -> None:
        assert context.last_steps
        self._sums.add(*context.last_steps)
        self._speed.add(*context.last_steps)
        if context.step <= context.plan.segment_ends[0]:
            self._sums, self._speed = _Sums(), _Speed(context)


class Profiling(Callback):
    """Traces one step in every `every_steps`, for TensorBoard's profiler."""

    def __init__(self, every_steps: int) -> None:
        self.every_steps, self._trace = every_steps, contextlib.ExitStack()

    def next_pause(self, step: int) -> float:
        """Training pauses before a traced step as well as after it."""
        return max(super().next_pause(step) - 1, step + 1)

    @contextlib.contextmanager
    def around_loop(self, context: RunContext) -> Iterator[None]:
        with self._trace:  # Ends the trace of a step that fails.
            yield

    def on_step_begin(self, context: RunContext) -> None:
        if self.every_steps and (context.step + 1) % self.every_steps == 0 and context.is_chief:
            self._trace.enter_context(self._traced(context, context.step + 1))

    def on_step_end(self, context: RunContext) -> None:
        self._trace.close()

    @contextlib.contextmanager
    def _traced(self, context: RunContext, step: int) -> Iterator[None]:
        with context.paused():
            stop = context.device.start_profile(context.run.path)
        try:
            with context.device.step_marked(step):
                yield
        finally:
            with context.paused(), context.run.writing():
                stop()
        _log.info("Traced step %d, in %s.", step, context.run.path / "plugins/profile")


@dataclasses.dataclass
class _Sums:
    """Sums over a log interval. Checkpoints hold them, so an interval can span a restart."""

    steps: float = 0
    skipped_steps: float = 0
    real_tokens: float = 0
    slots: float = 0
    learning_rate: float = 0
    # Of the steps that were not skipped.
    target_tokens: float = 0
    loss: float = 0
    gradient_norm: float = 0

    def add(self, call: LoopInput, outcome: StepResults) -> None:
        # One by one, so that the sums do not depend on how steps are grouped into calls.
        for at, (loss, norm) in enumerate(zip(*outcome, strict=True)):
            inputs, targets = call.batches.real_tokens[at].tolist()
            self.steps += 1
            self.real_tokens += inputs + targets
            self.slots += call.slots[at]
            self.learning_rate += float(call.batches.learning_rates[at])
            if math.isfinite(norm):
                self.target_tokens += targets
                self.loss += float(loss)
                self.gradient_norm += float(norm)
            else:
                self.skipped_steps += 1

    def metrics(self) -> dict[str, float]:
        metrics = {}
        if taken := self.steps - self.skipped_steps:
            metrics["loss"] = self.loss / self.target_tokens
            metrics["gradient_norm"] = self.gradient_norm / taken
        return metrics | {
            "learning_rate": float(f"{self.learning_rate / self.steps:.7g}"),
            "padding_share": 1 - self.real_tokens / self.slots,
            "skipped_steps": int(self.skipped_steps),
        }


class _Speed:
    """Measures from the moment that it is made."""

    def __init__(self, context: RunContext) -> None:
        self._context, self._began = context, context.clock()
        self._steps = self._tokens = 0
        self._flops = self._seconds_waited = 0.0

    def add(self, call: LoopInput, outcome: StepResults) -> None:
        self._steps += outcome.steps
        self._tokens += int(call.batches.real_tokens[: outcome.steps].sum())
        self._flops += sum(call.flops[: outcome.steps])
        self._seconds_waited += call.seconds_waited

    def metrics(self) -> dict[str, float]:
        context, seconds = self._context, self._context.clock() - self._began
        metrics = {
            "examples_per_sec": self._steps * context.plan.global_batch_size / seconds,
            "tokens_per_sec": self._tokens / seconds,
            "input_wait_share": self._seconds_waited / seconds,
            "flops_per_sec": self._flops / seconds,
        }
        peak = context.device.peak_flops_per_sec(context.params)
        return metrics | ({"utilization": self._flops / seconds / peak} if peak else {})


def _formatted(metrics: Mapping[str, float]) -> list[str]:
    return [show(metrics[name]) for name, show in _SHOWN.items() if name in metrics]

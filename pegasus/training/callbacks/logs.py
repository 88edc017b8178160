"""The callbacks that watch training: its metrics, its speed, and profiles of single steps."""

import contextlib
import logging
import math
from collections.abc import Callable, Iterator, Mapping

from pegasus.evaluation.outputs import TensorBoardWriter
from pegasus.terminal import Progress
from pegasus.training.callbacks import Callback, RunContext

_log = logging.getLogger(__name__)

_SUMS = (
    *("steps", "skipped_steps", "real_tokens", "slots", "learning_rate"),
    *("target_tokens", "loss", "gradient_norm"),  # Of the steps taken. The first is the divisor.
)
_SHOWN: dict[str, Callable[[float], str]] = {
    "loss": "loss {:.4f}".format,
    "pair_accuracy": "pairs right {:.1%}".format,
    "pair_margin": "margin {:.3f}".format,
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
        # An early stop logs its last interval after the checkpoint has been saved.
        is_logged = any(line["step"] == context.step for line in context.run.metrics.read())
        self._start(context, None if is_logged else context.counters)
        self._tensorboard = TensorBoardWriter(context.run.path)
        with Progress("step", context.plan.end, context.step) as self._progress:
            context.on_progress = self._progress.reach
            yield
            with context.device.hosts.together():
                if context.should_stop and self._interval.sums["steps"]:
                    self._write(context)

    def on_step_end(self, context: RunContext) -> None:
        self._interval.add_last_steps()
        context.counters |= self._interval.sums
        self._progress.reach(context.step)
        if context.step % self.every_steps == 0 or context.step == context.plan.end:
            self._write(context)
        elif context.step == context.plan.first_step + 1:
            assert context.last_steps
            _, outcome = context.last_steps
            loss = outcome.summed_losses[0] / outcome.divisors[0]
            _log.info("The loss of step %d is %.4f.", context.step, loss)

    def _start(self, context: RunContext, sums: Mapping[str, float] | None = None) -> None:
        self._interval = _Interval(context, sums)
        context.counters |= self._interval.sums

    def _write(self, context: RunContext) -> None:
        metrics = self._interval.metrics()
        self._start(context)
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
        self._interval = _Interval(context)
        yield
        if context.step == end:
            metrics = self._interval.metrics()
            seconds = context.plan.global_batch_size / metrics["examples_per_sec"]
            shown = "  ".join(_formatted(metrics))
            _log.info("Steps %d to %d took %.4g s each: %s", untimed + 1, end, seconds, shown)
            self.results = {"steps": end - untimed, "seconds_per_step": seconds, **metrics}

    def on_step_end(self, context: RunContext) -> None:
        self._interval.add_last_steps()
        if context.step <= context.plan.segment_ends[0]:
            self._interval = _Interval(context)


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


class _Interval:
    """The metrics of the steps since it was made, and of earlier steps that `sums` has."""

    def __init__(self, context: RunContext, sums: Mapping[str, float] | None = None) -> None:
        self._context, self._began = context, context.clock()
        # Checkpoints hold these, so that an interval can span a restart.
        assert context.state
        self._figures = context.state.objective.figures
        self.sums = {name: (sums or {}).get(name, 0) for name in (*_SUMS, *self._figures)}
        # The speed is that of this start alone.
        self._steps = self._tokens = 0
        self._flops = self._seconds_waited = 0.0

    def add_last_steps(self) -> None:
        assert self._context.last_steps
        (call, outcome), sums = self._context.last_steps, self.sums
        # One by one, so that the sums do not depend on how steps are grouped into calls.
        for at, (norm, loss, divisor, figures) in enumerate(zip(*outcome, strict=True)):
            inputs, targets = call.batches.real_tokens[at].tolist()
            sums["steps"] += 1
            sums["real_tokens"] += inputs + targets
            sums["slots"] += call.slots[at]
            sums["learning_rate"] += float(call.batches.learning_rates[at])
            if math.isfinite(norm):
                sums["target_tokens"] += float(divisor)
                for name, value in zip(("loss", *self._figures), (loss, *figures), strict=True):
                    sums[name] += float(value)
                sums["gradient_norm"] += float(norm)
            else:
                sums["skipped_steps"] += 1
            self._steps += 1
            self._tokens += inputs + targets
            self._flops += call.flops[at]
        self._seconds_waited += call.seconds_waited

    def metrics(self) -> dict[str, float]:
        context, sums, metrics = self._context, self.sums, {}
        seconds = context.clock() - self._began
        if taken := sums["steps"] - sums["skipped_steps"]:
            metrics = {n: sums[n] / sums["target_tokens"] for n in ("loss", *self._figures)}
            metrics["gradient_norm"] = sums["gradient_norm"] / taken
        metrics |= {
            "learning_rate": float(f"{sums['learning_rate'] / sums['steps']:.7g}"),
            "padding_share": 1 - sums["real_tokens"] / sums["slots"],
            "skipped_steps": int(sums["skipped_steps"]),
            "examples_per_sec": self._steps * context.plan.global_batch_size / seconds,
            "tokens_per_sec": self._tokens / seconds,
            "input_wait_share": self._seconds_waited / seconds,
        }
        params = context.params
        if params.freeze or params.lora_rank or params.teacher:
            return metrics  # The count of operations is that of training every weight.
        metrics["flops_per_sec"] = self._flops / seconds
        peak = context.device.peak_flops_per_sec(params)
        return metrics | ({"utilization": self._flops / seconds / peak} if peak else {})


def _formatted(metrics: Mapping[str, float]) -> list[str]:
    return [show(metrics[name]) for name, show in _SHOWN.items() if name in metrics]

"""The protocol of callbacks, which do everything around the steps of training.

docs/extending.md lists the part of it that is public.
"""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from pegasus.errors import UserError
from pegasus.params import extensions
from pegasus.params.schema import Params

if TYPE_CHECKING:  # A user's module imports this one, and must not have to wait for these.
    from pegasus.backend.device import Device
    from pegasus.backend.loop import StepResults
    from pegasus.checkpoints.resume import ResumeState
    from pegasus.checkpoints.run_directory import RunDirectory
    from pegasus.text.vocabulary import Vocabulary
    from pegasus.training.batches import LoopInput
    from pegasus.training.options import RunOptions
    from pegasus.training.plan import RunPlan
    from pegasus.training.state import TrainState


class Callback:
    """Override the methods that you need. Each takes the `RunContext` first."""

    every_steps = 0  # Above 0, `on_step_end` is sure to be called at each multiple of it.

    def on_train_begin(self, context: "RunContext") -> None:
        """Called once for each `train`, even if no step is left to take."""

    def on_step_begin(self, context: "RunContext") -> None:
        """Called before each group of steps that the devices take without a pause."""

    def on_step_end(self, context: "RunContext") -> None:
        """Called after each group of steps."""

    def on_log(self, context: "RunContext", metrics: Mapping[str, float]) -> None:
        """Called with each line of metrics.jsonl."""

    def on_evaluate(self, context: "RunContext", results: Mapping[str, Mapping[str, Any]]) -> None:
        """Called after each evaluation, with the results of each set by its name."""

    def on_train_end(self, context: "RunContext") -> None:
        """Called last, when the checkpoints, results and exports have been written."""

    def on_exception(self, context: "RunContext", error: BaseException) -> None:
        """Called in place of `on_train_end` if training fails or is interrupted."""

    def around_loop(self, context: "RunContext") -> contextlib.AbstractContextManager[None]:
        """Surrounds the steps, if there are any. The model is built by then."""
        return contextlib.nullcontext()

    def next_pause(self, step: int) -> float:
        """Returns the first step after `step` at which `on_step_end` must be called."""
        return step - step % self.every_steps + self.every_steps if self.every_steps else math.inf

    def wants_to_stop(self) -> bool:
        return False


class CallbackError(UserError):
    """A registered callback has failed."""


@dataclasses.dataclass
class RunContext:
    """What callbacks know about one call of `train`."""

    options: "RunOptions"
    plan: "RunPlan"
    run: "RunDirectory"
    device: "Device"
    resume: "ResumeState | None"
    get_vocabulary: Callable[[], "Vocabulary"]  # A new run trains one at the first call.

    built_in: Sequence[Callback] = ()
    registered: Mapping[str, Callback] = dataclasses.field(default_factory=dict)
    state: "TrainState | None" = None  # None until the model is built.
    last_steps: "tuple[LoopInput, StepResults] | None" = None
    saved_step: int | None = None
    is_stepping: bool = False  # The devices are changing the weights.
    # Each checkpoint holds these, and a resume restores them.
    counters: dict[str, float] = dataclasses.field(default_factory=dict)
    # Told the step that the devices have reached, while they work.
    on_progress: Callable[[int], None] = lambda step: None
    _stop_requested: bool = False
    _paused_seconds: float = 0.0

    @property
    def params(self) -> Params:
        return self.plan.params

    @property
    def model_dir(self) -> str:
        return str(self.run.path)

    @property
    def step(self) -> int:
        return self.state.step if self.state else self.plan.first_step

    @property
    def last_step(self) -> int:
        return self.plan.last_step

    @property
    def is_chief(self) -> bool:
        return self.device.hosts.is_chief

    def request_stop(self) -> None:
        """Ends the run early, once the steps that are under way have been taken and saved."""
        self._stop_requested = True

    @property
    def should_stop(self) -> bool:
        return self._stop_requested or any(each.wants_to_stop() for each in self.built_in)

    def agree_to_stop(self) -> bool:
        """Tells whether any host should stop, which then holds for this one too."""
        self._stop_requested = self.device.hosts.any(self.should_stop)
        return self._stop_requested

    @contextlib.contextmanager
    def around_loop(self, kinds: tuple[type[Callback], ...] = (Callback,)) -> Iterator[None]:
        with contextlib.ExitStack() as entered:
            for callback in (each for each in self.built_in if isinstance(each, kinds)):
                with self.device.hosts.together():
                    entered.enter_context(callback.around_loop(self))
            yield

    def notify(self, hook: str, *arguments: object) -> None:
        self.notify_built_in(hook, *arguments)
        self.notify_registered(hook, *arguments)

    def notify_on_all_hosts(self, hook: str) -> None:
        """Every host must call it. If a callback fails on one, it fails on all."""
        with self.device.hosts.together():
            self.notify(hook)

    def notify_built_in(self, hook: str, *arguments: object) -> None:
        for callback in self.built_in:
            getattr(callback, hook)(self, *arguments)

    def notify_registered(self, hook: str, *arguments: object) -> None:
        """Only the chief calls them, so that several hosts do not report everything twice."""
        for name, callback in self.registered.items() if self.is_chief else ():
            try:
                with self.paused(), extensions.blamed(f'The callback "{name}"'):
                    getattr(callback, hook)(self, *arguments)
            except UserError as error:
                raise CallbackError(str(error)) from error

    def clock(self) -> float:
        """Returns seconds on a clock that stands still while training is `paused`."""
        return time.perf_counter() - self._paused_seconds

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Keeps work such as an evaluation out of the measured speed of training."""
        stopped_at = self.clock()
        yield
        self._paused_seconds += self.clock() - stopped_at

"""The devices of a run, and how each kind is best used. docs/benchmarks.md has the measurements."""

import abc
import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar, Protocol

import numpy as np

from pegasus import files
from pegasus.backend import peaks, tpu_chips
from pegasus.backend.hosts import Hosts
from pegasus.backend.loop import Variables
from pegasus.backend.ops import Tensor
from pegasus.backend.options import DeviceOptions
from pegasus.data import packing
from pegasus.data.examples import Example
from pegasus.errors import UserError
from pegasus.params.schema import Params

# A CPU is fastest on two micro-batches at a time: each fills the other's serial stretches.
CPU_TASKS_AT_ONCE = 2


class AttentionKernel(Protocol):
    """Fused attention within segments. It takes no bias and drops nothing."""

    @property
    def name(self) -> str: ...

    @property
    def attends_across(self) -> bool:
        """Whether the queries and the keys may come from different rows of slots."""

    def obstacle(self, head_size: int) -> str:
        """Says why it cannot serve, or returns "" if it can."""

    def __call__(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        segments: tuple[Tensor, Tensor],
        causal: bool,
    ) -> Tensor:
        """Takes and returns [rows, heads, width, d]. The segments are the queries' and keys'."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Device(abc.ABC):
    """Made by `selection.open_device`. Each engine has a subclass."""

    engine: ClassVar[str]

    kind: str  # CPU, GPU or TPU.
    xla: bool
    options: DeviceOptions
    hosts: Hosts = dataclasses.field(default_factory=Hosts)
    attention_kernel: AttentionKernel | None = None

    @property
    @abc.abstractmethod
    def descriptions(self) -> list[str]:
        """Of the devices that this process drives, one for each of its replicas."""

    @property
    @abc.abstractmethod
    def library(self) -> str:
        """The engine's name and version."""

    @property
    def kernels(self) -> str:
        return "XLA"

    @property
    def replicas(self) -> int:
        """On all hosts together."""
        return len(self.descriptions) * len(self.hosts)

    @property
    def own_replicas(self) -> range:
        count = len(self.descriptions)
        return range(self.hosts.index * count, (self.hosts.index + 1) * count)

    @property
    def tasks_at_once(self) -> int:
        return CPU_TASKS_AT_ONCE if self.kind == "CPU" else 1

    def peak_flops_per_sec(self, params: Params) -> float | None:
        """Of all the replicas together, if their kind is known."""
        is_own_tpu = self.kind == "TPU" and not self.options.is_remote
        name = f"TPU {tpu_chips.generation()}" if is_own_tpu else self.descriptions[0]
        peak = peaks.flops_per_sec(name, params.compute_type)
        return peak and peak * self.replicas

    def slots(self, params: Params) -> int:
        """Returns how many input tokens a device works on at a time."""
        if self.kind == "CPU" and not params.micro_batch_size:
            return packing.CPU_SLOTS
        return params.examples_at_once * params.max_input_len

    def layout(
        self, params: Params, sample: Iterator[Example], replicas: int = 1
    ) -> packing.Layout:
        """Reads from `sample` only if one shape must be chosen for the whole run."""
        if not self.xla:
            return packing.FittedLayout(self.slots(params))
        steps = packing.sample_steps(sample, self.options.global_batch_size(params))
        lengths = params.max_input_len, params.max_target_len
        most_rows = max(self.slots(params) // params.max_input_len, 1)
        return packing.FixedLayout.for_steps(steps, lengths, most_rows, replicas)

    @contextlib.contextmanager
    def failures_explained(self, memory_fix: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if isinstance(error, MemoryError) or self._is_out_of_memory(error):
                raise UserError(f"Out of memory. {memory_fix}") from error
            raise

    @abc.abstractmethod
    def put(self, value: Tensor) -> Tensor:
        """Moves an array or a tensor to the device in use, unless it is there."""

    @abc.abstractmethod
    def using(self, number: int) -> contextlib.AbstractContextManager[None]:
        """Has this thread's tensors and calls go to one of `descriptions`, not to the first."""

    @abc.abstractmethod
    def compile(self, function: Callable[..., Any], *specs: Any) -> Callable[..., Any]:
        """Takes a function of `ops` and a nest of `Spec` for each argument. It takes arrays too."""

    @abc.abstractmethod
    def variables(self, first_values: Iterable[tuple[str, np.ndarray]]) -> Variables:
        """Takes one value at a time, so that the host never holds them all."""

    @abc.abstractmethod
    def write_checkpoint(self, prefix: files.Path, tensors: Mapping[str, Tensor]) -> None:
        """Takes arrays, and what `Variables.on_host` returns."""

    @abc.abstractmethod
    def start_profile(self, directory: files.Path) -> Callable[[], None]:
        """Returns the function that ends the trace, and writes it where TensorBoard looks."""

    @abc.abstractmethod
    def step_marked(self, step: int) -> contextlib.AbstractContextManager[None]:
        """Tells the profiler where a step begins and ends."""

    def running(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds a stretch of calls to compiled functions."""
        return contextlib.nullcontext()

    @abc.abstractmethod
    def _is_out_of_memory(self, error: Exception) -> bool: ...

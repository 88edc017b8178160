"""The devices and hosts of a run, and how each kind of device is best used.

docs/benchmarks.md has the measurements behind these choices.
"""

import abc
import contextlib
import dataclasses
import functools
import json
import os
import re
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar, Protocol, Self, TypeVar

import numpy as np

from pegasus import files
from pegasus.backend import tpu_chips
from pegasus.backend.loop import Variables
from pegasus.backend.ops import Tensor
from pegasus.backend.options import DeviceOptions
from pegasus.data import packing
from pegasus.data.packing import Example
from pegasus.errors import Failure, LostContact, UserError
from pegasus.params.schema import Params

_EXAMPLE = '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}'


@dataclasses.dataclass(frozen=True)
class Hosts:
    """The processes that train together, as TF_CONFIG lists them.

    The methods that compare hosts block, so every host must call them in the same order.
    """

    addresses: tuple[str, ...] = ("",)
    index: int = 0
    # Sums an array over the hosts. The engine provides it once they have met.
    total: Callable[[np.ndarray], np.ndarray] = np.asarray

    @classmethod
    def from_environment(cls) -> Self:
        text = os.environ.get("TF_CONFIG", "").strip()
        try:
            config = json.loads(text or "{}")
            if not config.get("cluster"):
                return cls()
            jobs = {job: config["cluster"].get(job, []) for job in ("chief", "worker")}
            addresses = (*jobs["chief"], *jobs["worker"])
            own = jobs[config["task"]["type"]][int(config["task"]["index"])]
            are_distinct = len(set(addresses)) == len(addresses)
            valid = config["cluster"].keys() <= jobs.keys() and are_distinct
            if valid and all(re.fullmatch(r".+:\d{1,5}", address) for address in addresses):
                return cls(addresses, addresses.index(own))
        except (ValueError, LookupError, TypeError, AttributeError):
            pass
        raise UserError(
            "Cannot use TF_CONFIG. It must list distinct chief and worker addresses only, and this "
            f"task among them, as in {_EXAMPLE}."
        )

    def __len__(self) -> int:
        return len(self.addresses)

    @property
    def is_chief(self) -> bool:
        """The chief is the only host that writes files."""
        return self.index == 0

    def any(self, wish: bool) -> bool:
        return bool(self._gather([wish]).any())

    def largest(self, value: int) -> int:
        return int(self._gather([value]).max())

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Surrounds work that each host does alone. If it fails on one, it fails alike on all."""
        try:
            yield
        except LostContact:
            raise
        except Exception as error:
            with contextlib.suppress(LostContact):
                self._gather([2 if isinstance(error, UserError) else 1])
                self.part()
            raise
        if (outcomes := self._gather([0])).any():
            self.part()
            raise (UserError if outcomes.max() == 2 else Failure)(
                f"The host {self.addresses[outcomes.argmax()]} has stopped. Its log says why."
            )

    def require_same(self, facts: Mapping[str, object], fix: str) -> None:
        marks = self._gather([zlib.crc32(repr(fact).encode()) for fact in facts.values()])
        for name, of_hosts in zip(facts, marks.T, strict=True):
            if (odd := np.flatnonzero(of_hosts != of_hosts[0])).size:
                chief, other = self.addresses[0], self.addresses[odd[0]]
                self.part()
                raise UserError(f"The hosts {chief} and {other} differ in {name}. {fix}")

    def part(self) -> None:
        """Waits for the other hosts, so that none is left waiting for an answer from this one."""
        with contextlib.suppress(LostContact):
            self.any(False)

    def _gather(self, values: list[int]) -> np.ndarray:
        """Returns [hosts, values]."""
        table = np.zeros((len(self), len(values)), np.int64)
        table[self.index] = values
        return self.total(table)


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
    """The devices of one run. `engines.open_device` makes the subclass of the chosen engine."""

    engine: ClassVar[str]

    kind: str  # CPU, GPU or TPU.
    xla: bool
    options: DeviceOptions
    hosts: Hosts = dataclasses.field(default_factory=Hosts)
    attention_kernel: AttentionKernel | None = None

    @property
    @abc.abstractmethod
    def descriptions(self) -> list[str]:
        """Names the devices that this process drives. Each one is a replica."""

    @property
    @abc.abstractmethod
    def library(self) -> str:
        """The engine's name and version."""

    @property
    def kernels(self) -> str:
        return "XLA"

    @property
    def replicas(self) -> int:
        """The number of replicas on all hosts together."""
        return len(self.descriptions) * len(self.hosts)

    @property
    def own_replicas(self) -> range:
        count = len(self.descriptions)
        return range(self.hosts.index * count, (self.hosts.index + 1) * count)

    @property
    def tasks_at_once(self) -> int:
        return CPU_TASKS_AT_ONCE if self.kind == "CPU" else 1

    def peak_flops_per_sec(self, params: Params) -> float | None:
        """Returns the peak of all the replicas together, or None for an unknown device."""
        is_own_tpu = self.kind == "TPU" and not self.options.is_remote
        name = f"TPU {tpu_chips.generation()}" if is_own_tpu else self.descriptions[0]
        peak = peak_flops(name, params.compute_type)
        return peak and peak * self.replicas

    def slots(self, params: Params) -> int:
        """Returns how many input tokens a device works on at a time."""
        if self.kind == "CPU" and not params.micro_batch_size:
            return packing.CPU_SLOTS
        return params.examples_at_once * params.input_width

    def layout(
        self, params: Params, sample: Iterator[Example], replicas: int = 1
    ) -> packing.Layout:
        """Reads from `sample` only if one shape must be chosen for the whole run."""
        if not self.xla:
            return packing.FittedLayout(self.slots(params))
        steps = packing.sample_steps(sample, self.options.global_batch_size(params))
        lengths = params.input_width, params.max_target_len
        most_rows = max(self.slots(params) // params.input_width, 1)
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
        """Sends this thread's tensors and calls to the device of that number."""

    @abc.abstractmethod
    def compile(self, function: Callable[..., Any], *specs: Any) -> Callable[..., Any]:
        """Compiles a function of `ops`, given a nest of `Spec` for each of its arguments."""

    @abc.abstractmethod
    def variables(self, first_values: Iterable[tuple[str, np.ndarray]]) -> Variables:
        """Puts the state on the devices, one value at a time to spare the host's memory."""

    @abc.abstractmethod
    def write_checkpoint(self, prefix: files.Path, tensors: Mapping[str, Tensor]) -> None:
        """Writes NumPy arrays, or the tensors that `Variables.on_host` returns."""

    @abc.abstractmethod
    def start_profile(self, directory: files.Path) -> Callable[[], None]:
        """Returns the function that ends the trace, and writes it where TensorBoard looks."""

    @abc.abstractmethod
    def step_marked(self, step: int) -> contextlib.AbstractContextManager[None]:
        """Tells the profiler where a step begins and ends."""

    @abc.abstractmethod
    def _is_out_of_memory(self, error: Exception) -> bool: ...


Task = TypeVar("Task")
Result = TypeVar("Result")


class DevicePool:
    """Deals independent tasks out to a process's devices, each with its copy of the weights."""

    def __init__(self, device: Device, weights: Mapping[str, Tensor]) -> None:
        self._device, count = device, len(device.descriptions)
        # Two threads on one device other than CPU:0 can be handed each other's small arguments.
        self._numbers = [0] * device.tasks_at_once if count == 1 else list(range(count))
        self._weights_on = functools.cache(lambda _: {k: device.put(w) for k, w in weights.items()})

    def map(
        self, work: Callable[[dict[str, Tensor], Task], Result], tasks: Iterable[Task]
    ) -> Iterator[Result]:
        """Yields results in order. A task goes to whichever place is free first."""
        # A thread keeps to one place, so that a device never holds more tasks than it should.
        free, own = list(self._numbers), threading.local()

        def take_place() -> None:
            own.number = free.pop(0)

        def run(task: Task) -> Result:
            with self._device.using(own.number):
                return work(self._weights_on(own.number), task)

        threads = ThreadPoolExecutor(len(free), "pegasus-device", take_place)
        try:
            yield from threads.map(run, tasks)
        finally:
            threads.shutdown(cancel_futures=True)


# The makers' figures for dense matrix products, against which utilisation is measured:
# TFLOP/s in 16 bits, and in float32 as TensorFlow runs it: as TensorFloat-32 where a GPU has
# that, and in bfloat16 passes on a TPU. The first pattern that a device's name matches counts.
_PEAKS = {
    "TPU v3": (61.5, 61.5),  # A device is one of the chip's two cores.
    "TPU v4": (275, 275),
    "TPU v5e": (197, 197),
    "TPU v5p": (459, 459),
    "TPU v6e": (918, 918),
    "H100 PCIe": (756, 378),
    "H[12]00(?! NVL)": (989, 495),
    "A100": (312, 156),
    "L4": (121, 60),
    "T4": (65, 8.1),
    "V100-SXM2": (125, 15.7),
}


def peak_flops(name: str, compute_type: str) -> float | None:
    for pattern, (narrow, wide) in _PEAKS.items():
        if re.search(rf"\b{pattern}\b", name):
            return 1e12 * (wide if compute_type == "float32" else narrow)
    return None


# After a checkpoint's prefix come TensorFlow's index file, or the directory that Orbax writes.
INDEX, ORBAX = ".index", ".orbax"
COMMITTED = "commit_success.txt"  # Orbax writes this file last.


def remove_checkpoint_file(part: files.Path) -> None:
    """Deletes a file or Orbax's directory, in an order that a kill can safely interrupt."""
    if files.is_own_directory(part):
        (part / COMMITTED).unlink(missing_ok=True)
    files.remove(part)

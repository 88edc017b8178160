"""The devices of a run, and how each kind of device is best used.

docs/benchmarks.md has the measurements behind these choices.
"""

import abc
import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from pegasus import files
from pegasus.backend import tpu_chips
from pegasus.backend.attention import AttentionKernel
from pegasus.backend.hosts import Hosts
from pegasus.backend.loop import Variables
from pegasus.backend.ops import Tensor
from pegasus.backend.options import DeviceOptions
from pegasus.backend.peaks import peak_flops
from pegasus.data import packing
from pegasus.data.packing import Example
from pegasus.environment import usable_cores
from pegasus.errors import UserError
from pegasus.params import resolver
from pegasus.params.schema import Params

# A CPU is fastest on two micro-batches at a time: each fills the other's serial stretches.
CPU_TASKS_AT_ONCE = 2
_CORES_A_BATCH, _MOST_BATCHES = 4, 4  # Each batch takes memory.
# A further shape saves about 5% of the time, and takes minutes to compile for a large model.
MOST_SHAPES, _LONG_RUN_STEPS = 3, 10_000
AMPERE = 8  # The compute capability of the first GPUs with bfloat16.
HOPPER = 9


@dataclasses.dataclass(frozen=True, kw_only=True)
class Device(abc.ABC):
    """The devices of one run. `engines.open_device` makes the subclass of the chosen engine."""

    engine: ClassVar[str]
    is_simulated: ClassVar[bool] = False  # Programs are compiled for it, but cannot run.

    kind: str  # CPU, GPU or TPU.
    xla: bool
    options: DeviceOptions
    hosts: Hosts = dataclasses.field(default_factory=Hosts)
    attention_kernels: Sequence[AttentionKernel] = ()  # The fastest first.

    @property
    @abc.abstractmethod
    def descriptions(self) -> list[str]:
        """Names the devices that this process drives."""

    @property
    @abc.abstractmethod
    def library(self) -> str:
        """The engine's name and version."""

    @property
    @abc.abstractmethod
    def has_bfloat16(self) -> bool:
        """Whether the engine multiplies bfloat16 with instructions that are made for it."""

    @property
    def memory_bytes(self) -> int:
        """What a program may use on each device, or 0 if that is not known."""
        return 0

    @property
    def kernels(self) -> str:
        return "XLA"

    @property
    def replicas(self) -> int:
        """The number of replicas on all hosts together."""
        return len(self.own_replicas) * len(self.hosts)

    @property
    def own_replicas(self) -> range:
        count = len(self.descriptions) // self.options.model_shards
        return range(self.hosts.index * count, (self.hosts.index + 1) * count)

    @property
    def saves(self) -> bool:
        """Whether this host has a part in writing a checkpoint."""
        return self.hosts.is_chief or self.options.is_sharded

    @property
    def tasks_at_once(self) -> int:
        return CPU_TASKS_AT_ONCE if self.kind == "CPU" and not self.options.is_sharded else 1

    @property
    def batches_at_once(self) -> int:
        """How many a device decodes together. One batch's small ops cannot fill many cores."""
        if self.tasks_at_once == 1:
            return 1
        return min(max(usable_cores() // _CORES_A_BATCH, self.tasks_at_once), _MOST_BATCHES)

    @property
    def replicas_in_a_call(self) -> int:
        """How many replicas share the rows of one call of a compiled function."""
        return self.replicas if self.options.is_sharded else 1

    def resolved(self, params: Params) -> Params:
        """Returns a copy whose `precision` is the one that is used here."""
        return resolver.on_device(params, self.kind, self.has_bfloat16)

    def peak_flops_per_sec(self, params: Params) -> float | None:
        """Returns the peak of all the replicas together, or None for an unknown device."""
        is_own_tpu = self.kind == "TPU" and not self.options.is_remote
        name = f"TPU {tpu_chips.generation()}" if is_own_tpu else self.descriptions[0]
        peak = peak_flops(name, self.resolved(params).matmul_precision)
        return peak and peak * self.replicas * self.options.model_shards

    def slots(self, params: Params) -> int:
        """Returns how many input tokens a device works on at a time."""
        if self.kind == "CPU" and not params.micro_batch_size:
            depth = params.num_encoder_layers or params.num_decoder_layers  # That an input meets.
            return packing.cpu_slots(params.hidden_size, depth)
        return params.examples_at_once * params.input_width

    def layout(
        self,
        params: Params,
        sample: Iterator[Example],
        replicas: int = 1,
        hosts: int = 1,
        target_width: int = 0,
        train_steps: int = 0,
    ) -> packing.Layout:
        """Reads from `sample` only if shapes must be chosen for the whole run.

        Each of the `hosts` packs its part of a step for its own `replicas`. Examples that have
        several targets come with the `target_width` that the longest needs.
        """
        slots = self.slots(params)
        if self.kind == "CPU" and not params.micro_batch_size and (self.xla or params.lora_rank):
            # XLA is faster on small micro-batches, and LoRA has few gradients to add up after each.
            slots = packing.LEAST_CPU_SLOTS
        if not self.xla:
            return packing.FittedLayout(slots, params.hidden_size, self.tasks_at_once == 2)
        steps = packing.sample_steps(sample, -(-self.options.global_batch_size(params) // hosts))
        lengths = params.input_width, target_width or params.max_target_len
        must_be_plain = self.kind == "TPU" and params.attention_dropout_rate > 0
        may_fuse = bool(self.attention_kernels) and not must_be_plain
        most_rows = max(slots // params.input_width, 1)
        repays = self.engine == "jax" and self.kind != "CPU" and train_steps >= _LONG_RUN_STEPS
        shapes = MOST_SHAPES if repays else 1
        return packing.FixedLayout.for_steps(
            steps, lengths, most_rows, replicas, params.hidden_size, may_fuse, shapes
        )

    def padded_layout(self, params: Params, target_width: int) -> packing.Layout:
        """Returns a layout for passes without a gradient, which needs no sample."""
        slots = self.slots(params)
        if not self.xla:
            return packing.FittedLayout(slots, params.hidden_size)
        rows = max(slots // params.input_width, 1) * self.replicas_in_a_call
        return packing.FixedLayout(rows, params.input_width, target_width)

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

    def put_weight(self, value: np.ndarray, model_axis: int | None) -> Tensor:
        return self.put(value)

    def to_save(self, value: np.ndarray, model_axis: int | None) -> Tensor:
        """Returns what this host must keep of a weight, to write it later."""
        return value

    @abc.abstractmethod
    def using(self, number: int) -> contextlib.AbstractContextManager[None]:
        """Sends this thread's tensors and calls to the device of that number."""

    @abc.abstractmethod
    def compile(
        self, function: Callable[..., Any], *specs: Any, precision: str = "float32"
    ) -> Callable[..., Any]:
        """Compiles a function of `ops`, given a nest of `Spec` for each of its arguments."""

    @abc.abstractmethod
    def variables(
        self,
        first_values: Iterable[tuple[str, np.ndarray]],
        model_axes: Mapping[str, int | None] | None = None,
    ) -> Variables:
        """Puts the state on the devices, one value at a time to spare the host's memory."""

    @abc.abstractmethod
    def write_checkpoint(self, prefix: files.Path, tensors: Mapping[str, Tensor]) -> None:
        """Writes NumPy arrays, or what `Variables.on_host` returns.

        With sharded state every host must call it, and otherwise the chief alone.
        """

    @abc.abstractmethod
    def start_profile(self, directory: files.Path) -> Callable[[], None]:
        """Returns the function that ends the trace, and writes it where TensorBoard looks."""

    @abc.abstractmethod
    def step_marked(self, step: int) -> contextlib.AbstractContextManager[None]:
        """Tells the profiler where a step begins and ends."""

    @abc.abstractmethod
    def _is_out_of_memory(self, error: Exception) -> bool: ...

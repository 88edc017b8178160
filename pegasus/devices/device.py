"""The devices of a run, and how each kind is best used. docs/benchmarks.md has the measurements."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from pegasus import backend
from pegasus.backend import tf
from pegasus.data import packing
from pegasus.data.examples import Example
from pegasus.devices import peaks, tpu_chips
from pegasus.devices.hosts import Hosts, losses_reported
from pegasus.devices.options import DeviceOptions
from pegasus.errors import UserError
from pegasus.params.schema import Params

# A CPU is fastest on two micro-batches at a time: each fills the other's serial stretches.
CPU_TASKS_AT_ONCE = 2


@dataclasses.dataclass(frozen=True)
class Device:
    """Made by `selection.open_device`."""

    kind: str  # CPU, GPU or TPU.
    xla: bool
    options: DeviceOptions
    strategy: tf.distribute.Strategy
    hosts: Hosts = dataclasses.field(default_factory=Hosts)

    @property
    def names(self) -> list[str]:
        """Of the devices that this process drives, one for each of its replicas."""
        return list(self.strategy.extended.worker_devices)

    @property
    def descriptions(self) -> list[str]:
        return list(map(_described, self.names))

    @property
    def replicas(self) -> int:
        """On all hosts together."""
        return int(self.strategy.num_replicas_in_sync)

    @property
    def own_replicas(self) -> range:
        count = len(self.names)
        return range(self.hosts.index * count, (self.hosts.index + 1) * count)

    @property
    def host_cpu(self) -> str:
        """The CPU beside the first device, which on a pod is not this machine's."""
        spec = tf.DeviceSpec.from_string(self.names[0])
        return str(spec.replace(device_type="CPU", device_index=0).to_string())

    @property
    def kernels(self) -> str:
        if self.xla:
            return "XLA"
        return backend.cpu_kernels() if self.kind == "CPU" else "TensorFlow's own kernels"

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

    def compile(self, function: Callable[..., Any], *specs: Any) -> Any:
        """Traces `function` for good: a concrete function is never traced again."""
        traced = tf.function(function, jit_compile=self.xla, autograph=False)
        if self.options.is_remote:  # A worker refuses to be handed a compiled function directly.
            compiled = traced
            traced = tf.function(lambda *arguments: compiled(*arguments), autograph=False)
        return traced.get_concrete_function(*specs)

    @contextlib.contextmanager
    def failures_explained(self, memory_fix: str) -> Iterator[None]:
        has_peers = len(self.hosts) > 1 or self.options.is_remote
        try:
            with losses_reported() if has_peers else contextlib.nullcontext():
                yield
        except (MemoryError, tf.errors.ResourceExhaustedError) as error:
            raise UserError(f"Out of memory. {memory_fix}") from error


def _described(name: str) -> str:
    spec = tf.DeviceSpec.from_string(name)
    short = f"{spec.device_type}:{spec.device_index}"
    if spec.device_type == "GPU":
        gpu = tf.config.get_visible_devices("GPU")[spec.device_index]
        short += (
            f" ({tf.config.experimental.get_device_details(gpu).get('device_name', 'unknown')})"
        )
    return short if spec.job in (None, "localhost") else f"{short} of {spec.job} {spec.task}"

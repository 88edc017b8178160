"""JAX's devices."""

import contextlib
import dataclasses
import functools
import pathlib
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from pegasus import environment, files
from pegasus.backend import ops
from pegasus.backend.device import Device, Hosts
from pegasus.backend.jax import attention, jax, keep_programs, use_platform
from pegasus.backend.jax.loop import JaxVariables
from pegasus.backend.options import DeviceOptions
from pegasus.errors import UserError


@dataclasses.dataclass(frozen=True, kw_only=True)
class JaxDevice(Device):
    engine = "jax"

    devices: Sequence[Any]

    @property
    def descriptions(self) -> list[str]:
        return [
            f"{self.kind}:{device.id}" + f" ({device.device_kind})" * (self.kind != "CPU")
            for device in self.devices
        ]

    @property
    def library(self) -> str:
        return f"JAX {jax.__version__}"

    def put(self, value: ops.Tensor) -> ops.Tensor:
        return jax.device_put(value, self._in_use())

    def using(self, number: int) -> contextlib.AbstractContextManager[None]:
        context: contextlib.AbstractContextManager[None] = jax.default_device(self.devices[number])
        return context

    def compile(self, function: Callable[..., Any], *specs: Any) -> Callable[..., Any]:
        """Ignores the specs, since JAX compiles again for each shape that it meets."""
        jitted, lock = jax.jit(ops.using("jax")(function)), threading.Lock()
        programs: dict[object, Any] = {}

        def call(*arguments: Any) -> Any:
            arguments = jax.device_put(arguments, self._in_use())
            key = self._in_use(), *(x.shape for x in jax.tree.leaves(arguments))
            with lock:  # Otherwise two threads could both compile for a new shape.
                if key not in programs:
                    programs[key] = jitted.lower(*arguments).compile()
            return programs[key](*arguments)

        return call

    def variables(self, first_values: Iterable[tuple[str, np.ndarray]]) -> JaxVariables:
        return JaxVariables(self.devices, first_values)

    def write_checkpoint(self, prefix: files.Path, tensors: Mapping[str, ops.Tensor]) -> None:
        from pegasus.backend.jax import checkpoints

        checkpoints.write(prefix, tensors)

    def start_profile(self, directory: files.Path) -> Callable[[], None]:
        # JAX's profiler writes only to local paths.
        scratch = tempfile.TemporaryDirectory()
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0
        jax.profiler.start_trace(scratch.name, profiler_options=options)

        def stop() -> None:
            with scratch:
                jax.profiler.stop_trace()
                for trace in pathlib.Path(scratch.name).rglob("*.xplane.pb"):
                    copy = directory / trace.relative_to(scratch.name)
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    copy.write_bytes(trace.read_bytes())

        return stop

    @contextlib.contextmanager
    def step_marked(self, step: int) -> Iterator[None]:
        with jax.profiler.StepTraceAnnotation("train", step_num=step):
            yield

    def _is_out_of_memory(self, error: Exception) -> bool:
        # JAX raises either type, and tells the cause only in its text.
        is_its_own = isinstance(error, jax.errors.JaxRuntimeError | ValueError)
        return is_its_own and any(s in str(error) for s in ("RESOURCE_EXHAUSTED", "Out of memory"))

    def _in_use(self) -> Any:
        default = jax.config.jax_default_device
        return default if default in self.devices else self.devices[0]


def open_device(options: DeviceOptions, hosts: Hosts) -> JaxDevice:
    keep_programs()
    if options.use_tpu:
        kind, devices = "TPU", _tpus()
    elif gpus := options.gpus_to_use(find_gpus() if options.takes_gpus else [], len(hosts)):
        kind, devices = "GPU", gpus
    elif options.device == "gpu":
        raise UserError(
            "--device=gpu, but JAX finds no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES, and "
            "install its CUDA build with `pip install '.[jax-cuda]'`."
        )
    else:
        kind, devices = "CPU", _cpus(options.cpu_replicas)
    kernel = attention.kernel_for(devices[0])
    return JaxDevice(kind=kind, xla=True, options=options, devices=devices, attention_kernel=kernel)


@functools.cache
def find_gpus() -> list[Any]:
    use_platform("cuda")
    try:
        return list(jax.local_devices(backend="cuda"))
    except RuntimeError:
        use_platform("cpu")
        return []


def _cpus(count: int) -> list[Any]:
    use_platform("cpu", count)
    devices = jax.local_devices(backend="cpu")[:count]
    if len(devices) < count:
        raise UserError(
            f"JAX has started with {len(devices)} of the {count} CPU devices that are asked for, "
            "and cannot add any. Use a new process."
        )
    return list(devices)


def _tpus() -> list[Any]:
    environment.allow_libtpu()
    use_platform("tpu")
    try:
        devices = list(jax.local_devices(backend="tpu"))
    except RuntimeError as error:
        raise UserError(
            f"JAX cannot start the TPU ({' '.join(str(error).split())[:300]}). Check that no other "
            "process holds it, and install JAX's TPU build with `pip install '.[jax-tpu]'`."
        ) from None
    if jax.process_count("tpu") > 1:
        raise UserError(
            "This TPU has several hosts, and JAX trains on one. Use a single host, or "
            "--engine=tensorflow with --master."
        )
    return devices

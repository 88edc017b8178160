"""JAX's devices."""

import contextlib
import dataclasses
import functools
import logging
import pathlib
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from pegasus import environment, files
from pegasus.backend import ops
from pegasus.backend.device import AMPERE, Device
from pegasus.backend.hosts import Hosts
from pegasus.backend.jax import attention, hosts, jax, keep_programs, use_platform
from pegasus.backend.jax.loop import JaxVariables, compiled
from pegasus.backend.jax.sharding import HostShards, Partitioner, place
from pegasus.backend.options import DeviceOptions, HostOptions
from pegasus.errors import UserError, in_brief


@dataclasses.dataclass(frozen=True, kw_only=True)
class JaxDevice(Device):
    engine = "jax"

    devices: Sequence[Any]  # This host's.
    partitioner: Partitioner  # Over those of all hosts.

    @property
    def descriptions(self) -> list[str]:
        return [
            f"{self.kind}:{device.id}" + f" ({device.device_kind})" * (self.kind != "CPU")
            for device in self.devices
        ]

    @property
    def library(self) -> str:
        return f"JAX {jax.__version__}"

    @property
    def has_bfloat16(self) -> bool:
        if self.kind == "GPU":
            return float(self.devices[0].compute_capability) >= AMPERE
        return self.kind == "TPU"

    @property
    def memory_bytes(self) -> int:
        return int((self.devices[0].memory_stats() or {}).get("bytes_limit", 0))

    @contextlib.contextmanager
    def failures_explained(self, memory_fix: str) -> Iterator[None]:
        with Device.failures_explained(self, memory_fix), hosts.lost_hosts_reported():
            yield

    def put(self, value: ops.Tensor) -> ops.Tensor:
        return jax.device_put(value, self._in_use())

    def using(self, number: int) -> contextlib.AbstractContextManager[None]:
        context: contextlib.AbstractContextManager[None] = jax.default_device(self.devices[number])
        return context

    def compile(
        self, function: Callable[..., Any], *specs: Any, precision: str = "float32"
    ) -> Callable[..., Any]:
        """Ignores the specs, since JAX compiles again for each shape that it meets."""
        jitted, lock = self.jitted(function, precision), threading.Lock()
        programs: dict[object, Any] = {}

        def call(*arguments: Any) -> Any:
            arguments = self.put(arguments)
            key = self._in_use(), *(x.shape for x in jax.tree.leaves(arguments))
            with lock:  # Otherwise two threads could both compile for a new shape.
                if key not in programs:
                    programs[key] = compiled(jitted.lower(*arguments), self.partitioner)
            return programs[key](*arguments)

        return call

    def jitted(self, function: Callable[..., Any], precision: str) -> Any:
        def traced(*arguments: Any) -> Any:
            with ops.using("jax"), ops.matmul_precision(precision):
                return function(*arguments)

        return self._jit(traced)

    def variables(
        self,
        first_values: Iterable[tuple[str, np.ndarray]],
        model_axes: Mapping[str, int | None] | None = None,
    ) -> JaxVariables:
        return JaxVariables(self.partitioner, first_values, model_axes or {})

    def write_checkpoint(self, prefix: files.Path, tensors: Mapping[str, ops.Tensor]) -> None:
        from pegasus.backend.jax import checkpoints

        checkpoints.write(prefix, tensors, by_all_hosts=self.options.is_sharded)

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

    def _jit(self, function: Callable[..., Any]) -> Any:
        return jax.jit(function)

    def _in_use(self) -> Any:
        default = jax.config.jax_default_device
        return default if default in self.devices else self.devices[0]


class ShardedDevice(JaxDevice):
    """Each compiled function runs on the devices of all hosts, and gives each the whole result."""

    def put(self, value: ops.Tensor) -> ops.Tensor:
        on_all = self.partitioner.sharding()
        return jax.tree.map(
            lambda x: x if isinstance(x, jax.Array) else place(np.asarray(x), on_all), value
        )

    def put_weight(self, value: np.ndarray, model_axis: int | None) -> ops.Tensor:
        return place(value, self.partitioner.of_weight(value.shape, model_axis))

    def to_save(self, value: np.ndarray, model_axis: int | None) -> ops.Tensor:
        sharding = self.partitioner.of_weight(value.shape, model_axis)
        return value if sharding.is_fully_replicated else HostShards.of_value(value, sharding)

    def _jit(self, function: Callable[..., Any]) -> Any:
        def on_the_mesh(*arguments: Any) -> Any:
            with jax.sharding.use_abstract_mesh(self.partitioner.mesh.abstract_mesh):
                return function(*arguments)

        return jax.jit(on_the_mesh, out_shardings=self.partitioner.sharding())


def open_device(options: DeviceOptions, join: HostOptions | None) -> JaxDevice:
    if options.use_tpu:
        environment.allow_libtpu()
    names = hosts.join(options, join) if join else ()
    kind, devices = _local_devices(options)
    joined = hosts.joined(names) if join else Hosts()
    # Only the first host writes to the cache. With a hit there, other GPU hosts would wait for ever
    # for its part of their joint tuning of kernels.
    if kind != "GPU" or len(joined) == 1:
        keep_programs()
    if len(devices) % options.model_shards:
        raise UserError(
            f"--model_shards={options.model_shards} must divide the {len(devices)} {kind} devices "
            "of a host. Change it" + (", or --cpu_replicas." if kind == "CPU" else ".")
        )
    joined.require_same(
        {"their devices": (kind, len(devices), options.sharding, options.model_shards)},
        "Give every host the same command and the same hardware.",
    )
    everywhere = devices
    if len(joined) > 1:
        of_each = (jax.local_devices(host, devices[0].client) for host in range(len(joined)))
        everywhere = [device for own in of_each for device in own[: len(devices)]]
    return (ShardedDevice if options.is_sharded else JaxDevice)(
        kind=kind,
        xla=True,
        options=options,
        hosts=joined,
        devices=devices,
        partitioner=Partitioner.of(everywhere, options.model_shards, options.sharding == "fsdp"),
        attention_kernels=attention.kernels_for(devices[0]),
    )


def _local_devices(options: DeviceOptions) -> tuple[str, list[Any]]:
    if options.use_tpu:
        return "TPU", _tpus()
    if gpus := find_gpus() if options.takes_gpus else []:
        return "GPU", options.gpus_to_use(gpus, jax.process_count())
    if options.device == "gpu":
        raise UserError(f"--device=gpu, but JAX finds no GPU. {gpu_advice()}")
    return "CPU", _cpus(options.cpu_replicas)


def find_gpus() -> list[Any]:
    return _start_cuda()[0]


def gpu_advice() -> str:
    """Says why `find_gpus` has found none, and what to do."""
    if not environment.is_installed("jax_plugins"):
        return environment.CUDA_ADVICE
    return (
        f"JAX's CUDA build is installed, but did not start ({_start_cuda()[1]}). Check nvidia-smi "
        "and CUDA_VISIBLE_DEVICES. With a driver before 580, run `pip uninstall jax-cuda13-plugin "
        "jax-cuda13-pjrt` and `pip install '.[jax-cuda12]'`."
    )


@functools.cache
def _start_cuda() -> tuple[list[Any], str]:
    """Returns the GPUs, or why there are none. JAX only logs the error of a plugin that fails."""
    errors: list[BaseException] = []

    def kept(record: logging.LogRecord) -> bool:
        if error := record.exc_info and record.exc_info[1]:
            errors.append(error)
        return not error

    use_platform("cuda")
    (logger := logging.getLogger("jax._src.xla_bridge")).addFilter(kept)
    try:
        return list(jax.local_devices(backend="cuda")), ""
    except RuntimeError as error:
        use_platform("cpu")
        return [], in_brief([*errors, error][0])
    finally:
        logger.removeFilter(kept)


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
    use_platform("tpu")
    try:
        devices = list(jax.local_devices(backend="tpu"))
    except RuntimeError as error:
        raise UserError(
            f"JAX cannot start the TPU ({in_brief(error)}). Check that no other "
            "process holds it, and install JAX's TPU build with `pip install '.[jax-tpu]'`."
        ) from None
    if jax.process_count("tpu") > 1 and not jax.distributed.is_initialized():
        raise UserError(
            "This TPU has several hosts, and they have not been joined. Only `pegasus train` joins "
            "them, and its log says if it could not. Use a TPU of one host for other commands."
        )
    return devices

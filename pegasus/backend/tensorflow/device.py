"""TensorFlow's devices, under a `tf.distribute` strategy."""

import contextlib
import dataclasses
import functools
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from pegasus import files
from pegasus.backend import tpu
from pegasus.backend.device import AMPERE, CPU_TASKS_AT_ONCE, Device
from pegasus.backend.engines import gpu_advice
from pegasus.backend.options import DeviceOptions
from pegasus.backend.tensorflow import (
    checkpoints,
    cpu_kernels,
    quietly,
    start_xla,
    tf,
    without_grappler,
)
from pegasus.backend.tensorflow.loop import TensorFlowVariables, tensor_specs
from pegasus.backend.tensorflow.ops import matmul_precision
from pegasus.environment import onednn_has_bfloat16, usable_cores
from pegasus.errors import LostContact, UserError
from pegasus.params.schema import Params

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TensorFlowDevice(Device):
    engine = "tensorflow"

    strategy: tf.distribute.Strategy

    @property
    def descriptions(self) -> list[str]:
        return list(map(_described, self.strategy.extended.worker_devices))

    @property
    def library(self) -> str:
        return f"TensorFlow {tf.__version__}"

    @property
    def has_bfloat16(self) -> bool:
        if self.kind == "GPU":
            details = tf.config.experimental.get_device_details(
                tf.config.get_visible_devices("GPU")[0]
            )
            return bool(details.get("compute_capability", (0,))[0] >= AMPERE)
        return self.kind == "TPU" or (self.kernels == "oneDNN" and onednn_has_bfloat16())

    @property
    def kernels(self) -> str:
        if self.xla:
            return "XLA"
        return cpu_kernels() if self.kind == "CPU" else "its own kernels"

    def resolved(self, params: Params) -> Params:
        params = super().resolved(params)
        # TensorFlow's switch for that is this process's, and a worker compiles by its own.
        if self.options.is_remote and params.precision == "float32":
            raise UserError(
                "A TPU that --master names multiplies float32 in bfloat16. Set precision=bfloat16, "
                "or run on the TPU's own VM."
            )
        return params

    @contextlib.contextmanager
    def failures_explained(self, memory_fix: str) -> Iterator[None]:
        with (
            super().failures_explained(memory_fix),
            _lost_workers_reported() if self.options.is_remote else contextlib.nullcontext(),
        ):
            yield

    def put(self, value: tf.Tensor | np.ndarray) -> tf.Tensor:
        return tf.identity(value)

    @contextlib.contextmanager
    def using(self, number: int) -> Iterator[None]:
        with tf.device(self.strategy.extended.worker_devices[number]), without_grappler():
            yield

    def compile(self, function: Callable[..., Any], *specs: Any, precision: str = "float32") -> Any:
        """Returns a concrete function, which TensorFlow never traces again."""
        traced = tf.function(function, jit_compile=self.xla, autograph=False)
        if self.options.is_remote:  # A worker refuses to be handed a compiled function directly.
            compiled = traced
            traced = tf.function(lambda *arguments: compiled(*arguments), autograph=False)
        with without_grappler(), matmul_precision(precision):
            return traced.get_concrete_function(*tensor_specs(specs))

    def variables(
        self,
        first_values: Iterable[tuple[str, np.ndarray]],
        model_axes: Mapping[str, int | None] | None = None,
    ) -> TensorFlowVariables:
        # A TPU compiles the replica's whole step. Elsewhere the all-reduce must stay outside.
        jit = self.xla and self.kind != "TPU"
        return TensorFlowVariables(self.strategy, jit, first_values)

    def write_checkpoint(self, prefix: files.Path, tensors: Mapping[str, tf.Tensor]) -> None:
        checkpoints.write(prefix, tensors)

    def start_profile(self, directory: files.Path) -> Callable[[], None]:
        with quietly():
            tf.profiler.experimental.start(str(directory))
        return quietly()(lambda: tf.profiler.experimental.stop())

    @contextlib.contextmanager
    def step_marked(self, step: int) -> Iterator[None]:
        with tf.profiler.experimental.Trace("train", step_num=step, _r=1):
            yield

    def _is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, tf.errors.ResourceExhaustedError)


def open_device(options: DeviceOptions) -> TensorFlowDevice:
    if options.use_tpu:
        kind, strategy = "TPU", _tpu_strategy(options)
    else:
        kind, count = _configure_local(options)
        strategy = _local_strategy(kind, count)
    xla = kind != "CPU" if options.xla is None else options.xla
    if xla and kind != "TPU" and not start_xla():
        raise UserError(f"This build of TensorFlow has no XLA for a {kind}. Pass --noxla.")
    return TensorFlowDevice(kind=kind, xla=xla, options=options, strategy=strategy)


def _configure_local(options: DeviceOptions) -> tuple[str, int]:
    gpus = tf.config.list_physical_devices("GPU")
    if options.device == "gpu" and not gpus:
        raise UserError(f"--device=gpu, but TensorFlow finds no GPU. {gpu_advice(options)}")
    used = options.gpus_to_use(gpus)
    # A caller that has used TensorFlow already has made these choices itself.
    with contextlib.suppress(RuntimeError):
        tf.config.set_visible_devices(used, "GPU")
        for gpu in used:
            tf.config.experimental.set_memory_growth(gpu, True)
    if not used and not options.xla:
        _choose_threads()
    if options.cpu_replicas > 1:
        with contextlib.suppress(RuntimeError):
            parts = [tf.config.LogicalDeviceConfiguration()] * options.cpu_replicas
            tf.config.set_logical_device_configuration(
                tf.config.list_physical_devices("CPU")[0], parts
            )
    return ("GPU", len(used)) if used else ("CPU", options.cpu_replicas)


def _choose_threads() -> None:
    """Gives each op one thread if the parallel micro-batches already fill the cores."""
    chosen = tf.config.threading.get_intra_op_parallelism_threads()
    if chosen or "TF_NUM_INTRAOP_THREADS" in os.environ or usable_cores() > CPU_TASKS_AT_ONCE:
        return
    with contextlib.suppress(RuntimeError):
        tf.config.threading.set_intra_op_parallelism_threads(1)


def _local_strategy(kind: str, count: int) -> tf.distribute.Strategy:
    with quietly():
        names = [device.name for device in tf.config.list_logical_devices(kind)][:count]
    if len(names) < count:
        raise UserError(
            f"TensorFlow has started with {len(names)} of the {count} {kind} devices that are "
            "asked for, and cannot add any. Use a new process."
        )
    if count == 1:
        return tf.distribute.OneDeviceStrategy(names[0])
    # The default, NCCL, is for GPUs only.
    summing = tf.distribute.ReductionToOneDevice() if kind == "CPU" else None
    return tf.distribute.MirroredStrategy(names, summing)


def _tpu_strategy(options: DeviceOptions) -> tf.distribute.Strategy:
    if not options.is_remote:
        return _initialized_tpu("local")
    addresses = tpu.addresses(options)
    _log.info("Connecting to %s.", ", ".join(addresses))
    return _initialized_tpu(",".join(f"grpc://{address}" for address in addresses))


@functools.cache  # Initializing a TPU again would wipe it.
def _initialized_tpu(target: str) -> tf.distribute.Strategy:
    resolver = tf.distribute.cluster_resolver.TPUClusterResolver(target)
    try:
        if target != "local":
            connect(resolver)
            if not tf.config.list_logical_devices("TPU"):
                raise UserError(f"The workers at {target} have no TPU. Check --master.")
            tpu.require_tpu_build()
        tf.tpu.experimental.initialize_tpu_system(resolver)
        return tf.distribute.TPUStrategy(resolver)
    except (RuntimeError, tf.errors.OpError) as error:
        raise UserError(
            f"Cannot start the TPU at {target} ({' '.join(str(error).split())[:300]}). Check that "
            f"no other process holds it, and that its hosts run TensorFlow {tf.__version__}."
        ) from None


def connect(cluster: tf.distribute.cluster_resolver.ClusterResolver) -> None:
    # Files stay the business of this process, so the workers need reach no path.
    tf.config.experimental_connect_to_cluster(cluster, make_master_device_default=False)


def _described(name: str) -> str:
    spec = tf.DeviceSpec.from_string(name)
    short = f"{spec.device_type}:{spec.device_index}"
    if spec.device_type == "GPU":
        gpu = tf.config.get_visible_devices("GPU")[spec.device_index]
        short += (
            f" ({tf.config.experimental.get_device_details(gpu).get('device_name', 'unknown')})"
        )
    return short if spec.job in (None, "localhost") else f"{short} of {spec.job} {spec.task}"


# How TensorFlow reports a worker that has gone, depending on what it was doing.
_CONTACT_ERRORS = (
    tf.errors.UnavailableError,
    tf.errors.AbortedError,
    tf.errors.CancelledError,
    tf.errors.DeadlineExceededError,
    tf.errors.FailedPreconditionError,
    tf.errors.UnknownError,
)
# TensorFlow puts a traceback before an error's cause.
_WHERE_IT_WAS_TRACED = re.compile(r'(?m)^(Graph execution error:|Detected at node .*| +File ".*)$')


@contextlib.contextmanager
def _lost_workers_reported() -> Iterator[None]:
    try:
        yield
    except _CONTACT_ERRORS as error:
        text = " ".join(_WHERE_IT_WAS_TRACED.sub("", error.message).split())
        raise LostContact(
            f"Lost contact with the TPU ({type(error).__name__}: {text[-600:].lstrip()}). Start "
            "the same command again, to go on from the last checkpoint."
        ) from error

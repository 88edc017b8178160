"""Finds the devices that the flags ask for, and never falls back on others."""

import contextlib
import functools
import logging
import math
import os

from pegasus.backend import quietly, start_xla, tf
from pegasus.devices import tpu_lookup, tpu_runtime
from pegasus.devices.device import CPU_TASKS_AT_ONCE, Device
from pegasus.devices.hosts import Hosts
from pegasus.devices.options import DeviceOptions
from pegasus.environment import usable_cores
from pegasus.errors import UserError

_log = logging.getLogger(__name__)


def open_device(options: DeviceOptions, *, join_hosts: bool = False) -> Device:
    """Comes before any tensor is made, since that fixes TensorFlow's devices."""
    hosts = Hosts.from_environment() if join_hosts and not options.use_tpu else Hosts()
    if options.use_tpu:
        kind, strategy = "TPU", _tpu_strategy(options)
    else:
        kind, count = _configure_local(options, len(hosts))
        if len(hosts) > 1:
            _log.info("Joining %d hosts as number %d.", len(hosts), hosts.index)
            hosts = hosts.joined(options.connect_timeout_secs)
        strategy = hosts.strategy or _local_strategy(kind, count)
    device = Device(
        kind, kind != "CPU" if options.xla is None else options.xla, options, strategy, hosts
    )
    if device.xla and kind != "TPU" and not start_xla():
        raise UserError(f"This build of TensorFlow has no XLA for a {kind}. Pass --noxla.")
    _log.info("Using %s, with %s.", ", ".join(device.descriptions), device.kernels)
    if kind == "TPU" and device.replicas > options.num_shards:
        _log.warning(
            f"{device.replicas} TPU devices share the batch of --num_shards={options.num_shards}. "
            f"Set --num_shards={device.replicas} to give each batch_size examples."
        )
    return device


def _configure_local(options: DeviceOptions, hosts: int) -> tuple[str, int]:
    gpus = tf.config.list_physical_devices("GPU")
    if options.device == "gpu" and not gpus:
        raise UserError(
            "--device=gpu, but TensorFlow finds no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES, "
            "and install the CUDA libraries with `pip install '.[gpu]'`."
        )
    on_cpu = options.device == "cpu" or options.cpu_replicas > 1
    used = [] if on_cpu else gpus[: math.ceil(options.num_shards / hosts)]
    if used and len(used) < len(gpus):
        _log.warning(
            f"{len(gpus) - len(used)} of {len(gpus)} GPUs are left idle. "
            f"Set --num_shards={len(gpus) * hosts} to use them all."
        )
    # A caller that has used TensorFlow already has made these choices itself.
    with contextlib.suppress(RuntimeError):
        tf.config.set_visible_devices(used, "GPU")
        for gpu in used:
            tf.config.experimental.set_memory_growth(gpu, True)
    if not used and not options.xla:
        _choose_threads()
    if options.cpu_replicas > 1:
        if hosts > 1:
            raise UserError("With TF_CONFIG a host has one CPU device. Remove --cpu_replicas.")
        with contextlib.suppress(RuntimeError):
            parts = [tf.config.LogicalDeviceConfiguration()] * options.cpu_replicas
            tf.config.set_logical_device_configuration(
                tf.config.list_physical_devices("CPU")[0], parts
            )
    return ("GPU", len(used)) if used else ("CPU", options.cpu_replicas)


def _choose_threads() -> None:
    """Where tasks fill the cores by themselves, splitting each op as well only adds waiting."""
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
    addresses = tpu_lookup.addresses(options)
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
            tpu_runtime.require_tpu_build()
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

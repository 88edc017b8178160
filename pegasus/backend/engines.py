"""Chooses the engine, and opens the devices that the flags ask for. It never falls back."""

import dataclasses
import glob
import importlib
import logging
import os
import sys

from pegasus import environment
from pegasus.backend import tpu, tpu_chips
from pegasus.backend.device import Device
from pegasus.backend.hosts import Hosts
from pegasus.backend.options import DeviceOptions, HostOptions, slurm_tasks
from pegasus.errors import UserError
from pegasus.params import extensions
from pegasus.params.schema import Params

_log = logging.getLogger(__name__)

_NVIDIA_DEVICES = "/dev/nvidia[0-9]*"


def choose_engine(options: DeviceOptions, join: HostOptions | None = None) -> DeviceOptions:
    """Returns the options with `auto` replaced by an engine, and readies the process for that.

    With a TPU, this must come before anything imports TensorFlow. Only training `join`s hosts.
    """
    names_hosts = bool(join and join.coordinator_address)
    by_tf_config = len(_tf_config(options, join)) > 1
    by_slurm = bool(join and join.joins_slurm and not (by_tf_config or options.use_tpu))
    if options.engine == "auto":
        if by_slurm:
            suits_jax = environment.has_jax() and _jax_can_serve(options)
        else:
            suits_jax = _suits_jax(options, may_start=not by_tf_config)
        takes_jax = options.is_sharded or names_hosts or suits_jax
        options = dataclasses.replace(options, engine="jax" if takes_jax else "tensorflow")
    if by_slurm and options.engine != "jax":
        raise UserError(
            f"srun has started {slurm_tasks()} tasks, which only JAX joins into one run. Pass "
            "--engine=jax, or submit ops/slurm-hosts.sh. If each task has a --model_dir of its "
            "own, pass --num_processes=1."
        )
    if names_hosts and options.engine != "jax":
        raise UserError("--coordinator_address needs JAX. Pass --engine=jax, or set TF_CONFIG.")
    if options.use_tpu and not options.is_remote and not tpu_chips.generation():
        raise UserError(
            "--use_tpu, but this machine has no TPU. Run on a TPU VM, name a TPU with --master, "
            "or remove --use_tpu."
        )
    if options.engine == "jax":
        environment.require_jax("--engine=jax")
        if "tensorflow" not in sys.modules:  # Otherwise epath would import it, to reach gs://.
            os.environ.setdefault("EPATH_USE_TF", "0")
        # If a checkpoint or an export calls for TensorFlow, it must leave the GPU's memory alone.
        os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    else:
        tpu.prepare(options)
        if not environment.has_tensorflow():
            environment.require_tensorflow("This run")
    return options


def open_device(options: DeviceOptions, join: HostOptions | None = None) -> Device:
    """Opens the devices. Call it before making any tensor, which would fix them."""
    options = choose_engine(options, join)
    engine = importlib.import_module(f"pegasus.backend.{options.engine}.device")
    device: Device = engine.open_device(
        options, join if options.engine == "jax" else _tf_config(options, join)
    )
    if device.kind == "CPU" and options.takes_gpus and _has_nvidia_gpu():
        raise UserError(
            f"This machine has an NVIDIA GPU that {device.library} cannot use. "
            f"{gpu_advice(options)} To work on the CPU, pass --device=cpu."
        )
    names = ", ".join(device.descriptions)
    _log.info("Using %s, with %s and %s.", names, device.library, device.kernels)
    if join and device.kind == "TPU" and device.replicas > options.num_shards:
        _log.warning(
            f"{device.replicas} TPU devices share the batch of --num_shards={options.num_shards}. "
            f"Set --num_shards={device.replicas} to give each batch_size examples."
        )
    return device


def check_tpu_params(params: Params) -> None:
    if "float16" in (params.compute_type, params.for_evaluation().decoding_type):
        raise UserError("A TPU has no float16. Set precision=bfloat16 in its place.")


def _tf_config(options: DeviceOptions, join: HostOptions | None) -> Hosts:
    return Hosts.from_environment() if join and not options.use_tpu else Hosts()


def _suits_jax(options: DeviceOptions, may_start: bool) -> bool:
    """JAX may not start before it has joined the other hosts, if there are any."""
    if not (environment.has_jax() and _jax_can_serve(options)):
        return False
    if not environment.has_tensorflow():
        return True
    if options.use_tpu:
        # TensorFlow's TPU build brings a libtpu that is too old for JAX.
        return environment.is_installed("libtpu") and not tpu.has_tpu_build()
    # JAX takes seconds to import, so it is asked only if it has a plugin for some device.
    if not (options.takes_gpus and environment.is_installed("jax_plugins")):
        return False
    if not may_start:
        return _has_nvidia_gpu()
    from pegasus.backend.jax.device import find_gpus

    return bool(find_gpus())


def gpu_advice(options: DeviceOptions) -> str:
    if not _jax_can_serve(options):
        return "In a clone of pegasus-trainer, run `pip install '.[gpu]'`, or check nvidia-smi."
    if not (environment.has_jax() and environment.is_installed("jax_plugins")):
        return f"{environment.CUDA_ADVICE} Then leave --engine out."
    from pegasus.backend.jax import device

    return "JAX can, so leave --engine out." if device.find_gpus() else device.gpu_advice()


def _jax_can_serve(options: DeviceOptions) -> bool:
    has_other_models = any("jax" not in entry.engines for entry in extensions.MODELS.all().values())
    return not (options.is_remote or options.xla is False or has_other_models)


def _has_nvidia_gpu() -> bool:
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not is_hidden and bool(glob.glob(_NVIDIA_DEVICES))

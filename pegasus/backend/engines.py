"""Chooses the engine, and opens the devices that the flags ask for. It never falls back."""

import dataclasses
import glob
import importlib
import logging
import os
import sys

from pegasus import environment, quiet_tensorflow
from pegasus.backend import tpu, tpu_chips
from pegasus.backend.device import Device
from pegasus.backend.hosts import Hosts
from pegasus.backend.options import DeviceOptions, HostOptions, slurm_tasks
from pegasus.errors import UserError
from pegasus.params.extensions import MODELS
from pegasus.params.schema import Params

_log = logging.getLogger(__name__)

_NVIDIA_DEVICES = "/dev/nvidia[0-9]*"


def choose_engine(
    options: DeviceOptions, join: HostOptions | None = None, params: Params | None = None
) -> DeviceOptions:
    """Returns the options with `auto` replaced by an engine, and readies the process for that.

    With a TPU, this must come before anything imports TensorFlow. Only training `join`s hosts.
    Without the `params`, the engine must suit every model that is registered.
    """
    if join:
        options = _for_hosts(options, join)
    if options.engine == "auto":
        models = [MODELS.find(params.model_name)] if params else MODELS.all().values()
        able = {"tensorflow", "jax"}.intersection(*(model.engines for model in models))
        takes_jax = options.is_sharded or able == {"jax"} or ("jax" in able and _suits_jax(options))
        options = dataclasses.replace(options, engine="jax" if takes_jax else "tensorflow")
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
            quiet_tensorflow.load("This run")
    return options


def open_device(
    options: DeviceOptions, join: HostOptions | None = None, params: Params | None = None
) -> Device:
    """Opens the devices. Call it before making any tensor, which would fix them."""
    options = choose_engine(options, join, params)
    engine = importlib.import_module(f"pegasus.backend.{options.engine}.device")
    device: Device = (
        engine.open_device(options, join)
        if options.engine == "jax"
        else engine.open_device(options)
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
    if "float16" in (params.compute_type, params.for_evaluation().compute_type):
        raise UserError("A TPU has no float16. Set precision=bfloat16 in its place.")


def _for_hosts(options: DeviceOptions, join: HostOptions) -> DeviceOptions:
    """Takes JAX for several hosts, without starting it: it must join them first.

    TensorFlow's hosts would each run any graph that anyone sends to their port.
    """
    otherwise = ""
    if join.coordinator_address:
        cause = "--coordinator_address joins several hosts"
    elif options.use_tpu:  # Only a slice's own hosts know how many they are.
        return options
    elif (count := len(Hosts.from_environment())) > 1:
        cause = f"TF_CONFIG lists {count} hosts"
    elif join.joins_slurm:
        cause = f"srun has started {slurm_tasks()} tasks"
        otherwise = " If each task has a --model_dir of its own, pass --num_processes=1."
    else:
        return options
    for_tensorflow = {
        "--engine=tensorflow": options.engine == "tensorflow",
        "--noxla and --eager": options.xla is False,
        "--master": options.is_remote,
    }
    steps = [f"Leave out {flag}." for flag, is_given in for_tensorflow.items() if is_given]
    if not environment.has_jax():
        steps.append(f"JAX and Orbax are not both installed. {environment.JAX_ADVICE}")
    if steps:
        raise UserError(f"{cause}, and only JAX trains on several. {' '.join(steps)}{otherwise}")
    return dataclasses.replace(options, engine="jax")


def _suits_jax(options: DeviceOptions) -> bool:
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
    from pegasus.backend.jax.device import find_gpus

    return bool(find_gpus())


def gpu_advice(options: DeviceOptions) -> str:
    is_barred = any("jax" not in model.engines for model in MODELS.all().values())
    if options.engine != "jax" and (is_barred or not _jax_can_serve(options)):
        return "In a clone of pegasus-trainer, run `pip install '.[gpu]'`, or check nvidia-smi."
    if not (environment.has_jax() and environment.is_installed("jax_plugins")):
        return f"{environment.CUDA_ADVICE} Then leave --engine out."
    from pegasus.backend.jax import device

    return "JAX can, so leave --engine out." if device.find_gpus() else device.gpu_advice()


def _jax_can_serve(options: DeviceOptions) -> bool:
    return not (options.is_remote or options.xla is False)


def _has_nvidia_gpu() -> bool:
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not is_hidden and bool(glob.glob(_NVIDIA_DEVICES))

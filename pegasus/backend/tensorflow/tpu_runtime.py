"""What must hold before TensorFlow is imported, for it to drive a TPU."""

import importlib
import importlib.metadata
import os
import sys

from pegasus.backend import tpu_chips
from pegasus.backend.options import DeviceOptions
from pegasus.errors import UserError

INSTALL = (
    "In a new environment, run `pip install -r requirements-tpu.txt && pip install --no-deps .`"
)


def prepare(options: DeviceOptions) -> None:
    """Readies the environment for a TPU on this machine, if that is what the options ask for."""
    if not options.use_tpu or options.is_remote:
        return
    generation = tpu_chips.generation()
    if generation == "7x":
        raise UserError(
            "TensorFlow does not support TPU7x. Run `pip install '.[jax-tpu]'` in an environment "
            "without tensorflow-tpu, and pass --engine=jax."
        )
    require_tpu_build()
    wanted = {}
    if generation != "v3":  # Which has only the older runtime.
        library = importlib.import_module("libtpu").get_library_path()
        wanted = {
            "NEXT_PLUGGABLE_DEVICE_USE_C_API": "true",
            "TF_PLUGGABLE_DEVICE_LIBRARY_PATH": library,
        }
    if "tensorflow" in sys.modules:
        if os.environ.get("TPU_LOAD_LIBRARY") == "0" or wanted.keys() - os.environ.keys():
            raise UserError("TensorFlow was imported without its TPU. Make the estimator first.")
        return
    # The path is ours even if the VM's image has set one, which is that of another TensorFlow.
    os.environ.update(wanted, TPU_LOAD_LIBRARY="1")


def has_tpu_build() -> bool:
    return _installed("tensorflow-tpu")


def require_tpu_build() -> None:
    if not has_tpu_build():
        raise UserError(
            f"On TensorFlow, --use_tpu needs its TPU build, which is missing. {INSTALL}. Or use "
            "JAX, after `pip install '.[jax-tpu]'`."
        )
    if _installed("tensorflow"):
        raise UserError(
            f"tensorflow and tensorflow-tpu are both installed, over each other's files. {INSTALL}."
        )


def _installed(distribution: str) -> bool:
    return any(importlib.metadata.distributions(name=distribution))

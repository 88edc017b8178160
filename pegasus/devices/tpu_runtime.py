"""What must hold before TensorFlow is imported, for it to drive a TPU."""

import importlib
import importlib.metadata
import os
import sys

from pegasus.devices import tpu_chips
from pegasus.devices.options import DeviceOptions
from pegasus.errors import UserError
from pegasus.params.schema import Params

INSTALL = (
    "In a new environment, run `pip install -r requirements-tpu.txt && pip install --no-deps .`"
)


def prepare(options: DeviceOptions) -> None:
    """Readies the environment for a TPU on this machine, if that is what the options ask for."""
    if not options.use_tpu or options.is_remote:
        return
    generation = tpu_chips.generation()
    if not generation:
        raise UserError(
            "--use_tpu, but this machine has no TPU. Run on a TPU VM, name a TPU with --master, "
            "or remove --use_tpu."
        )
    if generation == "7x":
        raise UserError("TensorFlow does not support TPU7x. Use a TPU from v2 to v6e.")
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


def check_params(params: Params) -> None:
    if params.use_float16:
        raise UserError("A TPU has no float16. Set use_bfloat16=true instead of use_float16.")


def require_tpu_build() -> None:
    if not _installed("tensorflow-tpu"):
        raise UserError(f"--use_tpu needs TensorFlow's TPU build, which is missing. {INSTALL}.")
    if _installed("tensorflow"):
        raise UserError(
            f"tensorflow and tensorflow-tpu are both installed, over each other's files. {INSTALL}."
        )


def _installed(distribution: str) -> bool:
    return any(importlib.metadata.distributions(name=distribution))

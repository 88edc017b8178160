"""What our cases have in common: the device, the model and the figures about them."""

import logging
import math

from benchmarks.accelerator.job import Figures, Job
from pegasus.backend import engines
from pegasus.backend.jax.device import JaxDevice
from pegasus.backend.options import DeviceOptions
from pegasus.models.interface import Model


def open_device(job: Job) -> JaxDevice:
    logging.basicConfig(format="%(levelname)s:%(relativeCreated)d ms: %(message)s")
    logging.getLogger("pegasus").setLevel(logging.INFO)
    device = engines.open_device(DeviceOptions(engine="jax", device=job.device))
    assert isinstance(device, JaxDevice)
    return device


def figures(device: JaxDevice, model: Model) -> Figures:
    kernel = getattr(model, "attention_kernel", None)
    return {
        "device": device.descriptions[0],
        "library": device.library,
        "parameters": sum(math.prod(spec.shape) for spec in model.weight_specs().values()),
        "attention": kernel.name if kernel else "plain",
        "peak_bytes": (device.devices[0].memory_stats() or {}).get("peak_bytes_in_use"),
    }

"""The makers' figures for dense matrix products, against which utilisation is measured."""

import re

# TFLOP/s in 16 bits, and in float32 as TensorFlow runs it: as TensorFloat-32 where a GPU has
# that, and in bfloat16 passes on a TPU. The first pattern that a device's name matches counts.
_PEAKS = {
    "TPU v3": (61.5, 61.5),  # A device is one of the chip's two cores.
    "TPU v4": (275, 275),
    "TPU v5e": (197, 197),
    "TPU v5p": (459, 459),
    "TPU v6e": (918, 918),
    "H100 PCIe": (756, 378),
    "H[12]00(?! NVL)": (989, 495),
    "A100": (312, 156),
    "L4": (121, 60),
    "T4": (65, 8.1),
    "V100-SXM2": (125, 15.7),
}


def flops_per_sec(name: str, compute_type: str) -> float | None:
    for pattern, (narrow, wide) in _PEAKS.items():
        if re.search(rf"\b{pattern}\b", name):
            return 1e12 * (wide if compute_type == "float32" else narrow)
    return None

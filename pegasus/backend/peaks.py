"""The peak speed of each accelerator."""

import re

# The makers' figures for dense matrix products, against which utilisation is measured:
# TFLOP/s in 16 bits, in TensorFloat-32 and in float32. A TPU multiplies float32 in six passes of
# bfloat16. The first pattern that a device's name matches counts.
_PEAKS = {
    "TPU v3": (61.5, 0, 61.5 / 6),  # A device is one of the chip's two cores.
    "TPU v4": (275, 0, 275 / 6),
    "TPU v5e": (197, 0, 197 / 6),
    "TPU v5p": (459, 0, 459 / 6),
    "TPU v6e": (918, 0, 918 / 6),
    "H100 PCIe": (756, 378, 51),
    "H[12]00(?! NVL)": (989, 495, 67),
    "A100": (312, 156, 19.5),
    "L4": (121, 60, 30.3),
    "T4": (65, 0, 8.1),
    "V100-SXM2": (125, 0, 15.7),
}


def peak_flops(name: str, precision: str) -> float | None:
    for pattern, peaks in _PEAKS.items():
        if re.search(rf"\b{pattern}\b", name):
            return 1e12 * peaks[{"tensorfloat32": 1, "float32": 2}.get(precision, 0)]
    return None

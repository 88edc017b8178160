"""Finds this machine's TPU chips. Needs only the standard library, since installers run it.

As a program, prints the requirements file that suits the machine,
or that PEGASUS_TPU=1, jax or 0 asks for.
"""

import os
import pathlib

_PCI_DEVICES = pathlib.Path("/sys/bus/pci/devices")
_GOOGLE = "0x1ae0"
_GENERATIONS = {
    "0x0027": "v3",  # And v2.
    "0x005e": "v4",
    "0x0062": "v5p",
    "0x0063": "v5e",
    "0x006f": "v6e",
    "0x0076": "7x",
    "0x007c": "8t",
    "0x0083": "8i",
}
JAX_ONLY = ("7x", "8t", "8i")


def generation() -> str:
    """Returns "" on a machine without a TPU."""
    for vendor in sorted(_PCI_DEVICES.glob("*/vendor")):
        if vendor.read_text().strip() == _GOOGLE:
            found = _GENERATIONS.get(vendor.with_name("device").read_text().strip())
            if found:
                return found
    return ""


def requirements_file() -> str:
    usual = ({"": "0"} | dict.fromkeys(JAX_ONLY, "jax")).get(generation(), "1")
    names = {"0": "requirements.txt", "jax": "requirements-jax-tpu.txt"}
    return names.get(os.environ.get("PEGASUS_TPU") or usual, "requirements-tpu.txt")


if __name__ == "__main__":
    print(requirements_file())

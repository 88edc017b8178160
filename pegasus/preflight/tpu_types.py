"""Cloud TPU accelerator types, and the topologies that the compiler knows them by."""

import re
from typing import NamedTuple

from pegasus.errors import UserError


class _Generation(NamedTuple):
    counted_per_device: int  # The number in a type's name counts cores for some, chips for others.
    topologies: dict[int, str]  # By number of devices.
    room_gib: float  # What the compiler lets a program have on each.


_FLAT = {1: "1x1", 4: "2x2", 8: "2x4"}
_GENERATIONS = {
    "v3": _Generation(1, {8: "2x2"}, 15.48),
    "v4": _Generation(2, {4: "2x2x1"}, 30.75),
    "v5p": _Generation(2, {4: "2x2x1"}, 95.74),
    "v5e": _Generation(1, _FLAT, 15.75),
    "v6e": _Generation(1, _FLAT, 31.25),
}


class TpuType(NamedTuple):
    name: str
    devices: int
    room_bytes: int
    # A larger slice is compiled as its one-host part, since each device holds the same.
    topology: str
    compiled_devices: int


def parse(name: str) -> TpuType:
    match = re.fullmatch(r"(\w+)-([1-9]\d*)", name.replace("v5litepod", "v5e"))
    if match and (generation := _GENERATIONS.get(match[1])):
        devices, odd = divmod(int(match[2]), generation.counted_per_device)
        compiled = min(devices, max(generation.topologies))
        if compiled in generation.topologies and not odd and not devices % compiled:
            topology = f"{match[1]}:{generation.topologies[compiled]}"
            return TpuType(name, devices, round(generation.room_gib * 2**30), topology, compiled)
    raise UserError(
        f"--tpu_type={name} is not known. Name a {', '.join(_GENERATIONS)} slice, as in v5e-8."
    )

"""Finds out whether a step fits on a type of TPU, and if not, which settings make it fit."""

import copy
import dataclasses
import logging
import re
import tempfile
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pegasus.errors import UserError
from pegasus.params import extensions, overrides
from pegasus.params.fields import Value
from pegasus.params.schema import Params
from pegasus.preflight import toolchain
from pegasus.text.vocabulary import Vocabulary

_log = logging.getLogger(__name__)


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


def parse_tpu_type(name: str) -> TpuType:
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


# For the weights, their summed gradients and one micro-batch's gradients, in float32.
_FIXED_BYTES_A_WEIGHT = 12


class Verdict(NamedTuple):
    fits: bool
    peak_bytes: int  # On each device.
    flops: float  # Of a whole step, on all devices.
    parameters: int


@dataclasses.dataclass(frozen=True)
class Check:
    tpu: TpuType
    num_shards: int
    step: str  # training or decoding.
    num_ids: int
    modules: Sequence[str] = ()  # The user's, imported here already.

    def verdict(self, params: Params) -> Verdict:
        training = self.step == "training"
        # They may need packages that the toolchain lacks, so it gets them only for their model.
        modules = list(self.modules) if extensions.MODELS.is_a_users(params.model_name) else []
        with tempfile.NamedTemporaryFile() as hlo:
            request = {
                "step": self.step,
                "params": params.values(),
                "modules": modules,
                "num_ids": self.num_ids,
                "num_shards": self.num_shards,
                "devices": self.tpu.devices,
                "compiled_devices": self.tpu.compiled_devices if training else 1,
                "topology": self.tpu.topology,
                "hlo": hlo.name,
            }
            lowered = toolchain.run("lowering", request, modules, TPU_LOAD_LIBRARY="0")
            compiled = toolchain.run("compiling", request | lowered)
        # The compiler counts a loop's body once, which for training is one micro-batch.
        repeats = (
            -(-params.batch_size * self.num_shards // params.examples_at_once) if training else 1
        )
        flops = compiled["flops"] * repeats
        return Verdict(compiled["fits"], compiled["peak_bytes"], flops, lowered["parameters"])

    def remedy(self, params: Params, verdict: Verdict) -> tuple[dict[str, Value], Verdict] | None:
        """Returns changes that have been compiled and seen to fit."""
        weight_bytes = verdict.parameters * (8 if self.step == "training" else 4)
        if weight_bytes >= self.tpu.room_bytes:
            return None
        for changes in self._candidates(params, verdict):
            _log.info("Trying %s.", overrides.join(changes))
            tried = self.verdict(overrides.apply(copy.copy(params), overrides.join(changes)))
            if tried.fits:
                return changes, tried
        return None

    def _candidates(self, params: Params, verdict: Verdict) -> Iterator[dict[str, Value]]:
        """Yields settings to try. Smaller micro-batches come first, as they change no result."""
        fixed = verdict.parameters * (_FIXED_BYTES_A_WEIGHT if self.step == "training" else 4)
        share = max(self.tpu.room_bytes - fixed, 0) / max(verdict.peak_bytes - fixed, 1)
        most = min(int(params.examples_at_once * share), params.examples_at_once // 2)
        # Each try takes minutes, so they start from an estimate and fall fast.
        size = 1 << (max(most, 1).bit_length() - 1)
        for smaller in sorted({size, max(size // 2, 1), 1}, reverse=True):
            if smaller < params.examples_at_once:
                yield {"micro_batch_size": smaller}
        if self.step == "training":
            if not params.remat:
                yield {"micro_batch_size": 1, "remat": True}
            if not params.use_bfloat16:
                yield {"micro_batch_size": 1, "remat": True, "use_bfloat16": True}


def most_ids(params: Params) -> int:
    """Returns the most ids that a vocabulary which is yet to be trained can have."""
    return params.vocab_rows or params.vocab_size + len(Vocabulary.RESERVED)

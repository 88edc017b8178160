"""Finds out whether a step fits on a TPU, without one, and which settings make it fit.

The compiler has an environment of its own, the toolchain, since it needs a TensorFlow and a libtpu
that ours cannot hold. `lowering` and `compiling` run there.
"""

import dataclasses
import fcntl
import hashlib
import json
import logging
import os
import pathlib
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from pegasus import environment, files
from pegasus.data.packing import FixedLayout
from pegasus.errors import UserError
from pegasus.params import extensions, overrides
from pegasus.params.fields import Value
from pegasus.params.schema import Params
from pegasus.text.vocabulary.interface import RESERVED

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
_USUAL_EXAMPLES_A_ROW = 4  # A fused kernel keeps a few numbers a slot for each.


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
    teacher: Params | None = None

    def verdict(self, params: Params) -> Verdict:
        training = self.step == "training"
        # A user's modules may need packages that the toolchain lacks, so only a model gets them.
        models = [each.model_name for each in (params, self.teacher) if each]
        modules = list(self.modules) if any(map(extensions.MODELS.is_a_users, models)) else []
        with tempfile.NamedTemporaryFile() as hlo:
            request = {
                "step": self.step,
                "params": params.values(),
                "teacher": self.teacher and self.teacher.values(),
                "modules": modules,
                "num_ids": self.num_ids,
                "num_shards": self.num_shards,
                "devices": self.tpu.devices,
                "compiled_devices": self.tpu.compiled_devices if training else 1,
                "topology": self.tpu.topology,
                "hlo": hlo.name,
            }
            lowered = _run_in_toolchain("lowering", request, modules, TPU_LOAD_LIBRARY="0")
            compiled = _run_in_toolchain("compiling", request | lowered)
        # The compiler counts a loop's body once, which for training is one micro-batch.
        repeats = (
            -(-params.batch_size * self.num_shards // params.examples_at_once) if training else 1
        )
        flops = compiled["flops"] * repeats
        fits, peak = compiled["fits"], compiled["peak_bytes"]
        if not training and params.compute_type != "float32":
            # The search reads a rounded copy, and the weights stay on the device beside it.
            peak += 4 * lowered["parameters"]
            fits = fits and peak <= self.tpu.room_bytes
        return Verdict(fits, peak, flops, lowered["parameters"])

    def remedy(self, params: Params, verdict: Verdict) -> tuple[dict[str, Value], Verdict] | None:
        """Returns changes that have been compiled and seen to fit."""
        weight_bytes = verdict.parameters * self._bytes_a_weight(params, trained=8)
        if weight_bytes >= self.tpu.room_bytes:
            return None
        for changes in self._candidates(params, verdict):
            _log.info("Trying %s.", overrides.join(changes))
            tried = self.verdict(params.replace(**changes))
            if tried.fits:
                return changes, tried
        return None

    def _bytes_a_weight(self, params: Params, trained: int) -> int:
        """A lower bound. A frozen weight has no gradient, and may be held in bfloat16."""
        if self.step != "training":
            return 4 if params.compute_type == "float32" else 6
        return 2 if params.freeze or params.lora_rank else trained

    def _candidates(self, params: Params, verdict: Verdict) -> Iterator[dict[str, Value]]:
        """Yields settings to try. Smaller micro-batches come first, as they change no result."""
        fixed = verdict.parameters * self._bytes_a_weight(params, _FIXED_BYTES_A_WEIGHT)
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
            if params.compute_type == "float32":
                yield {"micro_batch_size": 1, "remat": True, "precision": "bfloat16"}


def padded_layout(params: Params, global_batch_size: int, replicas: int) -> FixedLayout:
    """Returns the largest shape that a run with these params can have."""
    rows = params.examples_at_once
    widths, overflows = (
        (params.input_width, params.target_width),
        global_batch_size > rows * replicas,
    )
    return FixedLayout(rows, *widths, _USUAL_EXAMPLES_A_ROW, float(overflows))


def most_ids(params: Params) -> int:
    """Returns the most ids that a vocabulary which is yet to be trained can have."""
    return (params.vocab_rows or params.vocab_size + len(RESERVED)) + len(params.added_tokens)


_PACKAGE = pathlib.Path(__file__).parent.parent
_REQUIREMENTS = _PACKAGE / "preflight/requirements.txt"
# No chip, no metadata host and no lock against other compilations.
_OFFLINE = {
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    "TPU_LOG_DIR": "disabled",
}


def _toolchain_directory() -> pathlib.Path:
    """Returns the toolchain's directory. It is named after the pins, so it is never stale."""
    pins = hashlib.sha256(_REQUIREMENTS.read_bytes()).hexdigest()[:12]
    return environment.cache_directory() / f"preflight-{pins}"


def has_toolchain() -> bool:
    return (_toolchain_directory() / "ready").exists() and (
        _toolchain_directory() / "bin/python"
    ).exists()


def install_toolchain() -> None:
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise UserError("The TPU compiler runs on x86-64 Linux only. Use such a machine.")
    home = _toolchain_directory()
    with files.reported(f"install into {home}", "Point XDG_CACHE_HOME at 3 GB of room."):
        home.parent.mkdir(parents=True, exist_ok=True)
        with home.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not has_toolchain():
                _log.info("Installing the TPU compiler. It takes a few minutes and 3 GB.")
                _install(_python(), "-m", "venv", "--clear", home)
                # The pins are complete, and put a newer libtpu in place of tensorflow-tpu's.
                _install(
                    home / "bin/python", "-m", "pip", "install", "--no-deps", "-r", _REQUIREMENTS
                )
                (home / "ready").touch()
    _log.info("The TPU compiler is in %s.", home)


def _run_in_toolchain(
    module: str, request: dict[str, Any], imports: Iterable[str] = (), **variables: str
) -> dict[str, Any]:
    """Runs a module of this package there. It reads JSON, and prints JSON as its last line."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(
            ("TF_", "TPU_", "JAX_", "XLA_", "LIBTPU_", "NEXT_PLUGGABLE", "PYTHON")
        )
    }
    with tempfile.TemporaryDirectory() as path:
        # Only our package is linked, since its directory may also hold another TensorFlow.
        pathlib.Path(path, "pegasus").symlink_to(_PACKAGE.absolute())
        for top in {name.partition(".")[0] for name in imports}:
            loaded = sys.modules[top]
            place = pathlib.Path(next(iter(getattr(loaded, "__path__", [loaded.__file__]))))
            pathlib.Path(path, place.name).symlink_to(place.absolute())
        result = subprocess.run(
            [
                _toolchain_directory() / "bin/python",
                "-B",
                "-P",
                "-m",
                f"pegasus.preflight.{module}",
            ],
            input=json.dumps(request),
            env=inherited | _OFFLINE | variables | {"PYTHONPATH": path},
            capture_output=True,
            text=True,
        )
    if result.returncode == -9:
        raise UserError(
            "The compiler was killed, probably for lack of memory. Use a larger machine."
        )
    if result.returncode:
        raise RuntimeError(f"{module} failed:\n{result.stderr[-4000:]}")
    answer: dict[str, Any] = json.loads(result.stdout.splitlines()[-1])
    return answer


def _python() -> str:
    if sys.version_info < (3, 13):
        return sys.executable
    if found := shutil.which("python3.12") or shutil.which("python3.11"):
        return found
    raise UserError("TensorFlow's TPU build needs Python 3.11 or 3.12. Put one on the PATH.")


def _install(*command: str | pathlib.Path) -> None:
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, env=variables, capture_output=True, text=True)
    if result.returncode:
        raise UserError(
            f"Installing the TPU compiler failed:\n{result.stderr[-2000:].strip()}\n"
            "Check the network and the free space, and run --setup again."
        )

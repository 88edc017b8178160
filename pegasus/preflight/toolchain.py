"""The compiler's own environment, which holds a TensorFlow and a libtpu that ours cannot."""

import fcntl
import hashlib
import json
import logging
import os
import pathlib
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from typing import Any

from pegasus import environment, files
from pegasus.errors import UserError

_log = logging.getLogger(__name__)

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


def directory() -> pathlib.Path:
    """Returns the toolchain's directory. It is named after the pins, so it is never stale."""
    pins = hashlib.sha256(_REQUIREMENTS.read_bytes()).hexdigest()[:12]
    return environment.cache_directory() / f"preflight-{pins}"


def is_ready() -> bool:
    return (directory() / "ready").exists() and (directory() / "bin/python").exists()


def set_up() -> None:
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise UserError("The TPU compiler runs on x86-64 Linux only. Use such a machine.")
    home = directory()
    with files.reported(f"install into {home}", "Point XDG_CACHE_HOME at 3 GB of room."):
        home.parent.mkdir(parents=True, exist_ok=True)
        with home.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not is_ready():
                _log.info("Installing the TPU compiler. It takes a few minutes and 3 GB.")
                _install(_python(), "-m", "venv", "--clear", home)
                # The pins are complete, and put a newer libtpu in place of tensorflow-tpu's.
                _install(
                    home / "bin/python", "-m", "pip", "install", "--no-deps", "-r", _REQUIREMENTS
                )
                (home / "ready").touch()
    _log.info("The TPU compiler is in %s.", home)


def run(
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
        # Only what is needed: its neighbours may include another TensorFlow.
        pathlib.Path(path, "pegasus").symlink_to(_PACKAGE.absolute())
        for top in {name.partition(".")[0] for name in imports}:
            loaded = sys.modules[top]
            place = pathlib.Path(next(iter(getattr(loaded, "__path__", [loaded.__file__]))))
            pathlib.Path(path, place.name).symlink_to(place.absolute())
        result = subprocess.run(
            [directory() / "bin/python", "-B", "-P", "-m", f"pegasus.preflight.{module}"],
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

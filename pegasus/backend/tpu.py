"""What TensorFlow needs for a TPU: settings made before its import, and the hosts' addresses."""

import importlib
import importlib.metadata
import logging
import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from pegasus import environment
from pegasus.backend import tpu_chips
from pegasus.backend.options import DeviceOptions
from pegasus.errors import Failure, UserError

_log = logging.getLogger(__name__)

INSTALL = (
    "In a new environment, run `pip install -r requirements-tpu.txt && pip install --no-deps .`"
)


def prepare(options: DeviceOptions) -> None:
    """Readies the environment for a TPU on this machine, if that is what the options ask for."""
    if not options.use_tpu or options.is_remote:
        return
    generation = tpu_chips.generation()
    if generation in tpu_chips.JAX_ONLY:
        raise UserError(
            f"TensorFlow does not support TPU{generation}. Run `pip install '.[jax-tpu]'` in an "
            "environment without tensorflow-tpu, and pass --engine=jax."
        )
    require_tpu_build()
    wanted = {}
    if generation != "v3":  # v3 has only the older runtime.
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
    os.environ.update(wanted)
    environment.allow_libtpu()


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


Result = TypeVar("Result")

_ANSWER_SECONDS = 15
_CONNECT_SECONDS = 5
_POLL_SECONDS = 10
_DEFAULT_PORT = "8470"
_NEVER_READY = ("PREEMPTED", "TERMINATED", "STOPPED", "DELETING")


def addresses(options: DeviceOptions) -> list[str]:
    """Returns a HOST:PORT for each host, every one of which takes connections."""
    if options.names_a_tpu:
        found = _of_healthy_tpu(options)
    else:
        parts = (part.strip().removeprefix("grpc://") for part in options.master.split(","))
        found = [part if ":" in part else f"{part}:{_DEFAULT_PORT}" for part in parts]
    for address in found:
        host, _, port = address.rpartition(":")
        try:
            socket.create_connection((host, int(port)), _CONNECT_SECONDS).close()
        except (OSError, ValueError, OverflowError) as error:
            raise UserError(
                f"No TPU worker answers at {address} ({error}). Check --master, and that the TPU "
                "runs a TensorFlow pod image. On a single TPU VM, leave --master empty."
            ) from None
    return found


def _of_healthy_tpu(options: DeviceOptions) -> list[str]:
    try:
        from cloud_tpu_client import Client
    except ImportError:
        raise UserError(f"Finding a TPU by name needs cloud-tpu-client. {INSTALL}.") from None

    name, deadline = options.master, time.monotonic() + options.connect_timeout_secs
    # Without a zone or a project, it asks the metadata host of the VM that we may not be on.
    client = _answer(
        lambda: Client(name, options.tpu_zone or None, options.gcp_project or None),
        f'Cannot tell where the TPU "{name}" is',
        "Set --tpu_zone and --gcp_project.",
    )

    def ask(question: Callable[[], Any]) -> Any:
        fix = "Check --master, --tpu_zone, --gcp_project and your Google credentials."
        return _answer(question, f'Cannot look up the TPU "{name}"', fix)

    while (status := (ask(client.state), ask(client.health))) != ("READY", "HEALTHY"):
        condition = f'The TPU "{name}" is {status[0]}, with health {status[1] or "unknown"}'
        if status[0] in _NEVER_READY:
            raise Failure(f"{condition}. Start it or create it again.")
        if time.monotonic() >= deadline:
            raise Failure(
                f"{condition}, after {options.connect_timeout_secs:g} s. Check it, or raise "
                "--connect_timeout_secs."
            )
        _log.info("%s. Waiting.", condition)
        time.sleep(max(min(_POLL_SECONDS, deadline - time.monotonic()), 0))
    return [f"{host['ipAddress']}:{host['port']}" for host in ask(client.network_endpoints)]


def _answer(question: Callable[[], Result], failure: str, fix: str) -> Result:
    """Asks the client with a time limit, and turns its many kinds of error into one."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(question())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    try:
        return future.result(_ANSWER_SECONDS)
    except Exception as error:
        cause = " ".join(str(error).rpartition("Exception: ")[2].split()) or "no answer"
        raise UserError(f"{failure} ({cause}). {fix}") from None

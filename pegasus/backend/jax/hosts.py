"""Joins several hosts through `jax.distributed`."""

import contextlib
import ctypes
import logging
import os
import signal
import socket
from collections.abc import Iterator
from typing import Any

import numpy as np

from pegasus import files, terminal
from pegasus.backend.hosts import Hosts
from pegasus.backend.jax import jax
from pegasus.backend.options import DeviceOptions, HostOptions, slurm_tasks
from pegasus.errors import LostContact, UserError

_log = logging.getLogger(__name__)

_AGAIN = "Start the same command on every host again, to go on from the last checkpoint."
# How the libraries that JAX communicates through name themselves in an error.
_CONTACT_WORDS = ("Gloo", "NCCL", "coordination service", "CoordinationService")


def join(options: DeviceOptions, named: HostOptions) -> None:
    """Waits for the other hosts, if there are any. It must come before JAX's first device."""
    if jax.distributed.is_initialized():
        return
    listed = Hosts.from_environment()
    if named.coordinator_address:
        _initialize(options, named.coordinator_address, named.num_processes, named.process_id)
    elif options.use_tpu:
        try:
            _initialize(options)
        except (ValueError, OSError) as error:  # As in a notebook. A TPU of one host still works.
            _log.info("No other host was joined: %s", error)
    elif len(listed) > 1:
        _initialize(options, listed.addresses[0], len(listed), listed.index)
    elif named.joins_slurm:
        own_gpus: list[int] | None = [] if _sees_only_its_own_gpus() else None
        _initialize(options, local_device_ids=own_gpus, cluster_detection_method="slurm")


def _sees_only_its_own_gpus() -> bool:
    """Otherwise JAX gives a task the one GPU that has the task's number on its node."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    has_its_node = os.environ.get("SLURM_STEP_NUM_NODES") == str(slurm_tasks())
    is_bound = "SLURM_GPUS_PER_TASK" in os.environ or (visible is not None and "," not in visible)
    return has_its_node or is_bound


def _initialize(options: DeviceOptions, *place: Any, **detection: Any) -> None:
    if place:
        detection["cluster_detection_method"] = "deactivate"
        (name, _, port), is_first = place[0].rpartition(":"), place[2] == 0
        if name in ("localhost", "127.0.0.1"):
            detection["coordinator_bind_address"] = place[0]
        if is_first:  # JAX would crash.
            with files.reported(f"listen at {place[0]}", "Name a free port."):
                socket.create_server(("127.0.0.1", int(port))).close()
    # It would take SIGTERM for itself, and the trainer must see that to save.
    jax.config.update("jax_enable_preemption_service", False)
    _log.info("Joining the other hosts, if there are any.")
    before = _on_abort(_ABORT_HANDLER)
    try:
        with terminal.busy("waiting for the other hosts"):
            jax.distributed.initialize(
                *place,
                initialization_timeout=round(options.connect_timeout_secs),
                **detection,
            )
    except RuntimeError as error:
        raise UserError(f"JAX cannot join the other hosts ({error}). Use a new process.") from None
    finally:
        if not jax.distributed.is_initialized():
            _on_abort(before)


def _end_as_retryable(_: int) -> None:
    cause = "JAX has ended this host, as it does when another is lost or does not start in time."
    with contextlib.suppress(OSError):
        os.write(2, f"Error: {cause} {_AGAIN}\n".encode())
    os._exit(1)


_ABORT_HANDLER = ctypes.CFUNCTYPE(None, ctypes.c_int)(_end_as_retryable)


def _on_abort(handler: Any) -> Any:
    """JAX aborts in a thread of its own, which ends the process before Python's handlers run."""
    install = ctypes.CDLL(None).signal
    install.argtypes, install.restype = (ctypes.c_int, ctypes.c_void_p), ctypes.c_void_p
    return install(signal.SIGABRT, handler)


def joined() -> Hosts:
    count = jax.process_count()
    if count == 1:
        return Hosts()
    return Hosts(tuple(f"number {n}" for n in range(count)), jax.process_index(), _all_gather)


def _all_gather(values: np.ndarray) -> np.ndarray:
    from jax.experimental import multihost_utils  # noqa: TID251

    with lost_hosts_reported():  # JAX has no int64 unless it is told to.
        return np.asarray(multihost_utils.process_allgather(values.view(np.int32))).view(np.int64)


@contextlib.contextmanager
def lost_hosts_reported() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        text = " ".join(str(error).split())
        if isinstance(error, UserError) or not any(word in text for word in _CONTACT_WORDS):
            raise
        raise LostContact(f"Lost contact with another host ({text[-600:]}). {_AGAIN}") from error

"""Joins several hosts through `jax.distributed`, each listening at one address."""

import contextlib
import ctypes
import dataclasses
import logging
import os
import signal
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pegasus import environment, terminal
from pegasus.backend import addresses
from pegasus.backend.hosts import Hosts, has_joined
from pegasus.backend.jax import jax
from pegasus.backend.options import DeviceOptions, HostOptions, slurm_tasks
from pegasus.errors import Failure, LostContact, UserError

_log = logging.getLogger(__name__)

_AGAIN = "Start the same command on every host again, to go on from the last checkpoint."
# How the libraries that JAX communicates through name themselves in an error.
_CONTACT_WORDS = ("Gloo", "NCCL", "coordination service", "CoordinationService")


@dataclasses.dataclass(frozen=True)
class _Cluster:
    coordinator: str  # The first host's HOST:PORT.
    count: int
    index: int
    gpus: Sequence[int] | None = None  # Those that this host may use. Empty or None means all.
    addresses: Sequence[str] = ()  # Of all hosts. Only TF_CONFIG gives them.
    spans_machines: bool = False  # False if that is not known.


def join(options: DeviceOptions, named: HostOptions) -> Sequence[str]:
    """Waits for the other hosts, if there are any. It must come before JAX's first device.

    Returns the addresses of all hosts, where they are known.
    """
    if jax.distributed.is_initialized():
        return ()
    try:
        cluster = _find_cluster(options, named)
        if cluster and cluster.count > 1:
            _initialize(cluster, options.connect_timeout_secs)
    except Failure:
        raise
    except RuntimeError as error:
        raise UserError(f"JAX cannot join the other hosts ({error}). Use a new process.") from None
    return cluster.addresses if cluster else ()


def _find_cluster(options: DeviceOptions, named: HostOptions) -> _Cluster | None:
    if named.coordinator_address:
        return _Cluster(named.coordinator_address, named.num_processes or 1, named.process_id or 0)
    if options.use_tpu:
        try:
            return _detected(options)
        except (ValueError, OSError) as error:  # As in a notebook. A TPU of one host still works.
            _log.info("No other host was joined: %s", error)
            return None
    if len(listed := Hosts.from_environment()) > 1:
        every = listed.addresses
        spans_machines = not all(map(addresses.is_this_machine, every[1:]))
        return _Cluster(every[0], len(every), listed.index, None, every, spans_machines)
    if named.joins_slurm:
        if not (cluster := _detected(options, "slurm", [] if _sees_only_its_own_gpus() else None)):
            raise UserError(
                "SLURM_NTASKS counts several tasks, but Slurm's other variables are missing. Pass "
                "them on to this process, or pass --num_processes=1."
            )
        spans_machines = os.environ.get("SLURM_STEP_NUM_NODES", "1") != "1"
        return dataclasses.replace(cluster, spans_machines=spans_machines)
    return None


def _detected(
    options: DeviceOptions, method: str | None = None, gpus: Sequence[int] | None = None
) -> _Cluster | None:
    """JAX's public call would detect the hosts too, but then listen on every interface."""
    from jax._src.clusters import ClusterEnv  # noqa: TID251

    if chosen := os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        gpus = list(map(int, chosen.split(",")))
    address, timeout = os.environ.get("JAX_COORDINATOR_ADDRESS"), options.connect_timeout_secs
    try:
        address, count, index, gpus = ClusterEnv.auto_detect_unset_distributed_params(
            address, None, None, gpus, method, round(timeout)
        )
    except KeyError:  # One of Slurm's variables.
        return None
    return _Cluster(address, count, index, gpus) if address and count else None


def _sees_only_its_own_gpus() -> bool:
    """Otherwise JAX gives a task the one GPU that has the task's number on its node."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    has_its_node = os.environ.get("SLURM_STEP_NUM_NODES") == str(slurm_tasks())
    is_bound = "SLURM_GPUS_PER_TASK" in os.environ or (visible is not None and "," not in visible)
    return has_its_node or is_bound


def _initialize(cluster: _Cluster, timeout_secs: float) -> None:
    coordinator, bound = cluster.coordinator, os.environ.get("JAX_COORDINATOR_BIND_ADDRESS")
    ips = addresses.resolve(coordinator, timeout_secs)
    if cluster.index == 0 and not bound:
        own = addresses.of_coordinator(coordinator, ips, cluster.spans_machines)
        bound = addresses.with_port(own, addresses.split(coordinator)[1])
    else:
        named = cluster.addresses[cluster.index] if cluster.addresses else coordinator
        own = addresses.of_worker(named, ips)
    where = str(own) if cluster.index else bound
    _log.info(
        "Joining %d hosts as number %d, listening at %s.", cluster.count, cluster.index, where
    )
    # It would take SIGTERM for itself, and the trainer must see that to save.
    jax.config.update("jax_enable_preemption_service", False)
    late = (
        f"The hosts did not all meet at {coordinator} in {timeout_secs:g} s. Check that each was "
        f"started once and can reach the first, or raise --connect_timeout_secs. This one listened "
        f"at {where}."
    )
    with _abort_reported(late), _ended_by_signals(), terminal.busy("waiting for the other hosts"):
        jax.distributed.initialize(
            coordinator,
            cluster.count,
            cluster.index,
            cluster.gpus,
            cluster_detection_method="deactivate",
            initialization_timeout=round(timeout_secs),
            coordinator_bind_address=bound,
        )
    _on_abort(_ABORT_HANDLER)
    _bind_gloo(str(own))
    has_joined.set()


def _bind_gloo(ip: str) -> None:
    """Gloo sums over CPUs. JAX has no setting for its address, and would take the hostname's."""
    from jax._src import distributed, xla_bridge  # noqa: TID251
    from jax._src.lib import _jax  # noqa: TID251

    def cpu_client() -> Any:
        gloo = _jax.make_gloo_tcp_collectives(distributed.global_state.client, hostname=ip)
        return xla_bridge.make_cpu_client(gloo)

    if jax.config.jax_cpu_collectives_implementation == "gloo":
        xla_bridge.register_backend_factory("cpu", cpu_client, fail_quietly=False)


@contextlib.contextmanager
def _ended_by_signals() -> Iterator[None]:
    """Python runs no handler while JAX waits. There is nothing to save yet."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in environment.STOP_SIGNALS:
                if callable(signal.getsignal(number)):
                    stack.callback(signal.signal, number, signal.signal(number, signal.SIG_DFL))
        yield


def _abort_handler(message: str) -> Any:
    def end_as_retryable(_: int) -> None:
        with contextlib.suppress(OSError):
            os.write(2, f"Error: {message}\n".encode())
        os._exit(1)

    return ctypes.CFUNCTYPE(None, ctypes.c_int)(end_as_retryable)


_ABORT_HANDLER = _abort_handler(
    f"JAX has ended this host, as it does when another is lost. {_AGAIN}"
)


@contextlib.contextmanager
def _abort_reported(message: str) -> Iterator[None]:
    handler = _abort_handler(message)  # C holds no reference to it.
    before = _on_abort(handler)
    try:
        yield
    finally:
        _on_abort(before)


def _on_abort(handler: Any) -> Any:
    """JAX aborts in a thread of its own, which ends the process before Python's handlers run."""
    install = ctypes.CDLL(None).signal
    install.argtypes, install.restype = (ctypes.c_int, ctypes.c_void_p), ctypes.c_void_p
    return install(signal.SIGABRT, handler)


def joined(names: Sequence[str]) -> Hosts:
    count = jax.process_count()
    if count == 1:
        return Hosts()
    names = names or [f"number {n}" for n in range(count)]
    return Hosts(tuple(names), jax.process_index(), _all_gather)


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

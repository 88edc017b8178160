"""Joins the hosts of TF_CONFIG into one strategy."""

import contextlib
import dataclasses
import functools
import socket
import time
from collections.abc import Iterator

import numpy as np

from pegasus import files
from pegasus.backend.hosts import Hosts
from pegasus.backend.tensorflow.library import tf
from pegasus.errors import LostContact

# How TensorFlow reports a peer that has gone, depending on what it was doing.
_CONTACT_ERRORS = (
    tf.errors.UnavailableError,
    tf.errors.AbortedError,
    tf.errors.CancelledError,
    tf.errors.DeadlineExceededError,
    tf.errors.FailedPreconditionError,
    tf.errors.UnknownError,
)


def joined(hosts: Hosts, timeout_secs: float) -> tuple[Hosts, tf.distribute.Strategy]:
    """Waits for the other hosts."""
    strategy = _join(hosts, timeout_secs)

    def total(table: np.ndarray) -> np.ndarray:
        with losses_reported():
            replicas = strategy.num_replicas_in_sync // len(hosts)
            each = strategy.experimental_distribute_values_from_function(
                lambda _: tf.constant(table)
            )
            return np.asarray(strategy.reduce("SUM", each, axis=None) // replicas)

    return dataclasses.replace(hosts, total=total), strategy


@contextlib.contextmanager
def losses_reported() -> Iterator[None]:
    try:
        yield
    except _CONTACT_ERRORS as error:
        raise LostContact(
            f"Lost contact with another host ({type(error).__name__}). Start the same command on "
            "every host again, to go on from the last checkpoint."
        ) from error


@functools.cache
def _join(hosts: Hosts, timeout_secs: float) -> tf.distribute.Strategy:
    _meet(hosts, timeout_secs)
    return tf.distribute.MultiWorkerMirroredStrategy()


def _meet(hosts: Hosts, timeout_secs: float) -> None:
    """Returns once every host listens. TensorFlow would wait for ever, and deaf to signals."""
    own, deadline = hosts.addresses[hosts.index], time.monotonic() + timeout_secs
    name, port = _split(own)
    interface = name if name in ("localhost", "127.0.0.1") else ""
    with files.reported(f"listen at {own}", "Give TF_CONFIG a free port."):
        listener = socket.create_server((interface, port), backlog=2 * len(hosts))
    with listener:
        for other in hosts.addresses:
            while other != own and not _listens(other):
                if time.monotonic() > deadline:
                    raise LostContact(
                        f"The host {other} of TF_CONFIG did not answer in {timeout_secs:g} s. "
                        "Check that it was started, or raise --connect_timeout_secs."
                    )
                time.sleep(0.2)


def _listens(address: str) -> bool:
    with contextlib.suppress(OSError), socket.create_connection(_split(address), timeout=5):
        return True
    return False


def _split(address: str) -> tuple[str, int]:
    name, _, port = address.rpartition(":")
    return name, int(port)

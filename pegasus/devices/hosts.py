"""The processes that train together, as TF_CONFIG lists them, and how they agree."""

import contextlib
import dataclasses
import functools
import json
import os
import re
import socket
import time
import zlib
from collections.abc import Iterator, Mapping
from typing import Self

import numpy as np

from pegasus import files
from pegasus.backend import tf
from pegasus.errors import LostContact, UserError

_EXAMPLE = '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}'
# How TensorFlow reports a peer that has gone, depending on what it was doing.
_CONTACT_ERRORS = (
    tf.errors.UnavailableError,
    tf.errors.AbortedError,
    tf.errors.CancelledError,
    tf.errors.DeadlineExceededError,
    tf.errors.FailedPreconditionError,
    tf.errors.UnknownError,
)


@dataclasses.dataclass(frozen=True)
class Hosts:
    """Every host must make the same calls in the same order."""

    addresses: tuple[str, ...] = ("",)
    index: int = 0
    strategy: tf.distribute.Strategy | None = None

    @classmethod
    def from_environment(cls) -> Self:
        text = os.environ.get("TF_CONFIG", "").strip()
        try:
            config = json.loads(text or "{}")
            if not config.get("cluster"):
                return cls()
            jobs = {job: config["cluster"].get(job, []) for job in ("chief", "worker")}
            addresses = (*jobs["chief"], *jobs["worker"])
            own = jobs[config["task"]["type"]][int(config["task"]["index"])]
            are_distinct = len(set(addresses)) == len(addresses)
            valid = config["cluster"].keys() <= jobs.keys() and are_distinct
            if valid and all(re.fullmatch(r".+:\d{1,5}", address) for address in addresses):
                return cls(addresses, addresses.index(own))
        except (ValueError, LookupError, TypeError, AttributeError):
            pass
        raise UserError(
            "Cannot use TF_CONFIG. It must list distinct chief and worker addresses only, and this "
            f"task among them, as in {_EXAMPLE}."
        )

    def __len__(self) -> int:
        return len(self.addresses)

    @property
    def is_chief(self) -> bool:
        """The chief alone writes."""
        return self.index == 0

    def joined(self, timeout_secs: float) -> Self:
        """Waits for the other hosts."""
        return dataclasses.replace(self, strategy=_join(self, timeout_secs))

    def any(self, wish: bool) -> bool:
        return bool(self._gather([wish]).any())

    def require_same(self, facts: Mapping[str, object], fix: str) -> None:
        marks = self._gather([zlib.crc32(repr(fact).encode()) for fact in facts.values()])
        for name, of_hosts in zip(facts, marks.T, strict=True):
            if (odd := np.flatnonzero(of_hosts != of_hosts[0])).size:
                chief, other = self.addresses[0], self.addresses[odd[0]]
                self.part()
                raise UserError(f"The hosts {chief} and {other} differ in {name}. {fix}")

    def part(self) -> None:
        """Lets the others receive the last answer before this host goes."""
        with contextlib.suppress(LostContact):
            self.any(False)

    def _gather(self, values: list[int]) -> np.ndarray:
        """Returns [hosts, values]."""
        table = np.zeros((len(self), len(values)), np.int64)
        table[self.index] = values
        if not self.strategy:
            return table
        with losses_reported():
            replicas = self.strategy.num_replicas_in_sync // len(self)
            each = self.strategy.experimental_distribute_values_from_function(
                lambda _: tf.constant(table)
            )
            return np.asarray(self.strategy.reduce("SUM", each, axis=None) // replicas)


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

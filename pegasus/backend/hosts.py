"""The processes that train together, and how they keep in step."""

import contextlib
import dataclasses
import json
import os
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar

import numpy as np

from pegasus.backend.options import is_address
from pegasus.errors import Failure, LostContact, UserError

_EXAMPLE = '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}'
_KNOWN_TO_ALL = "_known_to_all_hosts"  # An attribute of an error that `together` has passed on.
_LEAST_WORDS = 512
_LEAVING_SECONDS = 10

Item = TypeVar("Item")
has_joined = threading.Event()  # Set once this process has met other hosts.


@dataclasses.dataclass(frozen=True)
class Hosts:
    """The methods that compare hosts block, so every host must call them in the same order."""

    addresses: tuple[str, ...] = ("",)  # Or other names, where only JAX knows the addresses.
    index: int = 0
    # From this host's int64 [N] to [hosts, N]. The engine provides it once they have met.
    all_gather: Callable[[np.ndarray], np.ndarray] = np.atleast_2d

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
            if valid and all(map(is_address, addresses)):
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
        """The chief writes every file, but for the others' shards of a checkpoint."""
        return self.index == 0

    def any(self, wish: bool) -> bool:
        return bool(self._gather([wish]).any())

    def largest(self, value: int) -> int:
        return int(self._gather([value]).max())

    def exchange(self, value: Any) -> list[Any]:
        """Takes anything that JSON can hold, and returns each host's."""
        text = json.dumps(value).encode()
        # An engine may compile for each size, so there are only a few.
        words = max(1 << (self.largest(len(text)) // 8).bit_length(), _LEAST_WORDS)
        rows = self.all_gather(np.frombuffer(text.ljust(8 * words), np.int64))
        return [json.loads(row.tobytes()) for row in rows]

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Surrounds work that each host does alone. If it fails on one, it fails alike on all."""
        try:
            yield
        except LostContact:
            raise
        except Exception as error:
            if not hasattr(error, _KNOWN_TO_ALL):
                setattr(error, _KNOWN_TO_ALL, True)
                with contextlib.suppress(LostContact):
                    self._gather([2 if isinstance(error, UserError) else 1])
                    self.part()
            raise
        self.check()

    def in_step(self, items: Iterator[Item]) -> Iterator[Item]:
        """Yields the items, each of which the hosts make `together`."""
        while True:
            with self.together():
                item = next(items, None)
            if item is None:
                return
            yield item

    def check(self) -> None:
        """Fails if another host has. Within `together`, it must come before any joint work."""
        if (outcomes := self._gather([0])).any():
            self.part()
            error = (UserError if outcomes.max() == 2 else Failure)(
                f"The host {self.addresses[outcomes.argmax()]} has stopped. Its log says why."
            )
            setattr(error, _KNOWN_TO_ALL, True)
            raise error

    def require_same(self, facts: Mapping[str, object], fix: str) -> None:
        marks = self._gather([zlib.crc32(repr(fact).encode()) for fact in facts.values()])
        for name, of_hosts in zip(facts, marks.T, strict=True):
            if (odd := np.flatnonzero(of_hosts != of_hosts[0])).size:
                chief, other = self.addresses[0], self.addresses[odd[0]]
                self.part()
                raise UserError(f"The hosts {chief} and {other} differ in {name}. {fix}")

    def part(self) -> None:
        """Waits for the other hosts, so that none is left waiting for an answer from this one."""
        with contextlib.suppress(LostContact):
            self.any(False)

    def _gather(self, values: Sequence[int]) -> np.ndarray:
        return self.all_gather(np.array(values, np.int64))


@contextlib.contextmanager
def leaving_promptly() -> Iterator[None]:
    """Surrounds a whole program. If that fails, it waits only briefly for the other hosts to end.

    JAX waits five minutes for them, while they may be waiting for an answer from this one.
    """
    try:
        yield
    except BaseException as error:
        status = error.code if isinstance(error, SystemExit) else 1
        if status and has_joined.is_set():
            timer = threading.Timer(
                _LEAVING_SECONDS, os._exit, [status if type(status) is int else 1]
            )
            timer.daemon = True
            timer.start()
        raise

"""The processes that train together, as TF_CONFIG lists them, and how they agree."""

import contextlib
import dataclasses
import json
import os
import re
import zlib
from collections.abc import Callable, Mapping
from typing import Self

import numpy as np

from pegasus.errors import LostContact, UserError

_EXAMPLE = '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}'


@dataclasses.dataclass(frozen=True)
class Hosts:
    """Every host must make the same calls in the same order."""

    addresses: tuple[str, ...] = ("",)
    index: int = 0
    # Sums an array over the hosts. The engine provides it once they have met.
    total: Callable[[np.ndarray], np.ndarray] = np.asarray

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
        return self.total(table)

"""Spreads work that needs no gradient, such as decoding, over the devices."""

import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from pegasus.backend.device import Device
from pegasus.backend.hosts import Hosts
from pegasus.backend.ops import Tensor

Task = TypeVar("Task")
Result = TypeVar("Result")


class DevicePool:
    """Deals independent tasks out to a process's devices, each with its copy of the weights.

    With sharded weights, all the devices of all hosts work on one task after another.
    """

    def __init__(
        self, device: Device, weights: Mapping[str, Tensor], hosts: Hosts | None = None
    ) -> None:
        """`hosts` are those that give the same tasks to a pool of their own."""
        is_sharded = device.options.is_sharded
        self._device, count = device, 1 if is_sharded else len(device.descriptions)
        self._hosts = hosts or Hosts()
        # Two threads on one device other than CPU:0 can be handed each other's small arguments.
        self._numbers = [0] * device.batches_at_once if count == 1 else list(range(count))
        self._weights_on = functools.cache(lambda _: {k: device.put(w) for k, w in weights.items()})

    def map_over_hosts(
        self, work: Callable[[dict[str, Tensor], Task], Iterable[np.ndarray]], tasks: Sequence[Task]
    ) -> Iterator[Iterable[np.ndarray]]:
        """As `map`, but each host does its share of the tasks, and gets the results of all."""
        hosts = self._hosts
        if len(hosts) == 1:
            return self.map(work, tasks)
        hosts.check()
        if self._device.options.is_sharded:
            return iter(list(self.map(work, tasks)))
        own = self.map(work, tasks[hosts.index :: len(hosts)])
        lists = [[part.tolist() for part in result] for result in own]
        hosts.check()
        each = hosts.exchange(lists)
        return (map(np.array, each[n % len(hosts)][n // len(hosts)]) for n in range(len(tasks)))

    def map(
        self, work: Callable[[dict[str, Tensor], Task], Result], tasks: Iterable[Task]
    ) -> Iterator[Result]:
        """Yields results in order. A task goes to whichever place is free first."""
        # A thread keeps to one place, so that a device never holds more tasks than it should.
        free, own = list(self._numbers), threading.local()

        def take_place() -> None:
            own.number = free.pop(0)

        def run(task: Task) -> Result:
            with self._device.using(own.number):
                return work(self._weights_on(own.number), task)

        threads = ThreadPoolExecutor(len(free), "pegasus-device", take_place)
        try:
            yield from threads.map(run, tasks)
        finally:
            threads.shutdown(cancel_futures=True)

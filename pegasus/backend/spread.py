"""Runs independent tasks, such as batches to decode, on all of a process's devices."""

import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from pegasus.backend.device import Device
from pegasus.backend.ops import Tensor

Task = TypeVar("Task")
Result = TypeVar("Result")


class Spread:
    """Deals independent tasks out to a process's devices, each with its copy of the weights."""

    def __init__(self, device: Device, weights: Mapping[str, Tensor]) -> None:
        self._device, count = device, len(device.descriptions)
        # Two threads on one device other than CPU:0 can be handed each other's small arguments.
        self._numbers = [0] * device.tasks_at_once if count == 1 else list(range(count))
        self._weights_on = functools.cache(lambda _: {k: device.put(w) for k, w in weights.items()})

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
        with self._device.running():
            try:
                yield from threads.map(run, tasks)
            finally:
                threads.shutdown(cancel_futures=True)

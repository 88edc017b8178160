"""Runs independent tasks, such as batches to decode, on all of a process's devices."""

import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from pegasus import backend
from pegasus.backend import tf
from pegasus.devices.device import Device

Task = TypeVar("Task")
Result = TypeVar("Result")


class Spread:
    """Deals independent tasks out to a process's devices, each with its copy of the weights."""

    def __init__(self, device: Device, weights: Mapping[str, tf.Tensor]) -> None:
        # Two threads on one device other than CPU:0 can be handed each other's small arguments.
        self._names = device.names * (device.tasks_at_once if len(device.names) == 1 else 1)
        self._weights_on = functools.cache(
            lambda _: {k: tf.identity(w) for k, w in weights.items()}
        )

    def map(
        self, work: Callable[[dict[str, tf.Tensor], Task], Result], tasks: Iterable[Task]
    ) -> Iterator[Result]:
        """Yields results in order. A task goes to whichever place is free first."""
        # A thread keeps to one place, so that a device never holds more tasks than it should.
        free, own = list(self._names), threading.local()

        def take_place() -> None:
            own.name = free.pop(0)

        def run(task: Task) -> Result:
            with tf.device(own.name):
                return work(self._weights_on(own.name), task)

        threads = ThreadPoolExecutor(len(free), "pegasus-device", take_place)
        with backend.without_grappler():
            try:
                yield from threads.map(run, tasks)
            finally:
                threads.shutdown(cancel_futures=True)

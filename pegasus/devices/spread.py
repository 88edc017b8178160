"""Runs independent tasks, such as batches to decode, on all of a process's devices."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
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
        """Yields results in order."""

        def run(name: str, task: Task) -> Result:
            with tf.device(name):
                return work(self._weights_on(name), task)

        # A thread for each place, so that a device never holds more tasks than it should.
        lanes = [(name, ThreadPoolExecutor(1, "pegasus-device")) for name in self._names]
        with backend.without_grappler():
            try:
                pending: collections.deque[Future[Result]] = collections.deque(
                    lane.submit(run, name, task)
                    for (name, lane), task in zip(itertools.cycle(lanes), tasks)
                )
                while pending:
                    yield pending.popleft().result()
            finally:
                for _, lane in lanes:
                    lane.shutdown(wait=False, cancel_futures=True)
                for _, lane in lanes:
                    lane.shutdown()

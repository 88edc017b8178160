"""Worker processes that import no TensorFlow and end with their parent.

multiprocessing would either fork TensorFlow's threads or run the caller's script again in each
worker. These are fresh interpreters that stop when their pipe closes, even after a kill -9.
"""

import collections
import contextlib
import os
import pickle
import queue
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Generic, TypeVar

from pegasus.environment import usable_cores
from pegasus.errors import Failure, UserError

Task = TypeVar("Task")
Result = TypeVar("Result")


class WorkerPool(Generic[Task, Result]):
    """Applies one picklable function, in at most one process for each core."""

    def __init__(self, function: Callable[[Task], Result], parallelism: int) -> None:
        self._workers = [_Worker() for _ in range(min(parallelism, usable_cores()))]
        self._threads = ThreadPoolExecutor(len(self._workers), "pegasus-infeed")
        self._idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
        for worker in self._workers:
            worker.send(function)
            self._idle.put(worker)

    def map(self, loaders: Iterable[Callable[[], Task]], ahead: int) -> Iterator[Result]:
        """Yields results in order. A loader runs in a thread here, so reading is parallel too."""
        pending: collections.deque[Future[Result]] = collections.deque()
        for loader in loaders:
            pending.append(self._threads.submit(self._run, loader))
            if len(pending) > max(ahead, len(self._workers)):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        for worker in self._workers:
            worker.close()

    def _run(self, loader: Callable[[], Task]) -> Result:
        task, worker = loader(), self._idle.get()
        try:
            worker.send(task)
            result: Result = worker.receive()
        finally:
            self._idle.put(worker)
        return result


class _Worker:
    def __init__(self) -> None:
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "OPENBLAS_NUM_THREADS": "1",  # Or NumPy starts a thread for each core in each worker.
        }
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"import {__name__}; {__name__}.serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment,
            start_new_session=True,  # Ctrl-C is the parent's to handle.
        )
        assert self._process.stdin and self._process.stdout
        self._requests, self._replies = self._process.stdin, self._process.stdout

    def send(self, message: object) -> None:
        # A dead worker is reported by `receive`.
        with contextlib.suppress(BrokenPipeError):
            pickle.dump(message, self._requests)
            self._requests.flush()

    def receive(self) -> Any:
        try:
            reply = pickle.load(self._replies)
        except (EOFError, pickle.UnpicklingError):
            raise Failure(
                f"A worker process ended with status {self._process.wait()}. If memory ran out, "
                "free some, or in training lower --train_infeed_parallelism."
            ) from None
        if isinstance(reply, UserError):
            raise reply
        return reply

    def close(self) -> None:
        self._process.kill()
        with contextlib.suppress(BrokenPipeError):
            self._requests.close()
        self._replies.close()
        self._process.wait()


def serve() -> None:
    """The main function of a worker. It applies the function that it is sent to each task."""
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # A stray print must not land among the replies.
    try:
        function = pickle.load(requests)
        while True:
            try:
                reply = function(pickle.load(requests))
            except UserError as error:
                reply = error
            pickle.dump(reply, replies)
            replies.flush()
    except (EOFError, BrokenPipeError, pickle.UnpicklingError):
        os._exit(0)  # Without flushing to a parent that has gone.

import contextlib
import os
import sys

import pytest

from pegasus.data import tokenizing, workers  # noqa: F401  All that a real worker imports.
from pegasus.errors import UserError


def work(task):
    if task == "refuse":
        raise UserError("refused")
    if task == "die":
        os._exit(9)
    print("stray output", flush=True)
    return task, os.getpid(), "tensorflow" in sys.modules


def results(tasks, parallelism):
    with contextlib.closing(workers.WorkerPool(work, parallelism)) as pool:
        return list(pool.map((lambda task=task: task for task in tasks), ahead=4))


@pytest.mark.parametrize("parallelism", [1, 3])
def test_tasks_are_shared_among_processes_without_tensorflow(parallelism):
    tasks, pids, loaded = zip(*results(range(20), parallelism), strict=True)
    assert tasks == tuple(range(20))
    assert len(set(pids) - {os.getpid()}) == min(parallelism, workers.usable_cores())
    assert not any(loaded)


def test_failures_reach_the_parent():
    with pytest.raises(UserError, match="refused"):
        results([1, "refuse"], 2)
    with pytest.raises(RuntimeError, match="status 9"):
        results(["die", 1, 2], 1)

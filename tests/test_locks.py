"""The lock on a run, between machines that share only a disk or a bucket."""

import contextlib
import errno
import fcntl
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from pegasus import files, locks
from pegasus.checkpoints.run_directory import RunDirectory
from pegasus.errors import UserError
from pegasus.training.callbacks.export import RunExports
from pegasus.training.callbacks.provenance import LogFile
from tests import support


@pytest.fixture
def network_disk(tmp_path, monkeypatch):
    """As on NFS, no kernel knows of another's lock. Each new lock is taken on a new machine."""
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    monkeypatch.setattr(locks, "_machine", lambda: os.urandom(8).hex())
    monkeypatch.setattr(locks, "_RENEWAL_SECONDS", 0.02)
    return files.Path(tmp_path / "run")


@contextlib.contextmanager
def paused_trainer(path, monkeypatch):
    """Holds the lock without renewing it."""
    monkeypatch.setattr(locks, "_LEASE_SECONDS", 0.05)
    with contextlib.ExitStack() as stack:
        with monkeypatch.context() as patch:
            patch.setattr(locks.Lock, "_keep_renewing", lambda _: None)
            stack.enter_context((run := RunDirectory(path)).locked())
        yield run


def write(prefix):
    for suffix in ("data-00000-of-00001", "index"):
        files.Path(f"{prefix}.{suffix}").write_bytes(b"")


@pytest.mark.parametrize("has_flock", [True, False])
def test_a_trainer_on_another_machine_is_refused(network_disk, monkeypatch, has_flock):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    if not has_flock:
        monkeypatch.setattr(fcntl, "flock", unsupported)
    with (first := RunDirectory(network_disk)).locked():
        message = f"Another trainer is running.*process {os.getpid()} on"
        with pytest.raises(UserError, match=message), RunDirectory(network_disk).locked():
            pass
        first.check_lock()
    assert not network_disk.exists()


def test_one_of_several_that_start_together_gets_it(network_disk):
    network_disk.mkdir()
    start, end = threading.Barrier(6), threading.Barrier(6)

    def gets_it(_):
        with contextlib.ExitStack() as stack:
            start.wait()
            try:
                stack.enter_context(RunDirectory(network_disk).locked())
            except UserError:
                return False
            finally:
                end.wait(120)
            return True

    with ThreadPoolExecutor(6) as threads:
        assert sum(threads.map(gets_it, range(6))) == 1
    assert not os.listdir(network_disk)


def test_a_trainer_that_has_lost_the_lock_changes_nothing(network_disk, monkeypatch, tmp_path):
    with paused_trainer(network_disk, monkeypatch) as first:
        first.save(1, write, keep=1)
        (network_disk / "export/huggingface/9").mkdir(parents=True)
        with (second := RunDirectory(network_disk)).locked():
            second.save(2, write, keep=1)
        before, exports = support.snapshot(tmp_path), RunExports(first)
        changes = [
            lambda: first.save(3, write, keep=1),
            lambda: first.mark_best({"step": 1}),
            lambda: first.forget_after(0),
            lambda: first.checkpoints.add_base(write),
            lambda: first.clear(support.reference_vocabulary()),
            exports.clear,
            exports.at("huggingface", 3).check,
        ]
        for change in changes:
            with pytest.raises(UserError, match="has lost its lock"):
                change()
        with (log := LogFile(first, store_samples=False)).listening():
            log.write_to(network_disk / "log.txt")
            locks._log.info("A line.")
    assert support.snapshot(tmp_path) == before
    assert (network_disk / "export/huggingface/9").exists()


@pytest.mark.parametrize("fails", [False, True])
def test_nor_does_one_that_loses_it_during_a_save(network_disk, monkeypatch, fails):
    def slow_write(prefix):
        with (second := RunDirectory(network_disk)).locked():
            second.save(2, write, keep=0)
        if fails:
            raise FileNotFoundError("The other trainer has swept this write away.")

    with paused_trainer(network_disk, monkeypatch) as first:
        first.save(1, write, keep=1)
        with pytest.raises(UserError, match="has lost its lock"):
            first.save(2, slow_write, keep=1)
    assert first.checkpoints.steps() == {1, 2}


def test_a_pause_in_which_nobody_came_costs_nothing(network_disk, monkeypatch):
    with paused_trainer(network_disk, monkeypatch) as run:
        monkeypatch.setattr(locks, "_LEASE_SECONDS", 0)
        run.save(1, write, keep=1)
        (network_disk / ".lock--newcomer").write_bytes(b"About to take over")
        with pytest.raises(UserError, match="has lost its lock"):
            run.check_lock()


def test_a_killed_trainers_lock_is_taken_at_once_on_its_machine(tmp_path, log, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with RunDirectory(files.Path(".")).locked():
        ((left, content),) = support.snapshot(tmp_path).items()
    left.write_bytes(content)
    with (run := RunDirectory(files.Path("."))).locked(), contextlib.chdir("/"):
        run.check_lock()
    assert not os.listdir(tmp_path) and "Waiting" not in log.text

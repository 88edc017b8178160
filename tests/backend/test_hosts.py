"""How hosts keep in step, with threads for hosts, and real ones on JAX."""

import contextlib
import os
import re
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pegasus import environment
from pegasus.backend import engines
from pegasus.backend.hosts import Hosts
from pegasus.backend.options import DeviceOptions, HostOptions
from pegasus.backend.pool import DevicePool
from pegasus.errors import UserError
from tests import support
from tests.distributed import (
    CHIEF,
    assert_same_run,
    finished,
    flags,
    listening,
    listening_until_the_end,
    losses,
    share_tokenised,
    tf_config,
    two_hosts,
)
from tests.support import PEGASUS, free_ports, needs_jax, run


def on_hosts(count, work):
    """Returns what each host returns or raises. Hosts that fall out of step break the barrier."""
    barrier, rows = threading.Barrier(count, timeout=20), [None] * count

    def host(index):
        def all_gather(values):
            rows[index] = values
            barrier.wait()
            table = np.stack(rows)
            barrier.wait()
            return table

        return work(Hosts(tuple("abcdef"[:count]), index, all_gather))

    with ThreadPoolExecutor(count) as threads:
        futures = [threads.submit(host, index) for index in range(count)]
    return [future.exception() or future.result() for future in futures]


def test_values_of_any_size_are_exchanged_exactly():
    values = [[], {"é": [0.1, 2**60, None]}, list(range(5000))]
    assert on_hosts(3, lambda hosts: hosts.exchange(values[hosts.index])) == [values] * 3


def test_a_failure_before_joint_work_ends_every_host_alike():
    def work(hosts):
        with hosts.together():
            if hosts.index == 1:
                raise UserError("Mine.")
            hosts.check()
            hosts.exchange("never")

    first, second = on_hosts(2, work)
    assert (type(first), str(first)) == (UserError, "The host b has stopped. Its log says why.")
    assert str(second) == "Mine."


@pytest.mark.parametrize("tasks", [0, 2, 7])
def test_each_host_does_its_share_and_gets_every_result(tasks):
    device = support.cpu()

    def work(hosts):
        done = []

        def square(_, task):
            done.append(task)
            return np.array([task**2]), np.float32(task / 3)

        results = DevicePool(device, {}, hosts).map_over_hosts(square, range(tasks))
        return sorted(done), [(a.tolist(), b.tolist()) for a, b in results]

    expected = [([n**2], float(np.float32(n / 3))) for n in range(tasks)]
    assert on_hosts(3, work) == [(list(range(n, tasks, 3)), expected) for n in range(3)]


@pytest.mark.parametrize(
    "given", [("a:1", None, None), ("", 2, 0), ("a", 2, 0), ("a:99999", 2, 0), ("a:1", 2, 2)]
)
def test_hosts_that_are_named_in_part(given):
    with pytest.raises(UserError, match="Give all of --coordinator_address"):
        HostOptions(*given)


@contextlib.contextmanager
def named_hosts(count, *own):
    named = [f"--coordinator_address={CHIEF}:{free_ports(1)[0]}", f"--num_processes={count}"]
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(support.started("train", *own, *named, f"--process_id={index}"))
            for index in range(count)
        ]


def freeze_in_a_save(process, model_dir):
    while True:
        assert process.poll() is None
        if any(model_dir.glob("model.ckpt-*checkpoint-tmp*")):
            process.send_signal(signal.SIGSTOP)
            os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WNOWAIT)
            if any(model_dir.glob("model.ckpt-*checkpoint-tmp*")):
                return
            process.send_signal(signal.SIGCONT)


@needs_jax
@pytest.mark.long
def test_two_hosts_that_are_killed_in_a_save_resume_as_one_and_as_four(tmp_path, one_device):
    def command(name, *more):
        return [*flags(tmp_path / name, 4), "--sharding=fsdp", *more]

    first = command("one", "--cpu_replicas=2", "--save_checkpoints_steps=4")
    with two_hosts(first, first) as (chief, worker):
        support.read_until(chief, "model.ckpt-4.")
        freeze_in_a_save(chief, tmp_path / "one")
        chief.kill()
        (_, status), (_, log) = finished([chief, worker])
    assert status == 1, log
    assert "Start the same command on every host again" in log and "Traceback" not in log
    assert support.saved_steps(tmp_path / "one")[-1] < 20
    shutil.copytree(tmp_path / "one", tmp_path / "four")

    # TensorFlow reads the shards that the hosts wrote.
    result = support.pegasus("train", *flags(tmp_path / "one", 4), f"--results={tmp_path}/r")
    assert result.returncode == 0 and "Resuming from" in result.stderr, result.stderr
    with named_hosts(4, *command("four", f"--results={tmp_path}/r")) as hosts:
        addresses = listening_until_the_end(hosts)
        statuses, logs = finished(hosts)
    assert statuses == [0] * 4, logs
    assert addresses == [{CHIEF}] * 4
    assert ["Scored" in log for log in logs] == [True, False, False, False]
    assert all("Resuming from" in log and 0.1 < share_tokenised(log) < 0.3 for log in logs)
    for name in ("one", "four"):
        assert_same_run(tmp_path / name, one_device)
        assert not list((tmp_path / name).glob("*tmp*"))


def slurm_variables(tasks, index):
    """Of a task among several on one node."""
    return {
        **dict.fromkeys(("SLURM_NTASKS", "SLURM_STEP_NUM_TASKS"), tasks),
        **dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID"), index),
        **dict.fromkeys(("SLURM_JOB_ID", "SLURM_STEP_NUM_NODES"), 1),
        "SLURM_STEP_NODELIST": CHIEF,
    }


@needs_jax
@pytest.mark.long
def test_slurms_tasks_share_the_work_and_stop_at_one_step(tmp_path, one_device):
    (port,) = free_ports(1)
    # Only the hosts' votes can end a call as long as the second one.
    own = [*flags(tmp_path, 2, train_steps=10**6), "--save_summary_steps=100000"]
    own += [
        "--train_steps_overrides=1000000",
        "--eval_every_steps=0",
        "--save_checkpoints_steps=99999",
    ]
    with contextlib.ExitStack() as stack:
        hosts = [
            stack.enter_context(
                support.started(
                    "train", *own, **slurm_variables(2, index), JAX_COORDINATOR_PORT=port
                )
            )
            for index in range(2)
        ]
        support.read_until(hosts[1], "The loss of step 1 ")
        assert list(map(listening, hosts)) == [{CHIEF}] * 2
        hosts[1].send_signal(signal.SIGTERM)
        statuses, logs = finished(hosts)
    assert statuses == [143, 143], logs
    first_loss = float(re.search(r"The loss of step 1 is (\S+)\.", logs[0])[1])
    assert first_loss == pytest.approx(losses(one_device)[0], abs=1e-4)
    (step,) = {int(re.search(r"Stopped at step (\d+)", log)[1]) for log in logs}
    assert support.saved_steps(tmp_path) == [0, step] and step < 1000


@pytest.fixture
def under_srun(monkeypatch):
    for name, value in slurm_variables(4, 1).items():
        monkeypatch.setenv(name, str(value))


@needs_jax
def test_slurms_tasks_are_separate_runs_only_if_that_is_asked_for(under_srun, tmp_path):
    params = support.reference_params()
    with pytest.raises(UserError, match=r"4 tasks, and only JAX trains.*--num_processes=1"):
        support.make_estimator(tmp_path, params, engine="tensorflow")
    for engine in ("tensorflow", "jax"):
        estimator = support.make_estimator(tmp_path, params, engine=engine, num_processes=1)
        assert len(estimator._trainer.device.hosts) == 1
    assert engines.choose_engine(DeviceOptions()).engine == "tensorflow"  # As for evaluation.


@needs_jax
@pytest.mark.parametrize(
    ("variables", "gpus"),
    [
        ({"CUDA_VISIBLE_DEVICES": "0,1,2,3"}, [1]),  # The one of the task's number.
        ({"CUDA_VISIBLE_DEVICES": "0,1,2,3", "JAX_LOCAL_DEVICE_IDS": "2,3"}, [2, 3]),
        ({"CUDA_VISIBLE_DEVICES": "2"}, []),
        ({"CUDA_VISIBLE_DEVICES": "0,1", "SLURM_GPUS_PER_TASK": "2"}, []),
        ({"CUDA_VISIBLE_DEVICES": "0,1", "SLURM_STEP_NUM_NODES": "4"}, []),
    ],
    ids=str,
)
def test_a_task_is_never_given_a_gpu_that_it_cannot_see(under_srun, variables, gpus, monkeypatch):
    from pegasus.backend.jax import hosts

    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert hosts._find_cluster(DeviceOptions(), HostOptions()).gpus == gpus


@needs_jax
def test_slurms_mistakes(under_srun, monkeypatch):
    from pegasus.backend.jax import hosts

    monkeypatch.setenv("SLURM_PROCID", "0")
    monkeypatch.setenv("SLURM_STEP_NUM_NODES", "2")
    with pytest.raises(UserError, match="which other machines cannot reach"):
        hosts.join(DeviceOptions(), HostOptions())
    monkeypatch.delenv("SLURM_STEP_NODELIST")
    with pytest.raises(UserError, match="Slurm's other variables are missing"):
        hosts.join(DeviceOptions(), HostOptions())


@needs_jax
def test_a_host_that_is_alone_starts_no_coordinator():
    from pegasus.backend.jax import hosts, jax

    hosts.join(DeviceOptions(), HostOptions(f"{CHIEF}:{free_ports(1)[0]}", 1, 0))
    assert not jax.distributed.is_initialized()


@pytest.mark.parametrize(
    ("options", "has_jax", "steps"),
    [
        ({"engine": "tensorflow"}, True, r"Leave out --engine=tensorflow\.$"),
        ({"xla": False}, True, "Leave out --noxla and --eager"),
        ({}, False, r"JAX and Orbax are not both installed.*pip install '\.\[jax\]'"),
        ({"engine": "tensorflow"}, False, "Leave out --engine=tensorflow.*pip install"),
    ],
    ids=["tensorflow", "noxla", "no jax", "both"],
)
def test_several_hosts_need_jax(options, has_jax, steps, monkeypatch):
    monkeypatch.setattr(environment, "has_jax", lambda: has_jax)
    monkeypatch.setenv("TF_CONFIG", tf_config([1, 2], 0))
    for named, cause in [
        (HostOptions(), "TF_CONFIG lists 2 hosts"),
        (HostOptions(f"{CHIEF}:1", 2, 0), "--coordinator_address joins several hosts"),
    ]:
        with pytest.raises(UserError, match=f"{cause}, and only JAX trains on several. {steps}"):
            engines.choose_engine(DeviceOptions(**options), named)


@needs_jax
@pytest.mark.long
def test_a_host_that_never_comes(tmp_path):
    ports = free_ports(2)
    command = [*PEGASUS, "train", *flags(tmp_path), "--connect_timeout_secs=1"]
    result = run(*command, TF_CONFIG=tf_config(ports, 0), timeout=120)
    support.assert_error(result, f"did not all meet at {CHIEF}:{ports[0]} in 1 s", status=1)


@needs_jax
@pytest.mark.long
def test_a_signal_ends_the_wait_for_the_other_hosts(tmp_path):
    with support.started("train", *flags(tmp_path), TF_CONFIG=tf_config(free_ports(2), 0)) as chief:
        support.read_until(chief, "Still waiting for the other hosts")
        assert listening(chief) == {CHIEF}
        chief.terminate()
        assert chief.wait(60) == -signal.SIGTERM

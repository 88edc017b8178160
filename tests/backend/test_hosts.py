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

from pegasus.backend import engines
from pegasus.backend.device import DevicePool
from pegasus.backend.hosts import Hosts
from pegasus.backend.options import DeviceOptions, HostOptions
from pegasus.errors import UserError
from tests import support
from tests.distributed import assert_same_run, finished, flags, losses, share_tokenised, two_hosts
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
    named = [f"--coordinator_address=127.0.0.1:{free_ports(1)[0]}", f"--num_processes={count}"]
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
    result = run(*PEGASUS, "train", *flags(tmp_path / "one", 4), f"--results={tmp_path}/r")
    assert result.returncode == 0 and "Resuming from" in result.stderr, result.stderr
    with named_hosts(4, *command("four", f"--results={tmp_path}/r")) as hosts:
        statuses, logs = finished(hosts)
    assert statuses == [0] * 4, logs
    assert all("Resuming from" in log and 0.1 < share_tokenised(log) < 0.3 for log in logs)
    for name in ("one", "four"):
        assert_same_run(tmp_path / name, one_device)
        assert not list((tmp_path / name).glob("*tmp*"))


@needs_jax
@pytest.mark.long
def test_slurms_tasks_share_the_work_and_stop_at_one_step(tmp_path, one_device):
    slurm = dict.fromkeys(("SLURM_NTASKS", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_NUM_NODES"), 2)
    slurm |= {"SLURM_JOB_ID": 1, "SLURM_LOCALID": 0, "SLURM_STEP_NODELIST": "127.0.0.1,127.0.0.1"}
    (port,) = free_ports(1)
    slurm |= {"JAX_COORDINATOR_PORT": port, "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}"}
    # Only the hosts' votes can end a call as long as the second one.
    own = [*flags(tmp_path, 2, train_steps=10**6), "--save_summary_steps=100000"]
    own += [
        "--train_steps_overrides=1000000",
        "--eval_every_steps=0",
        "--save_checkpoints_steps=99999",
    ]
    with contextlib.ExitStack() as stack:
        hosts = [
            stack.enter_context(support.started("train", *own, **slurm, SLURM_PROCID=index))
            for index in range(2)
        ]
        support.read_until(hosts[1], "The loss of step 1 ")
        hosts[1].send_signal(signal.SIGTERM)
        statuses, logs = finished(hosts)
    assert statuses == [143, 143], logs
    first_loss = float(re.search(r"The loss of step 1 is (\S+)\.", logs[0])[1])
    assert first_loss == pytest.approx(losses(one_device)[0], abs=1e-4)
    (step,) = {int(re.search(r"Stopped at step (\d+)", log)[1]) for log in logs}
    assert support.saved_steps(tmp_path) == [0, step] and step < 1000


@pytest.fixture
def under_srun(monkeypatch):
    for name in ("SLURM_NTASKS", "SLURM_STEP_NUM_TASKS"):
        monkeypatch.setenv(name, "4")


@needs_jax
def test_slurms_tasks_are_separate_runs_only_if_that_is_asked_for(under_srun, tmp_path):
    params = support.reference_params()
    with pytest.raises(UserError, match=r"4 tasks, which only JAX joins.*--num_processes=1"):
        support.make_estimator(tmp_path, params, engine="tensorflow")
    for engine in ("tensorflow", "jax"):
        estimator = support.make_estimator(tmp_path, params, engine=engine, num_processes=1)
        assert len(estimator._trainer.device.hosts) == 1
    assert engines.choose_engine(DeviceOptions()).engine == "tensorflow"  # As for evaluation.


@needs_jax
@pytest.mark.parametrize(
    ("variables", "gpus"),
    [
        ({"CUDA_VISIBLE_DEVICES": "0,1,2,3"}, None),  # JAX takes the one of the task's number.
        ({"CUDA_VISIBLE_DEVICES": "2"}, []),
        ({"CUDA_VISIBLE_DEVICES": "0,1", "SLURM_GPUS_PER_TASK": "2"}, []),
        ({"CUDA_VISIBLE_DEVICES": "0,1", "SLURM_STEP_NUM_NODES": "4"}, []),
    ],
    ids=str,
)
def test_a_task_is_never_given_a_gpu_that_it_cannot_see(under_srun, variables, gpus, monkeypatch):
    from pegasus.backend.jax import hosts

    asked = {}
    monkeypatch.setattr(hosts, "_initialize", lambda options, **given: asked.update(given))
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    hosts.join(DeviceOptions(), HostOptions())
    assert asked["local_device_ids"] == gpus


@needs_jax
@pytest.mark.long
def test_a_host_that_never_comes(tmp_path):
    named = [f"--coordinator_address=127.0.0.1:{free_ports(1)[0]}", "--num_processes=2"]
    named += ["--process_id=0", "--connect_timeout_secs=1"]
    result = run(*PEGASUS, "train", *flags(tmp_path), *named, timeout=120)
    support.assert_error(result, "does not start in time", status=1)

"""Replicas, hosts, accumulation and remat change the speed of a run and not its result."""

import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

from tests import support
from tests.distributed import (
    CHIEF,
    VALUES,
    WORKER,
    assert_same_run,
    finished,
    flags,
    listening_until_the_end,
    losses,
    share_tokenised,
    two_hosts,
)
from tests.support import (
    TINY,
    assert_error,
    free_ports,
    metrics,
    needs_jax,
    needs_xla,
    run,
)


@pytest.mark.long
@pytest.mark.parametrize(
    ("replicas", "shards", "values", "way"),
    [
        (2, 2, {}, "--noxla"),
        (4, 12, {"remat": True}, "--noxla"),  # Fewer devices than shards.
        pytest.param(4, 4, {"micro_batch_size": 2}, "--xla", marks=needs_xla),
        pytest.param(4, 4, {}, "--engine=jax", marks=needs_jax),
        pytest.param(2, 6, {"remat": True, "micro_batch_size": 1}, "--engine=jax", marks=needs_jax),
    ],
)
def test_replicas(tmp_path, one_device, replicas, shards, values, way):
    more = [f"--cpu_replicas={replicas}", way, f"--results={tmp_path}/r"]
    result = support.pegasus("train", *flags(tmp_path, shards, **values), *more)
    assert result.returncode == 0, result.stderr
    assert f"Using {', '.join(f'CPU:{n}' for n in range(replicas))}, with" in result.stderr
    assert_same_run(tmp_path, one_device)


@pytest.mark.long
@pytest.mark.parametrize(
    ("values", "tolerance"),
    [
        ({"micro_batch_size": 1}, 1e-4),
        ({"use_bfloat16": True}, 1e-2),
        ({"precision": "float16"}, 2e-3),
    ],
    ids=str,
)
@support.on_both_engines
def test_settings_that_save_memory(tmp_path, one_device, values, tolerance, engine):
    params = support.reference_params(**TINY, **VALUES, batch_size=12, **values)
    support.train(tmp_path, params, None, save_summary_steps=1, engine=engine)
    np.testing.assert_allclose(losses(tmp_path), losses(one_device), rtol=tolerance)
    assert losses(tmp_path) != losses(one_device)
    saved = support.tensors(tmp_path / "model.ckpt-20")
    assert {value.dtype.name for value in saved.values()} == {"float32", "int64"}


@pytest.mark.long
@support.on_both_engines
def test_replicas_do_not_share_dropout_masks(tmp_path, engine):
    """With one example and a rate of 0, a copy with the same masks would have the same loss."""
    pattern = support.write_jsonl(tmp_path / "one.jsonl", [("budget due", "budget")])
    values = {"train_pattern": pattern, "learning_rate": 0.0, "batch_size": 1, "dropout": 0.3}
    support.train(
        tmp_path / "1",
        support.reference_params(**TINY, **values),
        20,
        save_summary_steps=1,
        engine=engine,
    )
    result = support.pegasus(
        "train",
        *flags(tmp_path / "2", 2, **values),
        "--cpu_replicas=2",
        f"--engine={engine}",
    )
    assert result.returncode == 0, result.stderr
    first = np.array(losses(tmp_path / "1"))
    second = 2 * np.array(losses(tmp_path / "2")) - first
    assert (np.abs(first - second) > 1e-4).all()


@needs_jax
@pytest.mark.long
def test_a_run_of_tensorflows_hosts_goes_on_at_the_named_addresses_alone(tmp_path, monkeypatch):
    home = shutil.copytree(support.ROOT / "tests/formats/2-hosts", tmp_path / "home")
    monkeypatch.chdir(home)
    own = ["--flagfile=train.flags", "--train_steps_overrides=12", "--continue_learning"]
    with two_hosts(own, own) as hosts:
        addresses = listening_until_the_end(hosts)
        statuses, logs = finished(hosts)
    assert statuses == [0, 0], logs
    assert addresses == [{CHIEF}, {WORKER}]
    assert [("with JAX" in log, "Resuming" in log, "Saved" in log) for log in logs] == [
        (True, True, True),
        (True, True, False),
    ]
    expected = json.loads((home / "expected.json").read_text())["losses"]
    np.testing.assert_allclose(losses(home / "run"), expected, rtol=1e-3)
    assert all(0.4 < share_tokenised(log) < 0.6 for log in logs)


@needs_jax
@pytest.mark.long
def test_a_host_that_is_stopped_before_the_first_step_holds_up_no_other(tmp_path):
    own = flags(tmp_path, 2)
    with two_hosts(own, own) as (chief, worker):
        support.read_until(worker, "Using CPU")
        worker.terminate()
        statuses, logs = finished([chief, worker])
    assert statuses == [1, 143], logs
    assert "Start the same command on every host again" in logs[0] and "Traceback" not in logs[0]


@needs_jax
@pytest.mark.long
def test_a_preemption_during_an_evaluation_is_no_failure(tmp_path):
    slow = {"dev_pattern": "synthetic:train", "eval_max_predictions": -1, "train_steps": 10**6}
    own = [*flags(tmp_path, 2, **slow), "--eval_every_steps=2"]
    with two_hosts(own, own) as hosts:
        support.read_until(hosts[0], "model.ckpt-2.")
        for host in hosts:
            host.terminate()
        statuses, logs = finished(hosts)
    assert statuses == [143, 143], logs
    assert support.saved_steps(tmp_path) == [0, 2]
    assert not (tmp_path / "evaluations.jsonl").exists()


@needs_jax
@pytest.mark.long
@pytest.mark.parametrize(
    ("directory", "values", "message"),
    [("b", {}, "what they see in --model_dir"), ("a", {"seed": 1}, "their params")],
)
def test_hosts_that_differ_are_refused(tmp_path, directory, values, message):
    with two_hosts(flags(tmp_path / "a", 2), flags(tmp_path / directory, 2, **values)) as hosts:
        statuses, logs = finished(hosts)
    assert statuses == [2, 2], logs
    assert all(f"differ in {message}" in log for log in logs)
    assert not list(tmp_path.glob("*/metrics.jsonl"))


@needs_jax
@pytest.mark.long
def test_a_mistake_that_one_host_meets_ends_all_alike(tmp_path):
    own = [*flags(tmp_path / "a", 2), "--eval_every_steps=5"]
    with two_hosts([*own, "--eval_sets=mine=missing.csv"], own) as hosts:
        statuses, logs = finished(hosts)
    assert statuses == [2, 2], logs
    assert 'No file matches "missing.csv"' in logs[0]
    assert re.search(rf"The host {CHIEF}:\d+ has stopped\. Its log says why", logs[1])

    data = tmp_path / "data.jsonl"
    data.write_bytes((support.REFERENCE / "dev.jsonl").read_bytes())
    chiefs = flags(tmp_path / "b", 2, train_pattern=str(data), dev_pattern="", train_steps=10**6)
    with two_hosts(chiefs, chiefs) as hosts:
        support.read_until(hosts[0], "step 3/")
        data.unlink()
        statuses, logs = finished(hosts)
    assert statuses == [2, 2], logs
    assert support.saved_steps(tmp_path / "b") == [0, metrics(tmp_path / "b")[-1]["step"]]


POD_WORKER = """
import sys
from pegasus.backend import tf
two_devices = tf.compat.v1.ConfigProto(device_count={"CPU": 2})
tf.distribute.Server({"worker": [sys.argv[1]]}, "worker", 0, config=two_devices).join()
"""
# All of --use_tpu but the chips: a remote worker's CPU devices stand in for them.
COORDINATOR = """
import runpy
from pegasus.backend import tf
from pegasus.backend.tensorflow import device

def without_chips(target):
    device.connect(tf.distribute.cluster_resolver.TPUClusterResolver(target))
    names = [f"/job:worker/replica:0/task:0/device:CPU:{n}" for n in range(2)]
    return tf.distribute.MirroredStrategy(names, tf.distribute.ReductionToOneDevice())

device._initialized_tpu = without_chips
device.TensorFlowDevice.resolved = lambda self, params: params.replace(precision="float32")
runpy.run_module("pegasus.bin.train", run_name="__main__")
"""


@pytest.fixture
def pod_worker(tmp_path):
    """A bare TensorFlow server, in a directory of its own."""
    (tmp_path / "worker").mkdir()
    (port,) = free_ports(1)
    command = [sys.executable, "-c", POD_WORKER, f"127.0.0.1:{port}"]
    with subprocess.Popen(command, cwd=tmp_path / "worker", env=support.environment()) as process:
        try:
            support.wait_for_port(port, process)
            yield f"--master=grpc://127.0.0.1:{port}"
        finally:
            process.kill()


@pytest.mark.long
@needs_xla
def test_a_pods_worker_needs_neither_our_python_nor_our_files(tmp_path, pod_worker, one_device):
    own = [*flags("run", 2), "--use_tpu", pod_worker, "--results=r", "--train_steps_overrides=20"]
    result = run(sys.executable, "-c", COORDINATOR, *own, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert re.search("Using CPU:0 of worker 0, CPU:1 of worker 0, with Tens.* XLA", result.stderr)
    assert_same_run(tmp_path / "run", one_device)
    assert support.saved_steps(tmp_path / "run") == [0, 20]
    assert support.board(tmp_path / "run")["loss"]
    assert not list((tmp_path / "worker").iterdir())


@pytest.mark.long
def test_a_worker_without_a_tpu_is_not_used(tmp_path, pod_worker):
    result = support.pegasus("train", *flags("run"), "--use_tpu", pod_worker, cwd=tmp_path)
    assert_error(result, "have no TPU")

"""Choosing devices. There are no GPUs here, so TensorFlow's list of them is replaced."""

import contextlib
import json
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

from pegasus.backend import engines, tf
from pegasus.backend.hosts import Hosts
from pegasus.backend.options import DeviceOptions
from pegasus.backend.pool import DevicePool
from pegasus.backend.tensorflow import device as of_tensorflow
from pegasus.backend.tensorflow import without_grappler
from pegasus.errors import LostContact, UserError
from tests import support


@pytest.fixture
def four_gpus(monkeypatch):
    told = {"growing": []}
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind: ["a", "b", "c", "d"])
    monkeypatch.setattr(tf.config, "set_visible_devices", lambda gpus, _: told.update(visible=gpus))
    monkeypatch.setattr(
        tf.config.experimental, "set_memory_growth", lambda gpu, _: told["growing"].append(gpu)
    )
    return told


@pytest.mark.parametrize(
    ("options", "used", "warning"),
    [
        ({}, "a", "3 of 4 GPUs are left idle. Set --num_shards=4"),
        ({"num_shards": 4, "device": "gpu"}, "abcd", ""),
        ({"num_shards": 16}, "abcd", ""),
        ({"device": "cpu"}, "", ""),
    ],
)
def test_gpus_follow_the_shards(four_gpus, log, options, used, warning):
    chosen = of_tensorflow._configure_local(DeviceOptions(**options))
    assert chosen == (("GPU", len(used)) if used else ("CPU", 1))
    assert four_gpus == {"visible": list(used), "growing": list(used)}
    assert warning in log.text if warning else not log.text


def test_the_shards_are_those_of_all_hosts(log):
    assert DeviceOptions(num_shards=4).gpus_to_use("abcd", hosts=2) == ["a", "b"]
    assert "Set --num_shards=8" in log.text


def test_a_missing_device_is_an_error():
    with pytest.raises(UserError, match="finds no GPU"):
        engines.open_device(DeviceOptions(device="gpu"))
    tf.constant(0)
    with pytest.raises(UserError, match="1 of the 3 CPU devices"):
        engines.open_device(DeviceOptions(cpu_replicas=3))


TASK = {"type": "worker", "index": 1}


@pytest.mark.parametrize(
    "config",
    [
        "{worker",
        [],
        {"cluster": {"worker": ["a:1", "b:1"]}},
        {"cluster": {"worker": ["a:1"]}, "task": TASK},
        {"cluster": {"worker": ["a:1", "a:1"]}, "task": TASK},
        {"cluster": {"worker": ["a", "b"]}, "task": TASK},
        {"cluster": {"worker": ["a:99999", "b:1"]}, "task": TASK},
        {"cluster": {"worker": ["a:1", "b:1"], "ps": ["c:1"]}, "task": TASK},
    ],
    ids=str,
)
def test_a_bad_tf_config(monkeypatch, config):
    monkeypatch.setenv("TF_CONFIG", config if isinstance(config, str) else json.dumps(config))
    with pytest.raises(UserError, match="Cannot use TF_CONFIG"):
        Hosts.from_environment()


def test_the_chief_is_the_first_host(monkeypatch):
    monkeypatch.setenv(
        "TF_CONFIG",
        json.dumps({"cluster": {"worker": ["a:1", "b:1"], "chief": ["c:1"]}, "task": TASK}),
    )
    assert Hosts.from_environment() == Hosts(("c:1", "a:1", "b:1"), 2)
    monkeypatch.setenv("TF_CONFIG", "{}")
    assert len(Hosts.from_environment()) == 1


def idle_devices(count):
    idle = {"using": contextlib.nullcontext, "options": DeviceOptions()}
    return types.SimpleNamespace(descriptions=["CPU"] * count, batches_at_once=2, **idle)


def test_of_several_devices_each_gets_one_thread():
    device = idle_devices(2)
    both_busy = threading.Barrier(2, timeout=60)

    def work(weights, task):
        both_busy.wait()
        return threading.get_ident()

    assert len(set(DevicePool(device, {}).map(work, range(8)))) == 2


def test_a_long_task_holds_up_no_other():
    device, last_done = idle_devices(1), threading.Event()

    def work(weights, task):
        if task == 0:
            assert last_done.wait(60)
        if task == 5:
            last_done.set()
        return task

    assert list(DevicePool(device, {}).map(work, range(6))) == list(range(6))


@pytest.mark.parametrize(
    ("cores", "options", "variable", "threads"),
    [(2, {}, "", [1]), (8, {}, "", []), (2, {"xla": True}, "", []), (2, {}, "2", [])],
)
def test_threads_for_each_op(monkeypatch, cores, options, variable, threads):
    told = []
    monkeypatch.delenv("TF_NUM_INTRAOP_THREADS", raising=False)
    if variable:
        monkeypatch.setenv("TF_NUM_INTRAOP_THREADS", variable)
    monkeypatch.setattr(of_tensorflow, "usable_cores", lambda: cores)
    monkeypatch.setattr(tf.config.threading, "set_intra_op_parallelism_threads", told.append)
    of_tensorflow._configure_local(DeviceOptions(**options))
    assert told == threads


def test_an_error_of_a_graph_gives_its_cause_without_the_traceback():
    @tf.function(autograph=False)
    def fails(x):
        return tf.debugging.check_numerics(x, "Socket closed")

    with pytest.raises(tf.errors.InvalidArgumentError) as real:
        fails(tf.constant(float("nan")))
    assert 'File "' in real.value.message
    reported = of_tensorflow._lost_workers_reported
    with pytest.raises(LostContact, match=r"\(UnknownError: Socket closed"), reported():
        raise tf.errors.UnknownError(None, None, real.value.message)
    for length in range(598, 602):  # A long text is cut, wherever its spaces lie.
        with pytest.raises(LostContact, match=r"Error: \S"), reported():
            raise tf.errors.UnknownError(None, None, "a " + "b" * length)


def test_grappler_is_off_only_for_the_thread_that_asks():
    from tensorflow.python.eager import context  # noqa: TID251

    def is_off():
        config = context.context().function_call_options.config_proto_serialized
        rewrites = tf.compat.v1.ConfigProto.FromString(config).graph_options.rewrite_options
        return rewrites.disable_meta_optimizer

    with without_grappler(), ThreadPoolExecutor(1) as other:
        assert (is_off(), other.submit(is_off).result()) == (True, False)
    assert not is_off()


ABORTS = """
import os, resource
from pegasus.backend.tensorflow import quietly
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
with quietly():
    os.write(2, b"Mere noise.")
with quietly():
    os.write(2, b"The chip is on fire.")
    os.abort()
"""


@pytest.mark.long
def test_an_abort_while_a_device_starts_leaves_its_message():
    result = support.run(sys.executable, "-c", ABORTS)
    assert (result.returncode, result.stderr) == (-6, "The chip is on fire.")


@pytest.mark.long
def test_keras_is_loaded_only_when_it_is_used():
    script = """import sys
from pegasus.backend import tf
print("keras" in sys.modules)
from tensorflow.keras import layers
print(layers.Dense is tf.keras.layers.Dense)"""
    assert support.run(sys.executable, "-c", script).stdout.split() == ["False", "True"]

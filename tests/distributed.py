"""A small run that must give the same result on any devices and hosts."""

import contextlib
import json
import re
import time

import numpy as np
import psutil
import pytest

from tests import support
from tests.support import DEV, free_ports, metrics

VALUES = {"dropout": 0.0, "train_steps": 20, "dev_pattern": DEV, "beam_size": 2}
# Loopback addresses that no library would choose by itself.
CHIEF, WORKER = "127.0.0.2", "127.0.0.3"


def flags(model_dir, shards=1, **values):
    own = support.train_flags(model_dir, **VALUES | {"batch_size": 12 // shards} | values)
    return [*own, f"--num_shards={shards}", "--save_summary_steps=1"]


def losses(model_dir):
    return [line["loss"] for line in metrics(model_dir)]


def assert_same_run(model_dir, one_device):
    np.testing.assert_allclose(losses(model_dir), losses(one_device), rtol=1e-4)
    ours, expected = (support.evaluations(d)[-1]["results"]["dev"] for d in (model_dir, one_device))
    assert (ours["step"], ours["examples"]) == (20, 32)
    for name in ("loss", "token_accuracy", "char-P", "char-T"):
        assert ours[name] == pytest.approx(expected[name], rel=1e-4)


def tf_config(ports, index):
    cluster = {"chief": [f"{CHIEF}:{ports[0]}"], "worker": [f"{WORKER}:{ports[1]}"]}
    return json.dumps({"cluster": cluster, "task": {"type": list(cluster)[index], "index": 0}})


@contextlib.contextmanager
def two_hosts(*flags_of_each):
    ports = free_ports(2)
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(support.started("train", *own, TF_CONFIG=tf_config(ports, index)))
            for index, own in enumerate(flags_of_each)
        ]


def finished(hosts):
    logs = [host.communicate(timeout=180)[1] for host in hosts]
    return [host.returncode for host in hosts], logs


def listening(process):
    """Returns the IP addresses at which a process listens, from its own table of sockets."""
    try:
        sockets = psutil.Process(process.pid).net_connections("tcp")
    except psutil.Error:  # It has ended.
        return set()
    return {s.laddr.ip.removeprefix("::ffff:") for s in sockets if s.status == psutil.CONN_LISTEN}


def listening_until_the_end(hosts):
    seen, deadline = [set() for _ in hosts], time.monotonic() + 180
    while any(host.poll() is None for host in hosts) and time.monotonic() < deadline:
        for own, host in zip(seen, hosts, strict=True):
            own |= listening(host)
        time.sleep(0.25)
    return seen


def share_tokenised(log):
    own, read = re.search(r"tokenised (\d+) of (\d+) rows", log.replace(",", "")).groups()
    return int(own) / int(read)

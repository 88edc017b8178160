"""All of --use_tpu that can be run without a TPU. The cloud is a mock on loopback."""

import http.server
import importlib.metadata
import json
import os
import re
import socket
import sys
import threading
import types

import pytest
from google.protobuf import text_format

from pegasus import environment
from pegasus.backend import tf, tpu, tpu_chips
from pegasus.backend.options import DeviceOptions
from pegasus.backend.tensorflow.device import TensorFlowDevice
from pegasus.data.packing import FixedLayout
from pegasus.errors import Failure, UserError
from pegasus.models.pegasus import Transformer
from pegasus.training.state import TrainState
from pegasus.training.step import Replica, Step
from tests import support

NODE = "/v1/projects/ours/locations/here/nodes/big"


class Cloud(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path, server = self.path.partition("?")[0], self.server
        get = {"id": "get", "httpMethod": "GET", "path": "v1/{+name}", "response": {"$ref": "Node"}}
        resource = {
            "methods": {
                "get": get | {"parameters": {"name": {"location": "path", "type": "string"}}}
            }
        }
        for name in ("nodes", "locations", "projects"):
            resource = {"resources": {name: resource}}
        replies = {
            "/discovery": json.dumps(
                {
                    "rootUrl": f"{server.url}/",
                    "servicePath": "",
                    "schemas": {"Node": {"type": "object"}},
                    **resource,
                }
            ),
            "/computeMetadata/v1/project/project-id": "ours",
            "/computeMetadata/v1/instance/zone": "projects/1/zones/here",
            NODE: json.dumps(server.states[0]),
        }
        server.asked.append(path)
        if path == NODE and len(server.states) > 1:
            server.states.pop(0)
        self.send_response(200 if path in replies else 404)
        self.end_headers()
        self.wfile.write(replies.get(path, "{}").encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def cloud(monkeypatch):
    client = pytest.importorskip("cloud_tpu_client.client")
    from google.auth.credentials import AnonymousCredentials

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Cloud) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        server.url, server.asked = f"http://127.0.0.1:{server.server_port}", []
        hosts = [{"ipAddress": "127.0.0.1", "port": server.server_port}] * 2
        server.states = [{"state": "READY", "health": "HEALTHY", "networkEndpoints": hosts}]
        monkeypatch.setenv("TPU_API_DISCOVERY_URL", f"{server.url}/discovery")
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setattr(client, "_GCE_METADATA_ENDPOINT", server.url)
        monkeypatch.setattr(
            client.client.GoogleCredentials, "get_application_default", AnonymousCredentials
        )
        monkeypatch.setattr(tpu, "_POLL_SECONDS", 0.05)
        yield server
        server.shutdown()


def look_up(master="big", **options):
    return tpu.addresses(DeviceOptions(master, True, **options))


def test_a_name_resolves_once_the_tpu_is_healthy(cloud, log):
    cloud.states[:0] = [{"state": "CREATING"}] * 2 + [{"state": "READY", "health": "TIMEOUT"}] * 2
    assert look_up(tpu_zone="here", gcp_project="ours") == [f"127.0.0.1:{cloud.server_port}"] * 2
    assert "is CREATING" in log.text
    assert "with health TIMEOUT" in log.text
    assert set(cloud.asked) == {"/discovery", NODE}


def test_the_zone_and_project_default_to_the_vms(cloud):
    assert len(look_up()) == 2
    assert "/computeMetadata/v1/instance/zone" in cloud.asked


@pytest.mark.parametrize(
    ("name", "state", "kind", "message"),
    [
        ("bug", "READY", UserError, 'Cannot look up the TPU "bug".*404'),
        ("big", "PREEMPTED", Failure, "PREEMPTED.*create it again"),
        ("big", "REPAIRING", Failure, "after 1 s.*--connect_timeout_secs"),
    ],
)
def test_a_tpu_that_cannot_be_had(cloud, name, state, kind, message):
    cloud.states = [{"state": state}]
    with pytest.raises(kind, match=message):
        look_up(name, connect_timeout_secs=1)


def test_a_metadata_host_that_never_answers(cloud, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        monkeypatch.setattr("cloud_tpu_client.client._GCE_METADATA_ENDPOINT", url)
        monkeypatch.setattr(tpu, "_ANSWER_SECONDS", 0.2)
        with pytest.raises(UserError, match="Set --tpu_zone and --gcp_project"):
            look_up()


def test_an_address_asks_no_service(cloud):
    address = f"127.0.0.1:{cloud.server_port}"
    assert look_up(f"grpc://{address},grpc://{address}") == [address] * 2
    assert not cloud.asked
    for port in (support.free_ports(1)[0], "x"):
        with pytest.raises(UserError, match="No TPU worker answers"):
            look_up(f"grpc://127.0.0.1:{port}")


@pytest.fixture
def vm(tmp_path, monkeypatch):
    """Returns a function that fits a machine, on which TensorFlow is not imported yet."""

    def fit(pci_id, *installed):
        for slot, device in enumerate(["0x0042", pci_id]):  # The first is Google's network card.
            (tmp_path / str(slot)).mkdir()
            (tmp_path / f"{slot}/vendor").write_text("0x1ae0\n")
            (tmp_path / f"{slot}/device").write_text(f"{device}\n")
        monkeypatch.setattr(
            importlib.metadata, "distributions", lambda name: [True] * (name in installed)
        )

    monkeypatch.setattr(tpu_chips, "_PCI_DEVICES", tmp_path)
    monkeypatch.setattr(tpu, "os", types.SimpleNamespace(environ={}, sysconf=os.sysconf))
    monkeypatch.setattr(environment, "os", tpu.os)
    monkeypatch.setattr(environment, "_uses_libtpu", False)
    monkeypatch.delenv("PEGASUS_TPU", raising=False)
    monkeypatch.delitem(sys.modules, "tensorflow")
    monkeypatch.setitem(
        sys.modules, "libtpu", types.SimpleNamespace(get_library_path=lambda: "libtpu.so")
    )
    return fit


@pytest.mark.parametrize(("pci_id", "plugin"), [("0x0063", "libtpu.so"), ("0x0027", None)])
def test_a_tpu_vm_gets_its_build_and_its_runtime(vm, pci_id, plugin):
    assert tpu_chips.requirements_file() == "requirements.txt"
    vm(pci_id, "tensorflow-tpu")
    assert tpu_chips.requirements_file() == "requirements-tpu.txt"
    tpu.prepare(DeviceOptions())
    assert not tpu.os.environ
    environment.set_defaults()
    assert tpu.os.environ["TPU_LOAD_LIBRARY"] == "0"
    tpu.prepare(DeviceOptions(use_tpu=True))
    environment.set_defaults()
    assert "TPU_LOAD_LIBRARY" not in tpu.os.environ  # Only then does libtpu take its lock.
    assert tpu.os.environ.get("TF_PLUGGABLE_DEVICE_LIBRARY_PATH") == plugin
    assert ("NEXT_PLUGGABLE_DEVICE_USE_C_API" in tpu.os.environ) == bool(plugin)


@pytest.mark.parametrize("pci_id", ["0x0076", "0x007c", "0x0083"])
def test_the_newest_chips_get_the_tpu_build_of_jax(vm, pci_id, monkeypatch):
    vm(pci_id)
    assert tpu_chips.requirements_file() == "requirements-jax-tpu.txt"
    for asked, name in {"0": "", "1": "-tpu", "jax": "-jax-tpu"}.items():
        monkeypatch.setenv("PEGASUS_TPU", asked)
        assert tpu_chips.requirements_file() == f"requirements{name}.txt"
        assert (support.ROOT / tpu_chips.requirements_file()).exists()


@pytest.mark.parametrize(
    ("machine", "message"),
    [
        (["0x005e", "tensorflow"], "TPU build, which is missing.*--no-deps"),
        (["0x005e", "tensorflow", "tensorflow-tpu"], "both installed"),
        (["0x0076", "tensorflow-tpu"], "does not support TPU7x"),
        (["0x007c", "tensorflow-tpu"], "does not support TPU8t"),
    ],
)
def test_a_tpu_vm_that_cannot_serve(vm, machine, message):
    vm(*machine)
    with pytest.raises(UserError, match=message):
        tpu.prepare(DeviceOptions(use_tpu=True))
    assert not tpu.os.environ


def take_a_step_on_chips_that_are_not_there():
    """The real strategy is told of two chips. Prints the number of weights, and what went wrong."""
    resolver = tf.distribute.cluster_resolver.TPUClusterResolver("local")
    names = (
        f"/job:localhost/replica:0/task:0/device:{name}" for name in ("CPU:0", "TPU:0", "TPU:1")
    )
    devices = [types.SimpleNamespace(name=name) for name in names]
    resolver.get_tpu_system_metadata = lambda: tf.tpu.experimental.TPUSystemMetadata(
        2, 1, 2, None, devices
    )
    device = TensorFlowDevice(
        kind="TPU", xla=True, options=DeviceOptions(), strategy=tf.distribute.TPUStrategy(resolver)
    )
    params = support.reference_params(**support.TINY, use_bfloat16=True, remat=True)
    step = Step(Transformer.from_params(params, 454), params, 16)
    state = TrainState(step, device)
    assert state.is_finite()
    loop = state.variables.loop(Replica(step, FixedLayout(4, 48, 16), device.replicas))
    traced = loop._call.graph.as_graph_def(add_shapes=True).library.function
    inputs = [node for f in traced for node in f.node_def if node.op == "TPUReplicatedInput"]
    shapes = [tf.TensorShape(node.attr["_output_shapes"].list.shape[0]) for node in inputs]
    assert {shape.is_fully_defined() for shape in shapes} == {True}
    specs = loop._call.structured_input_signature[0][0]
    batches = type(specs)(*(tf.zeros([n or 1 for n in s.shape], s.dtype).numpy() for s in specs))
    with pytest.raises(tf.errors.OpError) as raised:
        loop.run(batches, 0, print)
    print(len(step.model.weight_specs()), raised.value.message)


@pytest.mark.skipif(
    not support.IS_TPU_BUILD, reason="needs tensorflow-tpu; `make test-tpu` runs it"
)
def test_the_default_rewrite_makes_the_step_one_static_program(tmp_path):
    """Reads the graph that TensorFlow dumps before the first pass that needs a chip."""
    script = f"import {__name__} as tests; tests.take_a_step_on_chips_that_are_not_there()"
    dumping = {"TF_DUMP_GRAPH_PREFIX": tmp_path, "TF_CPP_VMODULE": "distributed_tpu_rewrite_pass=1"}
    result = support.run(sys.executable, "-c", script, TPU_LOAD_LIBRARY="0", **dumping)
    found = re.search(r"(\d+) No TPU_SYSTEM device found", result.stdout)
    assert found, result.stdout + result.stderr
    dump = max(tmp_path.glob("distributed_tpu_compilation_before*"), key=lambda p: p.stat().st_size)
    graph = text_format.Parse(dump.read_text(), tf.compat.v1.GraphDef())

    (program,) = [node for node in graph.node if node.op == "_TPUReplicate"]
    assert program.attr["num_replicas"].i == 2
    assert not program.attr["padding_map"].list.s  # It would list the dynamic dimensions.
    ops = {f.signature.name: [node.op for node in f.node_def] for f in graph.library.function}
    assert ops[program.attr["computation"].func.name].count("CrossReplicaSum") == 1 + int(found[1])
    assert not [op for each in ops.values() for op in each if "PyFunc" in op]

"""--callbacks=mlflow, against a real MLflow store in a SQLite file and a mock of a server."""

import http.server
import json
import signal
import sys
import threading

import pytest

from tests import support
from tests.support import DEV, ROOT, run

pytestmark = pytest.mark.peers

READ = """import json, mlflow
client = mlflow.MlflowClient()
runs = client.search_runs([client.get_experiment_by_name("mine").experiment_id])
def history(run, name):
    return sorted([m.step, m.value] for m in client.get_metric_history(run.info.run_id, name))
print(json.dumps([
    {"status": r.info.status, "name": r.info.run_name, "params": r.data.params, "tags": r.data.tags}
    | {name: history(r, name) for name in ("loss", "dev/rouge1-F")}
    for r in runs
]))"""


@pytest.fixture
def mlflow(tmp_path):
    return {
        "PYTHONPATH": f"{ROOT}:{ROOT}/.venv-mlflow",
        "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db",
        "MLFLOW_EXPERIMENT_NAME": "mine",
        "MLFLOW_DISABLE_TELEMETRY": "true",
    }


class Tracking(http.server.BaseHTTPRequestHandler):
    """Answers what a start asks. While the server `is_down`, it takes no metrics."""

    def do_GET(self):
        sent = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        is_refused = self.server.is_down and "metrics" in sent
        self.server.received += [] if is_refused else [sent]
        info = {"run_id": "a" * 32, "experiment_id": "1"}
        reply = {"experiment": {"experiment_id": "1"}, "run": {"info": info}, "run_info": info}
        self.send_response(503 if is_refused else 200)
        self.end_headers()
        self.wfile.write(json.dumps({} if is_refused else reply).encode())

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def server(mlflow):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Tracking) as server:
        server.is_down, server.received = True, []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        mlflow["MLFLOW_TRACKING_URI"] = f"http://127.0.0.1:{server.server_port}"
        mlflow["no_proxy"] = "127.0.0.1"
        yield server
        server.shutdown()


def command(model_dir, steps, *flags):
    values = {"dev_pattern": DEV, "eval_max_predictions": 4, "max_target_len": 64}
    own = support.train_flags(model_dir, train_steps=steps, **values)
    return ["train", *own, "--callbacks=mlflow", "--save_summary_steps=2", *flags]


def logged(variables):
    result = run(sys.executable, "-c", READ, **variables)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_a_run_and_its_resume_are_one_mlflow_run(tmp_path, mlflow):
    model_dir = tmp_path / "it's mine"
    for steps in (4, 6):
        flags = command(model_dir, steps, "--eval_every_steps=4")
        result = support.pegasus(*flags, cwd=tmp_path, **mlflow)
        assert result.returncode == 0, result.stderr
        assert "Warning" not in result.stderr
    (only,) = logged(mlflow)
    assert (only["status"], only["name"]) == ("FINISHED", "it's mine")
    assert (only["params"]["hidden_size"], only["params"]["train_steps"]) == ("32", "4")
    assert only["tags"]["resumed.4.train_steps"] == "6"
    assert only["loss"] == [[line["step"], line["loss"]] for line in support.metrics(model_dir)]
    scores = [[e["step"], e["results"]["dev"]["rouge1-F"]] for e in support.evaluations(model_dir)]
    assert only["dev/rouge1-F"] == scores and len(scores) == 2

    # Starting afresh is another run.
    with support.started(*command(model_dir, 10**6, "--overwrite_output"), **mlflow) as process:
        support.read_until(process, "step 2/")
        process.send_signal(signal.SIGTERM)
        assert process.wait(120) == 128 + signal.SIGTERM
    assert sorted(each["status"] for each in logged(mlflow)) == ["FINISHED", "KILLED"]


def test_a_later_start_sends_what_mlflow_lacks(tmp_path, mlflow):
    flags = command(tmp_path / "run", 4, "--eval_every_steps=4")
    for callbacks in ("", "mlflow"):
        result = support.pegasus(*flags, f"--callbacks={callbacks}", cwd=tmp_path, **mlflow)
        assert result.returncode == 0, result.stderr
    (only,) = logged(mlflow)
    assert [[step for step, _ in only[name]] for name in ("loss", "dev/rouge1-F")] == [[2, 4], [4]]


def test_an_outage_does_not_stop_training(tmp_path, mlflow):
    with support.started(*command(tmp_path / "run", 10**6), **mlflow) as process:
        support.read_until(process, "step 2/")
        (tmp_path / "mlflow.db").write_bytes(b"no longer a database" * 1000)
        support.read_until(process, "Warning: Cannot log to MLflow")
        support.read_until(process, "step ")


def test_figures_wait_for_a_server_that_is_down_and_training_does_not(tmp_path, mlflow, server):
    mlflow["MLFLOW_HTTP_REQUEST_MAX_RETRIES"] = "0"
    with support.started(*command(tmp_path / "run", 10**6), **mlflow) as process:
        support.read_until(process, "Warning: Cannot log to MLflow")
        support.read_until(process, "step ")
        server.is_down = False
        process.terminate()
        assert "MLflow" not in process.stderr.read()
    metrics = [metric for sent in server.received for metric in sent.get("metrics", [])]
    steps = [int(metric["step"]) for metric in metrics if metric["key"] == "loss"]
    assert steps == [line["step"] for line in support.metrics(tmp_path / "run")]
    assert server.received[-1]["status"] == "KILLED"


def test_a_run_ends_though_the_server_stays_down(tmp_path, mlflow, server):
    result = support.pegasus(*command(tmp_path / "run", 6), timeout=200, **mlflow)
    assert result.returncode == 0, result.stderr
    assert "Warning: MLflow does not answer" in result.stderr


def test_a_server_that_is_down_at_the_start_is_an_outage(tmp_path, mlflow, server):
    server.shutdown()
    server.server_close()
    result = support.pegasus(*command(tmp_path / "run", 2), timeout=200, **mlflow)
    support.assert_error(result, "Cannot start logging to MLflow", status=1)


def test_a_store_or_a_library_that_is_missing_is_named_before_training(tmp_path, mlflow):
    flags = command(tmp_path / "run", 2)
    result = support.pegasus(*flags, **mlflow | {"MLFLOW_TRACKING_URI": "nowhere://x"})
    support.assert_error(result, "Cannot start logging to MLflow.*Check MLFLOW_TRACKING_URI")
    support.assert_error(support.pegasus(*flags), r"needs mlflow.*'\.\[mlflow\]'")
    assert not (tmp_path / "run").exists()

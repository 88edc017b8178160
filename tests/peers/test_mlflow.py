"""--callbacks=mlflow, against a real MLflow store in a SQLite file."""

import json
import signal
import sys

import pytest

from tests import support
from tests.support import DEV, PEGASUS, ROOT, run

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


def command(model_dir, steps, *flags):
    own = support.train_flags(model_dir, train_steps=steps, dev_pattern=DEV, eval_max_predictions=4)
    return ["train", *own, "--callbacks=mlflow", "--save_summary_steps=2", *flags]


def logged(variables):
    result = run(sys.executable, "-c", READ, **variables)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_a_run_and_its_resume_are_one_mlflow_run(tmp_path, mlflow):
    model_dir = tmp_path / "it's mine"
    for steps in (4, 6):
        flags = command(model_dir, steps, "--eval_every_steps=4")
        result = run(*PEGASUS, *flags, cwd=tmp_path, **mlflow)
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


def test_an_outage_does_not_stop_training(tmp_path, mlflow):
    with support.started(*command(tmp_path / "run", 10**6), **mlflow) as process:
        support.read_until(process, "step 2/")
        (tmp_path / "mlflow.db").write_bytes(b"no longer a database" * 1000)
        support.read_until(process, "Warning: Cannot log to MLflow")
        support.read_until(process, "step ")


def test_a_store_or_a_library_that_is_missing_is_named_before_training(tmp_path, mlflow):
    flags = command(tmp_path / "run", 2)
    result = run(*PEGASUS, *flags, **mlflow | {"MLFLOW_TRACKING_URI": "nowhere://x"})
    support.assert_error(result, "Cannot start logging to MLflow.*Check MLFLOW_TRACKING_URI")
    support.assert_error(run(*PEGASUS, *flags), r"needs mlflow.*'\.\[mlflow\]'")
    assert not (tmp_path / "run").exists()

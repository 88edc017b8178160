"""gs:// paths, through TensorFlow's real client and a mock of the service."""

import gzip
import json
import shutil

import pytest

from tests import mock_gcs, support
from tests.support import PEGASUS, REFERENCE, assert_error, run

pytestmark = pytest.mark.skipif(not shutil.which("openssl"), reason="the mock needs openssl")


@pytest.fixture
def cloud(tmp_path):
    with mock_gcs.serving(tmp_path) as (storage, variables):
        storage.put("data/train-0.tfrecord", (REFERENCE / "train.tfrecord").read_bytes())
        storage.put("data/dev.jsonl.gz", gzip.compress((REFERENCE / "dev.jsonl").read_bytes()))
        storage.put("vocab.model", (REFERENCE / "vocab.model").read_bytes())
        yield storage, lambda *arguments: run(*PEGASUS, *arguments, cwd=tmp_path, **variables)


def test_a_run_lives_in_a_bucket(cloud, tmp_path):
    storage, pegasus = cloud
    values = {
        "train_pattern": "tfrecord:gs://bucket/data/train-*",
        "dev_pattern": "gs://bucket/data/dev.jsonl.gz",
        "vocab_filename": "gs://bucket/vocab.model",
    }
    flags = [*support.train_flags("gs://bucket/run", **values), "--keep_checkpoint_max=1"]
    flags += ["--eval_every_steps=2", "--best_metric=loss", "--best_direction=max"]
    for steps in (2, 5):
        result = pegasus("train", *flags, f"--train_steps_overrides={steps}")
        assert result.returncode == 0, result.stderr
    assert "Resuming from gs://bucket/run/model.ckpt-2" in result.stderr
    assert sorted(n for n in storage.objects if n.endswith(".index")) == [
        f"run/model.ckpt-{n}.index" for n in (2, 5)
    ]
    lines = [json.loads(line) for line in storage.objects["run/metrics.jsonl"].splitlines()]
    assert [line["step"] for line in lines] == [2, 5]
    support.train(tmp_path / "local", support.reference_params(**support.TINY, dev_share=0), 5)
    name = "model.ckpt-5.data-00000-of-00001"
    assert storage.objects[f"run/{name}"] == (tmp_path / "local" / name).read_bytes()
    assert max(size for name, size in storage.reads if "train" in name) <= 2**20

    model = ["--model_dir=gs://bucket/run", "--best"]
    result = pegasus("evaluate", *model, "--results=gs://bucket/out/scores.json")
    assert result.returncode == 0, result.stderr
    assert json.loads(storage.objects["out/scores.json"])["dev"]["step"] == 2
    result = pegasus(
        "summarize", *model, f"--input={values['dev_pattern']}", "--output=gs://bucket/out/x"
    )
    assert result.returncode == 0, result.stderr
    assert len(storage.objects["out/x"].splitlines()) == 32
    assert sum(name.startswith("out/.x") for name in storage.uploads) == 1
    result = pegasus("export", *model, "--format=huggingface", "--output=gs://bucket/shipped")
    assert result.returncode == 0, result.stderr
    assert storage.uploads[-1] == "shipped/config.json"
    result = pegasus(
        "summarize", "--model_dir=hf:gs://bucket/shipped", f"--text={support.dev_pairs()[0][0]}"
    )
    assert result.stdout[:-1] == json.loads(storage.objects["out/x"].splitlines()[0])["summary"]
    assert not [name for name in storage.objects if "partial" in name or "temp" in name]
    assert not (tmp_path / "gs:").exists()


@pytest.mark.parametrize(
    ("model_dir", "values", "message"),
    [
        ("gs://theirs/run", {}, "Cannot reach gs://theirs/run.*403"),
        ("run", {"train_pattern": "gs://bucket/*.jsonl"}, "No file matches"),
        ("s3://bucket/run", {}, "begins with gs://"),
    ],
)
def test_a_path_that_cannot_be_reached(cloud, model_dir, values, message):
    assert_error(cloud[1]("train", *support.train_flags(model_dir, **values)), message)

import json
import tarfile

import psutil
import pytest

from tests import support
from tests.support import AESLC, REFERENCE, ROOT, metrics, needs_aeslc, served

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("changes", ["", "use_bfloat16=true"])
def test_the_demo_summarizes_unseen_inputs(tmp_path, changes):
    trained = support.pegasus(
        "train",
        "--params=demo",
        f"--param_overrides={changes}",
        f"--model_dir={tmp_path}",
        timeout=1800,
    )
    assert trained.returncode == 0, trained.stderr
    flags = [f"--model_dir={tmp_path}", "--evaluate_test", f"--results={tmp_path}/scores.json"]
    assert support.pegasus("evaluate", *flags).returncode == 0
    assert json.loads((tmp_path / "scores.json").read_text())["test"]["rouge2-F"] >= 0.99


@needs_aeslc
def test_real_aeslc_from_tfds_with_a_new_vocabulary(tmp_path):
    with tarfile.open(AESLC / "tfds.tar.gz") as archive:
        archive.extractall(tmp_path / "tfds", filter="data")
    flags = ["--params=small", "--param_overrides=train_pattern=tfds:aeslc-train,train_steps=60"]
    flags += [f"--model_dir={tmp_path}/run", "--save_summary_steps=20"]
    result = support.pegasus("train", *flags, TFDS_DATA_DIR=tmp_path / "tfds")
    assert result.returncode == 0, result.stderr
    assert "14,436 examples" in result.stderr
    assert "7,595,776 parameters" in result.stderr  # So all 8,000 pieces were learnt.
    first, _, last = metrics(tmp_path / "run")
    assert last["loss"] < first["loss"] - 0.5


@pytest.mark.skipif(psutil.virtual_memory().total < 20e9, reason="needs 20 GB of memory")
def test_the_full_size_model_takes_steps_and_is_served(tmp_path):
    # Appending to a serialized proto extends its list, here of pieces with ten-byte names.
    unused = b"".join(b"\n\x0c\n\x0a%010d" % number for number in range(351, 96_000))
    (tmp_path / "vocab.model").write_bytes((REFERENCE / "vocab.model").read_bytes() + unused)
    changes = (
        f"train_pattern=jsonl:{ROOT}/data/sample.jsonl,train_steps=3,dropout=0,max_decode_len=4"
    )
    flags = ["--params=aeslc_transformer", f"--param_overrides={changes}"]
    flags += [f"--model_dir={tmp_path}", "--save_summary_steps=1", "--keep_checkpoint_max=1"]
    try:
        result = support.pegasus("train", *flags, "--export_format=saved_model", timeout=1800)
        assert result.returncode == 0, result.stderr
        summary = support.pegasus("summarize", f"--model_dir={tmp_path}", "--text=A note.").stdout
        assert served(tmp_path / "export/saved_model/3", [["A note."]]) == [[summary[:-1]]]
    finally:
        for weights in tmp_path.rglob("*.data-*"):
            weights.unlink()  # 2.3 GB each.
    assert "568,503,296 parameters" in result.stderr
    first, second, third = (line["loss"] for line in metrics(tmp_path))
    assert first > second > third  # Each step sees the same eight examples.

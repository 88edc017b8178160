"""The GPU benchmark, rehearsed on a CPU without the packages that a GPU machine may lack."""

import os
import subprocess
import sys

import psutil
import pytest

from benchmarks.accelerator import cases, examples
from benchmarks.accelerator.__main__ import argument_parser, run
from benchmarks.accelerator.report import Report
from pegasus.params import registry
from tests.peers.conftest import PYTHON
from tests.support import ROOT, json_lines

pytestmark = pytest.mark.peers

HIDDEN = ["tensorflow", "tensorflow_datasets", "nltk", "rouge_score", "google_crc32c", "gcsfs"]
# The other rows differ from these only in their numbers.
REHEARSED = ["train_pegasus_1024", "train_t5_aeslc", "decode_t5_aeslc", "decode_pegasus_aeslc_tf32"]
# A case that does what its job's `lengths` says.
STAND_IN = """
import os, pathlib, sys, time
from benchmarks.accelerator.job import serve

def measure(job):
    pathlib.Path(__file__).with_name(f"{os.getpid()}.pid").touch()
    if job.lengths == "fails":
        sys.exit("It broke.")
    if job.lengths == "hangs":
        time.sleep(600)
    print("W1231 12:00:00.1 77 slow.cc:9] A slow kernel.", file=sys.stderr)
    return {"examples_per_sec": 1.0}

serve(measure)
"""


def case_of(row, *flags):
    return cases.in_order(argument_parser().parse_args([f"--rows={row}", *flags]))[0]


@pytest.mark.skipif(not os.path.exists(PYTHON), reason="`make test-peers` installs transformers")
def test_the_rehearsal_measures_each_kind_of_row_on_both_sides(tmp_path):
    hiding = f"import sys\nsys.modules.update(dict.fromkeys({HIDDEN}))\n"
    (tmp_path / "sitecustomize.py").write_text(hiding)
    flags = ["--tiny", f"--peer_python={PYTHON}", f"--output={tmp_path}", "--seconds=1800"]
    flags += ["--rows", *REHEARSED]
    ran = subprocess.run(
        [sys.executable, "-m", "benchmarks.accelerator", *flags],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stdout + ran.stderr

    results = {(r["row"], r["side"]): r for r in json_lines(tmp_path / "results.jsonl")}
    assert list(results) == [(name, side) for name in REHEARSED for side in cases.SIDES]
    for name in REHEARSED:
        row = cases.ROWS[name]
        ours, peer = results[name, "ours"], results[name, "peer"]
        assert ours["parameters"] == peer["parameters"]
        assert (ours["attention"], peer["attention"]) == ("plain", "sdpa")
        for result in (ours, peer):
            assert result["examples_per_sec"] > 0 and "peak_bytes" in result
            assert result["type"] == ("tensorfloat32" if name.endswith("tf32") else "bfloat16")
            assert ("utilisation" in result) == (row.task == "training")
        assert f"] {name}.ours: " in ran.stdout and f"\n{name} " in ran.stdout


def test_cases_that_fail_or_hang_cost_no_other_its_result(tmp_path, monkeypatch, capsys):
    (tmp_path / "stand_in.py").write_text(STAND_IN)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    model, file = case_of("decode_t5_aeslc", "--tiny"), tmp_path / "results.jsonl"

    def case(name, does):
        return model._replace(row=name, module="stand_in", job=model.job._replace(lengths=does))

    wanted = [case(does, does) for does in ("fails", "hangs", "works")]
    wanted.append(case("missing", "works")._replace(python=str(tmp_path / "python")))
    run(wanted, 16, tmp_path, Report(file, judges=False))
    results = {result["row"]: result for result in json_lines(file)}
    assert results["fails"]["log"] == ["It broke."]
    assert results["hangs"]["error"] == "did not end in 8 s"
    assert results["missing"]["error"].startswith("did not start")
    assert "works.ours: 1.0 examples/s\n    A slow kernel." in capsys.readouterr().out
    assert not any(psutil.pid_exists(int(file.stem)) for file in tmp_path.glob("*.pid"))

    # A second run keeps what has been measured, and tries the rest again.
    run(wanted[::2], 16, tmp_path, Report(file, judges=False))
    assert [result["row"] for result in json_lines(file)[4:]] == ["fails"]


def test_the_rows_have_the_defaults_that_users_get():
    values = case_of("train_pegasus_1024").job.values
    assert (values["precision"], values["attention"]) == ("bfloat16", "auto")
    assert values["attention_dropout"] == registry.get_params("large")().attention_dropout


def test_the_examples_have_the_mean_lengths_of_aeslc():
    pairs = examples.draw(case_of("train_pegasus_aeslc").job)
    means = [sum(map(len, side)) / len(pairs) for side in zip(*pairs, strict=True)]
    assert means == pytest.approx([156.3, 7.5], rel=0.01)

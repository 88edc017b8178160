"""The GPU benchmark, rehearsed on a CPU without the packages that a GPU machine may lack."""

import json
import os
import subprocess
import sys

import psutil
import pytest

from benchmarks.accelerator import attention, cases, examples, turns
from benchmarks.accelerator.__main__ import argument_parser
from pegasus.backend.jax.attention import Pallas
from pegasus.params.schema import Params
from tests.peers.conftest import PYTHON
from tests.support import ROOT

pytestmark = pytest.mark.peers

HIDDEN = ["tensorflow", "tensorflow_datasets", "nltk", "rouge_score", "google_crc32c", "gcsfs"]
# A case that does what its job's `lengths` says.
STAND_IN = """
import os, pathlib, sys, time
from benchmarks.accelerator.job import serve

def measure(job, wait_for_turn):
    pathlib.Path(__file__).with_name(f"{os.getpid()}.pid").touch()
    if job.lengths == "fails":
        sys.exit("It broke.")
    if job.lengths == "never_ready":
        time.sleep(600)
    wait_for_turn()
    if job.lengths == "hangs":
        time.sleep(600)
    return {"attention": job.values["attention"]}

serve(measure)
"""


def case_of(row, *flags):
    return cases.in_order(argument_parser().parse_args([f"--rows={row}", *flags]))[0]


@pytest.mark.skipif(not os.path.exists(PYTHON), reason="`make test-peers` installs transformers")
def test_the_rehearsal_measures_every_row_on_both_sides(tmp_path):
    hiding = f"import sys\nsys.modules.update(dict.fromkeys({HIDDEN}))\n"
    (tmp_path / "sitecustomize.py").write_text(hiding)
    flags = ["--tiny", f"--peer_python={PYTHON}", f"--output={tmp_path}", "--seconds=1800"]
    run = subprocess.run(
        [sys.executable, "-m", "benchmarks.accelerator", *flags],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr

    check, *others = map(json.loads, (tmp_path / "results.jsonl").read_text().splitlines())
    assert check["attention"] == "Pallas" and len(check["errors"]) == 8
    results = {(result["row"], result["side"]): result for result in others}
    assert len(results) == len(others) == 2 * len(cases.ROWS)
    for name, row in cases.ROWS.items():
        ours, peer = results[name, "ours"], results[name, "peer"]
        assert ours["parameters"] == peer["parameters"]
        assert ours["attention"] == ("Pallas" if name.startswith("train_pegasus") else "plain")
        assert peer["attention"] == "sdpa"
        for result in (ours, peer):
            assert result["examples_per_sec"] > 0 and "peak_bytes" in result
            assert result["type"] == ("float32" if name.endswith("float32") else "bfloat16")
            assert ("utilisation" in result) == (row.task == "training")
        assert f"] {name}.ours: " in run.stdout and f"\n{name} " in run.stdout


def test_cases_that_fail_or_hang_cost_no_other_its_result(tmp_path, monkeypatch):
    (tmp_path / "stand_in.py").write_text(STAND_IN)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    model = case_of("train_pegasus_aeslc", "--tiny")

    def case(name, does):
        return model._replace(row=name, module="stand_in", job=model.job._replace(lengths=does))

    timed = [case(does, does) for does in ("fails", "never_ready", "hangs", "works")]
    timed.append(case("missing", "works")._replace(python=str(tmp_path / "python")))
    results = {}
    turns.run(case("check", "fails"), timed, 15, tmp_path, lambda c, r: results.update({c.row: r}))

    assert results["check"]["log"] == results["fails"]["log"] == ["It broke."]
    assert results["never_ready"]["error"] == "ran out of time while preparing"
    assert results["hangs"]["error"] == "ran out of time after preparing"
    assert results["missing"]["error"].startswith("did not start")
    assert results["works"]["attention"] == "plain"  # Since the check failed.
    assert not any(psutil.pid_exists(int(file.stem)) for file in tmp_path.glob("*.pid"))


def test_the_check_notices_a_kernel_that_ignores_segments():
    def unpacked(queries, keys, values, segments, causal):
        return Pallas(interpret=True)(queries, keys, values, [s * 0 + 1 for s in segments], causal)

    params = Params(**case_of("train_pegasus_1024", "--tiny").job.values)
    assert min(attention.errors_of(unpacked, params, 72, causal=True)) > attention.MOST_ERROR


def test_the_examples_have_the_mean_lengths_of_aeslc():
    pairs = examples.draw(case_of("train_pegasus_aeslc").job)
    means = [sum(map(len, side)) / len(pairs) for side in zip(*pairs, strict=True)]
    assert means == pytest.approx([156.3, 7.5], rel=0.01)

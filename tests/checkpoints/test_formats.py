"""Runs that earlier releases wrote. They are never changed, and every release must pass."""

import json
import re
import shutil

import numpy as np
import pytest

import pegasus
from pegasus import files
from pegasus.checkpoints.run_directory import FORMAT_VERSION, RunDirectory
from tests import support
from tests.support import ROOT

VERSIONS = range(1, FORMAT_VERSION + 1)


@pytest.fixture(params=[*VERSIONS, "2-lora", "3-lora", "3-calibrated"])
def home(request, tmp_path):
    return shutil.copytree(ROOT / f"tests/formats/{request.param}", tmp_path, dirs_exist_ok=True)


def expected(home):
    return json.loads((home / "expected.json").read_text())


def test_its_last_checkpoint_is_read(home):
    trained = support.opened(home / "run")
    assert trained.step == support.saved_steps(home / "run")[-1]
    assert all(np.isfinite(weight).all() for weight in support.arrays(trained).values())


def test_a_run_of_format_1_keeps_the_originals_words_for_rouge():
    stored = RunDirectory(files.Path(ROOT / "tests/formats/1/run"))
    assert stored.saved_params()["rouge_tokenizer"] == "pegasus"


@pytest.mark.long
@support.on_both_engines
def test_it_opens(home, engine):
    for weights, summaries in expected(home)["summaries"].items():
        model = pegasus.load(
            home / "run", best=weights == "best", averaged=weights != "live", engine=engine
        )
        assert model.summarize(list(summaries)) == list(summaries.values())


@pytest.mark.long
@support.on_both_engines
def test_it_resumes_as_it_would_have_gone_on(home, engine):
    candidates = {file: file.stat().st_mtime_ns for file in home.glob("run/candidates/*")}
    result = support.pegasus(
        "train",
        "--flagfile=train.flags",
        "--continue_learning",
        f"--engine={engine}",
        cwd=home,
    )
    assert result.returncode == 0, result.stderr
    assert "Warning" not in result.stderr
    assert ("Leaving out 1 of 8 rows" in result.stderr) == bool(candidates)
    assert {file: file.stat().st_mtime_ns for file in home.glob("run/candidates/*")} == candidates
    losses = {str(line["step"]): line["loss"] for line in support.metrics(home / "run")}
    assert losses == pytest.approx(expected(home)["losses"], rel=1e-3)
    assert support.saved_steps(home / "run") == expected(home)["checkpoints"]


@pytest.mark.long
def test_its_scores_and_todays_make_one_curve(tmp_path):
    home = shutil.copytree(ROOT / "tests/formats/1", tmp_path / "home")
    result = support.pegasus("evaluate", "--model_dir=run", "--report=report.html", cwd=home)
    assert result.returncode == 0, result.stderr
    points = re.findall(r"<title>(dev\b.*?): ", (home / "report.html").read_text())
    assert set(points) == {"dev, step 200", "dev, step 300"}

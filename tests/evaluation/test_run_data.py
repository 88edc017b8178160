"""A run's own data is found from any folder."""

import json
import shutil

import pytest

from pegasus import files
from pegasus.checkpoints.run_directory import run_of
from pegasus.errors import Outage, UserError
from pegasus.evaluation import run_data, sets
from pegasus.evaluation.selector import CheckpointSelector
from tests import support

OWN = [(f"Own text {n}.", "own") for n in range(200)]


def trained_in(home, **patterns):
    """Makes a run that was started from `home`, and the data that it names."""
    start = support.reference_run(home / "runs/a", **patterns) / "starts/0001"
    start.mkdir(parents=True)
    about = {"working_directory": str(home), "options": {"model_dir": "runs/a"}}
    (start / "start.json").write_text(json.dumps(about))
    fill(home, OWN)
    return home / "runs/a"


def fill(folder, pairs):
    for name in ("data.jsonl", "jsonl"):
        support.write_jsonl(folder / name, pairs)
    for name, texts in zip(("a.source", "a.target"), zip(*pairs, strict=True), strict=True):
        (folder / name).write_text("\n".join(texts))


@pytest.fixture
def elsewhere(tmp_path, monkeypatch):
    fill(tmp_path, [(f"Other text {n}.", "other") for n in range(200)])
    monkeypatch.chdir(tmp_path)
    return tmp_path


def targets(model_dir, entry="dev", overrides=None):
    selector = CheckpointSelector(str(model_dir), param_overrides=overrides)
    place = selector.find()
    params = run_data.located(selector.params_at(place), run_of(place))
    run_data.require_files(params, "dev")
    return {row.targets for row in sets.open_all([entry], params)[0].source.texts()}


@pytest.mark.parametrize(
    "pattern",
    [
        "",
        "data.jsonl",
        "heldout:data.jsonl",
        "jsonl:jsonl",
        "d*.jsonl#inputs:targets",
        "a.source",
        "mix:data.jsonl@2+parallel:a.source+a.target@1",
    ],
)
def test_the_dev_set_is_the_runs_own(elsewhere, pattern):
    model_dir = trained_in(elsewhere / "my [home]", train_pattern="data.jsonl", dev_pattern=pattern)
    assert targets(model_dir) == {"own"}


def test_data_that_the_command_names_is_in_the_current_folder(elsewhere):
    model_dir = trained_in(elsewhere / "home", train_pattern="data.jsonl", dev_pattern="data.jsonl")
    assert targets(model_dir, "mine=data.jsonl") == {"other"}
    assert targets(model_dir, overrides="dev_pattern=data.jsonl") == {"other"}


def test_the_runs_encoding_is_for_its_own_files(elsewhere):
    model_dir = trained_in(elsewhere / "home", dev_pattern="own.csv", text_encoding="cp1252")
    for path, encoding in (("home/own.csv", "cp1252"), ("new.csv", "utf-8")):
        (elsewhere / path).write_text("text,summary\nAt the café.,café\n", encoding)
    assert targets(model_dir) == targets(model_dir, "mine=new.csv") == {"café"}
    assert targets(model_dir, overrides="dev_pattern=new.csv") == {"café"}
    assert targets(model_dir, overrides="dev_pattern=home/own.csv,text_encoding=cp1252") == {"café"}


def test_a_run_that_is_moved_with_its_data_or_without(elsewhere):
    trained_in(elsewhere / "home", dev_pattern="data.jsonl")
    shutil.move(elsewhere / "home", elsewhere / "moved")
    assert targets("moved/runs/a") == {"own"}
    shutil.move(elsewhere / "moved/runs/a", elsewhere / "alone")
    with pytest.raises(UserError, match=r"home/data.jsonl.*--param_overrides=dev_pattern=FILE"):
        targets("alone")


def test_a_bucket_that_is_not_needed_is_not_asked(elsewhere, monkeypatch):
    model_dir = trained_in(elsewhere / "home", train_pattern="gs://b/a.csv", dev_pattern="a.source")
    user_path = files.user_path

    def offline(location):
        if files.is_remote(location):
            raise Outage("The bucket does not answer.")
        return user_path(location)

    monkeypatch.setattr(files, "user_path", offline)
    assert targets(model_dir) == {"own"}


def test_a_folder_whose_name_would_change_the_pattern(elsewhere):
    model_dir = trained_in(elsewhere / "c++", dev_pattern="mix:data.jsonl+jsonl:jsonl")
    with pytest.raises(UserError, match="Run the command from there"):
        targets(model_dir)


@pytest.mark.long
def test_a_stored_run_is_evaluated_from_another_folder(elsewhere):
    shutil.copytree(support.ROOT / "tests/formats/1", elsewhere / "home")
    result = support.pegasus("evaluate", "--model_dir=home/run", cwd=elsewhere)
    assert result.returncode == 0, result.stderr
    assert "Other text" not in (elsewhere / "home/run/inputs-300-.dev.txt").read_text()

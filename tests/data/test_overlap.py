"""The inputs of a run's evaluation sets are kept out of training, and counted if they were not."""

import json
import shutil
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest

from pegasus import files
from pegasus.checkpoints.run_directory import RunDirectory
from pegasus.data import overlap, sources
from pegasus.data.overlap import LeftOut, TrainingData
from pegasus.data.sources import patterns
from pegasus.errors import UserError
from pegasus.evaluation.contamination import count_trained_on
from pegasus.params import registry, saved
from pegasus.params.schema import Params
from pegasus.training.options import RunOptions
from pegasus.training.plan import RunPlan, check_resume
from pegasus.training.start import Start, open_data
from tests import support
from tests.support import all_texts, table, write_jsonl

ROWS = [(f"Ticket number {n} is about the budget.", f"ticket {n}") for n in range(600)]
TRAIN, DEV, TEST = ROWS[:500], ROWS[500:550], ROWS[550:]


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    for name, rows in {"train": TRAIN, "dev": DEV, "test": TEST}.items():
        (tmp_path / f"data/{name}.csv").write_text(table(rows))
    return tmp_path


def new_data(eval_sets=None, **values):
    params = Params(**{"train_pattern": "data/*.csv", "dev_share": 0} | values)
    whole = sources.open_source(params.train_pattern, params)
    return TrainingData.of_new_run(whole, params.train_pattern, params, eval_sets)


def test_a_glob_that_takes_in_the_other_sets(log):
    data = new_data(dev_pattern="data/dev.csv", test_pattern="data/test.csv")
    assert all_texts(data.source) == TRAIN
    assert (data.left_out.rows, data.left_out.by_set) == ("0-99", {"dev": 50, "test": 50})
    assert "Leaving 100 examples of data/*.csv out of training" in log.text
    assert data.source.fingerprint() == sources.open_source("data/train.csv").fingerprint()


def test_copies_count_whatever_their_case_spacing_accents_and_target(home):
    start = "The same instructions. " * 1000
    rows = [("Café  open", "a"), ("other", "b"), ("café open", "c")]
    rows += [(f"{start} one", "d"), (f"{start} two", "e")]
    dev = write_jsonl(home / "dev", [(" CAFE\u0301 open\n", "z"), (f"{start} one", "z")])
    data = new_data(train_pattern=write_jsonl(home / "train", rows), dev_pattern=dev)
    assert [row.targets for row in data.source.texts()] == ["b", "e"]
    assert data.left_out.rows == "0,2-3"


@pytest.mark.parametrize("least_for_workers", [0, 10**6], ids=["workers", "here"])
def test_every_row_is_checked(home, monkeypatch, least_for_workers):
    monkeypatch.setattr(overlap, "_LEAST_FOR_WORKERS", least_for_workers)
    rows = [(f"row {n}", "t") for n in range(25_000)]  # More than a sample would hold.
    train, dev = write_jsonl(home / "train", rows), write_jsonl(home / "dev", rows[7::499])
    left_out = new_data(train_pattern=train, dev_pattern=dev).left_out
    assert left_out.numbers().tolist() == list(range(7, 25_000, 499))


def test_memory_does_not_grow_with_the_training_data(home):
    def peak(count):
        train = write_jsonl(home / f"{count}", [(f"row {n}", "t") for n in range(count)])
        params = Params(train_pattern=train, dev_pattern=write_jsonl(home / "d", [("row 5", "t")]))
        whole = sources.open_source(train, params)
        tracemalloc.start()
        try:
            assert len(TrainingData.of_new_run(whole, train, params).source) == count - 1
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(500) + 20_000 > peak(12_000)


def test_eval_sets_are_kept_out_too():
    named = {"train": None, "test": "data/dev.csv", "same": "data/*.csv"}
    data = new_data(named, test_pattern="data/test.csv")
    assert all_texts(data.source) == TRAIN
    assert data.left_out.by_set == {"test": 50, "test of --eval_sets": 50}


def test_a_dev_set_that_is_the_training_data_is_meant():
    for dev in ("data/*.csv", "csv:data/*.csv"):
        assert all_texts(new_data(dev_pattern=dev, test_pattern="data/test.csv").source) == (
            DEV + TRAIN
        )
    mixture = "mix:data/train.csv+data/dev.csv"
    assert len(new_data(train_pattern=mixture, dev_pattern="data/dev.csv").source) == 550


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"test_pattern": "data/*.csv"}, r"Every input of data/\*.csv is also in test"),
        ({"dev_pattern": "data/?*.csv"}, "set dev_pattern to the same text as train_pattern"),
        (
            {"train_pattern": "mix:data/train.csv+data/test.csv", "test_pattern": "data/test.csv"},
            "Every input of set 2 of mix:",
        ),
    ],
)
def test_nothing_is_left_to_train_on(values, message):
    with pytest.raises(UserError, match=message):
        new_data(**values)


@pytest.mark.parametrize(("weights", "expected"), [(("", ""), [500, 50]), (("@3", "@1"), [3, 1])])
def test_a_mixture_keeps_its_weights_or_counts_by_its_new_sizes(weights, expected):
    mixture = "mix:data/t*.csv{}+data/dev.csv{}".format(*weights)
    source = new_data(train_pattern=mixture, test_pattern="data/test.csv").source
    assert all_texts(source) == TRAIN + DEV
    assert [member.weight for member in source.members] == expected


def test_an_input_that_is_held_out_with_its_group_is_not_trained_on_with_another(home):
    rows = [(n % 37, f"question {n % 300}", "answer") for n in range(400)]
    (home / "x.csv").write_text(table(rows, header=("meeting", "text", "summary")))
    values = {"train_pattern": "x.csv", "dev_share": 0.2, "dev_group_field": "meeting"}
    held = {row.inputs for row in sources.open_held_out(Params(**values)).texts()}
    data = new_data(**values)
    assert data.left_out.by_set["dev"] > 0
    assert {row.inputs for row in data.source.texts()} == {row[1] for row in rows} - held


@pytest.mark.parametrize(
    "pattern", ["later.csv", "later/*.csv", "later", "mix:data/dev.csv+later.csv"]
)
def test_a_test_set_that_is_not_there_yet_stops_nothing(pattern, log):
    assert len(new_data(test_pattern=pattern).source) == 600
    assert "The inputs of the test set cannot be kept out of training" in log.text


@pytest.mark.parametrize("other", [{}, {"summary1": "a"}, {"summary": ""}, {"summary": ["a", "b"]}])
def test_a_test_set_needs_only_its_inputs(home, other):
    (home / "x.jsonl").write_text("".join(json.dumps({"text": i} | other) + "\n" for i, _ in TEST))
    assert all_texts(new_data(test_pattern="x.jsonl").source) == DEV + TRAIN


def test_a_test_set_that_cannot_be_read_is_refused(home):
    (home / "x.csv").write_text("id,story\n1,a\n")
    with pytest.raises(UserError, match=r"test set is read first.*found: id, story"):
        new_data(test_pattern="x.csv")


@pytest.mark.parametrize("preset", ["aeslc_transformer", "billsum_transformer", "pegasus_large"])
def test_the_originals_presets_keep_their_splits_and_do_not_even_open_them(preset, log):
    params, whole = registry.get_params(preset)(), sources.open_source("data/*.csv")
    data = TrainingData.of_new_run(whole, params.train_pattern, params)
    assert (data.source.fingerprint(), data.left_out) == (whole.fingerprint(), LeftOut("", {}, []))
    assert not log.text


@pytest.mark.parametrize(
    ("train", "rows", "other", "is_checked"),
    [
        ("tfds:aeslc-train-take_9", 9, "tfds:aeslc-test", False),
        ("tfds:aeslc-train", 9, "tfds:aeslc-train-take_5", True),
        ("tfds:aeslc-train", 9, "mine.csv", True),
        ("tfds:billsum-train", 9, "tfds_transformed:billsum-validation", True),
        ("tfds:mine-train", 10**9, "tfds:mine-test", True),
        ("tfds:c4/en-train", 10**9, "mine.csv", False),
    ],
)
def test_which_data_is_taken_as_published(train, rows, other, is_checked):
    assert overlap._is_checked(patterns.parse(train), rows, other) == is_checked


RUN = RunDirectory(files.Path("run"))


def start(overwrite_params=False, **values):
    """Takes a start as far as its record, which needs no engine."""
    own = {"train_pattern": "data/*.csv", "dev_pattern": "data/dev.csv", "train_steps": 9}
    params = support.reference_params(**own | values)
    options = RunOptions(model_dir="run", overwrite_params=overwrite_params)
    earlier = RUN.facts()
    resumed = Start(params, None, SimpleNamespace(facts=earlier), bool(earlier))
    data = open_data(params.train_pattern, resumed, options, RUN)
    plan = RunPlan.make(Start(params, None, None, None), options, data, [])
    check_resume(RunPlan(**vars(plan) | {"earlier": earlier}), options, RUN)
    RUN.record(params, support.reference_vocabulary(), **plan.facts())
    return all_texts(data.source)


def trained_on(pattern, **values):
    params, source = saved.restored(RUN.saved_params() | values), sources.open_source(pattern)
    return count_trained_on(RUN, params, source, source.fingerprint())


def test_a_resumed_run_keeps_its_rows_whatever_becomes_of_the_test_set(home):
    test = write_jsonl(home / "test", TRAIN[::7])
    first = start(test_pattern=test)
    assert len(first) == 550 - 72
    (home / "test").unlink()
    for pattern in (test, "", "data/test.csv"):
        assert start(test_pattern=pattern) == first
    assert "Ticket" not in (home / "run/run.json").read_text()


def test_a_test_file_that_turns_up_among_the_training_files_is_no_change(home):
    (home / "data/test.csv").rename("aside")
    assert start(test_pattern="data/test.csv") == TRAIN
    (home / "aside").rename("data/test.csv")
    assert start(test_pattern="data/test.csv") == TRAIN
    assert start() == TRAIN
    assert trained_on("data/test.csv") == 0


def test_new_data_is_checked_anew(home):
    start(test_pattern="data/test.csv")
    (home / "data/train.csv").write_text(table(TEST[:5] + TRAIN[9:]))
    with pytest.raises(UserError, match="it had 500 examples, and has 491"):
        start(test_pattern="data/test.csv")
    assert start(test_pattern="data/test.csv", overwrite_params=True) == TRAIN[9:]
    assert trained_on("data/test.csv") == 0
    assert trained_on(write_jsonl(home / "x", TRAIN[:9])) is None  # The earlier data is gone.


def test_a_stored_run_keeps_the_rows_that_it_should_not_have_had(home):
    start(dev_pattern="data/*.csv")
    record = json.loads((home / "run/run.json").read_text())
    del record["left_out"]
    (home / "run/run.json").write_text(json.dumps(record | {"format_version": 2}))
    assert trained_on("data/test.csv") == 50
    for _ in range(2):
        assert start(test_pattern="data/test.csv") == DEV + TEST + TRAIN


def test_counting_needs_the_training_data_only_for_a_set_that_was_not_kept_out(home, log):
    start(test_pattern="data/test.csv")
    mine = write_jsonl(home / "mine", [*TRAIN[:3], TRAIN[0], *TEST[:4], ("new", "row")])
    assert trained_on(mine) == 4
    shutil.move("data", "moved")
    assert [trained_on(name) for name in ("moved/dev.csv", "moved/test.csv", mine)] == [0, 0, None]
    assert "is gone or has changed. If it was moved, set train_pattern." in log.text
    assert trained_on(mine, train_pattern="moved/*.csv") == 4
    assert trained_on(mine, train_pattern="moved/test.csv") is None


def test_the_held_out_share_was_not_trained_on(home):
    kept = start(dev_pattern="")
    assert trained_on("data/*.csv") == len(kept) < 600
    params = saved.restored(RUN.saved_params())
    held = sources.open_held_out(params)
    shutil.rmtree("data")
    assert count_trained_on(RUN, params, held, held.fingerprint()) == 0


def test_a_huge_corpus_is_not_read_again(monkeypatch):
    start()
    monkeypatch.setattr(overlap, "MOST_ROWS_REREAD", 549)
    assert [trained_on(name) for name in ("data/dev.csv", "data/test.csv")] == [0, None]


def test_a_stored_run_that_was_scored_on_its_training_data(home, monkeypatch):
    monkeypatch.chdir(shutil.copytree(support.ROOT / "tests/formats/1", home / "stored"))
    assert trained_on("data.jsonl") == len(sources.open_source("data.jsonl"))


@pytest.mark.long
def test_training_and_the_report_agree_and_a_resume_is_exact(home):
    write_jsonl(home / "test.jsonl", TRAIN[::3])
    values = {"train_pattern": "data/*.csv", "dev_pattern": "data/dev.csv", **support.TINY}
    params = support.reference_params(**values, test_pattern="test.jsonl")
    options = {"eval_sets": ["more=data/test.csv"], "eval_every_steps": 99}
    flags = support.train_flags("", **values, test_pattern="test.jsonl")[:2]
    report = support.pegasus(
        "data", *flags, "--eval_sets=more=data/test.csv", "--results=r", cwd=home
    )
    assert report.returncode == 0, report.stderr
    found = json.loads((home / "r").read_text())

    params.eval_max_predictions = 1
    support.train("whole", params, 3, keep_checkpoint_max=0, save_checkpoints_steps=1, **options)
    facts = json.loads((home / "whole/run.json").read_text())
    assert facts["data"]["examples"] == found["examples"] == 600 - found["left_out"] == 333
    counts = {name: own["left_out"] for name, own in found["sets"].items()}
    assert facts["left_out"]["by_set"] == counts == {"dev": 50, "test": 167, "more": 50}

    shutil.copytree("whole", "parts", ignore=shutil.ignore_patterns("model.ckpt-[23].*"))
    support.train("parts", support.reference_params(**values), 3)
    np.testing.assert_equal(*(support.tensors(f"{d}/model.ckpt-3") for d in ("parts", "whole")))

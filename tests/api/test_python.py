"""`pegasus.train`, `score` and `compare`, and the model's `evaluate` and `export`."""

import datetime
import gc
import json
import logging
import shutil
import stat
import weakref

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies

import pegasus
from pegasus.api import memory
from pegasus.backend import ops
from pegasus.data import sources
from pegasus.errors import UserError
from tests import support
from tests.support import REFERENCE, reference_run, saved_steps, snapshot

ROWS = [{"text": text, "summary": summary} for text, summary in support.dev_pairs()]
TEXTS, TARGETS = ([row[name] for row in ROWS] for name in ("text", "summary"))
VALUES = {n: v for n, v in support.REFERENCE_VALUES.items() if n != "train_pattern"} | support.TINY


def train(model_dir, rows=ROWS[:24], steps=2, **keywords):
    return pegasus.train(
        **{"params": "small", "dev": ROWS[24:], "train_infeed_parallelism": 1} | keywords,
        model_dir=model_dir,
        train=rows,
        param_overrides=VALUES | {"train_steps": steps, "batch_size": 4, "eval_every_ratio": 0},
    )


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    run = tmp_path_factory.mktemp("python") / "run #1 [a]"
    return run, train(run, overwrite_output=True)


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained[0], tmp_path / "moved")


@pytest.mark.long
def test_a_run_on_rows_is_the_run_on_their_file(run, tmp_path):
    data = support.write_jsonl(tmp_path / "data.jsonl", support.dev_pairs()[:24])
    train(tmp_path / "run", data)
    ours, theirs = (support.tensors(r / "model.ckpt-2") for r in (run, tmp_path / "run"))
    for name in (name for name in ours if not name.startswith("progress/")):
        np.testing.assert_array_equal(ours[name], theirs[name])
    assert not any(path.name.startswith("train") for path in (tmp_path / "run/data").iterdir())
    assert {stat.S_IMODE(p.stat().st_mode) for p in (run / "data").iterdir()} == {0o600}


@pytest.mark.long
def test_the_same_call_does_nothing_and_other_rows_change_nothing(run, capsys):
    before = snapshot(run)
    train(run)
    assert "nothing to do" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"train_pattern.*overwrite_params"):
        train(run, ROWS[:20])
    assert snapshot(run) == before


@pytest.mark.long
def test_a_moved_run_opens_from_the_command_line(run, trained, tmp_path):
    hidden = trained[0].rename(tmp_path / "hidden")
    try:
        result = support.pegasus("evaluate", f"--model_dir={run}", "--eval_sets=dev,train")
    finally:
        hidden.rename(trained[0])
    assert "dev at step 2, 8 examples" in result.stdout, result.stderr
    assert "train at step 2, 24 examples" in result.stdout


@pytest.mark.long
def test_starting_afresh_leaves_only_the_new_rows_and_outdates_the_old_model(run, tmp_path):
    old = pegasus.load(run)
    train(run, ROWS[:20], overwrite_output=True)
    (kept,) = (run / "data").glob("train-*")
    assert (support.json_lines(kept), saved_steps(run)) == (ROWS[:20], [0, 2])
    for use in old.evaluate, lambda: old.export("huggingface", tmp_path / "out"):
        with pytest.raises(UserError, match="has been replaced"):
            use()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"learning_rate": 0.1}, "is a param. Pass param_overrides"),
        ({"eval_step": 1}, "no keyword eval_step"),
        ({"rows": []}, "train has no rows"),
        ({"rows": ["text"]}, r"train\[0\] is a str"),
        ({"rows": {"train": ROWS}}, "train is a dict.*one split"),
        ({"rows": 3}, "train is a int"),
        ({"rows": [{"a": "b", "c": "d"}]}, "input_field"),
    ],
)
def test_a_mistake_leaves_no_file(tmp_path, keywords, message):
    with pytest.raises(UserError, match=message):
        train(tmp_path, **keywords)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@hypothesis.given(
    strategies.lists(strategies.tuples(*[strategies.text().filter(str.strip)] * 2), min_size=1)
)
def test_texts_come_back_as_they_were_given(pairs):
    with memory.as_pattern("rows", [{"inputs": a, "targets": b} for a, b in pairs]) as pattern:
        assert list(map(tuple, sources.open_source(pattern).texts())) == pairs


def test_nothing_but_a_text_becomes_one():
    row = {"inputs": np.str_("a"), "targets": b"b", 0: datetime.date(2020, 1, 2), "x": object()}
    with memory.as_pattern("rows", [row, row | {"targets": np.float32("nan")}]) as pattern:
        assert list(map(tuple, sources.open_source(pattern).texts())) == [("a", "b")]
    bad = memory.as_pattern("rows", [row | {"inputs": object()}])
    with bad as pattern, pytest.raises(UserError, match="inputs"):
        len(sources.open_source(pattern))


@pytest.mark.long
def test_evaluate_score_and_compare_agree_with_the_command(tmp_path):
    run, file = reference_run(tmp_path / "run"), tmp_path / "results.json"
    support.pegasus("evaluate", f"--model_dir={run}", f"--results={file}")
    expected, model = json.loads(file.read_text())["dev"], pegasus.load(run)
    summaries, scores = model.summarize(TEXTS), model.evaluate(ROWS)
    assert model.evaluate() == expected
    assert scores["loss"] == expected["loss"]
    assert "ROUGE-1" in repr(scores)
    for references in TARGETS, ROWS, REFERENCE / "dev.jsonl":
        found = pegasus.score(summaries, references, params="aeslc_transformer")
        assert found["rouge1-F"] == scores["rouge1-F"] == expected["rouge1-F"]
    outcome = pegasus.compare({"model": model, "run": run, "<list>": summaries, "true": TARGETS})
    verdicts = {name: own["verdict"] for name, own in outcome["differences"].items()}
    assert verdicts == {"run": "noise", "<list>": "noise", "true": "better"}
    assert outcome["differences"]["<list>"]["rouge1-F"]["mean"] == 0
    assert "&lt;list&gt;" in outcome._repr_html_()


def test_lists_of_texts():
    several = pegasus.score(
        ["a b"], [["a b", "c"]], param_overrides="target_lists=references,multi_reference=max"
    )
    assert several["rouge1-F"] == 1
    assert pegasus.compare([TEXTS, TARGETS], TARGETS)["ranking"] == ["system 2", "system 1"]
    with pytest.raises(UserError, match=r"has 2 summaries.*has 32"):
        pegasus.score(["a", "b"], TARGETS)


def test_a_program_that_has_set_the_log_up_keeps_it(capsys):
    pegasus.score(["a"], ["a"])
    assert "No inputs were found" in capsys.readouterr().err
    (logger := logging.getLogger("pegasus")).setLevel(logging.WARNING)
    try:
        pegasus.score(["a"], ["a"])
    finally:
        logger.setLevel(logging.NOTSET)
    assert not capsys.readouterr().err


def test_a_graph_with_a_custom_gradient_is_freed():
    from pegasus.backend import tf

    def gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = ops.custom_gradient(lambda x: (x + 1, lambda dy: 3 * dy))(x)
        gc.collect()
        return tape.gradient(y, x), tf.gradients(y, x)[0]

    traced = tf.function(gradient, autograph=False).get_concrete_function(tf.TensorSpec([]))
    assert list(map(float, traced(tf.constant(1.0)))) == [3, 3]
    graph = weakref.ref(traced.graph)
    del traced
    gc.collect()
    assert graph() is None

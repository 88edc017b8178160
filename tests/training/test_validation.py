"""Evaluation during training: the best checkpoint, early stopping and weight averaging."""

import json
import shutil

import numpy as np
import pytest

from pegasus.backend.checkpoints import AVERAGE
from pegasus.data import infeed
from pegasus.errors import UserError
from pegasus.evaluation import sets
from pegasus.params import extensions, registry
from pegasus.training.callbacks import Callback
from pegasus.training.callbacks.evaluation import Validation
from tests import support
from tests.support import DEV, TINY, evaluations, reference_params, saved_steps, tensors

VALUES = TINY | {"train_pattern": DEV, "dev_pattern": DEV, "eval_max_predictions": 12}
VALUES |= {"weight_averaging_decay": 0.5}
# The loss falls at every evaluation, so by this criterion the first stays the best.
PERVERSE = {"eval_every_steps": 3, "best_metric": "loss", "best_direction": "max"}


def train(model_dir, steps, values=(), **options):
    support.train(model_dir, reference_params(**VALUES | dict(values)), steps, **options)


def steps_of(model_dir):
    return [line["step"] for line in evaluations(model_dir)]


def best_step(model_dir):
    return json.loads((model_dir / "best.json").read_text())["step"]


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    model_dir = tmp_path_factory.mktemp("run")
    flags = [*support.train_flags(model_dir, **VALUES, train_steps=7), "--keep_checkpoint_max=1"]
    flags += [f"--{name}={value}" for name, value in PERVERSE.items()]
    flags += [f"--eval_sets=dev,other=tfrecord:{support.REFERENCE}/train.tfrecord"]
    result = support.pegasus("train", *flags, f"--results={model_dir}/final.json")
    assert result.returncode == 0, result.stderr
    return model_dir, result.stderr


@pytest.fixture
def model_dir(first_run, tmp_path):
    return shutil.copytree(first_run[0], tmp_path / "run")


@pytest.mark.long
def test_the_command_scores_prints_and_keeps_the_best(first_run):
    model_dir, log = first_run
    assert (steps_of(model_dir), saved_steps(model_dir), best_step(model_dir)) == (
        [3, 6, 7],
        [3, 7],
        3,
    )
    final = json.loads((model_dir / "final.json").read_text())
    assert final == evaluations(model_dir)[-1]["results"]
    assert {name: scores["examples"] for name, scores in final.items()} == {"dev": 12, "other": 12}
    assert "Scored dev at step 6, 12 of 32 examples: loss" in log
    (dev,) = sets.open_all(["dev"], reference_params(**VALUES))
    reference = next(dev.capped(12).source.texts()).targets
    assert log.count(f"Reference: {reference}") >= 3
    board = support.board(model_dir / "validation_dev")
    assert board["loss"][7] == pytest.approx(final["dev"]["loss"])
    assert not [tag for tag in board if tag.startswith("samples")]
    assert reference not in (model_dir / "starts/0001/log.txt").read_text()
    assert support.opened(model_dir, best=True).step == 3


@pytest.mark.long
def test_evaluating_changes_no_weight_and_scores_the_average(first_run, tmp_path):
    train(tmp_path, 7, save_checkpoints_steps=1, keep_checkpoint_max=0)
    saved = [tensors(tmp_path / f"model.ckpt-{step}") for step in range(1, 8)]
    np.testing.assert_equal(saved[-1], tensors(first_run[0] / "model.ckpt-7"))
    name = "embeddings/weights"
    mean = np.average([one[name] for one in saved], axis=0, weights=0.5 ** np.arange(7)[::-1])
    np.testing.assert_allclose(saved[-1][name + AVERAGE], mean, atol=1e-6)
    for averaged, suffix in [(None, AVERAGE), (False, "")]:
        weights = support.opened(tmp_path, averaged=averaged).weights
        np.testing.assert_array_equal(weights[name], saved[-1][name + suffix])

    params = reference_params(**VALUES)
    input_fn = infeed.get_input_fn(params.parser, DEV, "eval")
    afterwards = support.make_estimator(tmp_path, params).evaluate(input_fn)
    assert afterwards["settings"]["weights"] == "averaged"
    assert afterwards["loss"] == evaluations(first_run[0])[-1]["results"]["dev"]["loss"]


@pytest.mark.long
def test_the_best_and_the_patience_last_across_restarts(model_dir, log):
    options = PERVERSE | {"early_stopping_patience": 4, "keep_checkpoint_max": 1}
    train(model_dir, 100, **options)
    assert (steps_of(model_dir), saved_steps(model_dir)) == ([3, 6, 7, 9, 12], [3, 7, 12])
    assert support.metrics(model_dir)[-1]["step"] == 12
    assert json.loads((model_dir / "run.json").read_text())["last_step"] == 12

    before = support.snapshot(model_dir)
    log.clear()
    train(model_dir, 100, **options, results=model_dir.parent / "again.json")
    assert "Stopped early at step 12" in log.text
    assert support.snapshot(model_dir) == before
    assert json.loads((model_dir.parent / "again.json").read_text())["dev"]["step"] == 12

    train(model_dir, 14, keep_checkpoint_max=1)  # A start that does not evaluate spares it too.
    assert saved_steps(model_dir) == [3, 7, 14]


@pytest.mark.long
def test_a_resumed_average_goes_on_exactly(model_dir, first_run):
    (model_dir / "checkpoint").write_text('model_checkpoint_path: "model.ckpt-3"\n')
    for path in model_dir.glob("model.ckpt-7.*"):
        path.unlink()
    train(model_dir, 7, **PERVERSE)
    np.testing.assert_equal(*(tensors(d / "model.ckpt-7") for d in (model_dir, first_run[0])))
    assert steps_of(model_dir) == [3, 6, 7]


def test_an_evaluation_that_a_kill_cut_short_is_made_up(model_dir):
    expected = evaluations(model_dir)[-1]["results"]["dev"]
    path = model_dir / "evaluations.jsonl"
    path.write_bytes(path.read_bytes()[:-100])
    (model_dir / "best.json").unlink()
    train(model_dir, 7, **PERVERSE)
    assert (steps_of(model_dir), best_step(model_dir)) == ([3, 6, 7], 3)
    assert evaluations(model_dir)[-1]["results"]["dev"] == expected


@pytest.mark.long
def test_another_criterion_chooses_again(model_dir, log):
    train(model_dir, 7, eval_every_steps=3, best_metric="loss")
    assert best_step(model_dir) == 7
    assert "Step 3 was the best under other settings" in log.text
    train(model_dir, 8, keep_checkpoint_max=1)
    assert saved_steps(model_dir) == [3, 7, 8]


@pytest.mark.long
def test_a_change_that_moves_no_score_keeps_the_best(model_dir):
    train(model_dir, 9, {"eval.seed": 1}, **PERVERSE)
    assert best_step(model_dir) == 3


def test_scoring_a_finished_run_on_test_changes_nothing_else(model_dir):
    before = evaluations(model_dir)
    values = {"eval_every_ratio": 0.1, "test_pattern": DEV}
    train(model_dir, 7, values, eval_sets=["test"], results=model_dir / "test.json")
    assert (evaluations(model_dir)[:-1], best_step(model_dir)) == (before, 3)
    assert list(json.loads((model_dir / "test.json").read_text())) == ["test"]


@pytest.mark.long
def test_patience_can_be_added_between_evaluations(model_dir):
    train(model_dir, 8)
    train(model_dir, 100, **PERVERSE, early_stopping_patience=1, results=model_dir / "r")
    assert json.loads((model_dir / "r").read_text())["dev"]["step"] == 8


def test_scores_under_other_settings_are_not_compared(model_dir):
    train(model_dir, 7, {"eval_max_predictions": 5}, **PERVERSE)
    assert best_step(model_dir) == 7


@pytest.mark.long
def test_averaging_can_begin_late_and_is_no_part_of_a_warm_start(tmp_path, log):
    support.copy_checkpoint(tmp_path / "run")
    support.train(tmp_path / "run", reference_params(weight_averaging_decay=0.9), 1501)
    name, saved = "embeddings/weights", tensors(tmp_path / "run/model.ckpt-1501")
    expected = 0.9 * tensors(support.CHECKPOINT)[name] + 0.1 * saved[name]
    np.testing.assert_allclose(saved[name + AVERAGE], expected, atol=1e-6)
    support.train(tmp_path / "next", reference_params(), 1, train_init_checkpoint=tmp_path / "run")
    assert "not loaded" not in log.text


@pytest.mark.long
def test_results_alone_scores_the_last_step(tmp_path):
    train(tmp_path, 2, results=tmp_path / "r.json", store_samples=True)
    assert b"**Reference**" in support.board(tmp_path / "validation_dev")["samples/0"][2]
    assert "Reference: " in (tmp_path / "starts/0001/log.txt").read_text()
    assert json.loads((tmp_path / "r.json").read_text())["dev"]["step"] == 2
    assert not (tmp_path / "best.json").exists()


@pytest.mark.parametrize(("limit", "expected"), [(0, 1000), (-1, 1200), (1100, 1100)])
def test_training_scores_a_sample_of_the_whole_set(tmp_path, monkeypatch, limit, expected):
    monkeypatch.setattr(extensions.CALLBACKS, "_registered", {})
    scored = []

    @registry.register_callback("look")
    class Look(Callback):
        def on_train_begin(self, context):
            (validation,) = (c for c in context.built_in if isinstance(c, Validation))
            scored.extend(row.targets for row in validation._sets.datasets[0].source.texts())
            context.request_stop()

    dev = support.write_jsonl(tmp_path / "dev", [(f"Item {n}.", str(n)) for n in range(1200)])
    values = {"dev_pattern": dev, "eval_max_predictions": limit}
    train(tmp_path / "run", 5, values, eval_every_steps=2, callbacks=["look"])
    assert len(set(scored)) == expected
    assert max(map(int, scored)) > 1150


@pytest.mark.parametrize(("steps", "every"), [(20, 50), (3000, 300)])
@pytest.mark.parametrize("preset", ["small", "base", "large"])
def test_a_preset_evaluates_ten_times(tmp_path, monkeypatch, preset, steps, every):
    monkeypatch.setattr(extensions.CALLBACKS, "_registered", {})
    intervals = []

    @registry.register_callback("look")
    class Look(Callback):
        def on_train_begin(self, context):
            intervals.extend(c.every_steps for c in context.built_in if isinstance(c, Validation))
            context.request_stop()

    params = registry.get_params(preset)(f"train_pattern={DEV},dev_pattern={DEV}")
    params.train_steps = steps
    for options in ({}, {"eval_every_steps": 0}):
        support.train(tmp_path, params, None, callbacks=["look"], **options)
    assert intervals == [every, 0]


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        ({}, {"early_stopping_patience": 2}, "Set --eval_every_steps"),
        ({}, {"eval_sets": ["dev"]}, "Set --eval_every_steps"),
        ({"dev_pattern": ""}, {"eval_every_steps": 2}, "Set dev_pattern"),
        ({"dev_pattern": "jsonl:nowhere"}, {"eval_every_steps": 2}, "No file matches"),
        ({}, {"results": "/dev/null/x"}, "Set --results"),
    ],
)
def test_mistakes_show_before_the_first_step(tmp_path, values, options, message):
    with pytest.raises(UserError, match=message):
        train(tmp_path / "run", 5, values, **options)
    assert not (tmp_path / "run").exists()

"""Training through the calls that the original's users make."""

import itertools
import json
import shutil
import time

import numpy as np
import pytest

from pegasus import optim
from pegasus.backend import tf
from pegasus.backend.tensorflow.loop import TensorFlowLoop
from pegasus.data import infeed, packing
from pegasus.errors import UserError
from pegasus.params import registry
from pegasus.training import batches
from pegasus.training.batches import PackedStep, Prefetcher
from pegasus.training.step import Replica, Step
from tests import support
from tests.support import (
    DEV,
    TINY,
    input_fn,
    make_estimator,
    metrics,
    reference_params,
    saved_steps,
)


def spy(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or original(*args))
    return calls


def assert_same_checkpoint(first, second):
    np.testing.assert_equal(support.tensors(first), support.tensors(second))


@pytest.fixture(scope="module")
def twelve_steps(tmp_path_factory):
    """Three epochs of the 32 dev examples, with dropout, logged at each step."""
    model_dir = tmp_path_factory.mktemp("run")
    params = reference_params(**TINY, train_pattern=DEV)
    support.train(model_dir, params, 12, save_summary_steps=1)
    return model_dir


def test_segments_save_exactly_and_trace_once(tmp_path, monkeypatch, twelve_steps):
    traces, calls = spy(monkeypatch, Step, "gradients"), spy(monkeypatch, TensorFlowLoop, "run")
    params = reference_params(**TINY, train_pattern=DEV)
    options = {"save_checkpoints_steps": 5, "save_summary_steps": 4, "keep_checkpoint_max": 0}
    estimator = make_estimator(tmp_path, params, iterations_per_loop=3, **options)
    estimator.train_segments(input_fn(params), [7, 2, 8])
    estimator.train(input_fn=input_fn(params, parallelism=2), max_steps=12)

    ends = np.cumsum([len(sent.learning_rates) for _, sent, *_ in calls])
    assert ends.tolist() == [1, 4, 5, 7, 8, 9, 10, 12]  # Each call's first step is taken alone.
    assert saved_steps(tmp_path) == [0, 5, 7, 8, 10, 12]
    assert len(traces) == 1
    assert_same_checkpoint(tmp_path / "model.ckpt-12", twelve_steps / "model.ckpt-12")
    # Each interval is one epoch, and its loss is the mean over tokens, not over steps.
    tokens = np.concatenate([sent.real_tokens for _, sent, *_ in calls]).reshape(3, 4, 2)
    losses = np.reshape([line["loss"] for line in metrics(twelve_steps)], (3, 4))
    lines = metrics(tmp_path)
    assert [line["step"] for line in lines] == [4, 8, 12]
    expected = np.average(losses, axis=1, weights=tokens[..., 1])
    np.testing.assert_allclose([line["loss"] for line in lines], expected, rtol=1e-6)


def test_tokens_per_sec_counts_real_tokens(twelve_steps):
    encoded = json.loads((support.REFERENCE / "decodes.json").read_text())
    real = np.count_nonzero(encoded["inputs"]) + np.count_nonzero(encoded["targets"])
    epoch = metrics(twelve_steps)[:4]
    counted = sum(8 * line["tokens_per_sec"] / line["examples_per_sec"] for line in epoch)
    assert counted == pytest.approx(real)


def test_tensorboard_gets_the_same_figures(twelve_steps):
    last = {tag: values[12] for tag, values in support.board(twelve_steps).items()}
    assert {"step": 12, **last} == pytest.approx(metrics(twelve_steps)[-1])


@pytest.mark.long
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, monkeypatch, twelve_steps):
    # Calls that are cut short for their size change nothing either.
    monkeypatch.setattr(batches, "_MOST_BYTES", 1)
    params = reference_params(**TINY, train_pattern=DEV)
    support.train(tmp_path, params, 5, save_summary_steps=100)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 6, "loss": 0}\n{"step": 7, "lo')  # As a kill leaves it.
    params.vocab_filename = ""
    saving = {"save_checkpoints_steps": 2, "keep_checkpoint_max": 2}
    support.train(tmp_path, params, 12, save_summary_steps=100, **saving)
    assert_same_checkpoint(tmp_path / "model.ckpt-12", twelve_steps / "model.ckpt-12")
    assert [line["step"] for line in metrics(tmp_path)] == [5, 12]
    assert saved_steps(tmp_path) == [5, 10, 12]  # The first is the end of a segment.
    assert len(list(tmp_path.glob("model.ckpt-*"))) == 6


@pytest.mark.long
def test_a_call_that_failed_leaves_nothing_for_the_next(tmp_path, monkeypatch, twelve_steps):
    params = reference_params(**TINY, train_pattern=DEV)
    estimator, run = make_estimator(tmp_path, params), TensorFlowLoop.run

    def fail_midway(loop, *arguments):
        run(loop, *arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TensorFlowLoop, "run", fail_midway)
        estimator.train(input_fn(params), max_steps=12)
    estimator.train(input_fn(params), max_steps=12)
    assert_same_checkpoint(tmp_path / "model.ckpt-12", twelve_steps / "model.ckpt-12")


def test_shards_multiply_the_batch(tmp_path, twelve_steps):
    params = reference_params(**TINY, train_pattern=DEV, batch_size=2)
    support.train(tmp_path, params, 12, num_shards=4)
    assert_same_checkpoint(tmp_path / "model.ckpt-12", twelve_steps / "model.ckpt-12")


@pytest.mark.long
def test_dropout_differs_by_step_and_everything_by_seed(tmp_path, twelve_steps):
    pattern = support.write_jsonl(tmp_path / "one.jsonl", [("budget due", "budget")])
    params = reference_params(**TINY, train_pattern=pattern, learning_rate=0.0, seed=1)
    support.train(tmp_path, params, 5, save_summary_steps=1)
    assert len({line["loss"] for line in metrics(tmp_path)}) == 5
    first = (support.tensors(d / "model.ckpt-0") for d in (tmp_path, twelve_steps))
    assert not np.array_equal(*(saved["embeddings/weights"] for saved in first))


@pytest.mark.long
def test_a_preset_trains_a_vocabulary_and_warms_up_in_proportion(tmp_path):
    params = registry.get_params("small")(
        support.override_string(
            **TINY,
            train_pattern=DEV,
            dev_pattern=DEV,
            vocab_filename="",
            num_epochs=10,
            warmup_ratio=0.2,
        )
    )
    make_estimator(tmp_path, params, save_summary_steps=1).train(input_fn(params))
    lines = metrics(tmp_path)
    assert [line["learning_rate"] for line in lines] == [0.0025, 0.005, 0.0075] + [0.01] * 17
    (evaluation,) = support.evaluations(tmp_path)  # A preset evaluates without being asked.
    assert evaluation["results"]["dev"]["loss"] < lines[0]["loss"] - 0.5


def test_a_finished_run_is_left_alone(twelve_steps, log):
    before = support.snapshot(twelve_steps)
    support.train(twelve_steps, reference_params(**TINY, train_pattern=DEV), 12)
    assert "at step 12 already" in log.text
    assert support.snapshot(twelve_steps) == before


@pytest.mark.parametrize("last_step", [13, 200], ids=["weights", "loss"])
def test_a_diverged_run_keeps_its_good_checkpoint(tmp_path, twelve_steps, last_step, log):
    shutil.copytree(twelve_steps, tmp_path, dirs_exist_ok=True)
    params = support.past_limits(reference_params(**TINY, train_pattern=DEV), learning_rate=1e30)
    with pytest.raises(UserError, match=r"stopped being finite.*go on from step 12"):
        support.train(tmp_path, params, last_step, keep_checkpoint_max=1, overwrite_params=True)
    assert saved_steps(tmp_path) == [0, 12]
    assert "Going on with other params: learning_rate=1e+30 (was 0.01)." in log.text


@pytest.mark.long
def test_float16_skips_the_steps_that_overflow(tmp_path, monkeypatch, log):
    monkeypatch.setitem(optim.INITIAL_LOSS_SCALE, optim.LOSS_SCALE, 2.0**15)
    params = reference_params(**TINY, precision="float16")
    support.train(
        tmp_path, params, 12, save_summary_steps=1, save_checkpoints_steps=1, keep_checkpoint_max=0
    )
    lines = metrics(tmp_path)
    skipped = sum(line["skipped_steps"] for line in lines)
    assert (lines[0]["skipped_steps"], "loss" in lines[0], lines[-1]["skipped_steps"]) == (
        1,
        False,
        0,
    )
    first, second, last = (support.tensors(tmp_path / f"model.ckpt-{n}") for n in (0, 1, 12))
    np.testing.assert_array_equal(first["embeddings/weights"], second["embeddings/weights"])
    assert last[optim.LOSS_SCALE] == 2 ** (15 - skipped)
    assert all(np.isfinite(value).all() for value in last.values())
    assert "Skipped 1 of the last steps" in log.text


@pytest.mark.long
def test_progress_counts_a_step_only_when_it_is_done(tmp_path, monkeypatch):
    calls, counts, update = spy(monkeypatch, TensorFlowLoop, "run"), [], Replica.update

    def look(figures):
        time.sleep(0.2)  # Time for a count that does not wait to run ahead.
        counts.append(int(calls[-1][0]._done))
        return figures

    def watched(*arguments):
        state, figures = update(*arguments)
        seen = tf.numpy_function(look, [figures], tf.float32, stateful=False)
        return state, tf.ensure_shape(seen, figures.shape)

    monkeypatch.setattr(Replica, "update", watched)
    support.train(tmp_path, reference_params(**TINY), 3, save_summary_steps=100)
    assert counts == [0, 0, 1]  # The first step is a call of its own.


def test_leaving_does_not_wait_for_an_unwanted_batch():
    def steps():
        batch = packing.MicroBatch(*np.ones((2, 3, 1, 1), np.int32))
        for number in itertools.count():
            built.append(number)
            yield PackedStep([[batch]], flops=0, position=number)

    built, endless = [], 10**6
    with Prefetcher(steps(), 0, [1, endless], lambda _, e: e, lambda _: 0.1) as prefetcher:
        (call,) = prefetcher.calls(gives_up=lambda: len(built) > 1)
    assert len(call.batches.learning_rates) == 1
    assert len(built) < endless / 2


def test_mistakes_write_nothing(tmp_path):
    params, model_dir = reference_params(**TINY), tmp_path / "run"
    with pytest.raises(UserError, match='mode "train"'):
        make_estimator(model_dir, params).train(infeed.get_input_fn(params.parser, DEV, "eval"))
    with pytest.raises(UserError, match="no length"):
        support.train(model_dir, reference_params(train_steps=0), None)
    with pytest.raises(UserError, match="at least 1"):
        support.train(model_dir, params, 0)
    adamw = registry.get_params("small")(f"optimizer_name=adamw,train_pattern={DEV}")
    with pytest.raises(UserError, match=r"is high for adamw.* Set learning_rate"):
        support.train(model_dir, adamw, 1)
    with pytest.raises(UserError, match="Cannot read the vocabulary"):
        support.train(model_dir, reference_params(vocab_filename="missing.model"), 1)
    with pytest.raises(UserError, match=r"Out of memory.*micro_batch_size.*bfloat16.*remat"):
        support.train(model_dir, support.past_limits(reference_params(), filter_size=10**15), 1)
    assert not model_dir.exists()
    model_dir.write_text("mine")
    with pytest.raises(UserError, match="must be a writable directory"):
        support.train(model_dir, params, 1)
    assert model_dir.read_text() == "mine"

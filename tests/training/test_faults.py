"""What can befall a run, through the real command."""

import json
import resource
import shutil
import signal

import numpy as np
import psutil
import pytest

from tests import faults, support
from tests.support import assert_error, saved_steps, snapshot, started

INTERVALS = ["--save_checkpoints_steps=4", "--save_summary_steps=5"]


def arguments(home, *flags, steps=20, **values):
    values = {"train_pattern": str(home / "data.jsonl"), "train_steps": steps} | values
    return ["train", *support.train_flags(home / "run", **values), *INTERVALS, *flags]


def train(home, *flags, **values):
    return support.pegasus(*arguments(home, *flags, **values), cwd=home)


def succeeds(home, *flags, **values):
    result = train(home, *flags, **values)
    assert result.returncode == 0, result.stderr
    return result.stderr


def assert_refused(home, message, *flags, **values):
    before = snapshot(home)
    assert_error(train(home, *flags, **values), message)
    assert snapshot(home) == before


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A run of 20 steps beside its data."""
    home = tmp_path_factory.mktemp("finished")
    shutil.copyfile(support.REFERENCE / "dev.jsonl", home / "data.jsonl")
    succeeds(home)
    return home


@pytest.fixture
def home(finished, tmp_path):
    """A copy, which has therefore been moved, and so has its data."""
    return shutil.copytree(finished, tmp_path, dirs_exist_ok=True)


def assert_ends_as(home, finished):
    np.testing.assert_equal(*(support.tensors(d / "run/model.ckpt-20") for d in (home, finished)))
    assert faults.exact_figures(home / "run") == faults.exact_figures(finished / "run")


@pytest.mark.long
@support.on_both_engines
def test_kills_and_a_stop(tmp_path, engine):
    faults.assert_survives(tmp_path, kills=4, stops=1, seed=1, engine=engine)


@pytest.mark.long
@pytest.mark.parametrize("fault", ["moved data", "cut data", "SIGHUP", "SIGUSR1"])
def test_whatever_ends_training_saves_first(home, fault):
    data = home / "data.jsonl"
    with started(*arguments(home, "--save_checkpoints_steps=99999", steps=99999)) as process:
        support.read_until(process, "The loss of step 21 is")
        support.read_until(process, "step 25/")
        if fault == "moved data":
            data.rename(home / "moved")
        elif fault == "cut data":
            data.write_bytes(data.read_bytes()[:1000])
        else:
            process.stderr.close()  # As when ssh drops.
            process.send_signal(getattr(signal, fault))
        log = process.stderr.read() if "data" in fault else ""
        assert process.wait(120) == (2 if "data" in fault else 128 + getattr(signal, fault)), log
    assert saved_steps(home / "run")[-1] >= support.metrics(home / "run")[-1]["step"] >= 25


@pytest.mark.long
def test_training_outlives_the_reader_of_its_log(home):
    with started(*arguments(home, steps=40)) as process:
        process.stderr.close()
        assert process.wait(120) == 0
    assert saved_steps(home / "run")[-1] == 40
    assert "step 40/40" in (home / "run/starts/0002/log.txt").read_text()


@pytest.mark.long
def test_three_damaged_checkpoints(home, finished):
    model_dir = home / "run"
    (model_dir / "model.ckpt-20.index").unlink()
    (model_dir / "model.ckpt-16.index").write_bytes(b"")
    data = model_dir / "model.ckpt-12.data-00000-of-00001"
    flipped = bytearray(data.read_bytes())
    flipped[len(flipped) // 2] ^= 1
    data.write_bytes(flipped)
    (model_dir / "best.json").write_text('{"step": 16}')

    log = succeeds(home, "--keep_checkpoint_max=1")
    for step in (20, 16, 12):
        assert f"ckpt-{step} is damaged or missing. Going on from {model_dir}/model.ckpt-8." in log
    assert_ends_as(home, finished)  # The interval of steps 6 to 10 spans the restart.
    assert data.with_name(f"{data.name}.damaged").read_bytes() == flipped
    assert not (model_dir / "best.json").exists()
    assert "damaged or missing" in (model_dir / "starts/0002/log.txt").read_text()


@pytest.mark.long
def test_a_diverged_run_keeps_a_sound_checkpoint_and_can_go_back_to_it(home):
    flags, model_dir = ["--overwrite_params", "--keep_checkpoint_max=1"], home / "run"
    succeeds(home, "--train_steps_overrides=21")
    assert "far worse than guessing" in succeeds(home, *flags, steps=24, learning_rate=30.0)
    result = train(home, *flags, "--save_checkpoints_steps=2", steps=200, learning_rate=30.0)
    assert_error(result, 'after naming "model.ckpt-21", the last sound one, as model_checkpoint_')
    ruined = saved_steps(model_dir)[-1]
    state = model_dir / "checkpoint"
    state.write_text(state.read_text().replace(f"ckpt-{ruined}", "ckpt-21", 1))

    assert f"Going back from step {ruined}" in succeeds(home, *flags, steps=22)
    assert saved_steps(model_dir) == [20, 21, 22]
    assert (model_dir / f"model.ckpt-{ruined}.index.abandoned").exists()
    assert support.metrics(model_dir)[-1]["loss"] < 7


@pytest.mark.long
def test_epochs_are_counted_across_a_change_of_batch_size(home):
    params = support.reference_params(**support.TINY, train_pattern=support.DEV, batch_size=16)
    for epochs, last_step in [(7, 24), (8, 26)]:  # Five have been taken.
        params.num_epochs = epochs
        support.train(home / "run", params, None, overwrite_params=True)
        assert saved_steps(home / "run")[-1] == last_step


@pytest.mark.long
def test_a_full_disk(home, finished):
    model_dir = home / "run"
    (model_dir / "checkpoint").write_text('model_checkpoint_path: "model.ckpt-8"')
    for step in (12, 16, 20):
        for path in model_dir.glob(f"model.ckpt-{step}.*"):
            path.unlink()
    with started(*arguments(home)) as process:
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (50_000, 50_000))
        log = process.stderr.read()
        assert process.wait() == 1
    assert f"Error: Cannot write to {model_dir}" in log
    assert "Traceback" not in log
    assert not list(model_dir.glob("model.ckpt-12*"))
    assert f"Resuming from {model_dir}/model.ckpt-8" in succeeds(home)
    assert_ends_as(home, finished)


@pytest.mark.long
def test_a_second_trainer_and_then_a_dead_ones_lock(home):
    with started(*arguments(home, "--save_checkpoints_steps=99999", steps=99999)) as first:
        support.read_until(first, "step 25/")
        first.send_signal(signal.SIGSTOP)
        assert_refused(home, "Another trainer is running", "--overwrite_output")
    assert "at step 20 already" in succeeds(home)


@pytest.mark.long
def test_a_stop_does_not_wait_for_the_end_of_a_call(home):
    never = ("iterations_per_loop", "save_summary_steps", "save_checkpoints_steps")
    flags = ["--train_steps_overrides=21,999999", *(f"--{name}=999999" for name in never)]
    with started(*arguments(home, *flags)) as process:
        support.read_until(process, "model.ckpt-21.")  # The input of the long call is not ready.
        process.terminate()
        assert "Run the same command to go on" in process.stderr.read()
        assert process.wait() == 143
    assert saved_steps(home / "run")[-1] < 1000


@pytest.mark.long
def test_other_replicas_go_on_at_the_same_example(tmp_path):
    steady, moved = (tmp_path / name for name in ("steady", "moved"))
    params = support.reference_params(**support.TINY, dropout=0.0, train_steps=10)
    support.train(steady, params, 10, save_summary_steps=5)
    support.train(moved, params, 3, save_summary_steps=5)
    flags = support.train_flags(moved, dropout=0.0, train_steps=10, batch_size=4, remat=True)
    result = support.pegasus("train", *flags, *INTERVALS, "--cpu_replicas=2", "--num_shards=2")
    assert (result.returncode, "Warning" in result.stderr) == (0, False), result.stderr
    ours, expected = (support.metrics(d)[-1] for d in (moved, steady))
    assert ours["loss"] == pytest.approx(expected["loss"], rel=1e-5)


@pytest.mark.long
def test_changed_data_needs_consent_and_stops_a_running_start(home):
    data = home / "data.jsonl"
    command = arguments(home, "--overwrite_params", steps=999999)
    succeeds(home, steps=21)
    text = data.read_text()
    data.write_text(text.replace(" the ", " teh ", 1))
    assert_refused(home, "The training data has changed.*--overwrite_params", steps=22)
    with started(*command) as process:
        support.read_until(process, "Warning: The training data has changed")
        support.read_until(process, "step 25/")
        with data.open("r+") as file:
            file.write(text)
        assert "data.jsonl changed while it was being read" in process.stderr.read()
        assert process.wait() == 2


@pytest.mark.long
def test_other_params_are_listed_and_need_consent(home):
    changed = {"steps": 22, "dropout": 0.2, "beam_size": 3, "micro_batch_size": 4}
    flags = ["--num_shards=2", "--train_warmup_steps=5"]
    listed = (
        r"params: dropout=0.2 \(was 0.1\), batch_size x --num_shards=16 \(was 8\), "
        r"--train_warmup_steps=5 \(was 0\)\. .*--overwrite_params"
    )
    assert_refused(home, listed, *flags, **changed)
    assert "Going on with other params" in succeeds(home, *flags, "--overwrite_params", **changed)
    assert support.tensors(home / "run/model.ckpt-22")["examples_seen"] == 20 * 8 + 2 * 16
    first, second = (json.loads(p.read_text()) for p in sorted(home.glob("run/starts/*/*.json")))
    assert (first["params"]["dropout"], second["params"]["dropout"]) == (0.1, 0.2)


@pytest.mark.long
def test_a_finished_run_and_continue_learning(home):
    before = snapshot(home)
    assert "at step 20 already: nothing to do" in succeeds(home, "--continue_learning")
    assert snapshot(home) == before
    assert_refused(home, "--nocontinue_learning, but there is", "--nocontinue_learning")
    assert_refused(home, "has no checkpoint", "--continue_learning", "--model_dir=new/run")
    assert not (home / "new").exists()


@pytest.mark.long
def test_overwrite_output(home):
    model_dir = home / "run"
    theirs = {"notes.txt", "plugins/mine.py", "model.ckpt-20.tar.gz", "results-2024-paper.json"}
    for name in (*theirs, "text_metrics-20-.dev.txt", "eval_dev/events.out.tfevents.1"):
        (model_dir / name).parent.mkdir(exist_ok=True)
        (model_dir / name).write_text("kept?")
    assert_refused(home, "clears only a run", "--overwrite_output", "--model_dir=.")
    assert_refused(home, "No file matches", "--overwrite_output", train_pattern="typo.jsonl")
    assert_refused(home, "would delete", "--overwrite_output", "--train_init_checkpoint=run")

    succeeds(home, "--overwrite_output", steps=2, hidden_size=16, vocab_filename="")
    assert saved_steps(model_dir) == [0, 2]
    assert [line["step"] for line in support.metrics(model_dir)] == [2]
    assert list(support.board(model_dir)["loss"]) == [2]
    assert [path.name for path in model_dir.glob("starts/*")] == ["0001"]
    kept = [path for path, content in snapshot(model_dir).items() if content == b"kept?"]
    assert {str(path.relative_to(model_dir)) for path in kept} == theirs
    assert support.pegasus("summarize", f"--model_dir={model_dir}", "--text=Hi").returncode == 0


@pytest.mark.long
def test_a_newer_format(home):
    (home / "run/run.json").write_text('{"format_version": 99, "settings": {}}')
    assert_refused(home, "newer format 99.*Upgrade", "--overwrite_output")
    assert_error(
        support.pegasus("summarize", f"--model_dir={home}/run", "--text=Hi"), "newer format"
    )


POISON = """
from pegasus.backend import tf
from pegasus.models.transformer import Transformer
from pegasus.params import registry

class Poisoned(Transformer):
    def encode(self, weights, inputs, dropout):
        is_short = tf.reduce_max(inputs.positions) < 4
        return super().encode(weights, inputs, dropout) * tf.where(is_short, float("nan"), 1.0)

registry.register_model("poisoned")(Poisoned.from_params)
"""


@pytest.mark.long
def test_steps_that_are_not_finite_are_skipped_until_there_are_too_many(tmp_path):
    (tmp_path / "poison.py").write_text(POISON)
    flags, values = ["--import_modules=poison"], {"model_name": "poisoned", "batch_size": 1}
    good, bad = ("the budget for the next year is due on Friday", "budget"), ("a", "b")
    support.write_jsonl(tmp_path / "data.jsonl", [good] * 4 + [bad])
    assert "Skipped 1 of the last steps" in succeeds(tmp_path, *flags, steps=10, **values)
    assert [line["skipped_steps"] for line in support.metrics(tmp_path / "run")] == [1, 1]
    weights = support.tensors(tmp_path / "run/model.ckpt-10")
    assert all(np.isfinite(value).all() for value in weights.values())

    support.write_jsonl(tmp_path / "data.jsonl", [bad])
    succeeds(tmp_path, *flags, "--overwrite_params", steps=30, **values)
    # The streak began before this start.
    assert_error(train(tmp_path, *flags, steps=45, **values), "finite. Lower learning_rate")
    assert saved_steps(tmp_path / "run")[-1] == 36
    last = support.tensors(tmp_path / "run/model.ckpt-36")
    np.testing.assert_array_equal(last["embeddings/weights"], weights["embeddings/weights"])
    assert "ERROR The loss" in (tmp_path / "run/starts/0003/log.txt").read_text()


@pytest.mark.long
def test_a_signal_during_the_import_of_tensorflow(home):
    with started(*arguments(home, steps=999999)) as process:
        trainer = psutil.Process(process.pid)
        while not any("tensorflow" in region.path for region in trainer.memory_maps()):
            pass
        process.terminate()
        assert process.wait(120) == 143

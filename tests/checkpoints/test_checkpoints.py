"""Warm starts, and resuming the original's directories."""

import json
import shutil

import numpy as np
import pytest

from pegasus import files
from pegasus.backend import tf
from pegasus.checkpoints.run_directory import RunDirectory
from pegasus.checkpoints.store import find_checkpoint
from pegasus.data.sources import synthetic
from pegasus.errors import UserError
from pegasus.text.vocabulary import train_vocabulary
from tests import support
from tests.support import (
    CHECKPOINT,
    REFERENCE,
    TINY,
    metrics,
    reference_params,
    tensors,
    train,
    write_bundle,
)

ORIGINAL = tensors(CHECKPOINT)


def write_one_number(prefix):
    write_bundle(prefix, {"x": 1.0})


@pytest.fixture
def original_dir(tmp_path):
    """A model_dir as TF1 leaves it, moved from another machine."""
    directory = tmp_path / "original"
    directory.mkdir()
    for path in REFERENCE.glob("model.ckpt-1500.*"):
        shutil.copyfile(path, directory / path.name)
    (directory / "model.ckpt-1500.meta").write_bytes(b"graph")
    (directory / "checkpoint").write_text(
        'model_checkpoint_path: "/elsewhere/model.ckpt-1500"\n'
        'all_model_checkpoint_paths: "/elsewhere/model.ckpt-1000"\n'
        'all_model_checkpoint_paths: "/elsewhere/model.ckpt-1500"\n'
    )
    return directory


@pytest.fixture(scope="module")
def our_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ours")
    train(directory, reference_params(**TINY), 2)
    return directory


@pytest.mark.long
def test_the_originals_directory_resumes_with_its_optimizer_state(original_dir):
    options = {"train_init_checkpoint": "no/longer/there", "keep_checkpoint_max": 1}
    train(original_dir, reference_params(), 1501, **options)
    saved = tensors(original_dir / "model.ckpt-1501")
    assert saved.keys() == ORIGINAL.keys() | {"examples_seen"}
    assert (saved["global_step"], saved["examples_seen"]) == (1501, 1501 * 8)
    decay = 1 - 1501**-0.8
    for name in filter(lambda name: "Adafactor" in name, ORIGINAL):
        assert (saved[name] >= decay * ORIGINAL[name] * (1 - 1e-6)).all(), name
    (line,) = metrics(original_dir)
    assert line["loss"] < 2
    assert line["learning_rate"] == pytest.approx(0.01 * 1501 / 10_000)
    assert not list(original_dir.glob("model.ckpt-1500*"))
    assert tf.train.latest_checkpoint(str(original_dir)) == str(original_dir / "model.ckpt-1501")


@pytest.mark.long
def test_a_partial_warm_start_and_its_report(tmp_path, log):
    depths = {"num_encoder_layers": 3, "num_decoder_layers": 1}
    params = reference_params(**depths, vocab_filename="", train_steps=6)
    train(tmp_path, params, 3, train_init_checkpoint=CHECKPOINT)
    start = tensors(tmp_path / "model.ckpt-0")
    for name, value in start.items():
        if "Adafactor" in name or name == "global_step":
            assert not value.any(), name
        elif name in ORIGINAL:
            np.testing.assert_array_equal(value, ORIGINAL[name])
    assert start["encoder/layer_2/ffn/dense/kernel"].any()
    assert "loaded 47 of 59 weights" in log.text
    assert "left random: 12 weights of encoder/layer_2." in log.text
    assert "not loaded: 18 weights of decoder/layer_1." in log.text
    assert [line["learning_rate"] for line in metrics(tmp_path)] == [0.005, 0.01, 0.01]
    assert (tmp_path / "vocab.model").read_bytes() == (REFERENCE / "vocab.model").read_bytes()


@pytest.mark.long
def test_a_warm_start_from_our_own_run(our_run, tmp_path, log):
    params = reference_params(**TINY, vocab_filename="", max_target_len=64)
    train(tmp_path, params, 1, train_init_checkpoint=our_run, train_warmup_steps=0)
    first, source = tensors(tmp_path / "model.ckpt-0"), tensors(our_run / "model.ckpt-2")
    np.testing.assert_array_equal(first["embeddings/weights"], source["embeddings/weights"])
    assert "loaded 35 of 35 weights" in log.text
    train(tmp_path, params, 1, train_init_checkpoint=f"{our_run}/.")
    assert "WARNING" not in log.text
    for run, was in ((tmp_path, our_run), (our_run, "random weights")):
        with pytest.raises(UserError, match=f"started from {was}, not from {CHECKPOINT}. Remove"):
            train(run, params, 3, train_init_checkpoint=CHECKPOINT, overwrite_params=True)
    assert metrics(tmp_path)[0]["learning_rate"] == 0.01


@pytest.mark.parametrize("suffix", ["", ".index", ".data-00000-of-00001"])
def test_ways_to_name_a_checkpoint(suffix):
    assert str(find_checkpoint(f"{CHECKPOINT}{suffix}", "--flag")) == str(CHECKPOINT)
    assert str(find_checkpoint(str(REFERENCE), "--flag")) == str(CHECKPOINT)
    with pytest.raises(UserError, match=r"Set --flag .* such as .*model\.ckpt-1500"):
        find_checkpoint(f"{CHECKPOINT}0{suffix}", "--flag")


def test_a_hub_models_name_without_its_prefix_gets_the_prefix():
    with pytest.raises(UserError, match=r"write hf:google/flan-t5-small\.$"):
        find_checkpoint("google/flan-t5-small", "--flag")


def assert_refused(message, model_dir, params, **options):
    before = support.snapshot(model_dir) if model_dir.exists() else None
    with pytest.raises(UserError, match=message):
        train(model_dir, params, 2000, **options)
    assert (support.snapshot(model_dir) if model_dir.exists() else None) == before


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"hidden_size": 64}, r"Set hidden_size=32 \(not 64\)\."),
        ({"hidden_size": 64, "filter_size": 32}, r"hidden_size=32 \(not 64\), filter_size=128"),
        ({"vocab_filename": ""}, "no vocab.model beside it. Set vocab_filename"),
    ],
)
def test_a_mismatch_names_the_param(original_dir, tmp_path, values, message):
    params = reference_params(**values)
    assert_refused(message, tmp_path / "run", params, train_init_checkpoint=original_dir)
    assert_refused(message, original_dir, params)


@pytest.mark.long
def test_a_wrong_guess_at_the_originals_heads_can_be_put_right(original_dir, log):
    (original_dir / "run.json").write_text('{"format_version": 1, "params": {"num_heads": 16}}')
    train(original_dir, reference_params(), 1501)
    assert "Taking num_heads=4 on trust" in log.text


def test_a_resume_drops_no_layer(original_dir):
    assert_refused("num_decoder_layers=2", original_dir, reference_params(num_decoder_layers=1))


def test_our_runs_also_know_their_heads_and_pieces(our_run, original_dir, tmp_path):
    other = tmp_path / "other.model"
    texts = (pair.inputs for pair in synthetic.generate("test"))
    other.write_bytes(train_vocabulary(texts, 100, "sentencepiece").model)
    cases = {
        "num_heads=4": {"num_heads": 2},
        "different vocabulary .* Remove vocab_filename": {"vocab_filename": str(other)},
    }
    for message, values in cases.items():
        params = reference_params(**TINY, **values)
        assert_refused(message, our_run, params)
        assert_refused(message, tmp_path / "run", params, train_init_checkpoint=our_run)
    params = reference_params(vocab_filename=str(other))
    assert_refused(r"vocab_filename to .* 454 ids \(not 203\)", original_dir, params)


def test_checkpoints_that_cannot_serve(tmp_path):
    params, run = reference_params(), tmp_path / "run"
    write_bundle(tmp_path / "foreign", {"bert/pooler": [1.0]})
    assert_refused("none of the model's", run, params, train_init_checkpoint=tmp_path / "foreign")
    write_bundle(run / "model.ckpt-5", {k: v for k, v in ORIGINAL.items() if "Adafactor" not in k})
    assert_refused("cannot be resumed.*--train_init_checkpoint", run, params)


@pytest.mark.parametrize("suffix", ["index", "data-00000-of-00001"])
@pytest.mark.parametrize("damage", ["cut", "zeroed"])
def test_a_damaged_checkpoint(original_dir, suffix, damage):
    path = original_dir / f"model.ckpt-1500.{suffix}"
    data = path.read_bytes()
    path.write_bytes(data[:1000] + (bytes(500) + data[1500:] if damage == "zeroed" else b""))
    assert_refused("damaged or incomplete", original_dir, reference_params())


def test_a_run_record_that_is_not_ours_to_rewrite(tmp_path):
    (tmp_path / "run.json").write_text('{"someone": "else"}')
    assert_refused("another program's", tmp_path, reference_params())
    (tmp_path / "run.json").write_text(json.dumps({"format_version": 99, "params": {}}))
    assert_refused("newer format 99", tmp_path, reference_params())


def test_rotation_spares_checkpoints_that_the_run_does_not_list(original_dir):
    (original_dir / "checkpoint").unlink()
    run = RunDirectory(files.Path(original_dir))
    for step in (15, 150, 15000):
        run.save(step, write_one_number, keep=1)
    assert support.saved_steps(original_dir) == [1500, 15000]
    assert len(list(original_dir.glob("model.ckpt-1500.*"))) == 3


def test_a_failed_save_is_explained_and_keeps_the_last_checkpoint(original_dir):
    (original_dir / "model.ckpt-1600.data-00000-of-00001").mkdir()
    run = RunDirectory(files.Path(original_dir))
    with pytest.raises(UserError, match="Cannot write to"):
        run.save(1600, write_one_number, keep=1)
    assert run.checkpoints.newest().name == "model.ckpt-1500"

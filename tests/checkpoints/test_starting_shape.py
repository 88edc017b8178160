"""A run takes its architecture from the checkpoint that it starts from."""

import numpy as np
import pytest

from pegasus import files
from pegasus.checkpoints.initial import InitialCheckpoint
from pegasus.checkpoints.run_directory import RunDirectory
from pegasus.errors import UserError
from pegasus.evaluation.selector import CheckpointSelector
from pegasus.models.architectures import build_model
from pegasus.params import registry
from tests import support
from tests.support import CHECKPOINT, DEV, TINY, reference_params

SHAPE = ("hidden_size", "filter_size", "num_heads", "num_encoder_layers", "num_decoder_layers")


def stored_run(directory, is_recorded=True, **values):
    params = reference_params(**TINY | values)
    specs = build_model(params, 454).weight_specs()
    tensors = {name: np.ones(spec.shape, np.float32) for name, spec in specs.items()}
    directory.mkdir()
    if is_recorded:
        RunDirectory(files.Path(directory)).record(params, support.reference_vocabulary(), 1)
    support.write_bundle(directory / "model.ckpt-1", tensors | {"examples_seen": np.int64(8)})
    return directory


def started(location, changes="", preset="fine_tune"):
    initial = InitialCheckpoint.open(str(location))
    params = initial.adopt_architecture(registry.get_params(preset)(changes))
    params.validate()
    initial.check(params, support.reference_vocabulary(), strict=False)
    return params


def shape(params):
    return [getattr(params, name) for name in SHAPE]


@pytest.mark.parametrize("preset", ["fine_tune", "small", "aeslc_transformer"])
def test_a_preset_takes_the_architecture_of_a_run(tmp_path, preset):
    run = stored_run(tmp_path / "run", model_name="t5", gated_ffn=True, input_prefix="due:")
    params = started(run, preset=preset)
    assert (shape(params), params.model_name, params.gated_ffn) == ([32, 128, 4, 1, 1], "t5", True)
    assert params.input_prefix == ("" if preset == "aeslc_transformer" else "due:")


def test_a_run_that_is_used_with_a_preset_keeps_its_shape_and_its_prefix(tmp_path):
    run = stored_run(tmp_path / "run", input_prefix="due:")
    selector = CheckpointSelector(str(run), "aeslc_transformer")
    params = selector.open(selector.find()).params
    assert (shape(params), params.input_prefix) == ([32, 128, 4, 1, 1], "due:")


def test_only_the_user_sets_another_depth(tmp_path):
    run = stored_run(tmp_path / "run")
    assert shape(started(run, "hidden_size=32,filter_size=128,num_heads=4")) == [32, 128, 4, 1, 1]
    assert shape(started(run, "num_decoder_layers=16")) == [32, 128, 4, 1, 16]
    with pytest.raises(UserError, match=r"Set hidden_size=32 \(not 64\)"):
        started(run, "hidden_size=64")


def test_the_originals_checkpoint_gives_all_but_its_heads():
    assert shape(started(CHECKPOINT, "num_heads=4")) == [32, 128, 4, 2, 2]
    assert shape(started(CHECKPOINT, "num_heads=4,num_encoder_layers=3")) == [32, 128, 4, 3, 2]
    with pytest.raises(UserError, match=r"does not record its heads\. Set num_heads"):
        started(CHECKPOINT)


def test_another_architecture_without_its_record_is_not_loaded_in_part(tmp_path):
    run = stored_run(tmp_path / "run", is_recorded=False, model_name="t5")
    with pytest.raises(UserError, match=r"relative_bias, so it is of another .* run\.json"):
        started(run, "num_heads=4")


@pytest.mark.long
def test_fine_tune_starts_from_a_whole_run_and_resumes(tmp_path, log):
    start = {"train_init_checkpoint": stored_run(tmp_path / "first")}
    for steps in (1, 2):
        params = registry.get_params("fine_tune")(f"train_pattern={DEV},eval_every_ratio=0")
        support.train(tmp_path / "run", params, steps, **start)
    assert "loaded 35 of 35 weights" in log.text
    assert support.saved_steps(tmp_path / "run") == [0, 1, 2]

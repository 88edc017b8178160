"""Runs that train only some weights. tests/peers/test_peft.py compares adapters with PEFT."""

import json
import shutil
import sys

import numpy as np
import pytest

from pegasus.errors import UserError
from pegasus.params import registry, resolver
from tests import mock_hub, support
from tests.support import CHECKPOINT, DEV, arrays, opened, reference_params, run, tensors

START = {"train_init_checkpoint": str(CHECKPOINT), "train_warmup_steps": 0}
VALUES = {"train_pattern": DEV, "dev_pattern": DEV, "batch_size": 4, "eval_max_predictions": 4}
LORA = VALUES | {"lora_rank": 2, "lora_alpha": 4.0, "lora_targets": "v_proj decoder/layer_1/ffn"}
LORA |= {"weight_averaging_decay": 0.5}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    home = tmp_path_factory.mktemp("lora") / "run"
    support.train(home, reference_params(**LORA), 4, save_checkpoints_steps=2, **START)
    return home


@pytest.fixture
def home(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def test_the_base_is_stored_once_and_unchanged(finished):
    original, base = support.reference_model()[1], tensors(finished / "base.ckpt")
    np.testing.assert_equal({name: base[name] for name in original}, original)
    assert all("/lora_" in name for name, x in tensors(finished / "model.ckpt-4").items() if x.ndim)
    np.testing.assert_equal(arrays(opened(finished / "model.ckpt-0")), original)


@pytest.mark.parametrize("suffix", ["", "/ExponentialMovingAverage"])
def test_a_model_has_the_merged_weights(finished, suffix):
    merged = arrays(opened(finished, averaged=None if suffix else False))
    own = tensors(finished / "model.ckpt-4")
    changed = 0
    for name, weight in support.reference_model()[1].items():
        if (a := name.replace("/kernel", "/lora_a")) != name and a in own:
            product = own[a + suffix] @ own[a.replace("lora_a", "lora_b") + suffix]
            weight, changed = weight + 2 * product, changed + bool(product.any())
        np.testing.assert_array_equal(merged[name], weight)
    assert changed == 6 + 2


@pytest.mark.parametrize(
    "change", [{"lora_rank": 4}, {"lora_alpha": 1}, {"lora_targets": ""}, {"freeze": "encoder"}]
)
def test_a_resume_keeps_what_trains(home, change):
    before = support.snapshot(home)
    with pytest.raises(UserError, match=f"{next(iter(change))}=.*decides what its checkpoints"):
        support.train(home, reference_params(**LORA | change), 6, overwrite_params=True)
    assert support.snapshot(home) == before


def test_a_base_that_is_missing_or_of_another_run(home):
    base = tensors(home / "base.ckpt")
    support.write_bundle(home / "base.ckpt", base | {"checksums/own": np.int64(1)})
    with pytest.raises(UserError, match=r"base\.ckpt is of another run"):
        opened(home)
    (home / "base.ckpt.index").unlink()
    before = support.snapshot(home)
    with pytest.raises(UserError, match=r"base\.ckpt is missing\. Copy base\.ckpt\.\*"):
        support.train(home, reference_params(**LORA), 6, **START)
    assert support.snapshot(home) == before


@pytest.mark.parametrize(
    ("values", "start", "message"),
    [
        ({"lora_rank": 2}, {}, "lora_rank needs a model to start from"),
        ({"lora_alpha": 8}, START, "lora_alpha would do nothing. Set lora_rank"),
        ({"freeze": "embedding"}, START, "nearest names are embeddings"),
        ({}, {"export_format": "peft"}, "peft is for a run that has lora_rank"),
    ],
)
def test_mistakes_are_found_before_anything_is_written(tmp_path, values, start, message):
    with pytest.raises(UserError, match=message):
        support.train(tmp_path / "run", reference_params(**VALUES | values), 1, **start)
    assert not (tmp_path / "run").exists()


def test_freezing_random_weights_gets_a_warning(tmp_path, log):
    support.train(tmp_path, reference_params(**VALUES | support.TINY, freeze="encoder"), 1)
    assert "The frozen weights stay random" in log.text


def test_lora_keeps_the_presets_rate_for_bart():
    params = registry.get_params("fine_tune")("lora_rank=8")
    assert resolver.with_published(params, {"model_name": "bart"}, "It").learning_rate == 1e-3


@pytest.mark.long
@support.on_both_engines
def test_frozen_weights_stay_and_a_warm_start_merges(home, tmp_path, log, engine):
    start = START | {"train_init_checkpoint": str(home), "engine": engine}
    values = VALUES | {"freeze": "encoder embeddings", "weight_decay": 0.1, "use_bfloat16": True}
    support.train(tmp_path / "next", reference_params(**values), 2, eval_every_steps=2, **start)
    assert "Training 33,536 parameters, which is 45.76% as many." in log.text
    assert "Not in the model" not in log.text
    before, after = arrays(opened(home, averaged=False)), arrays(opened(tmp_path / "next"))
    same = {name for name in before if before[name].tobytes() == after[name].tobytes()}
    assert same == {name for name in before if not name.startswith("decoder")}
    assert len(support.evaluations(tmp_path / "next")) == 1
    assert "flops_per_sec" not in support.metrics(tmp_path / "next")[-1]

    plain = reference_params(**VALUES | support.TINY)
    support.train(home, plain, 1, overwrite_output=True, engine=engine)
    assert not list(home.glob("base.ckpt*"))


@pytest.mark.long
@support.on_both_engines
def test_a_killed_run_resumes_exactly_without_its_first_checkpoint(tmp_path, engine):
    support.copy_checkpoint(first := tmp_path / "first")
    values = LORA | support.TINY | {"lora_targets": "v_proj", "train_steps": 10**6}

    def command(name):
        flags = [f"--train_init_checkpoint={first}", "--train_warmup_steps=5", f"--engine={engine}"]
        return ["train", *support.train_flags(tmp_path / name, **values), *flags]

    with support.started(*command("rough"), "--save_checkpoints_steps=3") as process:
        support.read_until(process, "model.ckpt-6.")
    last, params = support.saved_steps(tmp_path / "rough")[-1] + 5, reference_params(**values)
    options = START | {"train_warmup_steps": 5, "engine": engine}
    support.train(tmp_path / "calm", params, last, **options)
    shutil.rmtree(first)
    result = support.pegasus(*command("rough"), f"--train_steps_overrides={last}")
    assert (result.returncode, "Resuming" in result.stderr) == (0, True), result.stderr
    ends = (tensors(tmp_path / name / f"model.ckpt-{last}") for name in ("rough", "calm"))
    np.testing.assert_equal(
        *({k: v for k, v in end.items() if "progress" not in k} for end in ends)
    )


@pytest.fixture
def adapter(finished, tmp_path):
    """An adapter alone, which names a directory as its base."""
    base = support.exported(opened(finished), "peft", tmp_path / "base")
    (path := tmp_path / "adapter").mkdir()
    for file in base.glob("adapter_*"):
        file.rename(path / file.name)
    change_config(path, base_model_name_or_path=str(base))
    return path


def change_config(path, **values):
    file = path / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | values))


def test_an_exported_adapter_is_the_model(finished, adapter, tmp_path):
    whole = support.exported(opened(finished), "peft", tmp_path / "whole")
    for path in (whole, adapter):
        imported = opened(f"hf:{path}").weights
        for name, weight in opened(finished).weights.items():
            np.testing.assert_allclose(imported[name], weight, atol=1e-6)


@pytest.mark.parametrize("beside", [["config.json"], ["config.json", "model.safetensors"]])
def test_an_adapter_goes_on_the_base_that_it_names(finished, adapter, tmp_path, beside):
    merged = support.exported(opened(finished), "huggingface", tmp_path / "merged")
    expected = arrays(opened(f"hf:{adapter}"))
    for name in beside:
        shutil.copy(merged / name, adapter)
    np.testing.assert_equal(arrays(opened(f"hf:{adapter}")), expected)
    change_config(adapter, base_model_name_or_path="/moved/since")
    with pytest.raises(UserError, match="base model is missing") as error:
        opened(f"hf:{adapter}")
    assert ("If they have the adapter merged in" in str(error.value)) == (len(beside) > 1)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"modules_to_save": ["shared"]}, "has 'shared' in modules_to_save"),
        ({"peft_type": "IA3"}, "the peft_type 'IA3', and only plain LoRA"),
        ({"use_dora": True}, "has use_dora.*merge_and_unload"),
        ({"init_lora_weights": "pissa"}, "has init_lora_weights='pissa'"),
        ({"lora_alpha": "much"}, r"Cannot read adapter_config\.json"),
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"base_model_name_or_path": "/moved/since"}, "base model is missing.*/moved/since"),
        ({"base_model_name_or_path": str(support.ROOT / "tests/published/t5")}, "another model"),
    ],
)
def test_an_adapter_that_cannot_be_read(adapter, values, message):
    change_config(adapter, **values)
    with pytest.raises(UserError, match=message):
        opened(f"hf:{adapter}")


def test_an_adapter_on_the_hub_and_then_in_its_cache(adapter, tmp_path):
    script = "from pegasus.checkpoints.hub.model import HubModel; HubModel('hf:owner/adapter')"
    with mock_hub.serving(adapter, "owner/adapter", tmp_path / "cache") as (variables, fetched):
        result = run(sys.executable, "-c", script, **variables)
    assert (result.returncode, "adapter_model.safetensors" in fetched) == (0, True), result.stderr
    result = run(sys.executable, "-c", script, **variables)
    assert result.returncode == 0, result.stderr

"""hf: locations. tests/peers holds the comparisons that need transformers itself."""

import json
import os
import pickle
import re
import shutil
import sys
import zipfile

import numpy as np
import pytest
import safetensors.numpy

import pegasus
from pegasus.checkpoints.hub import generation
from pegasus.checkpoints.initial import InitialCheckpoint
from pegasus.data.packing import Example
from pegasus.errors import UserError
from pegasus.inference.search import SearchSettings
from pegasus.params import registry, resolver, saved
from tests import mock_hub, support
from tests.support import DEV, REFERENCE, ROOT, assert_error, opened, run

DATA = f"train_pattern={DEV},batch_size=4,max_input_len=32,max_target_len=8,eval_every_ratio=0"


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    home = tmp_path_factory.mktemp("exported")
    return support.exported(
        opened(support.reference_run(home / "run")), "huggingface", home / "out"
    )


@pytest.fixture
def model(exported, tmp_path):
    path = shutil.copytree(exported, tmp_path / "model")
    (path / "export.json").unlink()
    return path


def keras_model(name, directory):
    path = shutil.copytree(ROOT / "tests/published" / name, directory / name)
    shutil.copy(REFERENCE / "vocab.model", path / "spiece.model")
    return path


def change_config(path, **values):
    file = path / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | values))


def fine_tune(model_dir, location, steps, changes="", **variables):
    flags = ["--params=fine_tune", f"--model_dir={model_dir}", f"--train_steps_overrides={steps}"]
    flags += [f"--train_init_checkpoint=hf:{location}", f"--param_overrides={DATA}{changes}"]
    return support.pegasus("train", *flags, **variables)


@pytest.mark.parametrize("name", ["pegasus", "t5"])
def test_tf_model_h5(name, tmp_path):
    path = keras_model(name, tmp_path)
    example = Example(np.array([120, 130, 140, *range(300, 305), 1]), np.array([200, 201, 202, 1]))
    logits = support.logits(opened(f"hf:{path}"), [example])
    np.testing.assert_allclose(logits, np.load(path / "logits.npy").reshape(4, -1), atol=1e-4)


def test_lengths_and_decoding_are_those_of_generate(tmp_path):
    params = opened(f"hf:{keras_model('pegasus', tmp_path)}").params
    assert (params.beam_size, params.beam_alpha, params.beam_start) == (3, 0.6, 0)
    assert (params.max_input_len, params.min_decode_len, params.max_decode_len) == (32, 3, 11)
    assert (params.force_eos, params.search_rules) == (True, "transformers")


def test_shards_give_the_same_model(model):
    whole, tensors = opened(f"hf:{model}"), safetensors.numpy.load_file(model / "model.safetensors")
    (model / "model.safetensors").unlink()
    places = {name: f"part-{number % 3}.safetensors" for number, name in enumerate(tensors)}
    for shard in set(places.values()):
        own = {name: tensors[name] for name in tensors if places[name] == shard}
        safetensors.numpy.save_file(own, model / shard)
    (model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    np.testing.assert_equal(*(support.arrays(m) for m in (opened(f"hf:{model}"), whole)))
    (model / "part-1.safetensors").unlink()
    with pytest.raises(UserError, match=r"has no part-1\.safetensors"):
        opened(f"hf:{model}")


@pytest.mark.parametrize("zipped", [False, True])
def test_nothing_in_a_pickle_is_run(model, zipped):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(model / "ran"),)

    (model / "model.safetensors").unlink()
    if zipped:
        with zipfile.ZipFile(model / "pytorch_model.bin", "w") as archive:
            archive.writestr("archive/data.pkl", pickle.dumps({"shared.weight": Payload()}))
    else:
        (model / "pytorch_model.bin").write_bytes(pickle.dumps(Payload()))
    with pytest.raises(UserError, match=r"mkdir', which was not run"):
        opened(f"hf:{model}")
    assert not (model / "ran").exists()


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin", "tf_model.h5"])
@pytest.mark.parametrize("content", [b"", b"PK\x03\x04cut", b"version https://git-lfs"])
def test_a_file_that_holds_no_weights(model, name, content):
    (model / "model.safetensors").unlink()
    (model / name).write_bytes(content)
    with pytest.raises(UserError, match=f"Cannot read {name} .*download it again"):
        opened(f"hf:{model}")


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"model_type": "led"}, "the architecture 'led', which is not supported"),
        ({"quantization_config": {}}, "quantized weights"),
        ({"eos_token_id": 2}, "has pad_id=0 and eos_id=1, and the model has 0 and 2"),
        ({"pad_token_id": [0, 2]}, r"pad_token_id=\[0, 2\], which is not supported"),
        ({"encoder_layers": 3}, r"lacks \d+ of the weights"),
        ({"d_model": "wide"}, "hidden_size|config.json"),
    ],
)
def test_a_config_that_cannot_be_served(model, values, message):
    change_config(model, **values)
    (model / "generation_config.json").unlink()
    with pytest.raises(UserError, match=message):
        opened(f"hf:{model}")


@pytest.mark.parametrize("location", ["", "./nowhere", "a/b/c", str(ROOT / "README.md")])
def test_a_location_that_is_none(location):
    with pytest.raises(UserError, match="neither a directory nor a model"):
        pegasus.load(f"hf:{location}")


@pytest.mark.parametrize("change", ["hidden_size=64", "num_heads=2", "model_name=t5"])
def test_a_conflicting_override_is_an_error(model, tmp_path, change):
    with pytest.raises(UserError, match=change.partition("=")[0]):
        opened(f"hf:{model}", change)


@pytest.mark.long
def test_a_conflict_stops_training_before_anything_is_written(model, tmp_path):
    assert_error(fine_tune(tmp_path / "run", model, 1, ",num_heads=2"), "num_heads")
    assert not (tmp_path / "run").exists()


@pytest.mark.long
def test_evaluating_writes_nothing_into_the_model(exported, tmp_path):
    before = support.snapshot(exported)
    flags = [f"--model_dir=hf:{exported}", f"--param_overrides=dev_pattern={DEV}", "--results=r"]
    result = support.pegasus("evaluate", *flags, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert json.loads((tmp_path / "r").read_text())["dev"]["rouge1-F"] > 0.5
    assert support.snapshot(exported) == before
    assert [path.name for path in tmp_path.iterdir()] == ["r"]


@pytest.mark.long
def test_a_run_starts_from_the_hub_and_resumes_without_it(tmp_path):
    path, model_dir = keras_model("t5", tmp_path), tmp_path / "run"
    (path / "flax_model.msgpack").write_text("not needed")
    with mock_hub.serving(path, "owner/tiny", tmp_path / "cache") as (variables, fetched):
        assert_error(fine_tune(model_dir, "owner/typo", 2, **variables), "Check the name")
        result = fine_tune(model_dir, "owner/tiny", 2, **variables)
        assert result.returncode == 0, result.stderr
        assert "tf_model.h5" in fetched
        assert "flax_model.msgpack" not in fetched
        published = support.arrays(opened(f"hf:{path}"))
        first = support.tensors(model_dir / "model.ckpt-0")
        np.testing.assert_equal({name: first[name] for name in published}, published)
        shutil.rmtree(tmp_path / "cache")
        fetched.clear()
        result = fine_tune(model_dir, "owner/tiny", 4, **variables)
        assert (result.returncode, fetched) == (0, []), result.stderr
    facts = json.loads((model_dir / "run.json").read_text())
    assert facts["published"] == {
        "location": "hf:owner/tiny",
        "revision": mock_hub.COMMIT,
        "card": {"base_model": "owner/tiny", "license": "mit"},
    }
    assert (facts["params"]["model_name"], facts["params"]["hidden_size"]) == ("t5", 8)
    assert support.saved_steps(model_dir) == [0, 2, 4]


def test_an_edited_generation_config_counts_and_the_record_names_no_data(exported, tmp_path, log):
    path = shutil.copytree(exported, tmp_path / "model")
    record = json.loads((path / "export.json").read_text())
    record["params"]["dev_pattern"] = "jsonl:private.jsonl"
    (path / "export.json").write_text(json.dumps(record))
    (path / "generation_config.json").write_text('{"num_beams": 5, "typical_p": 0.5}')
    params = opened(f"hf:{path}").params
    assert (params.beam_size, params.dev_pattern) == (5, "")
    assert "sets typical_p, which decoding here ignores" in log.text


def test_the_fine_tune_set_takes_either_optimizer():
    registry.get_params("fine_tune")("optimizer_name=adamw").validate()
    with pytest.raises(UserError, match="would do nothing"):
        registry.get_params("small")("optimizer_name=adamw,adafactor_relative_rate=0").validate()


def test_a_tasks_settings_are_named_as_overrides(model, log):
    task = {"prefix": "summarize: ", "num_beams": 4, "min_length": 30, "max_length": 200}
    change_config(model, task_specific_params={"summarization": task})
    assert opened(f"hf:{model}").params.beam_size == 1
    (advised,) = re.findall(r"only the prefix is used.*--param_overrides=(.*)\.$", log.text, re.M)
    params = opened(f"hf:{model}", advised).params
    assert (params.beam_size, params.min_decode_len, params.max_decode_len) == (4, 29, 199)


def test_fine_tuning_gets_no_advice_on_the_models_decoding(model, log):
    change_config(model, task_specific_params={"summarization": {"num_beams": 4}})
    (model / "generation_config.json").write_text('{"typical_p": 0.5}')
    InitialCheckpoint.open(f"hf:{model}")
    assert not re.search("typical_p|task_specific_params", log.text)


def test_a_run_from_the_hub_searches_as_its_export_does():
    def search(changes, **published):
        params = registry.get_params("fine_tune")(changes)
        return generation.with_transformers_search(params, published)

    for params in (search(""), search("beam_alpha=2,min_decode_len=3", force_eos=True)):
        theirs = generation.to_params(generation.to_settings(params, 1), 1)
        exported = SearchSettings.from_params(saved.restored(theirs))
        assert exported == SearchSettings.from_params(params)
    assert search("beam_start=5").beam_start == search("search_rules=pegasus").beam_start == 5


OPENS = """
import logging, time
from pegasus import terminal
from pegasus.checkpoints.hub import model
import huggingface_hub.file_download as hub

def show(*arguments, **options):
    download(*arguments, **options)
    print(terminal.status())

download, hub.http_get, time.sleep = hub.http_get, show, lambda _: exit("It retries.")
logging.basicConfig(level="INFO")
model.HubModel("hf:owner/tiny")
"""


def test_a_download_has_a_status_and_the_cache_serves_without_retries(model, tmp_path):
    with mock_hub.serving(model, "owner/tiny", tmp_path / "cache") as (variables, _):
        result = run(sys.executable, "-c", OPENS, **variables)
    assert result.returncode == 0, result.stderr
    assert re.search(
        r"Downloading model.safetensors of hf:owner/tiny: (\d) of \1 MB", result.stdout
    )
    result = run(sys.executable, "-c", OPENS, **variables)
    assert result.returncode == 0, result.stderr
    assert "Using what is cached of hf:owner/tiny" in result.stderr


@pytest.mark.parametrize(
    ("model", "preset", "changes", "rate"),
    [
        ("bart", "fine_tune", "", 3e-5),
        ("bart", "fine_tune", "optimizer_name=adamw", 3e-5),
        ("bart", "fine_tune", "learning_rate=0.001", 1e-3),
        ("bart", "large", "", 1e-3),  # This one is relative to the weights.
        ("t5", "fine_tune", "", 1e-3),
    ],
)
def test_bart_is_fine_tuned_at_a_rate_of_its_own(model, preset, changes, rate):
    params = registry.get_params(preset)(changes)
    assert resolver.with_published(params, {"model_name": model}, "It").learning_rate == rate

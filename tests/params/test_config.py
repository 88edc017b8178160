import json

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from pegasus.errors import UserError
from pegasus.params import overrides, resolver, saved
from pegasus.params.config import load
from tests import support
from tests.support import DEV, ROOT

SECTIONS = """
base: small
values: {batch_size: 4, dropout: 0.2, train_steps: 7, max_output_len: 20}
train: {batch_size: 2, max_input_len: 100, learning_rate: 1e-3, remat: yes}
eval: {seed: 5, beam_size: 3}
"""


def resolved(directory, text, changes=None):
    path = directory / "c.yaml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    config = load(str(path))
    return resolver.requested(config.base or "small", overrides.parse(changes), config)


def picked(params, names):
    return [getattr(params, name) for name in names.split()]


def test_sections_apply_to_one_use(tmp_path):
    params, names = resolved(tmp_path, SECTIONS), "batch_size max_input_len seed"
    assert picked(params, names) == [2, 100, 0]
    assert picked(params.for_evaluation(), names) == [4, 512, 5]
    assert picked(params, "learning_rate remat beam_size max_decode_len") == [1e-3, True, 3, 20]
    assert saved.restored(json.loads(json.dumps(saved.recorded(params)))) == params


def test_overrides_go_on_top_of_every_section(tmp_path):
    changes = "batch_size=9,seed=1,num_epochs=2,eval.max_input_len=50,beam_size=8,max_target_len=6"
    params, names = resolved(tmp_path, SECTIONS, changes), "batch_size max_input_len seed beam_size"
    assert picked(params, names) == [9, 100, 1, 8]
    assert picked(params.for_evaluation(), names) == [9, 50, 1, 8]
    assert picked(params, "train_steps num_epochs max_target_len max_decode_len") == [0, 2, 6, 6]


@pytest.mark.parametrize("text", ["007", "no", "1e3", "2026-01-01", "a, b[1]", "${HOME}", "1:30"])
def test_text_stays_text(tmp_path, text):
    assert resolved(tmp_path, f"values:\n  train_pattern: {text}").train_pattern == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
def test_a_config_as_editors_save_it(tmp_path, encoding, line_end):
    text = line_end.join(["# Café", "", "values:  ", "  input_field : Résumé "])
    assert resolved(tmp_path, text.encode(encoding)).input_field == "Résumé"


def test_a_configs_encoding_is_not_guessed(tmp_path):
    with pytest.raises(UserError, match=r"line 2: not UTF-8 text\. Save it as UTF-8\.$"):
        resolved(tmp_path, "values:\n  input_field: Treść".encode("cp1250"))


def test_a_configs_own_dev_set_stays(tmp_path):
    text = "base: demo\nvalues: {dev_pattern: synthetic:validation}\ntrain: {train_pattern: a.csv}"
    params = resolved(tmp_path, text)
    assert (params.dev_pattern, params.test_pattern) == ("synthetic:validation", "")


@given(text=st.text(), rate=st.floats(0, 1e6))
def test_any_value_comes_through(tmp_path_factory, text, rate):
    written = yaml.safe_dump({"values": {"dev_pattern": text}, "train": {"learning_rate": rate}})
    params = resolved(tmp_path_factory.getbasetemp(), written)
    assert (params.dev_pattern, params.learning_rate) == (text, rate)


LAUGHS = (
    "values:\n  seed: [&a0 [x]" + "".join(f", &a{n + 1} [*a{n}, *a{n}]" for n in range(99)) + "]"
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("values:\n  drop_out: 0", 'Did you mean "dropout"'),
        ("values:\n  learning-rate: 1", 'Did you mean "learning_rate"'),
        ("values:\n  remat: !!bool maybe", "remat must be true or false"),
        ("values:\n  seed: 1\n  seed: 2", "seed occurs twice"),
        ("values:\n  batch_size: 1.5", "batch_size must be a whole number"),
        ("values:\n  batch_size:", "batch_size must be a whole number"),
        ("values:\n  batch_size:4", "expected lines of name: value"),
        ("values:\n\tseed: 1", "line 2: not plain YAML"),
        ("values:\n  train_steps: 1\n  num_epochs: 1", "Both train_steps and num_epochs"),
        ("train:\n  beam_size: 2", "beam_size cannot apply to train alone"),
        ("eval:\n  hidden_size: 64", "hidden_size cannot apply to eval alone"),
        ("dropout: 0", "Move it under values"),
        ("evaluation: {}", 'Did you mean "eval"'),
        ("- small", "expected lines of name: value"),
        ("# nothing", "is empty"),
        ("base: a\n---\nbase: b", "not plain YAML"),
        ("base: !!python/object/apply:os.mkdir [made]", "not plain YAML"),
        ("base: !!python/name:os.mkdir ''", "not plain YAML"),
        pytest.param(LAUGHS, "takes one value", id="aliases"),
        pytest.param("base: " + "[" * 100_000, "not plain YAML", id="nesting"),
        pytest.param("#" * 2**21, "over 1 MiB", id="size"),
    ],
)
def test_mistakes(tmp_path, monkeypatch, text, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=f"c.yaml.*{message}"):
        resolved(tmp_path, text)
    assert not (tmp_path / "made").exists()


@pytest.mark.long
@pytest.mark.parametrize("example", sorted((ROOT / "params").glob("*.yaml")), ids=lambda p: p.stem)
def test_each_example_trains_and_is_evaluated_by_its_eval_section(example, tmp_path):
    small = f"train_pattern={DEV},dev_pattern={DEV},train_steps=2,eval_max_predictions=2"
    small += ",num_encoder_layers=1,num_decoder_layers=1,max_decode_len=4"
    small += ",input_field=inputs,target_field=targets,lora_rank=0"
    flags = [f"--config={example}", f"--param_overrides={small}", f"--model_dir={tmp_path}/run"]
    if example.stem == "aeslc_flan":  # It calibrates, which needs a model to start from.
        flags[1] += ",num_heads=4"
        flags.insert(0, f"--train_init_checkpoint={support.reference_run(tmp_path / 'start')}")
    result = support.pegasus("train", *flags, f"--results={tmp_path}/during")
    assert result.returncode == 0, result.stderr
    # The run is complete without the config.
    result = support.pegasus("evaluate", flags[-1], f"--results={tmp_path}/after")
    assert result.returncode == 0, result.stderr
    during, after = (
        json.loads((tmp_path / name).read_text())["dev"] for name in ("during", "after")
    )
    assert during | {"trained_on": 2} == after
    used = after["settings"]["params"]
    lengths = {
        "aeslc_small": 128,
        "aeslc_t5": 256,
        "aeslc_flan": 128,
        "adamw_cosine": 512,
        "notices": 512,
    }
    assert (used["beam_size"], used["max_input_len"]) == (4, lengths[example.stem])


@pytest.mark.long
def test_a_config_without_a_base_changes_a_runs_own_params(tmp_path):
    support.reference_run(tmp_path)
    (tmp_path / "c.yaml").write_text("eval: {max_decode_len: 2, max_input_len: 9}")
    flags = ["--model_dir=.", "--config=c.yaml"]
    assert support.pegasus("evaluate", *flags, "--results=r", cwd=tmp_path).returncode == 0
    used = json.loads((tmp_path / "r").read_text())["dev"]["settings"]["params"]
    assert (used["max_decode_len"], used["max_input_len"]) == (2, 9)
    support.assert_error(support.pegasus("train", *flags, cwd=tmp_path), "No preset is named")

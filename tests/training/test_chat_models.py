"""Each verb takes a decoder-only model. tests/peers checks its arithmetic."""

import json
import signal

import numpy as np
import pytest

import pegasus
from pegasus.checkpoints.hub.model import HubModel
from pegasus.checkpoints.initial import InitialCheckpoint
from pegasus.errors import UserError
from pegasus.params import registry
from tests import support
from tests.support import metrics, opened

PAIRS = [(f"the {word} is in the tower", f"on {word}") for word in ("hen", "bean", "rent", "tin")]
TEXTS, SUMMARIES = map(list, zip(*PAIRS, strict=True))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return support.write_chat_model(tmp_path_factory.mktemp("chat"))


def train_flags(base, home, changes):
    data = support.write_jsonl(home.parent / "pairs.jsonl", PAIRS)
    changes = f"train_pattern={data},dev_pattern={data},batch_size=4,eval_every_ratio=0,{changes}"
    flags = "--params=fine_tune", f"--train_init_checkpoint={base}", f"--model_dir={home}"
    return ["train", *flags, f"--param_overrides={changes}", "--save_summary_steps=10"]


def succeeds(*arguments):
    result = support.pegasus(*arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def tuned(base, tmp_path_factory):
    home = tmp_path_factory.mktemp("tuned") / "run"
    succeeds(*train_flags(base, home, "train_steps=150,learning_rate=0.01,input_prefix="))
    return home


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ("", ("adamw", 1e-4, 0.0)),
        ("lora_rank=4", ("adamw", 1e-3, 0.0)),
        ("optimizer_name=adafactor,learning_rate=0.001,dropout=0.1", ("adafactor", 0.001, 0.1)),
    ],
)
def test_fine_tune_suits_the_model_unless_the_user_has_chosen(base, changes, expected):
    requested = registry.get_params("fine_tune")(changes)
    params = InitialCheckpoint.open(base).adopt_architecture(requested)
    assert (params.optimizer_name, params.learning_rate, params.dropout) == expected


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"mlp_bias": True}, "mlp_bias=True, which is not supported"),
        ({"model_type": "qwen2", "use_sliding_window": True}, "use_sliding_window=True"),
        ({"layer_types": ["sliding_attention"] * 2}, "layer_types other than"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor=0.5"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic.* is not supported"),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "mscale": 3}}, "mscale.* is not supported"),
        ({"auto_map": {"AutoModel": "own.Model"}}, "auto_map="),
        ({"num_hidden_layers": 1}, r"the weight layers\.1\..* does not call for"),
        ({"attention_bias": True}, "lacks 8 of the weights"),
        ({"tie_word_embeddings": False}, "no output projection"),
    ],
    ids=str,
)
def test_what_is_not_computed_is_refused(tmp_path, config, message):
    with pytest.raises(UserError, match=message):
        HubModel(support.write_chat_model(tmp_path, **config))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ("max_input_len=1000", "context of 1,024 ids has room for an input of 768"),
        ("length_bucket_size=8", "no ids for gaps, tasks or lengths"),
    ],
)
def test_params_that_do_not_go_with_a_prompt(base, changes, message):
    with pytest.raises(UserError, match=message):
        opened(base, changes)


def test_a_longer_summary_shortens_the_input(base):
    assert opened(base, "max_decode_len=400").params.max_input_len == 624


def test_only_llama_has_no_encoder():
    assert registry.get_params("small")("model_name=llama").is_decoder_only
    for changes in ("model_name=llama,num_encoder_layers=2", "num_encoder_layers=0"):
        with pytest.raises(UserError, match=r"encoder\. Set num_encoder_layers"):
            registry.get_params("small")(changes).validate()


@pytest.mark.long
@pytest.mark.parametrize("changes", ["beam_size=1", "beam_size=3", "beam_size=1,temperature=0.1"])
@support.on_both_engines
def test_it_learns_and_ends_its_turn(tuned, changes, engine):
    assert pegasus.load(tuned, param_overrides=changes, engine=engine).summarize(TEXTS) == SUMMARIES


@pytest.mark.long
def test_any_of_the_end_ids_ends_a_summary(tuned):
    trained, texts = opened(tuned), TEXTS[:2]
    inputs = [example.inputs for example in support.encoded(trained, PAIRS[:2])]
    on, space = support.encoded(trained, [(texts[0], "on hen")])[0].targets[:2]
    values = {"model_name": "llama", "num_encoder_layers": 0, "eos_id": 2, "other_eos_ids": space}
    for beams in (1, 2):
        ids = support.decode(trained.model, trained.weights, inputs, 2, beam_size=beams, **values)
        assert ids[0, :3].tolist() == [on, 2, 0]


@pytest.mark.long
def test_evaluate_compare_and_chunks(tuned, tmp_path):
    succeeds("evaluate", f"--model_dir={tuned}", f"--results={tmp_path}/r.json")
    scores = json.loads((tmp_path / "r.json").read_text())["dev"]
    assert scores["rouge1-F"] == 1 and scores["loss"] < 0.1

    other, t5 = tmp_path / "t5", f"hf:{support.ROOT}/tests/published/t5"
    vocabulary = f"vocab_filename={support.REFERENCE}/vocab.model"
    succeeds(*train_flags(t5, other, f"train_steps=1,max_input_len=32,{vocabulary}"))
    many = support.write_jsonl(tmp_path / "many.jsonl", PAIRS * 8)
    said = succeeds("compare", other, tuned, f"--references={many}", f"--results={tmp_path}/c.json")
    assert f"{tuned} is better than {other}" in said and "Inputs a second" in said
    assert min(json.loads((tmp_path / "c.json").read_text())["inputs_per_sec"].values()) > 0

    (tmp_path / "long.txt").write_text(". ".join(TEXTS * 3))
    flags = f"--input=text:{tmp_path}/long.txt", f"--output={tmp_path}/out.jsonl"
    changes = "--param_overrides=long_inputs=chunk,max_input_len=64,max_decode_len=8"
    result = support.pegasus("summarize", f"--model_dir={tuned}", *flags, changes)
    assert "0 of 1 inputs were truncated" in result.stderr and "in parts" in result.stderr


@pytest.mark.long
def test_a_shallower_student_learns_from_it(tuned, tmp_path):
    changes = f"teacher={tuned},shrink=true,num_decoder_layers=1,train_steps=40,learning_rate=0.01"
    succeeds(*train_flags(tuned, tmp_path / "run", changes))
    first, *_, last = metrics(tmp_path / "run")
    assert last["divergence"] < first["divergence"] / 2

    flags = support.train_flags(
        tmp_path / "other", model_name="llama", num_encoder_layers=0, train_steps=1
    )
    flags[1] += f",teacher={support.reference_run(tmp_path / 'pegasus')}"
    support.assert_error(support.pegasus("train", *flags), "Only one of it and the student has an")


@pytest.mark.long
@support.on_both_engines
def test_a_killed_lora_run_resumes_exactly(base, tmp_path, engine):
    def flags(name):
        own = f"--engine={engine}", "--save_checkpoints_steps=20", "--iterations_per_loop=10"
        return [
            *train_flags(base, tmp_path / name, "train_steps=300,lora_rank=2,dropout=0.1"),
            *own,
        ]

    with support.started(*flags("killed")) as process:
        support.read_until(process, "step 50/")
        process.send_signal(signal.SIGKILL)
    assert 0 < support.saved_steps(tmp_path / "killed")[-1] < 300
    for name in ("killed", "whole"):
        succeeds(*flags(name))
    np.testing.assert_equal(*(support.arrays(opened(tmp_path / n)) for n in ("killed", "whole")))


@pytest.mark.long
def test_from_scratch_and_through_its_exports(tmp_path):
    values = {"model_name": "llama", "num_encoder_layers": 0, "num_kv_heads": 2, "dropout": 0}
    succeeds("train", *support.train_flags(tmp_path / "run", **values, train_steps=30))
    trained, texts = opened(tmp_path / "run"), [text for text, _ in support.dev_pairs()[:4]]
    ours = pegasus.load(tmp_path / "run").summarize(texts)
    for format_, kind in (("huggingface", "hf:"), ("ctranslate2", "")):
        export = support.exported(trained, format_, tmp_path / format_)
        assert pegasus.load(f"{kind}{export}").summarize(texts) == ours and all(ours)

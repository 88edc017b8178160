import pathlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pegasus.errors import UserError
from pegasus.params import (
    extensions,
    overrides,
    public_params,
    registry,
    saved,
    schema,
    transformers_names,
)
from tests import support

aeslc = registry.get_params("aeslc_transformer")

ORIGINAL_SETS = """
aeslc_transformer            tfds:aeslc                         512  32   32000 1e-4  8
arxiv_transformer            tfds:scientific_papers/arxiv      1024 256  500000 1e-4  8
big_patent_transformer       tfds:big_patent/all               1024 256   50000 1e-4  8
billsum_transformer          tfds_transformed:billsum          1024 256  180000 1e-4  8
cnn_dailymail_transformer    tfds:cnn_dailymail                1024 128  210000 1e-3  8
gigaword_transformer         tfds:gigaword                      128  32  300000 1e-4 16
multi_news_transformer       tfds:multi_news                   1024 256   60000 1e-4  8
newsroom_transformer         tfds:newsroom                     1024 128  190000 1e-3  8
pubmed_transformer           tfds:scientific_papers/pubmed     1024 256  500000 1e-4  8
reddit_tifu_long_transformer tfds_transformed:reddit_tifu/long 1024 128    8000 1e-4  8
wikihow_all_transformer      tfds:wikihow/all                  1024 256  180000 1e-4  8
xsum_transformer             tfds:xsum                         1024  64   30000 1e-4  8
pegasus_large                tfds_transformed:common_crawl      512 256 1500000 1e-2 16
"""


def assert_values(params, **expected):
    assert {name: getattr(params, name) for name in expected} == expected


@pytest.mark.parametrize("row", ORIGINAL_SETS.strip().splitlines(), ids=lambda row: row.split()[0])
def test_the_original_sets(row):
    name, source, *numbers = row.split()
    inputs, outputs, steps, rate, batch = map(float, numbers)
    params, pretrains = registry.get_params(name)(None), name == "pegasus_large"
    params.validate()
    # fmt: off
    assert_values(
        params, train_pattern=f"{source}-train", dev_pattern=f"{source}-validation",
        test_pattern=f"{source}-test", max_input_len=inputs, max_target_len=outputs,
        max_decode_len=outputs, train_steps=steps, learning_rate=rate, batch_size=batch,
        encoder_type="sentencepiece_newline", length_bucket_size=0, add_task_id=False,
        hidden_size=1024, filter_size=4096, num_heads=16, num_encoder_layers=16,
        num_decoder_layers=16, dropout=0.1, beam_size=1, optimizer_name="adafactor",
        eval_max_predictions=0, use_bfloat16=False, label_smoothing=0 if pretrains else 0.1,
        beam_start=5, beam_alpha=0.6 if pretrains else 0.8, beam_min=0, beam_max=-1,
        temperature=0, top_k=0, top_p=0, warmup_ratio=0,
    )
    # fmt: on


def test_pretraining_probabilities_need_only_add_up_within_rounding():
    large = registry.get_params("pegasus_large")
    word = "parser_mask_word_by"
    params = large(f"{word}_msk_token_prob=0.7,{word}_random_token_prob=0.2")
    params.validate()
    assert_values(params, parser_strategy="dynamic_rouge", parser_masked_sentence_ratio=0.45)
    with pytest.raises(UserError, match=r"add up to 0\.9"):
        large(f"{word}_msk_token_prob=0.7").validate()


@pytest.mark.parametrize(
    ("name", "shape"),
    [("small", (256, 1024, 4, 3)), ("base", (768, 3072, 12, 12)), ("large", (1024, 4096, 16, 16))],
)
def test_presets(name, shape):
    p = registry.get_params(name)()
    assert (p.hidden_size, p.filter_size, p.num_heads, p.num_encoder_layers) == shape
    assert_values(p, num_decoder_layers=shape[3], train_pattern="", train_steps=0)
    assert p.num_epochs > 0
    assert p.warmup_ratio > 0


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("batch_size=4,dropout=0,", {"batch_size": 4, "dropout": 0.0}),
        ("batch_size = 4 ,  train_steps=1_000", {"batch_size": 4, "train_steps": 1000}),
        ("add_task_id=True,use_bfloat16=2", {"add_task_id": True, "use_bfloat16": True}),
        ("add_task_id=0,use_bfloat16=false", {"add_task_id": False, "use_bfloat16": False}),
        ("dev_pattern=,test_pattern=a:b=c d ", {"dev_pattern": "", "test_pattern": "a:b=c d "}),
        ("dev_pattern=it's", {"dev_pattern": "it's"}),
        ('dev_pattern="a,b[0-9]" ,seed=3', {"dev_pattern": "a,b[0-9]", "seed": 3}),
        ("dev_pattern='it''s'", {"dev_pattern": "it's"}),
        ("max_output_len=9", {"max_target_len": 9, "max_decode_len": 9}),
        ("max_target_len=9", {"max_target_len": 9, "max_decode_len": 9}),
        ("max_decode_len=5,max_target_len=9", {"max_target_len": 9, "max_decode_len": 5}),
        ("num_epochs=2.5", {"num_epochs": 2.5, "train_steps": 0}),
    ],
)
def test_overrides(text, expected):
    assert_values(aeslc(text), **expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("hiden_size=4", 'Did you mean "hidden_size"'),
        ("lr=1", 'Did you mean "learning_rate"'),
        ("max_ouput_len=1", 'Did you mean "max_output_len"'),
        ("parser=x", 'no param "parser"'),
        ("seed=1,seed=2", "seed twice"),
        ("batch_size=4.0", "whole number"),
        ("batch_size=1e3", "whole number"),
        ("batch_size=", "whole number"),
        ("batch_size=0", "at least 1"),
        ("dropout=1", "below 1"),
        ("learning_rate=nan", "must be a number"),
        ("add_task_id=yes", "true or false"),
        ("encoder_type=subword", "sentencepiece_newline or sentencepiece"),
        ("use_float16=1", "Set precision=float16"),
        ("parser_strategy=lead", "is for pre-training"),
        ("adam_beta1=0.5", "Set optimizer_name=adamw"),
        ("teacher_weight=2", "Set objective=distillation"),
        ("objective=distillation", "go together"),
        ("batch_size=[1,2]", "Cannot read"),
        ("batch_size[0]=1", "Cannot read"),
        ("dev_pattern=a,b", "quote a value"),
        ('dev_pattern= "open', "Cannot read"),
        ("train_steps=5,num_epochs=1", "Both"),
        ("num_heads=5", "multiple of num_heads=5"),
        ("hidden_size=3,num_heads=1", "must be even"),
        ("long_inputs=chunk,max_decode_len=300", "two summaries to fit"),
        ("add_tokens=a\tb", "Put spaces between"),
        ("block_size=64", "Set model_name=pegasus_x"),
    ],
)
def test_bad_overrides(text, message):
    with pytest.raises(UserError, match=message):
        aeslc(text).validate()


@given(st.text(), st.text(alphabet="\"', =[]a\n"))
def test_any_text_survives_quoting(first, second):
    params = aeslc(f"dev_pattern={overrides.spell(first)},test_pattern={overrides.spell(second)}")
    assert (params.dev_pattern, params.test_pattern) == (first, second)


def test_assignments_are_checked_and_do_not_leak_into_the_set():
    params = aeslc()
    params.train_pattern += "-take_5"
    params.vocab_filename, params.batch_size = pathlib.Path("v.model"), np.int64(3)
    assert_values(params, train_pattern="tfds:aeslc-train-take_5", vocab_filename="v.model")
    assert type(params.batch_size) is int
    assert aeslc().train_pattern == "tfds:aeslc-train"
    for name, value in {"batch_size": "3", "seed": True, "dropout": -1, "batchsize": 3}.items():
        with pytest.raises(UserError, match=name):
            setattr(params, name, value)


def test_a_users_own_set(monkeypatch):
    monkeypatch.setattr(extensions.PRESETS, "_registered", {})

    @registry.register("small")
    def mine(param_overrides):
        patterns = {"train_pattern": "tfrecord:x", "max_output_len": 7, "eval_steps": 9}
        return public_params.transformer_params(patterns, param_overrides)

    params = registry.get_params("small")("beam_size=4")
    assert_values(params, max_target_len=7, max_decode_len=7, eval_max_predictions=9, beam_size=4)
    registry.register("small")(lambda changes: mine("beam_size=2"))
    assert registry.get_params("small")().beam_size == 2


@pytest.mark.parametrize(
    ("wrong", "right"),
    [
        ("xsum", "xsum_transformer"),
        ("cnn_dm", "cnn_dailymail_transformer"),
        ("smal", "small"),
        ("Base", "base"),
    ],
)
def test_a_wrong_set_gets_the_nearest(wrong, right):
    with pytest.raises(UserError, match=f'Did you mean "{right}"'):
        registry.get_params(wrong)


def test_every_number_has_a_limit():
    for field in schema.declarations().values():
        if type(field.default) in (int, float):
            for value in ["9" * 400, "-" + "9" * 30, "1e308"]:
                with pytest.raises(UserError, match=field.name):
                    registry.get_params("pegasus_small")(f"{field.name}={value}")
    for clause in ("batch_size=100000000", "beam_size=100000", "eval.batch_size=100000000"):
        with pytest.raises(UserError, match="beyond its limit of"):
            registry.get_params("small")(clause)
    assert saved.restored({"beam_size": 100_000}).beam_size == 100_000


def test_transformers_names_are_answered_with_ours():
    flags = (support.ROOT / "docs/reference/flags.md").read_text()
    for names in transformers_names.NAMES.values():
        for theirs, (ours, _) in names.items():
            assert not ours or ours in schema.declarations() or f"`{ours}`" in flags
            with pytest.raises(UserError, match=f"transformers' name; here, .*{ours}"):
                registry.get_params("small")(f"{theirs}=1")
    for flag, message in [("num_beams", "the param beam_size"), ("seed", "param_overrides=seed")]:
        support.assert_error(support.pegasus("train", f"--{flag}=2"), message)


def test_overrides_may_be_a_dict(tmp_path):
    values = {"beam_size": 2, "remat": True, "input_prefix": 'a, "b"', "dev_pattern": tmp_path}
    params = registry.get_params("small")(values)
    assert {name: getattr(params, name) for name in values} == values | {
        "dev_pattern": str(tmp_path)
    }
    for wrong in ({"beam_size": None}, {"beam_size": 2.5}, {"beams": 2}, ["beam_size=2"]):
        with pytest.raises(UserError):
            registry.get_params("small")(wrong)

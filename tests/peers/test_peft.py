"""PEFT computes with our adapters what we do, and we with its."""

import json

import numpy as np
import pytest

import pegasus
from pegasus.errors import UserError
from pegasus.params import registry
from tests import support
from tests.peers.test_import import RANDOM
from tests.support import DEV, REFERENCE, opened

pytestmark = pytest.mark.peers


def difference(peer, trained, path, tmp_path, pairs=None):
    examples = support.encoded(trained, pairs or support.dev_pairs()[:6])
    inputs, targets = ([example[side].tolist() for example in examples] for side in (0, 1))
    inputs = [ids[trained.params.global_slots :] for ids in inputs]
    peer("logits", path=path, inputs=inputs, targets=targets, output=tmp_path / "logits.npy")
    return np.abs(support.logits(trained, examples) - np.load(tmp_path / "logits.npy")).max()


def random_model(peer, name, tmp_path):
    path, vocabulary = tmp_path / "base", REFERENCE / "vocab.model"
    if name == "bart":
        vocabulary = support.write_byte_level_bpe(tmp_path / "bpe")
    peer("make", path=path, vocabulary=vocabulary, **RANDOM[name])
    return path


@pytest.mark.parametrize("name", ["bart", "pegasus_x", "google/flan-t5-small"])
def test_peft_loads_our_adapter(peer, name, tmp_path):
    is_real = name not in RANDOM
    base = name if is_real else random_model(peer, name, tmp_path)
    changes = f"train_pattern={DEV},batch_size=2,max_input_len=48,max_target_len=16,beam_size=1"
    changes += ",lora_rank=4,add_tokens=,eval_every_ratio=0" + (
        ",lora_targets=q_proj ffn,input_prefix=Explain:,min_decode_len=24,max_decode_len=26"
        * is_real
    )
    options = {"train_init_checkpoint": f"hf:{base}", "train_warmup_steps": 0}
    params = registry.get_params("fine_tune")(changes)
    support.train(tmp_path / "run", params, 2, export_format="peft", **options)
    trained, path = opened(tmp_path / "run"), tmp_path / "run/export/peft/2"

    config = json.loads((path / "adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == (name if is_real else None)
    assert (path / "model.safetensors").exists() != is_real
    assert difference(peer, trained, base, tmp_path) > 0.01
    assert difference(peer, trained, path, tmp_path) < 1e-4
    assert difference(peer, opened(f"hf:{path}"), path, tmp_path) < 1e-4
    if is_real:  # The base has another prefix, and would stop at 20 ids.
        texts = [text for text, _ in support.dev_pairs()[:3]]
        ours = pegasus.load(tmp_path / "run").summarize(texts)
        assert support.consumed(peer, "peft", path, texts) == ours


@pytest.mark.parametrize("name", ["bart", "t5_in_shards", "mt5"])
def test_peft_has_the_tokens_that_were_added_with_lora(peer, name, tmp_path):
    base, home = random_model(peer, name, tmp_path), tmp_path / "run"
    pairs = [(text, f"Müller: {{{summary}}}\n<") for text, summary in support.dev_pairs()[:4]]
    changes = f"train_pattern={support.write_jsonl(tmp_path / 'in.jsonl', pairs)},dev_share=0"
    changes += ",lora_rank=4,add_tokens=Müller:,learning_rate=0.05,eval_every_ratio=0"
    params = registry.get_params("fine_tune")(f"{changes},max_input_len=48,max_decode_len=8")
    support.train(home, params, 2, train_init_checkpoint=f"hf:{base}", train_warmup_steps=0)
    trained = opened(home)
    whole = support.exported(trained, "peft", tmp_path / "whole")
    # PEFT reads the base from a directory as it would from the hub.
    facts = json.loads((home / "run.json").read_text())
    (home / "run.json").write_text(json.dumps(facts | {"base_is_published": True}))
    alone = support.exported(trained, "peft", tmp_path / "alone")
    assert not (alone / "model.safetensors").exists()

    for path in (whole, alone):
        assert difference(peer, trained, path, tmp_path, pairs) < 1e-3
        assert difference(peer, opened(f"hf:{path}"), path, tmp_path, pairs) < 1e-3
    texts, summaries = map(list, zip(*pairs, strict=True))
    assert peer("round_trip", path=alone, texts=summaries) == [
        trained.vocabulary.decode(trained.vocabulary.encode(text, 99)) for text in summaries
    ]
    assert support.consumed(peer, "peft", alone, texts) == pegasus.load(home).summarize(texts)


@pytest.mark.parametrize(
    ("name", "config", "safetensors"),
    [
        ("mt5", {"target_modules": "all-linear", "use_rslora": True}, True),
        ("t5_in_shards", {"modules_to_save": ["lm_head"]}, True),
        ("bart", {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {r"0\.\w+\.v_proj": 32}}, False),
    ],
)
def test_we_load_an_adapter_of_pefts(peer, name, config, safetensors, tmp_path):
    base, path = random_model(peer, name, tmp_path), tmp_path / "adapter"
    peer("make_adapter", base=base, path=path, config=config, safetensors=safetensors)
    trained = opened(f"hf:{path}", "max_input_len=48,max_decode_len=16")
    assert difference(peer, trained, base, tmp_path) > 0.01
    assert difference(peer, trained, path, tmp_path) < 1e-4


@pytest.mark.parametrize("config", [{"use_dora": True}, {"modules_to_save": ["shared"]}])
def test_an_adapter_that_is_more_than_lora_is_refused(peer, config, tmp_path):
    base = random_model(peer, "mt5", tmp_path)
    peer("make_adapter", base=base, path=tmp_path / "adapter", config=config)
    with pytest.raises(UserError, match=r"(use_dora|shared).*merge_and_unload"):
        opened(f"hf:{tmp_path / 'adapter'}")

"""The Llama family and T5Gemma read, compute and write here what they do in transformers."""

import json

import pytest

import pegasus
from pegasus.params import registry
from tests import support
from tests.peers.test_import import assert_same_logits
from tests.peers.test_peft import difference
from tests.support import CHAT_ML, DEV, opened

pytestmark = pytest.mark.peers

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PREFIX = "Summarize the following text.\n\n"
THINKING = (
    CHAT_ML
    + "{% if add_generation_prompt and enable_thinking is false %}<think></think>\n{% endif %}"
)
BRACKETS = (
    "{% for m in messages %}{% if m.role == 'user' %}{{ bos_token }}[INST] {{ m.content | trim }} "
    "[/INST]{% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)
SHORT = {"original_max_position_embeddings": 32, "factor": 4.0}
LLAMA_3 = SHORT | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
GEMMA = {"sliding_window": 5, "query_pre_attn_scalar": 7, "attn_logit_softcapping": 2.0}
GEMMA |= {"final_logit_softcapping": 3.0}
# Each has its class, its config, the family of its tokenizer, and that one's settings.
RANDOM = {
    "llama_3": (
        "Llama",
        {"rope_scaling": LLAMA_3, "rope_theta": 500.0},
        "GPT2",
        {"chat_template": CHAT_ML},
    ),
    "llama_2": (
        "Llama",
        {
            "rope_scaling": {"type": "linear", "factor": 2.0},
            "num_key_value_heads": 4,
            "attention_bias": True,
        },
        "Llama",
        {"chat_template": BRACKETS},
    ),
    "llama_without_a_template": (
        "Llama",
        {"tie_word_embeddings": True},
        "Llama",
        {"add_bos_token": True, "legacy": True},
    ),
    "qwen2": (
        "Qwen2",
        {"rope_scaling": SHORT | {"type": "yarn"}, "eos_token_id": [1, 7]},
        "Qwen2",
        {"chat_template": CHAT_ML},
    ),
    "qwen3": (
        "Qwen3",
        {"tie_word_embeddings": True, "num_key_value_heads": 1},
        "Qwen2",
        {"chat_template": THINKING},
    ),
    "t5gemma": ("T5Gemma", GEMMA, "Gemma", {"chat_template": CHAT_ML}),
    "t5gemma_untied": ("T5Gemma", {"tie_word_embeddings": False, "layer_types": None}, "Gemma", {}),
}
TEXTS = [*(text for text, _ in support.dev_pairs()[:6]), " Café  12 \n\n 3 €.", "\nend.\n"]


def random_model(peer, name, tmp_path):
    arguments = dict(zip(("kind", "config", "family", "settings"), RANDOM[name], strict=True))
    peer("make_prompted", path=tmp_path / "model", texts=TEXTS[:6], **arguments)
    return tmp_path / "model"


def prompts(trained, texts):
    return [
        example.inputs.tolist() for example in support.encoded(trained, [(t, "") for t in texts])
    ]


def assert_same_search(peer, path, changes, texts, **options):
    trained = opened(f"hf:{path}", changes)
    ends = list(trained.vocabulary.special.ends)
    theirs = peer(
        "generate", path=path, inputs=prompts(trained, texts), eos_token_id=ends, **options
    )
    ours = pegasus.load(f"hf:{path}", param_overrides=changes).summarize(texts)
    assert ours == list(map(trained.vocabulary.decode, theirs)), changes
    assert len(set(ours)) > 1


@pytest.mark.parametrize("name", RANDOM)
def test_each_form_in_and_out(peer, name, tmp_path):
    path = random_model(peer, name, tmp_path)
    assert_same_logits(peer, path, support.dev_pairs()[:6], tmp_path, 1e-4)
    trained, messages = opened(f"hf:{path}", "max_decode_len=12"), [PREFIX + t for t in TEXTS]
    if "chat_template" in RANDOM[name][3]:
        assert prompts(trained, TEXTS) == peer(
            "prompts", path=path, messages=messages, enable_thinking=False
        )
    else:
        plain = [m + "\n\nSummary:\n" * trained.params.is_decoder_only for m in messages]
        assert prompts(trained, TEXTS) == peer("ids", path=path, texts=plain, max_len=512)
    if name in ("llama_2", "llama_3"):
        ids = [i for side in support.encoded(trained, [(TEXTS[0], "The end")])[0] for i in side]
        assert ids == peer("chat", path=path, message=messages[0], answer="The end")[: len(ids)]

    changes = "max_decode_len=12,min_decode_len=2,beam_size=3"
    changes += ",no_repeat_ngram_size=2,repetition_penalty=1.3"
    options = {"num_beams": 3, "no_repeat_ngram_size": 2, "repetition_penalty": 1.3}
    assert_same_search(peer, path, changes, TEXTS, max_new_tokens=12, min_new_tokens=2, **options)

    ours = pegasus.load(f"hf:{path}", param_overrides="max_decode_len=12").summarize(TEXTS)
    export = support.exported(trained, "huggingface", tmp_path / "export")
    assert difference(peer, trained, export, tmp_path) < 1e-4
    assert peer("prompts", path=export, messages=messages) == prompts(trained, TEXTS)
    again = opened(f"hf:{export}")
    assert again.params.chat_template == trained.params.chat_template
    assert pegasus.load(f"hf:{export}").summarize(TEXTS) == ours
    assert support.consumed(peer, "huggingface", export, TEXTS) == ours
    if trained.params.is_decoder_only and name != "qwen2":
        export = support.exported(trained, "ctranslate2", tmp_path / "ctranslate2")
        assert pegasus.load(export).summarize(TEXTS) == ours
        # The template of llama_2 strips a text, which this code leaves to its user.
        assert support.in_ctranslate2(export, TEXTS[:6])[0] == ours[:6]


@pytest.mark.parametrize("name", ["qwen2", "qwen3", "t5gemma"])
def test_adapters_in_and_out(peer, name, tmp_path):
    base, home = random_model(peer, name, tmp_path), tmp_path / "run"
    peer(
        "make_adapter", base=base, path=tmp_path / "theirs", config={"target_modules": "all-linear"}
    )
    trained = opened(f"hf:{tmp_path / 'theirs'}")
    assert difference(peer, trained, base, tmp_path) > 0.01
    assert difference(peer, trained, tmp_path / "theirs", tmp_path) < 1e-4

    changes = f"train_pattern={DEV},batch_size=2,lora_rank=4,eval_every_ratio=0,learning_rate=0.003"
    params = registry.get_params("fine_tune")(changes + ",add_tokens=Müller:" * (name != "qwen3"))
    support.train(home, params, 2, train_init_checkpoint=f"hf:{base}", train_warmup_steps=0)
    trained = opened(home)
    whole = support.exported(trained, "peft", tmp_path / "whole")
    # PEFT reads the base from a directory as it would from the hub.
    facts = json.loads((home / "run.json").read_text())
    (home / "run.json").write_text(json.dumps(facts | {"base_is_published": True}))
    alone = support.exported(trained, "peft", tmp_path / "alone")
    assert not (alone / "model.safetensors").exists()
    for path in (whole, alone):
        assert difference(peer, trained, path, tmp_path) < 1e-4
        assert difference(peer, opened(f"hf:{path}"), path, tmp_path) < 1e-4
        assert peer("prompts", path=path, messages=[PREFIX + TEXTS[0]]) == prompts(
            trained, TEXTS[:1]
        )
    if name == "qwen3":
        ours = pegasus.load(home).summarize(TEXTS[:2])
        assert support.consumed(peer, "peft", alone, TEXTS[:2]) == ours


def test_real_smollm2(peer, tmp_path):
    """benchmarks/chat.py compares more summaries, which take minutes."""
    assert_same_logits(peer, SMOL, support.dev_pairs()[:2], tmp_path)
    trained = opened(f"hf:{SMOL}")
    assert prompts(trained, TEXTS) == peer(
        "prompts", path=SMOL, messages=[PREFIX + t for t in TEXTS]
    )
    assert_same_search(peer, SMOL, "max_decode_len=12", TEXTS[:3], max_new_tokens=12)

"""Models of transformers' compute the same here."""

import re
import shutil

import huggingface_hub
import numpy as np
import pytest
import yaml

import pegasus
from pegasus.checkpoints.hub.model import HubModel
from tests import support
from tests.support import AESLC, REFERENCE, needs_aeslc, opened

pytestmark = pytest.mark.peers

QAGS = AESLC.parent / "qags/cnndm.jsonl"
ENGINES = ("tensorflow", "jax")
RANDOM = {
    "pegasus_with_their_defaults": {"kind": "Pegasus", "config": {}},
    "pegasus_as_published": {
        "kind": "Pegasus",
        "config": {"activation_function": "relu", "scale_embedding": True},
        "weights": "pickle_before_zip",
    },
    "trained_positions": {
        "kind": "Pegasus",
        "config": {"activation_function": "swish"},
        "trained_positions": True,
        "weights": "pickle",
    },
    "bfloat16": {"kind": "Pegasus", "config": {}, "weights": "bfloat16"},
    "t5_in_shards": {
        "kind": "T5",
        "config": {"relative_attention_num_buckets": 12, "relative_attention_max_distance": 48},
        "weights": "shards",
    },
    "t5_tied_and_unscaled": {
        "kind": "T5",
        "config": {"feed_forward_proj": "gated-silu", "tie_word_embeddings": False},
        "weights": "pickle_bfloat16",
    },
    "mt5": {"kind": "MT5", "config": {}, "added": ["<speaker>", "budget"]},
    "bart": {"kind": "Bart", "config": {}, "trained_positions": True, "added": ["<a>", "due "]},
    "pegasus_x": {"kind": "PegasusX", "config": {"block_size": 8, "num_global_tokens": 3}},
}


def hub_vocabulary(name):
    model = HubModel(f"hf:{name}")
    return model.vocabulary(model.params)


def assert_same_logits(peer, path, pairs, tmp_path, tolerance=1e-3):
    trained = opened(f"hf:{path}", "max_input_len=128,max_target_len=16,min_decode_len=0")
    examples = support.encoded(trained, pairs)
    inputs, targets = ([example[side].tolist() for example in examples] for side in (0, 1))
    inputs = [ids[trained.params.global_slots :] for ids in inputs]
    peer("logits", path=path, inputs=inputs, targets=targets, output=tmp_path / "logits.npy")
    for engine in ENGINES:
        ours = support.logits(trained, examples, engine)
        difference = np.abs(ours - np.load(tmp_path / "logits.npy")).max()
        print(f"{path}: logits on {engine} differ by {difference:.1e}")
        assert difference < tolerance


def assert_same_summaries(peer, path, pairs, tmp_path, prefix="", max_input_len=128):
    pattern, output = support.write_jsonl(tmp_path / "in.jsonl", pairs), tmp_path / "out.jsonl"
    flags = [f"--model_dir=hf:{path}", f"--input={pattern}", f"--output={output}"]
    changes = f"--param_overrides=max_input_len={max_input_len},max_decode_len=16,force_eos=0"
    texts = [prefix + text for text, _ in pairs]
    theirs = peer("greedy", path=path, texts=texts, max_input_len=max_input_len, max_decode_len=16)
    theirs = [text.replace("<n>", "\n") for text in theirs]  # It leaves that to its user.
    for engine in ENGINES:
        result = support.pegasus("summarize", *flags, changes, f"--engine={engine}")
        assert result.returncode == 0, result.stderr
        ours = [line["summary"] for line in support.json_lines(output)]
        # Each side drops a different number of the spaces that random ids can begin with.
        assert [text.lstrip() for text in ours] == [text.lstrip() for text in theirs], engine
        assert len(set(ours)) > len(ours) / 2


@needs_aeslc
@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_real_t5(peer, name, tmp_path):
    pairs = support.aeslc_pairs(32)
    assert_same_logits(peer, name, pairs[:8], tmp_path)
    assert_same_summaries(peer, name, pairs, tmp_path, "summarize: ", max_input_len=256)


@pytest.mark.skipif(not QAGS.exists(), reason=f"QAGS is not at {QAGS}")
def test_real_bart(peer, tmp_path):
    """benchmarks/published.py compares its summaries, which take minutes."""
    name, rows = "facebook/bart-large-cnn", support.json_lines(QAGS)
    texts, vocabulary = [row["article"] for row in rows], hub_vocabulary(name)
    ids = peer("ids", path=name, texts=texts, max_len=1024)
    assert [vocabulary.encode(text, 1024) for text in texts] == ids
    pairs = [(row["article"], row["summary"]) for row in rows[:2]]
    assert_same_logits(peer, name, pairs, tmp_path)

    # DistilBART's repositories have no tokenizer.json.
    for file in ("config.json", "vocab.json", "merges.txt", "model.safetensors"):
        (tmp_path / file).symlink_to(huggingface_hub.hf_hub_download(name, file))
    older = hub_vocabulary(tmp_path)
    assert [older.encode(text, 1024) for text in texts] == ids
    assert list(map(older.decode, ids)) == list(map(vocabulary.decode, ids))


@needs_aeslc
def test_a_random_pegasus_on_real_mail(peer, tmp_path):
    path, pairs = tmp_path / "model", support.aeslc_pairs(32)
    config = {"init_std": 0.5}  # With smaller weights, every input gets the same summary.
    peer("make", path=path, vocabulary=AESLC / "vocab8k.model", kind="Pegasus", config=config)
    assert opened(f"hf:{path}").params.extra_biases
    assert_same_logits(peer, path, pairs, tmp_path)
    assert_same_summaries(peer, path, pairs, tmp_path)


@pytest.mark.parametrize("name", RANDOM)
def test_each_form_in_and_out(peer, name, tmp_path):
    path, pairs = tmp_path / "model", support.dev_pairs()
    vocabulary = REFERENCE / "vocab.model"
    if name == "bart":
        vocabulary = support.write_byte_level_bpe(tmp_path / "bpe")
    peer("make", path=path, vocabulary=vocabulary, **RANDOM[name])
    assert_same_logits(peer, path, pairs, tmp_path, 1e-3 if name.startswith("t5") else 1e-4)
    texts = [*(text for text, _ in pairs), "<speaker> a <a>budget due now"]
    changes = "max_input_len=48,max_decode_len=8,force_eos=false"
    trained = opened(f"hf:{path}", changes)
    assert [trained.vocabulary.encode(text.strip(), 48) for text in texts] == peer(
        "ids", path=path, texts=[text.strip() for text in texts], max_len=48
    )
    ours = pegasus.load(f"hf:{path}", param_overrides=changes).summarize(texts)
    for format_ in ("huggingface", "ctranslate2")[: 1 if name == "pegasus_x" else 2]:
        output = support.exported(trained, format_, tmp_path / format_)
        theirs = support.consumed(peer, format_, output, texts)
        assert [text.lstrip() for text in theirs] == [text.lstrip() for text in ours], format_
        assert format_ == "huggingface" or pegasus.load(output).summarize(texts) == ours


def test_the_example_of_the_docs(tmp_path):
    (tmp_path / "data").symlink_to(support.ROOT / "data")
    result = support.run_example("published.md", tmp_path)
    assert "loaded 190 of 190 weights from hf:google/flan-t5-small" in result.stderr
    assert support.saved_steps(tmp_path / "runs/tuned") == [0, 1]


def test_what_t5_cannot_write_is_named():
    flags = ["--params=fine_tune", "--train_init_checkpoint=hf:google/flan-t5-small"]
    changes = f"--param_overrides=add_tokens=,train_pattern={support.CASES}/t5_cannot_write.jsonl"
    shown = support.pegasus("data", *flags, changes)
    assert "'<' (2), the line feed (2), 'ñ' (1) in 2 targets. Repl" in shown.stdout + shown.stderr
    assert 'add_tokens="< \\n ñ".' in shown.stdout + shown.stderr


def test_the_tutorial(tmp_path):
    for name in ("data", "params"):
        shutil.copytree(support.ROOT / name, tmp_path / name)
    page = (support.ROOT / "docs/tutorial.md").read_text()
    result = support.run_script("".join(re.findall(r"(?s)```sh\n(.*?)```", page)), tmp_path)
    assert result.stdout.endswith("Oslo library closed until Friday\n")
    assert (tmp_path / "report.html").exists()
    assert (tmp_path / "exports/notices/model.safetensors").exists()
    shown = yaml.safe_load(support.first_example("tutorial.md", "yaml"))
    assert shown == yaml.safe_load((tmp_path / "params/notices.yaml").read_text())

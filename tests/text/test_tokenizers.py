"""tokenizer.json beside SentencePiece, and the tokens that are added to either."""

import functools
import importlib.util
import json
import pathlib
import pickle
import tempfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pegasus
from pegasus import files
from pegasus.checkpoints.hub import Repository, tokenizer
from pegasus.checkpoints.initial import InitialCheckpoint
from pegasus.data.tokenizing import ExampleEncoder
from pegasus.errors import UserError
from pegasus.params import registry
from pegasus.text.gaps import Masker
from pegasus.text.vocabulary import convert, missing_tokens, parse_vocabulary, spell_tokens
from tests import support
from tests.support import REFERENCE, TINY, reference_params

ADDED = "< { } \\n ñ ⁶ [Ann]:"
BART_IDS = {"pad_id": 1, "eos_id": 2, "start_id": 2}
T5 = {"vocab_convention": "t5", "vocab_rows": 460, "encoder_type": "sentencepiece"}
KINDS = {"pegasus": {}, "t5": T5, "unigram": T5, "t5_json": T5, "bpe": BART_IDS}
each_kind = pytest.mark.parametrize("kind", KINDS)


def in_directory(path, **values):
    return tokenizer.open_vocabulary(
        Repository("here", files.Path(path)), reference_params(**values)
    )


@functools.cache
def file_of(kind):
    if kind == "unigram":
        return json.dumps(convert.to_json(opened("t5"))).encode()
    if kind == "t5_json":  # As transformers writes a T5's.
        whole = convert.to_json(opened("t5"))
        charsmap, spaces = whole["normalizer"]["normalizers"][0], whole["decoder"]["decoders"][0]
        words = {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, spaces]}
        steps = {"normalizer": charsmap, "pre_tokenizer": words, "decoder": spaces}
        return json.dumps(whole | steps).encode()
    if kind == "bpe":
        with tempfile.TemporaryDirectory() as path:
            return in_directory(support.write_byte_level_bpe(pathlib.Path(path)), **BART_IDS).model
    return (REFERENCE / "vocab.model").read_bytes()


@functools.cache
def opened(kind, **values):
    return parse_vocabulary(file_of(kind), reference_params(**KINDS[kind] | values), "It")


words = st.lists(
    st.sampled_from(["the<", "<", "{due}", "\n", "ñe\n", "ñ", "⁶", "[Ann]:"]), min_size=1
)
texts = st.lists(words.map("".join), min_size=1, max_size=4).map(" ".join)


@functools.cache
def as_exported(kind):
    vocabulary = opened(kind, add_tokens=ADDED)
    values = KINDS[kind] | {"vocab_rows": vocabulary.num_ids}
    params = reference_params(**values | {"encoder_type": "sentencepiece_newline"})
    return parse_vocabulary(json.dumps(convert.to_json(vocabulary)).encode(), params, "It")


@each_kind
@given(texts)
def test_added_tokens_are_written_to_the_letter_and_exported(kind, text):
    vocabulary = opened(kind, add_tokens=ADDED)
    ids = vocabulary.encode(text, 1000)
    assert vocabulary.decode(ids) == text
    assert as_exported(kind).encode(text, 1000) == ids
    assert as_exported(kind).decode(ids) == text


@each_kind
def test_more_tokens_go_with_those_of_an_export(kind):
    vocabulary, text = as_exported(kind).with_tokens(["²", "Zoë"]), "⁶ ² Zoë²⁶\n<"
    assert vocabulary.tokens()[: as_exported(kind).num_ids] == as_exported(kind).tokens()
    assert vocabulary.decode(vocabulary.encode(text, 99)) == text


targets = st.lists(st.text("ab<>{}\\n\n~ñÅ²½…™ﬁ語😀，", min_size=1), min_size=1, max_size=4)


@each_kind
@settings(max_examples=25)
@given(targets.map(" ".join).map(str.strip).filter(lambda text: "<n>" not in text))
def test_the_missing_tokens_are_enough_and_each_is_needed(kind, text):
    plain = opened(kind)
    tokens = missing_tokens(plain, [text])
    assert reference_params(add_tokens=spell_tokens(tokens)).added_tokens == tokens
    assert not any(map(plain.can_write, tokens))
    grown = plain.with_tokens(tokens)
    assert grown.decode(grown.encode(text, 1000)) == text
    assert missing_tokens(grown, [text]) == []


def test_what_is_no_missing_token():
    texts = ["a\tb\u00a0c\u200b\n", "\u2581 \ufffd", "n\u0303"]
    assert missing_tokens(opened("t5"), texts) == ["ñ"]


@pytest.mark.parametrize(
    ("kind", "first"), [("pegasus", 454), ("t5", 460), ("unigram", 460), ("bpe", 272)]
)
def test_added_tokens_follow_all_other_ids(kind, first):
    """Stored runs count on these ids."""
    plain, grown = opened(kind), opened(kind, add_tokens="[Ann]: e [Bo]: [Ann]:")
    assert (plain.num_ids, grown.num_ids) == (first, first + 2)
    assert grown.tokens() == [*plain.tokens(), "[Ann]:", "[Bo]:"]
    assert grown.encode("the budget", 99) == plain.encode("the budget", 99)
    assert pickle.loads(pickle.dumps(grown)).encode("[Bo]:", 9)[-2] == first + 1


def test_both_kinds_give_the_same_ids_and_masks():
    ours, theirs = opened("t5"), opened("unigram")
    for text, _ in support.dev_pairs():
        assert theirs.encode(text.strip(), 20) == ours.encode(text.strip(), 20)
    assert theirs.pieces() == ours.pieces()
    assert list(map(theirs.reserved_id, (2, 3, 50))) == list(map(ours.reserved_id, (2, 3, 50)))


@each_kind
def test_the_name_of_a_special_token_stays_text(kind):
    vocabulary = opened(kind, add_tokens="< > /")
    text = "a <s>b</s> <pad> <mask> <unk>"
    assert vocabulary.decode(vocabulary.encode(text, 99)) == text


@pytest.mark.parametrize("kind", ["unigram", "t5_json"])
def test_a_name_stays_text_even_if_its_characters_are_unknown(kind):
    text = "due </s> a<pad>"
    assert not opened(kind).can_write("<")
    ours, theirs = (opened(each, add_tokens="/") for each in ("t5", kind))
    assert theirs.encode(text, 99) == ours.encode(text, 99)


@pytest.mark.skipif(not importlib.util.find_spec("tensorflow_text"), reason="needs saved-model")
@pytest.mark.parametrize("kind", ["pegasus", "t5", "unigram"])
def test_a_saved_model_has_the_added_tokens(kind):
    from pegasus.backend import tf
    from pegasus.export.saved_model import GraphText

    vocabulary, text = opened(kind, add_tokens=ADDED), "[Ann]: due < 10⁶\nNuñez {a}"
    graph = GraphText(reference_params(model_name="pegasus_x", global_tokens=2), vocabulary)
    ids = vocabulary.encode(text, 48)
    assert graph.encode(tf.constant([text])).to_list() == [[0, 0, *ids]]
    assert graph.decode(tf.constant([ids])).numpy()[0].decode() == vocabulary.decode(ids)


def test_a_saved_model_refuses_a_bpe():
    with pytest.raises(UserError, match=r"no op for its BPE. Use huggingface or ctranslate2"):
        convert.to_sentencepiece(opened("bpe"))


def test_bart_begins_a_text_before_its_prefix_and_keeps_the_space_after_it():
    vocabulary = opened("bpe")
    encoder = ExampleEncoder.from_params(reference_params(input_prefix="on:"), vocabulary)
    example = encoder("the end " * 40, "a\nb")
    assert example.inputs.tolist() == vocabulary.encode("on: " + "the end " * 40, 48)
    assert (example.inputs[[0, -1]].tolist(), len(example.inputs)) == ([0, 2], 48)
    assert vocabulary.decode(example.targets) == "a\nb"
    assert example.targets[0] == 0
    assert opened("bpe", encoder_type="sentencepiece").decode(example.targets) == "a\nb"
    assert opened("bpe", encoder_type="sentencepiece").encode("a\nb", 9) == vocabulary.encode(
        "a b", 9
    )


def test_bart_masks_sentences_with_its_one_mask():
    changes = "parser_strategy=lead,parser_mask_sentence_by_msk_token_prob=1"
    params = registry.get_params("pegasus_small")(
        f"{changes},parser_mask_sentence_by_intact_prob=0"
    )
    masked = Masker(params, opened("bpe"))("One here. Two there. Three.", 0, 0)
    assert masked.inputs[0] == 271
    assert opened("bpe").decode(masked.inputs) == " Two there. Three."


@pytest.mark.parametrize("kind", ["t5", "bpe"])
def test_tokens_that_transformers_4_added(kind, tmp_path):
    if kind == "bpe":
        support.write_byte_level_bpe(tmp_path)
    else:
        (tmp_path / "spiece.model").write_bytes(file_of(kind))
    id_ = {"t5": 451, "bpe": 272}[kind]
    (tmp_path / "added_tokens.json").write_text(json.dumps({"<tag>": id_}))
    vocabulary = in_directory(tmp_path, **KINDS[kind] | {"vocab_rows": 460})
    assert id_ in (ids := vocabulary.encode("<tag> due", 9))
    assert vocabulary.decode(ids) == "<tag> due"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_windows_saved(encoding):
    text = json.dumps(json.loads(file_of("bpe")), indent=2, ensure_ascii=False)
    model = text.replace("\n", "\r\n").encode(encoding)
    vocabulary = parse_vocabulary(model, reference_params(**BART_IDS), "It")
    assert vocabulary.encode("the café", 20) == opened("bpe").encode("the café", 20)


@pytest.mark.parametrize(
    ("kind", "values", "message"),
    [
        ("bpe", {"eos_id": 1}, "ends a text with the id 2, not 1. Set eos_id=2"),
        ("bpe", {"pad_id": 0}, "Set pad_id=1"),
        ("bpe", {"vocab_rows": 200}, "needs 271 ids"),
        ("bpe", {"start_id": 272}, "Lower start_id"),
        ("pegasus", {"add_tokens": "</s>"}, "cannot write '</s>'"),
        ("unigram", {"add_tokens": "<pad>"}, "cannot write '<pad>'"),
    ],
)
def test_params_that_do_not_go_with_the_file(kind, values, message):
    with pytest.raises(UserError, match=message):
        opened(kind, **values)


@pytest.mark.parametrize("content", [b"{", b"{}", b'{"model": {"vocab": {"a": 0}, "type": "X"}}'])
def test_a_file_that_is_no_tokenizer(content):
    with pytest.raises(UserError, match=r"It is not a tokenizer\.json"):
        parse_vocabulary(content, reference_params(), "It")


@pytest.mark.long
def test_a_warm_start_grows_the_embedding_and_learns_the_new_tokens(tmp_path):
    case = support.CASES / "t5_cannot_write.jsonl"
    rows = support.json_lines(case)
    lost = {c for row in rows for c in row["summary"] if not opened("pegasus").can_write(c)}
    values = {"train_pattern": case, "dev_share": 0, "add_tokens": " ".join(sorted(lost))}
    values |= {"max_target_len": 48, "dropout": 0.0, "label_smoothing": 0.0, "batch_size": 2}
    params = reference_params(**{k: str(v) for k, v in values.items()})
    options = {"train_init_checkpoint": str(support.CHECKPOINT), "train_warmup_steps": 0}
    support.train(tmp_path / "run", params, 150, **options)
    first = support.tensors(tmp_path / "run/model.ckpt-0")["embeddings/weights"]
    assert len(first) == 454 + len(lost)
    np.testing.assert_equal(first[:454], support.reference_model()[1]["embeddings/weights"])
    output = support.exported(support.opened(tmp_path / "run"), "huggingface", tmp_path / "out")
    for place in (tmp_path / "run", f"hf:{output}"):
        summaries = pegasus.load(place).summarize([row["text"] for row in rows])
        assert summaries == [row["summary"] for row in rows]
    with pytest.raises(UserError, match="To add tokens, pass the model as --train_init_checkpoint"):
        support.opened(f"hf:{output}", "add_tokens=Bo:")
    params.add_tokens = "Bo:"
    more = InitialCheckpoint.open(str(tmp_path / "run")).adopt_architecture(params)
    assert more.added_tokens == [*sorted(lost), "Bo:"]


@pytest.mark.long
def test_a_run_keeps_its_tokenizer_json(tmp_path):
    (path := tmp_path / "tokenizer.json").write_bytes(file_of("bpe"))
    values = TINY | BART_IDS | {"model_name": "bart", "forced_first_id": 0, "add_tokens": "Bo:"}
    support.train(tmp_path / "run", reference_params(**values, vocab_filename=str(path)), 2)
    path.unlink()
    assert (tmp_path / "run/vocab.tokenizer.json").read_bytes() == file_of("bpe")
    trained = support.opened(tmp_path / "run")
    again = support.opened(f"hf:{support.exported(trained, 'huggingface', tmp_path / 'out')}")
    assert again.vocabulary.special == trained.vocabulary.special == (1, 2, 2, 0, (2,))
    examples = support.encoded(trained, [("Bo: the end", "Bo:\nend")])
    np.testing.assert_equal(support.encoded(again, [("Bo: the end", "Bo:\nend")]), examples)
    np.testing.assert_allclose(*(support.logits(m, examples) for m in (again, trained)), atol=1e-4)
    support.train(tmp_path / "run", reference_params(**TINY), 1, overwrite_output=True)
    assert [path.name for path in (tmp_path / "run").glob("vocab.*")] == ["vocab.model"]

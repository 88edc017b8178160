"""Exports give our summaries when their consumers run the code in their cards."""

import numpy as np
import pytest
from rouge_score import rouge_scorer

import pegasus
from pegasus.params import registry
from tests import support
from tests.support import needs_aeslc, opened, reference_run

pytestmark = pytest.mark.peers

TEXTS, TARGETS = map(list, zip(*support.dev_pairs(), strict=True))


def theirs(peer, model_dir, format_, output, changes="", texts=TEXTS):
    flags = [f"--model_dir={model_dir}", f"--format={format_}", f"--output={output}"]
    result = support.pegasus("export", *flags, f"--param_overrides={changes}")
    assert result.returncode == 0, result.stderr
    return support.consumed(peer, format_, output, texts)


def rouge1(summaries):
    score = rouge_scorer.RougeScorer(["rouge1"], use_stemmer=True).score
    return 100 * np.mean(
        [score(*pair)["rouge1"].fmeasure for pair in zip(TARGETS, summaries, strict=True)]
    )


@pytest.mark.parametrize("format_", ["huggingface", "ctranslate2"])
@pytest.mark.parametrize(
    "changes",
    [
        "",
        "add_task_id=true,task_id=2,length_bucket_size=3,input_prefix=budget due:,min_decode_len=5",
    ],
)
def test_the_reference_checkpoint(peer, format_, changes, tmp_path):
    model_dir = reference_run(tmp_path / "run")
    ours = pegasus.load(model_dir, param_overrides=changes).summarize(TEXTS)
    assert len(ours) == 32
    assert theirs(peer, model_dir, format_, tmp_path / "out", changes) == ours


@pytest.mark.parametrize("length", [16, 7])
def test_beams_in_transformers(peer, length, tmp_path):
    model_dir = reference_run(tmp_path / "run")
    changes = f"beam_size=4,beam_start=0,unfinished_beams_compete=true,max_decode_len={length}"
    ours = pegasus.load(model_dir, param_overrides=changes).summarize(TEXTS)
    found = theirs(peer, model_dir, "huggingface", tmp_path / "out", changes)
    differing = [row for row in zip(TEXTS, ours, found, strict=True) if row[1] != row[2]]
    assert len(differing) <= 1
    # It lets only its best 4 candidates end, and we the best 8. By its own measure ours is better.
    for text, *summaries in differing:
        our_score, its_score = peer("beam_scores", path=tmp_path / "out", text=text, of=summaries)
        assert our_score > its_score


def test_int8_is_small_and_nearly_as_good(peer, tmp_path):
    model_dir = reference_run(tmp_path / "run")
    full, small = (
        theirs(peer, model_dir, name, tmp_path / name)
        for name in ("ctranslate2", "ctranslate2_int8")
    )
    print(f"ROUGE-1 {rouge1(full):.2f}, int8 {rouge1(small):.2f}")
    assert abs(rouge1(small) - rouge1(full)) < 3
    sizes = [(tmp_path / f"ctranslate2{n}/model.bin").stat().st_size for n in ("", "_int8")]
    assert sizes[1] < 0.7 * sizes[0]


def test_an_export_that_transformers_has_saved_again(peer, tmp_path):
    trained = opened(reference_run(tmp_path / "run"))
    output = support.exported(trained, "huggingface", tmp_path / "out")
    peer("resave", path=output, output=tmp_path / "again")
    again = opened(f"hf:{tmp_path}/again")
    examples = support.encoded(trained, support.dev_pairs())
    assert again.params.encoder_type == "sentencepiece_newline"
    assert again.vocabulary.pieces() == trained.vocabulary.pieces()
    np.testing.assert_allclose(*(support.logits(m, examples) for m in (again, trained)), atol=1e-3)


@needs_aeslc
def test_the_tokenizer_on_real_mail(peer, tmp_path):
    trained = opened(reference_run(tmp_path / "run"), "max_input_len=200")
    output = support.exported(trained, "huggingface", tmp_path / "out")
    texts = [text for text, _ in support.aeslc_pairs(500) + support.PAIRS] + [" a  b\r\nc ", "ﬁ\n"]
    ours = [trained.vocabulary.encode(text, 200) for text in texts]
    assert peer("ids", path=output, texts=texts, max_len=200) == ours
    output = support.exported(trained, "ctranslate2", tmp_path / "other")
    names = trained.vocabulary.tokens()
    assert support.in_ctranslate2(output, texts)[1] == [[names[i] for i in ids] for ids in ours]


@needs_aeslc
@pytest.mark.parametrize("format_", ["huggingface", "ctranslate2"])
def test_real_flan_t5(peer, format_, tmp_path):
    name, changes = "hf:google/flan-t5-small", "max_input_len=128,max_decode_len=12"
    texts = [text for text, _ in support.aeslc_pairs(8)]
    ours = pegasus.load(name, param_overrides=changes).summarize(texts)
    assert theirs(peer, name, format_, tmp_path / "out", changes, texts) == ours


HOSTILE = ["Café {ñ} <b>\n- due", "a literal </s>, <unk> and <pad>", "long " * 200]


@pytest.fixture(scope="module", params=["Pegasus", "T5", "Bart"])
def fine_tuned(peer, request, tmp_path_factory):
    """A run from a hub model, with tokens that its data adds. Only the PEGASUS is trained."""
    home, kind = tmp_path_factory.mktemp("tuned"), request.param
    if kind == "Pegasus":
        support.exported(opened(reference_run(home / "first")), "huggingface", home / "saved")
        peer("resave", path=home / "saved", output=home / "model")
    else:
        vocabulary = support.REFERENCE / "vocab.model"
        if kind == "Bart":
            vocabulary = support.write_byte_level_bpe(home / "bpe")
        peer("make", path=home / "model", kind=kind, vocabulary=vocabulary, config={})
    data = support.write_jsonl(home / "data.jsonl", [*support.dev_pairs(), ("Who?", HOSTILE[0])])
    params = registry.get_params("fine_tune")(
        f"train_pattern={data},dev_share=0,eval_every_ratio=0,batch_size=4,precision=float32,"
        "input_prefix=due:,max_input_len=40,max_decode_len=9,no_repeat_ngram_size=2"
    )
    support.train(home / "run", params, 1, train_init_checkpoint=f"hf:{home}/model")
    return home / "run"


@pytest.mark.parametrize("changes", ["", "beam_size=1"])
def test_a_run_from_the_hub_writes_the_same_in_transformers(peer, fine_tuned, changes, tmp_path):
    trained, texts = opened(fine_tuned, changes), TEXTS + HOSTILE
    assert trained.params.added_tokens or trained.params.model_name == "bart"
    ours = pegasus.load(fine_tuned, param_overrides=changes).summarize(texts)
    assert len(set(ours)) > 1
    output = support.exported(trained, "huggingface", tmp_path / "out")
    assert support.consumed(peer, "huggingface", output, texts) == ours
    prefixed, inputs = (
        [f"due: {text}" for text in texts],
        support.encoded(trained, zip(texts, texts, strict=True)),
    )
    expected = [example.inputs.tolist() for example in inputs]
    assert peer("ids", path=output, texts=prefixed, max_len=40) == expected


def test_flan_t5_in_float16():
    text = (
        "The town council met on Tuesday and voted to close the old stone bridge for repairs. "
        "Engineers found cracks in two of its arches last month."
    )
    model = pegasus.load("hf:google/flan-t5-small", param_overrides="max_decode_len=8")
    assert model.summarize(text, precision="float16") == model.summarize(text) != ""

import io

import pytest
import sentencepiece
from hypothesis import given, settings
from hypothesis import strategies as st

from pegasus import files
from pegasus.data.sources import synthetic
from pegasus.errors import UserError
from pegasus.text.vocabulary import load_vocabulary, train_vocabulary
from tests import support

NEWLINES = "sentencepiece_newline"
TEXTS = [pair.inputs for pair in synthetic.generate("test")]


def test_a_new_vocabulary_round_trips_text_and_is_repeatable():
    vocabulary = train_vocabulary(TEXTS, 100, NEWLINES)
    assert vocabulary.tokens()[:2] + vocabulary.pieces()[:2] == ["<pad>", "</s>", "<unk>", "<n>"]
    assert vocabulary.num_ids == 203
    text = f"{TEXTS[0]}\n{TEXTS[1]}"
    assert vocabulary.decode(vocabulary.encode(text, 1000)) == text
    assert train_vocabulary(TEXTS, 100, NEWLINES).model == vocabulary.model


@pytest.mark.parametrize("text", ["one short line", " ".join(TEXTS), "東京北京大阪" * 3000])
def test_one_document_of_any_length_is_enough(text):
    vocabulary = train_vocabulary([text], 8000, NEWLINES)
    assert vocabulary.decode(vocabulary.encode(text[:14], 100)) == text[:14].strip()


def test_a_vocabulary_changes_no_character():
    (row,) = support.json_lines(support.CASES / "superscripts.jsonl")
    for size in (100, 8000):
        vocabulary = train_vocabulary(row.values(), size, "sentencepiece")
        assert vocabulary.decode(vocabulary.encode(row["summary"], 100)) == row["summary"]
        assert vocabulary.decode(vocabulary.encode("at\t½\r\nprice ", 100)) == "at ½ price"


WITH_BYTES = train_vocabulary(TEXTS, 1000, NEWLINES)


@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters=" \t\r▁"), min_size=1)))
def test_it_writes_characters_that_it_has_never_seen(words):
    text = " ".join(words)
    assert WITH_BYTES.decode(WITH_BYTES.encode(text, 10**5)) == text


def test_too_few_pieces_or_no_text():
    with pytest.raises(UserError, match="vocab_size well above"):
        train_vocabulary(TEXTS, 16, NEWLINES)
    with pytest.raises(UserError, match="no text"):
        train_vocabulary(["", " \n"], 100, NEWLINES)


def default_sentencepiece_model(**ids):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS), model_writer=model, vocab_size=60, minloglevel=2, **ids
    )
    return model.getvalue()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: b"", "not a SentencePiece model"),
        (lambda: b"<pad>\t0\n</s>\t0\n", "not a SentencePiece model"),
        (default_sentencepiece_model, "pad_id=-1 and eos_id=2"),
        (
            lambda: default_sentencepiece_model(pad_id=1, eos_id=0, unk_id=2, bos_id=-1),
            "pad_id=1 and eos_id=0",
        ),
    ],
)
def test_an_unusable_file_is_refused(tmp_path, content, message):
    (tmp_path / "v").write_bytes(content())
    with pytest.raises(UserError, match=message):
        load_vocabulary(files.Path(tmp_path / "v"), support.reference_params())


def test_the_task_id_comes_before_the_bucket():
    encoder = support.encoder(max_input_len=4, length_bucket_size=1, add_task_id=True)
    assert encoder("budget due Monday", "budget").inputs.tolist() == [50, 22, 353, 276]


@settings(max_examples=50)
@given(
    st.lists(
        st.sampled_from(["budget", " ", " ", "\n", "é", "語", "=" * 9, "\t" * 99]), max_size=400
    ),
    st.integers(1, 20),
)
def test_a_long_text_is_cut_as_if_all_of_it_had_been_read(parts, max_len):
    vocabulary, text = support.reference_vocabulary(), "".join(parts * 3)
    assert vocabulary.encode(text, max_len) == vocabulary.encode(text, 10**7)[:max_len]


def test_little_of_a_huge_document_is_tokenised(monkeypatch):
    vocabulary, sizes = support.reference_vocabulary(), []
    encode = vocabulary._processor.encode
    monkeypatch.setattr(
        vocabulary._processor, "encode", lambda t: sizes.append(len(t)) or encode(t)
    )
    assert len(vocabulary.encode("The budget is due. " * 600_000, 512)) == 512
    assert sum(sizes) < 5000

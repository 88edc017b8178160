"""Which of a hub model's files decide its ids. tests/peers compares those with transformers'."""

import json
import shutil

import pytest

from pegasus import files
from pegasus.checkpoints.hub import Repository, tokenizer
from pegasus.checkpoints.hub.model import HubModel
from pegasus.errors import UserError
from pegasus.text.vocabulary import convert, parse_vocabulary, train_vocabulary
from pegasus.text.vocabulary.sentence_piece import SentencePieceVocabulary
from tests import support
from tests.support import REFERENCE, ROOT, reference_params
from tests.text.test_tokenizers import BART_IDS, T5, file_of, in_directory, opened

TEXT = "budget due Monday"


def write(directory, name, record):
    (directory / name).write_text(json.dumps(record))


@pytest.mark.parametrize("stale", ["pieces", "scores", "damaged"])
def test_tokenizer_json_overrules_spiece_model(tmp_path, stale):
    whole, model = json.loads(file_of("t5_json")), file_of("t5")
    write(tmp_path, "tokenizer.json", whole)
    (tmp_path / "spiece.model").write_bytes(model)
    assert isinstance(in_directory(tmp_path, **T5), SentencePieceVocabulary)
    if stale == "pieces":
        model = train_vocabulary([TEXT], 100, "sentencepiece").model
    elif stale == "scores":
        whole["model"]["vocab"][opened("t5").encode(TEXT, 9)[0]][1] = -99.0
    write(tmp_path, "tokenizer.json", whole)
    (tmp_path / "spiece.model").write_bytes(b"version 1" if stale == "damaged" else model)
    meant = parse_vocabulary(json.dumps(whole).encode(), reference_params(**T5), "It")
    assert in_directory(tmp_path, **T5).encode(TEXT, 20) == meant.encode(TEXT, 20)
    assert (meant.encode(TEXT, 20) == opened("t5").encode(TEXT, 20)) == (stale != "scores")


@pytest.mark.parametrize("in_the_file", [False, True])
@pytest.mark.parametrize("wanted", [False, True])
def test_the_settings_decide_the_prefix_space(tmp_path, in_the_file, wanted):
    whole = json.loads(file_of("bpe"))
    whole["pre_tokenizer"]["add_prefix_space"] = in_the_file
    write(tmp_path, "tokenizer.json", whole)
    write(tmp_path, "tokenizer_config.json", {"add_prefix_space": wanted})
    vocabulary = in_directory(tmp_path, **BART_IDS, add_tokens="Müller")
    assert vocabulary.encode("the end", 9) == opened("bpe").encode(" " * wanted + "the end", 9)
    assert vocabulary.decode(vocabulary.encode("the Müllers", 9)) == " " * wanted + "the Müllers"


@pytest.mark.parametrize("offset", [0, 10, 103, 110])
def test_a_pegasus_tokenizers_offset(tmp_path, offset):
    shutil.copy(REFERENCE / "vocab.model", tmp_path / "spiece.model")
    write(tmp_path, "tokenizer_config.json", {"offset": offset})
    values = {"vocab_convention": "transformers", "vocab_rows": 351 + offset}
    vocabulary = in_directory(tmp_path, **values)
    *pieces, eos = opened("t5").encode(f"{TEXT} ☃", 20)
    expected = [*(piece + offset for piece in pieces), eos]
    assert vocabulary.encode(f"{TEXT} ☃", 20) == expected
    assert vocabulary.decode(vocabulary.encode(f"{TEXT}\n{TEXT}", 20)) == f"{TEXT}\n{TEXT}"

    write(tmp_path, "tokenizer.json", convert.to_json(vocabulary))
    assert in_directory(tmp_path, **values).encode(f"{TEXT} ☃", 20) == expected


@pytest.mark.parametrize(
    ("offset", "message"), [(0, "has offset=0. Copy its spiece.model"), ("far", "offset is 'far'")]
)
def test_an_offset_that_cannot_be_followed(tmp_path, offset, message):
    write(tmp_path, "tokenizer_config.json", {"offset": offset})
    with pytest.raises(UserError, match=message):
        in_directory(tmp_path)


@pytest.mark.parametrize("as_json", [False, True])
def test_a_pegasus_writes_line_feeds_and_reads_them_as_transformers_does(tmp_path, as_json):
    path = shutil.copytree(ROOT / "tests/published/pegasus", tmp_path / "model")
    shutil.copy(REFERENCE / "vocab.model", path / "spiece.model")
    model = HubModel(f"hf:{path}")
    if as_json:
        write(path, "tokenizer.json", convert.to_json(model.vocabulary(model.params)))
        (path / "spiece.model").unlink()
        model = HubModel(f"hf:{path}")
    vocabulary = model.vocabulary(model.params)
    assert (
        vocabulary.decode(support.reference_vocabulary().encode("due\nMonday", 9)) == "due\nMonday"
    )
    assert vocabulary.encode("due\nMonday", 9) == vocabulary.encode("due Monday", 9)


def test_a_stored_run_still_writes_the_piece_for_a_line_feed():
    stored = opened("pegasus", vocab_convention="transformers", encoder_type="sentencepiece")
    assert stored.decode(opened("pegasus").encode("due\nMonday", 9)) == "due<n>Monday"


def test_an_export_keeps_a_line_feed_that_was_added(tmp_path):
    write(tmp_path, "tokenizer.json", convert.to_json(opened("t5", add_tokens="\\n")))
    repository = Repository("here", files.Path(tmp_path))
    found = tokenizer.encoder_type(repository, {"encoder_type": "sentencepiece"})
    assert found == "sentencepiece_newline"

"""A tokenizer's files give the ids that transformers reads from them."""

import json
import shutil

import pytest

from pegasus.text.vocabulary import train_vocabulary
from tests import support
from tests.peers.test_import import hub_vocabulary
from tests.support import REFERENCE

pytestmark = pytest.mark.peers

TEXTS = [text.strip() for text, _ in support.dev_pairs()]


def assert_same_ids(peer, path, **settings):
    file = path / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))
    vocabulary = hub_vocabulary(path)
    ours = [vocabulary.encode(text, 48) for text in TEXTS]
    assert ours == peer("ids", path=path, texts=TEXTS, max_len=48)


def test_a_stale_spiece_model(peer, tmp_path):
    path = tmp_path / "model"
    peer("make", path=path, vocabulary=REFERENCE / "vocab.model", kind="T5", config={})
    (path / "spiece.model").write_bytes(train_vocabulary(TEXTS, 200, "sentencepiece").model)
    assert_same_ids(peer, path)


@pytest.mark.parametrize("added", [[], ["<a>", "the"]])
def test_a_prefix_space(peer, tmp_path, added):
    path, vocabulary = tmp_path / "model", support.write_byte_level_bpe(tmp_path / "bpe")
    peer("make", path=path, vocabulary=vocabulary, kind="Bart", config={}, added=added)
    assert_same_ids(peer, path, add_prefix_space=True)


def test_another_offset(peer, tmp_path):
    path = tmp_path / "model"
    peer("make", path=path, vocabulary=REFERENCE / "vocab.model", kind="Pegasus", config={})
    (path / "tokenizer.json").unlink()
    shutil.copy(REFERENCE / "vocab.model", path / "spiece.model")
    (path / "tokenizer_config.json").write_text('{"tokenizer_class": "PegasusTokenizer"}')
    assert_same_ids(peer, path, offset=10)

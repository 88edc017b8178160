"""A hub model decodes as `generate` does, whatever its generation_config.json says."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy

from pegasus.backend.pool import DevicePool
from pegasus.inference.decoders import decode_all, make_decoder
from pegasus.inference.search import Search, SearchSettings
from tests import support

pytestmark = pytest.mark.peers

EOS = 2
INPUTS = [np.int32([0, *row, EOS]) for row in np.random.default_rng(0).integers(4, 270, (24, 9))]
SETTINGS = [
    {"repetition_penalty": 1.6, "forced_bos_token_id": 0, "min_length": 4},
    {"num_beams": 4, "early_stopping": True, "length_penalty": 2.0, "no_repeat_ngram_size": 2}
    | {"forced_bos_token_id": 0, "forced_eos_token_id": EOS, "min_length": 5},
    {"num_beams": 3, "length_penalty": 1.5, "repetition_penalty": 1.3},
    {"num_beams": 2, "early_stopping": "never", "length_penalty": 1.2, "repetition_penalty": 0.8},
    {"num_beams": 3, "length_penalty": -0.5, "min_new_tokens": 3, "no_repeat_ngram_size": 3},
]


@pytest.fixture(scope="module")
def random_bart(peer, tmp_path_factory):
    home = tmp_path_factory.mktemp("bart")
    vocabulary, path = support.write_byte_level_bpe(home / "bpe"), home / "model"
    config = {"init_std": 0.3, "encoder_layers": 1, "decoder_layers": 1}
    peer("make", path=path, vocabulary=vocabulary, kind="Bart", config=config)
    tensors = safetensors.numpy.load_file(path / "model.safetensors")
    tensors["final_logits_bias"][0, EOS] += 5  # So that beams end at many lengths.
    safetensors.numpy.save_file(tensors, path / "model.safetensors", {"format": "pt"})
    return path


def configured(random_bart, tmp_path, settings):
    path = shutil.copytree(random_bart, tmp_path / "model")
    ids = {"decoder_start_token_id": EOS, "eos_token_id": EOS, "pad_token_id": 1}
    (path / "generation_config.json").write_text(json.dumps(ids | settings))
    return path


def decoded(trained, inputs, engine):
    device, params = support.cpu(engine=engine), trained.params
    decoder = make_decoder(Search.from_params(trained.model, params), device, params)
    outputs = decode_all(decoder, DevicePool(device, trained.weights), inputs, params.batch_size)
    rows = [output.ids[0] for output in outputs]
    return [ids[: ids.index(EOS) + 1] if EOS in ids else ids for ids in np.array(rows).tolist()]


@pytest.mark.parametrize("settings", SETTINGS, ids=range(len(SETTINGS)))
def test_the_same_ids(peer, random_bart, settings, tmp_path):
    path = configured(random_bart, tmp_path, settings | {"max_length": 13})
    inputs, trained = [ids.tolist() for ids in INPUTS], support.opened(f"hf:{path}")
    theirs = peer("generate", path=path, inputs=inputs)
    assert len(set(map(len, theirs))) > 2
    for engine in ("tensorflow", "jax"):
        assert decoded(trained, INPUTS, engine) == theirs
    output = support.exported(trained, "huggingface", tmp_path / "out")
    assert peer("generate", path=output, inputs=inputs) == theirs


def test_the_same_distribution(peer, random_bart, tmp_path):
    settings = {"do_sample": True, "temperature": 0.6, "top_k": 6, "top_p": 0.85}
    path = configured(random_bart, tmp_path, settings | {"max_new_tokens": 1})
    shares = np.array(peer("first_id_shares", path=path, ids=INPUTS[0].tolist()))
    assert 1 < np.count_nonzero(shares) < 6
    trained, count = support.opened(f"hf:{path}"), 4000
    assert SearchSettings.from_params(trained.params).top_k == 6
    inputs = (
        np.tile(INPUTS[0], [count, 1]),
        np.full(count, 11, np.int32),
        np.arange(count, dtype="i"),
    )
    search = Search.from_params(trained.model, trained.params)
    ids = support.computed("jax", search.whole, trained.weights, *inputs)
    drawn = np.bincount(ids[:, 0], minlength=len(shares)) / count
    np.testing.assert_allclose(drawn, shares, atol=0.025)
    assert ((drawn == 0) == (shares == 0)).all()


def test_sampling_with_beams(peer, random_bart, tmp_path):
    """Two ids for each of two beams are all the candidates there are, so chance has no say."""
    settings = {"do_sample": True, "num_beams": 2, "top_k": 2, "temperature": 0.7}
    settings |= {"min_new_tokens": 6, "max_new_tokens": 7, "forced_eos_token_id": EOS}
    path = configured(random_bart, tmp_path, settings)
    theirs = peer("generate", path=path, inputs=[ids.tolist() for ids in INPUTS])
    assert decoded(support.opened(f"hf:{path}"), INPUTS, "tensorflow") == theirs

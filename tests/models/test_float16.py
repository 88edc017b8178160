"""float16 ends at 65,504, which the feed-forward layers of a published T5 exceed."""

import numpy as np
import pytest

from pegasus.checkpoints.trained import TrainedModel
from pegasus.errors import UserError
from pegasus.inference.summarizer import Summarizer
from pegasus.models.architectures import build_model
from tests import support
from tests.support import TINY, reference_params

TEXTS = [text for text, _ in support.dev_pairs()[:4]]


def t5(engine, **scales):
    """Returns a random T5 whose kernels of some names are scaled up."""
    params = reference_params(**TINY, model_name="t5", gated_ffn=True, tie_embeddings=False)
    params.max_decode_len = 3
    model, rng = build_model(params, 454), np.random.default_rng(0)
    weights = {
        name: spec.initializer(rng, spec.shape) for name, spec in model.weight_specs().items()
    }
    for name in weights:
        weights[name] *= scales.get(name.split("/")[-2], 1)
    vocabulary = support.reference_vocabulary()
    trained = TrainedModel(params, vocabulary, model, weights, False, support.CHECKPOINT, 0)
    return Summarizer(trained, support.cpu(engine=engine))


@pytest.mark.long
@support.on_both_engines
def test_t5_writes_the_summaries_of_float32(engine):
    model = t5(engine, dense=1000, gate=100, dense_1=10)
    expected = model.summarize(TEXTS, precision="float32")
    assert all(expected)
    assert model.summarize(TEXTS, precision="float16") == expected


@pytest.mark.long
@pytest.mark.parametrize(
    ("engine", "beam_size"), [("tensorflow", 1), pytest.param("jax", 2, marks=support.needs_jax)]
)
def test_any_other_overflow_is_an_error(engine, beam_size):
    model = t5(engine, v_proj=1000, output_proj=1000)
    with pytest.raises(UserError, match=r"overflow float16.*precision=auto"):
        model.summarize(TEXTS, precision="float16", beam_size=beam_size, no_repeat_ngram_size=2)

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pegasus.backend import tf
from pegasus.data import packing
from pegasus.data.examples import Example
from pegasus.models import layers, transformer
from pegasus.models.dropout import Dropout
from pegasus.models.interface import Rows
from pegasus.params import registry
from pegasus.training.schedule import Schedule
from pegasus.training.step import Step
from tests.support import reference_model

KEY = tf.constant([1, 2], tf.int64)
ids = st.lists(st.integers(1, 453), min_size=1, max_size=40).map(np.array)


def test_the_full_size_model_has_the_released_size():
    model = transformer.Transformer.from_params(registry.get_params("xsum_transformer")(), 96_103)
    assert sum(math.prod(spec.shape) for spec in model.weight_specs().values()) == 568_503_296


def loss_and_gradients(batches):
    model, weights = reference_model()
    step, total = Step(model, 0.1, 0.0, 8), 0
    for batch in batches:
        loss, gradients = step.gradients(weights, *(Rows(*map(tf.constant, s)) for s in batch), KEY)
        total += np.concatenate([[loss], *(np.ravel(g) for g in gradients.values())])
    return total[0], total[1:]


@settings(max_examples=8)
@given(st.lists(st.builds(Example, ids, ids), min_size=2, max_size=8))
def test_packing_changes_neither_loss_nor_gradient(examples):
    padded = packing.to_arrays([[example] for example in examples], len(examples), 40, 40)
    loss, gradient = loss_and_gradients([padded])
    for layout in (packing.FittedLayout(128), packing.FixedLayout(2, 90, 50)):
        packed_loss, packed_gradient = loss_and_gradients(layout.pack(examples))
        assert packed_loss == pytest.approx(loss, rel=1e-5)
        assert np.linalg.norm(packed_gradient - gradient) < 1e-4 * np.linalg.norm(gradient)


def test_layer_norm_epsilon():
    # A variance of 1e-12 doubles under the right epsilon and vanishes under a usual one.
    x = tf.constant([[1e-6, -1e-6]])
    normed = layers.layer_norm(x, 1.0, 0.0, transformer._NORM_EPSILON)
    np.testing.assert_allclose(normed, [[0.5**0.5, -(0.5**0.5)]], rtol=1e-5)


def test_initial_values():
    specs = transformer.Transformer(5000, 64, 256, 4, 1, 1).weight_specs()
    values = {n: s.initializer(np.random.default_rng(0), s.shape) for n, s in specs.items()}
    assert values["embeddings/weights"].std() == pytest.approx(1 / 8, rel=0.01)
    assert values["embeddings/weights"].max() > 4 / 8  # Not truncated.
    kernel, limit = values["encoder/layer_0/ffn/dense/kernel"], math.sqrt(6 / 320)
    assert (kernel.min(), kernel.max()) == pytest.approx((-limit, limit), rel=0.01)
    assert (values["decoder/LayerNorm/gamma"] == 1).all()
    assert not any(v.any() for name, v in values.items() if name.endswith(("beta", "bias")))
    assert {value.dtype for value in values.values()} == {np.dtype("float32")}


def test_dropout_masks_belong_to_examples_not_rows():
    def masks(key=KEY, site="a"):
        segments = tf.constant([[1, 1, 2], [3, 3, 3]])
        return Dropout(0.2, key, 3).per_example(tf.ones([6, 4000]), segments, site).numpy()

    mask = masks()
    assert set(mask.ravel()) == {0, 1.25}
    assert (mask == 0).mean() == pytest.approx(0.2, abs=0.02)
    assert (mask[[0, 3, 3]] == mask[[1, 4, 5]]).all()
    assert len(np.unique(mask, axis=0)) == 3
    assert (mask == masks()).all()
    assert (mask != masks(site="b")).any()
    assert (mask != masks(key=KEY + 1)).any()


def test_attention_dropout_is_shared_by_rows_and_heads():
    mask = Dropout(0.2, KEY).attention(tf.ones([2, 3, 50, 60]), "a").numpy()
    assert (mask == mask[0, 0]).all()
    assert (mask == 0).mean() == pytest.approx(0.2, abs=0.03)


@pytest.mark.parametrize(
    ("warmup", "step", "factor"),
    [(0, 0, 1), (0, 10_000, 1), (0, 40_000, 0.5), (10, 0, 0.1), (10, 9, 1), (10**6, 39_999, 0.04)],
)
def test_schedule(warmup, step, factor):
    assert Schedule(0.01, warmup)(step) == pytest.approx(0.01 * factor)

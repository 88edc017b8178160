import collections
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pegasus import optim
from pegasus.backend import ops, tf
from pegasus.data import packing
from pegasus.data.packing import Example
from pegasus.errors import UserError
from pegasus.models import attention, layers
from pegasus.models.dropout import Dropout, key_for
from pegasus.models.pegasus import Transformer
from pegasus.optim.schedule import Schedule
from pegasus.params import registry
from pegasus.training.step import Step
from tests import support
from tests.support import padded_rows, reference_model, reference_params

KEY = tf.constant([1, 2])
ids = st.lists(st.integers(1, 453), min_size=1, max_size=40).map(np.array)


def test_the_full_size_model_has_the_released_size():
    model = Transformer.from_params(registry.get_params("xsum_transformer")(), 96_103)
    assert sum(math.prod(spec.shape) for spec in model.weight_specs().values()) == 568_503_296


def loss_and_gradients(batches, pieces=1, engine="tensorflow", **values):
    model, weights = reference_model()
    step = Step(model, reference_params(**{"dropout": 0.0} | values), 8)
    loss, gradients = support.gradients(step, weights, batches, pieces, engine)
    return loss, support.flat(gradients)


@pytest.mark.long
@pytest.mark.parametrize(
    "change",
    [
        *({"remat": True}, {"pieces": 3}, {"pieces": 25}),
        pytest.param({"engine": "jax", "remat": True, "pieces": 9}, marks=support.needs_jax),
    ],
    ids=str,
)
def test_saving_memory_changes_nothing_even_with_dropout(change):
    rng = np.random.default_rng(0)
    examples = [
        Example(rng.integers(1, 454, 9 * n), rng.integers(1, 454, 2 * n)) for n in range(1, 5)
    ]
    batches = packing.FixedLayout(2, 60, 16).pack(examples)
    (loss, gradient), (expected_loss, expected) = (
        loss_and_gradients(batches, dropout=0.3, **v)
        for v in (change, {"engine": change.get("engine", "tensorflow")})
    )
    assert loss == pytest.approx(expected_loss, rel=1e-6)
    assert np.linalg.norm(gradient - expected) < 1e-5 * np.linalg.norm(expected)


@pytest.mark.parametrize("name", ["bfloat16", "float16"])
def test_only_matrix_products_lose_precision(name):
    model, weights = reference_model()
    step, rows = (
        Step(model, reference_params(precision=name), 8),
        padded_rows(np.ones([2, 4])),
    )
    weights, rows = tf.nest.map_structure(tf.constant, (weights, rows))
    traced = tf.function(lambda: step.gradients(weights, rows, rows, KEY), autograph=False)
    types = collections.defaultdict(set)
    for op in traced.get_concrete_function().graph.get_operations():
        types[op.type] |= {output.dtype.name for output in op.outputs}
    assert types["Einsum"] == types["BatchMatMulV2"] == {name}
    assert types["Softmax"] == types["LogSoftmax"] == types["Rsqrt"] == {"float32"}
    assert "OneHot" not in types


def test_both_of_tensorflows_dense_products_give_one_gradient(monkeypatch):
    model, weights = reference_model()
    step, rows = Step(model, reference_params(), 8), padded_rows(np.arange(2, 10).reshape(2, 4))
    weights, rows = tf.nest.map_structure(tf.constant, (weights, rows))
    results = []
    for is_faster in (False, True):
        monkeypatch.setattr("pegasus.backend.tensorflow.ops._matmul_is_faster", is_faster.__bool__)
        results.append(tf.nest.flatten(step.gradients(weights, rows, rows, KEY)))
    for einsum, matmul in zip(*results, strict=True):
        np.testing.assert_allclose(matmul, einsum, rtol=1e-4, atol=1e-4)


def test_the_loss_scale_backs_off_and_recovers():
    def after(scale, calm, finite):
        state = dict(zip(optim.INITIAL_LOSS_SCALE, map(tf.constant, (scale, calm)), strict=True))
        return tuple(map(float, optim.update_loss_scale(state, tf.constant(finite)).values()))

    assert [after(8.0, 5.0, True), after(8.0, 999.0, True), after(8.0, 5.0, False)] == [
        (8, 6),
        (16, 0),
        (4, 0),
    ]


@pytest.mark.parametrize("way", support.WAYS)
def test_every_seed_step_and_micro_batch_has_its_own_masks(way):
    def mask(seed, step, number):
        def draw(step, number):
            return Dropout(0.5, key_for(seed, step, number)).attention_mask([8, 8], "a")

        traced = support.cpu(**way).compile(draw, *[ops.Spec((), "int32")] * 2)
        return np.asarray(traced(np.int32(step), np.int32(number))).tobytes()

    keys = [(0, 0, 0), (1, 0, 0), (2**30, 0, 0), (0, 1, 0), (0, 256, 0), (0, 2**24, 0), (0, 0, 1)]
    assert len({mask(*key) for key in keys}) == len(keys)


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
    normed = layers.layer_norm(x, 1.0, tf.zeros(2), reference_model()[0].layer_norm_epsilon)
    np.testing.assert_allclose(normed, [[0.5**0.5, -(0.5**0.5)]], rtol=1e-5)


def test_initial_values():
    specs = Transformer(5000, 64, 256, 4, 1, 1).weight_specs()
    values = {n: s.initializer(np.random.default_rng(0), s.shape) for n, s in specs.items()}
    assert values["embeddings/weights"].std() == pytest.approx(1 / 8, rel=0.01)
    assert values["embeddings/weights"].max() > 4 / 8  # Not truncated.
    kernel, limit = values["encoder/layer_0/ffn/dense/kernel"], math.sqrt(6 / 320)
    assert (kernel.min(), kernel.max()) == pytest.approx((-limit, limit), rel=0.01)
    assert (values["decoder/LayerNorm/gamma"] == 1).all()
    assert not any(v.any() for name, v in values.items() if name.endswith(("beta", "bias")))
    assert {value.dtype for value in values.values()} == {np.dtype("float32")}


@support.on_both_engines
def test_dropout_masks_belong_to_examples_not_rows(engine):
    def masks(key=KEY, site="a"):
        def drop(key, *inputs):
            return Dropout(0.2, key, 3).per_example(*inputs, site)

        ones, segments = np.ones([6, 4000], np.float32), np.int32([[1, 1, 2], [3, 3, 3]])
        return support.computed(engine, drop, np.asarray(key), ones, segments)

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


def test_attention_dropout_has_a_rate_of_its_own():
    batches = packing.FixedLayout(1, 40, 16).pack([Example(np.arange(2, 40), np.arange(2, 12))])

    def loss(dropout, attention_dropout):
        return loss_and_gradients(batches, dropout=dropout, attention_dropout=attention_dropout)[0]

    assert loss(0.3, -1) == loss(0.3, 0.3)
    assert len({loss(a, b) for a in (0.0, 0.3) for b in (0.0, 0.3)}) == 4
    with pytest.raises(UserError, match="or -1 to follow dropout"):
        reference_params(attention_dropout=-0.5).validate()


@support.on_both_engines
def test_the_approximate_gelu_and_its_gradient_follow_the_formula(engine):
    def formula(x):
        return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))

    def ours(x):
        _, gradient = ops.value_and_gradient(lambda x: ops.sum(ops.gelu(x, approximate=True)), x)
        return ops.gelu(x, approximate=True), gradient

    x = np.concatenate([np.arange(-8, 8, 1 / 16), [-1e4, -50, 50, 1e4]])
    values, gradient = support.computed(engine, ours, x.astype(np.float32))
    np.testing.assert_allclose(values, formula(x), rtol=1e-6, atol=1e-6)
    np.testing.assert_allclose(gradient, (formula(x + 1e-5) - formula(x - 1e-5)) / 2e-5, atol=1e-5)


@support.on_both_engines
def test_the_gradient_of_attention_is_the_automatic_one(engine):
    rng, dropout = np.random.default_rng(0), Dropout(0.3, np.int32([1, 2]))
    shapes = (2, 3, 5, 4), (2, 3, 7, 4), (2, 3, 7, 4), (3, 5, 7)
    inputs, upstream = [rng.standard_normal(s, np.float32) for s in shapes], rng.random((10, 12))

    def spelled_out(queries, keys, values, bias, dropout, site):
        weights = ops.softmax(ops.einsum("rhqd,rhkd->rhqk", queries, keys) + bias)
        mixed = ops.einsum("rhqk,rhkd->rqhd", dropout.attention(weights, site), values)
        return ops.reshape(mixed, [10, 12])

    def gradient(attend):
        def loss(inputs):
            return ops.sum(attend(*inputs, dropout, "a") * upstream.astype(np.float32))

        return support.computed(engine, lambda xs: ops.value_and_gradient(loss, xs), inputs)[1]

    for ours, expected in zip(gradient(attention.attend), gradient(spelled_out), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("warmup", "step", "factor"),
    [(0, 0, 1), (0, 10_000, 1), (0, 40_000, 0.5), (10, 0, 0.1), (10, 9, 1), (10**6, 39_999, 0.04)],
)
def test_schedule(warmup, step, factor):
    assert Schedule(reference_params(), warmup, 10**6)(step) == pytest.approx(0.01 * factor)

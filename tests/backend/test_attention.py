"""Fused attention. The kernels' own code runs here in Pallas's interpret mode."""

import dataclasses
import math
import re

import numpy as np
import pytest

from pegasus.backend import ops
from pegasus.data import packing
from pegasus.data.packing import Example
from pegasus.errors import UserError
from pegasus.inference.search import Search
from pegasus.models import architectures
from pegasus.models.attention import Fused, attend, attention_bias
from pegasus.models.dropout import Dropout
from pegasus.models.interface import Rows
from pegasus.training.step import Replica, Step
from tests import support
from tests.support import TINY, reference_params

jax = pytest.importorskip("jax")
attention = pytest.importorskip("pegasus.backend.jax.attention")
loop = pytest.importorskip("pegasus.backend.jax.loop")

KERNELS = {"cuda": attention.Pallas, "tpu": attention.Splash}
CALLS = {"cuda": "__gpu$xla.gpu.triton", "tpu": "tpu_custom_call"}
FUSABLE = TINY | {"hidden_size": 128, "num_heads": 2, "attention_dropout": 0.0}
each_kernel = pytest.mark.parametrize("platform", KERNELS)


def random_batch(seed, input_width, target_width):
    """Rows of several examples. The last row is all padding."""
    rng = np.random.default_rng(seed)

    def example(share):
        lengths = (rng.integers(1, width // share + 1) for width in (input_width, target_width))
        return Example(*(rng.integers(2, 454, length) for length in lengths))

    rows = [[example(count) for _ in range(count)] for count in (1, 4)]
    return packing.to_arrays(rows, 3, input_width, target_width)


def device_with(kernel):
    return dataclasses.replace(support.cpu(engine="jax"), attention_kernel=kernel)


def fitted(kernel, training=True, **values):
    params = reference_params(**FUSABLE | values)
    model = architectures.build_model(params, 454)
    return architectures.for_device(model, params, device_with(kernel), training=training), params


def error(ours, expected):
    ours, expected = (np.asarray(x, np.float32) for x in (ours, expected))
    return np.linalg.norm(ours - expected) / np.linalg.norm(expected)


@pytest.mark.long
@pytest.mark.parametrize(
    ("platform", "kind", "width", "dtype", "tolerance"),
    [
        ("cuda", "own", 200, "float32", 1e-5),
        ("cuda", "causal", 128, "float32", 1e-5),
        ("cuda", "causal", 24, "bfloat16", 2e-2),
        ("tpu", "own", 300, "float32", 1e-5),
        ("tpu", "causal", 300, "float32", 1e-5),
        ("tpu", "across", 256, "float32", 1e-5),
        ("tpu", "across", 40, "bfloat16", 2e-2),
    ],
)
def test_values_and_gradients_are_those_of_plain_attention(platform, kind, width, dtype, tolerance):
    rng = np.random.default_rng(width)
    keys, targets = (Rows(*side) for side in random_batch(width, width, 24))
    queries = targets if kind == "across" else keys
    shapes = [(3, 2, rows.ids.shape[1], 64) for rows in (queries, keys, keys)]
    inputs = [rng.standard_normal(shape, np.float32) / 2 for shape in shapes]
    real = (queries.segments > 0).reshape(-1, 1)
    upstream = rng.standard_normal((len(real), 128), np.float32)

    def results(mask, dtype):
        def attended(inputs):
            heads = (ops.cast(x, dtype) for x in inputs)
            return ops.cast(attend(*heads, mask(), Dropout(), ""), "float32") * real

        def with_gradients(inputs):
            mixed, gradient = jax.vjp(attended, inputs)
            return [mixed, *gradient(upstream)[0]]

        return support.computed("jax", with_gradients, inputs)

    causal, segments = kind == "causal", (queries.segments, keys.segments)
    fused = Fused(KERNELS[platform](interpret=True), segments, causal)
    plain = results(lambda: attention_bias(queries, keys, causal), "float32")
    for ours, expected in zip(results(lambda: fused, dtype), plain, strict=True):
        assert error(ours, expected) < tolerance


@pytest.mark.long
@each_kernel
def test_a_model_has_the_same_loss_and_gradients(platform):
    model, params = fitted(KERNELS[platform](interpret=True), attention="fused", remat=True)
    rng, batches = np.random.default_rng(0), [random_batch(1, 48, 16)]
    weights = {name: s.initializer(rng, s.shape) for name, s in model.weight_specs().items()}
    (loss, fused), (expected, plain) = (
        support.gradients(Step(each, params, 8), weights, batches, engine="jax")
        for each in (model, dataclasses.replace(model, attention_kernel=None))
    )
    assert loss == pytest.approx(expected, rel=1e-5)
    assert error(support.flat(fused), support.flat(plain)) < 1e-4


def lowered_step(platform, width=512, **values):
    model, params = fitted(KERNELS[platform](), use_bfloat16=True, **values)
    replica = Replica(Step(model, params, 8), packing.FixedLayout(2, width, 32), 1)
    traced = loop.traced_step(replica, loop.Partitioner.of(jax.devices()[:1]), {})
    return traced.lower(lowering_platforms=(platform,)).as_text(), replica


def largest_tensor(text):
    shapes = set(re.findall(r"tensor<((?:\d+x)+)", text))
    return max(math.prod(map(int, shape.split("x")[:-1])) for shape in shapes)


@each_kernel
def test_the_whole_step_lowers_with_the_kernel_in_linear_memory(platform):
    (short, replica), (long, _) = (lowered_step(platform, width) for width in (2048, 8192))
    assert CALLS[platform] in short
    assert largest_tensor(long) <= 4 * largest_tensor(short)
    assert largest_tensor(long) < 8192**2
    assert len(re.findall("jax.buffer_donor|tf.aliasing_output", short)) == len(replica.state_spec)


@each_kernel
def test_t5s_step_lowers_with_plain_attention(platform):
    text, _ = lowered_step(platform, model_name="t5", remat=True, optimizer_name="adamw")
    assert CALLS[platform] not in text
    assert largest_tensor(text) >= 512**2


@each_kernel
def test_the_search_lowers(platform):
    values = {"beam_size": 4, "no_repeat_ngram_size": 2, "temperature": 1.0, "top_p": 0.9}
    model, params = fitted(KERNELS[platform](), training=False, attention="fused", **values)
    search = ops.using("jax")(Search.from_params(model, params).whole)
    weights = {name: np.zeros(s.shape, np.float32) for name, s in model.weight_specs().items()}
    inputs = (np.zeros(shape, np.int32) for shape in ([4, 96], [4], [4]))
    traced = jax.jit(search).trace(weights, *inputs)
    assert CALLS[platform] in traced.lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize(
    ("kernel", "values", "reason"),
    [
        (None, {}, "needs JAX, on a GPU"),
        (attention.Pallas(), {"attention_dropout": -1}, "set attention_dropout=0"),
        (attention.Pallas(), {"model_name": "t5"}, "T5's bias"),
        (attention.Pallas(), {"num_heads": 16}, "not 8"),
        (attention.Splash(), {"num_heads": 4}, "not 32"),
    ],
)
def test_only_what_keeps_the_result_is_fused(kernel, values, reason, log):
    assert not fitted(kernel, use_bfloat16=True, **values)[0].attention_kernel
    assert not kernel or re.search(f"Attention is plain: .*{reason}", log.text)
    with pytest.raises(UserError, match=f"cannot be fused: .*{reason}"):
        fitted(kernel, attention="fused", **values)


def test_what_auto_chooses(log):
    kernel = attention.Pallas()
    assert fitted(kernel, use_bfloat16=True)[0].attention_kernel is kernel
    assert "Attention is fused, by Pallas." in log.text
    assert not fitted(kernel, use_bfloat16=True, attention="plain")[0].attention_kernel
    assert not fitted(kernel)[0].attention_kernel
    assert not fitted(kernel, training=False, use_bfloat16=True)[0].attention_kernel
    # Nothing is dropped outside training.
    assert fitted(kernel, False, attention="fused", attention_dropout=0.1)[0].attention_kernel

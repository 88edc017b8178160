"""Fused attention. Splash's own code is interpreted here, and cuDNN has a stand-in."""

import dataclasses
import math
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pegasus.backend.attention import AttentionCall, AttentionNeeds
from pegasus.data import packing
from pegasus.data.packing import Example
from pegasus.errors import UserError
from pegasus.inference.search import Search
from pegasus.models import architectures, fusing
from pegasus.training.step import Replica, Step
from tests import support
from tests.support import TINY, reference_params

jax = pytest.importorskip("jax")
attention = pytest.importorskip("pegasus.backend.jax.attention")
loop = pytest.importorskip("pegasus.backend.jax.loop")
library = pytest.importorskip("jax._src.cudnn.fused_attention_stablehlo")
stand_in = pytest.importorskip("tests.backend.cudnn").stand_in_for_cudnn

OFFSETS, MASK = attention.Cudnn(), attention.Cudnn(by_offsets=False)
KERNELS = {"offsets": OFFSETS, "mask": MASK, "splash": attention.Splash(interpret=True)}
FUSABLE = TINY | {"hidden_size": 128, "num_heads": 2, "attention_dropout": 0.0}
NEEDS = AttentionNeeds(2, 16, "bfloat16", dropout_rate=0.1, bias_width=512)


@pytest.fixture(autouse=True)
def cudnn(monkeypatch):
    monkeypatch.setattr(library, "dot_product_attention", stand_in)


@pytest.fixture
def unchecked(monkeypatch):
    monkeypatch.setattr(fusing, "failure", lambda *_: "")


def random_batch(seed, input_width, target_width, least=1):
    """Rows of several examples. The last row is all padding."""
    rng = np.random.default_rng(seed)

    def example(share):
        inputs = rng.integers(least, input_width // share + 1)
        targets = rng.integers(1, target_width // share + 1)
        return Example(*(rng.integers(2, 454, length) for length in (inputs, targets)))

    rows = [[example(count) for _ in range(count)] for count in (1, 4)]
    return packing.to_arrays(rows, 3, input_width, target_width)


def device_with(*kernels):
    return dataclasses.replace(support.cpu(engine="jax"), attention_kernels=kernels)


def fitted(*kernels, training=True, **values):
    params = reference_params(**FUSABLE | values)
    model = architectures.build_model(params, 454)
    return architectures.for_device(model, params, device_with(*kernels), training=training), params


def error(ours, expected):
    return np.linalg.norm(ours - expected) / np.linalg.norm(expected)


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "needs", "tolerance"),
    [
        ("offsets", NEEDS, 0.01),
        ("mask", NEEDS._replace(precision="tensorfloat32"), 0.001),
        ("splash", AttentionNeeds(2, 64, "float32"), 1e-5),
        ("splash", AttentionNeeds(1, 64, "bfloat16"), 0.02),
    ],
)
def test_values_and_gradients_are_those_of_plain_attention(name, needs, tolerance, monkeypatch):
    monkeypatch.setattr(fusing, "_MOST_ERROR", tolerance)
    assert fusing.failure(KERNELS[name], needs, device_with()) == ""


@pytest.mark.long
def test_splash_agrees_where_it_has_too_many_blocks_to_fuse_its_gradient(monkeypatch):
    monkeypatch.setattr(fusing, "_MOST_ERROR", 1e-5)
    monkeypatch.setattr(fusing, "_WIDTHS", (600, 71))
    assert fusing.failure(KERNELS["splash"], AttentionNeeds(1, 64, "float32"), device_with()) == ""


@given(
    st.lists(
        st.lists(st.tuples(st.integers(1, 4), st.integers(1, 3)), max_size=3),
        min_size=3,
        max_size=3,
    )
)
def test_the_offsets_pair_each_target_with_its_input(lengths):
    rows = [[Example(*(np.ones(n, np.int32) for n in pair)) for pair in row] for row in lengths]
    (_, inputs, _), (_, targets, _) = packing.to_arrays(rows, 3, 12, 10)

    def handed(call):
        """Returns the slots of each segment of queries and of keys, as JAX passes them on."""
        given = {}
        library.dot_product_attention = lambda q, *_, **named: given.update(named) or q
        keys = call.segments if call.key_segments is None else call.key_segments
        q, k = (np.zeros((*side.shape, 1, 1), np.float16) for side in (call.segments, keys))
        OFFSETS.for_rows(3)._by_offsets(call, q, k, k)
        spans = (given[name] for name in ("q_seqlen", "kv_seqlen", "q_offsets", "kv_offsets"))
        sizes, key_sizes, firsts, key_firsts = map(
            np.ravel, library._fix_seqlen_offsets(*spans, q, k)
        )
        sides = zip(firsts, sizes, key_firsts, key_sizes, strict=False)
        return [(list(range(a, a + m)), list(range(b, b + n))) for a, m, b, n in sides if m or n]

    def slots(segments, number):
        return np.flatnonzero(segments == number).tolist()

    numbers = range(1, targets.max() + 1)
    assert handed(AttentionCall(targets, inputs)) == [
        (slots(targets, n), slots(inputs, n)) for n in numbers
    ]
    own, keys = zip(*handed(AttentionCall(inputs)), strict=True)
    assert own == keys and np.concatenate(own).tolist() == list(range(inputs.size))
    assert all(slots(inputs, number) in own for number in numbers)


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "values", "tolerance"),
    [
        ("splash", {"remat": True}, 1e-4),
        ("offsets", {"model_name": "t5", "remat": True}, 3e-3),
        ("offsets", {"model_name": "pegasus_x", "global_tokens": 2, "block_size": 8}, 3e-3),
        ("mask", {"model_name": "bart"}, 3e-3),
        ("offsets", {"model_name": "llama", "num_encoder_layers": 0, "num_kv_heads": 1}, 3e-3),
        ("splash", {"model_name": "llama", "num_encoder_layers": 0, "num_kv_heads": 1}, 1e-4),
    ],
    ids=str,
)
def test_a_model_has_the_same_loss_and_gradients(name, values, tolerance):
    params = reference_params(**FUSABLE | {"activation": "gelu"} | values)
    model = architectures.build_model(params, 454)
    rng, batches = np.random.default_rng(0), [random_batch(1, 47, 15, least=3)]
    weights = {name: s.initializer(rng, s.shape) for name, s in model.weight_specs().items()}
    (loss, fused), (expected, plain) = (
        support.gradients(Step(each, params, 8), weights, batches, engine="jax")
        for each in (dataclasses.replace(model, attention_kernel=KERNELS[name].for_rows(4)), model)
    )
    assert loss == pytest.approx(expected, rel=tolerance / 10)
    assert error(support.flat(fused), support.flat(plain)) < tolerance


@pytest.mark.long
@pytest.mark.parametrize("name", KERNELS)
def test_several_targets_of_an_input_are_kept_apart(name):
    from tests.models.test_several_targets import EXAMPLES

    params = reference_params(**FUSABLE, objective="slic", activation="gelu")
    model, rng = architectures.build_model(params, 454), np.random.default_rng(0)
    weights = {name: s.initializer(rng, s.shape) for name, s in model.weight_specs().items()}
    batches = [packing.to_arrays([EXAMPLES[:1], EXAMPLES[1:]], 3, 48, 44)]
    fused, plain = (
        support.gradients(Step(each, params, 8), weights, batches, engine="jax")[1]
        for each in (dataclasses.replace(model, attention_kernel=KERNELS[name].for_rows(12)), model)
    )
    assert error(support.flat(fused), support.flat(plain)) < 3e-3


@pytest.mark.parametrize("size", [1e-9, 1e6])
def test_float16_keeps_gradients_of_any_size(size):
    x = np.float32([0.3, -1.7])
    square = attention._in_float16(lambda segments, x: x * x)
    gradient = jax.grad(lambda x: size * square([np.int32(1)], x).sum())(x)
    np.testing.assert_allclose(gradient, 2 * size * x, rtol=1e-3)


def test_each_attention_of_a_step_has_a_seed_of_its_own(unchecked, monkeypatch):
    seeds = []
    monkeypatch.setattr(
        library, "dot_product_attention", lambda q, *_, seed, **__: seeds.append(seed) or q
    )
    for seed in (0, 1):
        values = {"num_decoder_layers": 2, "attention_dropout": 0.1, "seed": seed}
        traced_step(*fitted(OFFSETS, precision="bfloat16", **values))
    assert len(set(seeds)) == len(seeds) == 10


def forgets_the_offsets(*inputs, mask_type, scale, **named):
    kind = library.MaskType.CAUSAL if "CAUSAL" in mask_type.name else library.MaskType.NO_MASK
    return stand_in(*inputs, mask_type=kind, scale=scale, mask=named.get("mask"))


def has_no_gradient_for_the_bias(q, k, v, *bias, **named):
    return stand_in(q, k, v, *map(jax.lax.stop_gradient, bias), **named)


def drops_nothing(*inputs, dropout_rate=0, **named):
    return stand_in(*inputs, **named)


def does_not_scale(*inputs, dropout_rate=0, **named):
    return stand_in(*inputs, dropout_rate=dropout_rate, **named) * (1 - dropout_rate)


def draws_again_for_the_gradient(*inputs, seed=0, **named):
    forward, backward = (stand_in(*inputs, seed=seed + n, **named) for n in range(2))
    return jax.lax.stop_gradient(forward - backward) + backward


def is_refused(*inputs, **named):
    raise RuntimeError("No valid execution plans")


@pytest.mark.long
@pytest.mark.parametrize(
    ("broken", "reason"),
    [
        (forgets_the_offsets, "differs from plain attention by .* in the values, in self-att"),
        (has_no_gradient_for_the_bias, "in the bias gradients"),
        (drops_nothing, "drops the same weights in every step"),
        (does_not_scale, "changes the mean"),
        (draws_again_for_the_gradient, "drops other weights for the gradient"),
        (is_refused, "does not compile or run .*No valid execution plans"),
    ],
)
def test_the_check_notices(broken, reason, monkeypatch):
    monkeypatch.setattr(library, "dot_product_attention", broken)
    assert re.search(reason, fusing.failure(OFFSETS, NEEDS, device_with()))


@pytest.mark.long
def test_a_kernel_that_fails_gives_way_to_the_next_and_then_to_plain_attention(monkeypatch, log):
    monkeypatch.setattr(library, "dot_product_attention", forgets_the_offsets)
    assert fitted(OFFSETS, MASK, precision="bfloat16")[0].attention_kernel is MASK
    assert re.search("WARNING.*cuDNN with offsets differs from plain attention", log.text)
    monkeypatch.setattr(library, "dot_product_attention", is_refused)
    assert not fitted(OFFSETS, MASK, precision="bfloat16")[0].attention_kernel
    assert "Attention is plain: cuDNN with a mask does not compile" in log.text
    with pytest.raises(UserError, match="cannot be fused: cuDNN with offsets does not compile"):
        fitted(OFFSETS, precision="bfloat16", attention="fused")


@pytest.mark.long
def test_a_run_with_all_that_a_gpu_gets_is_the_plain_run(unchecked, tmp_path, monkeypatch, log):
    """Through the trainer, the evaluation and the search, with the CPU called a GPU."""
    from pegasus.backend.jax import device

    values = TINY | {
        "dropout": 0.0,
        "dev_pattern": support.DEV,
        "beam_size": 2,
        "max_decode_len": 11,
    }
    options = {"engine": "jax", "save_summary_steps": 1, "train_warmup_steps": 0}
    options["train_init_checkpoint"] = support.CHECKPOINT
    params = reference_params(**values | {"num_encoder_layers": 2, "num_decoder_layers": 2})
    support.train(tmp_path / "cpu", params, 6, results=tmp_path / "cpu.json", **options)
    monkeypatch.setattr(device, "_local_devices", lambda options: ("GPU", jax.devices()[:1]))
    monkeypatch.setattr(device.JaxDevice, "has_bfloat16", True)
    monkeypatch.setattr(attention, "kernels_for", lambda device: [OFFSETS])
    support.train(tmp_path / "gpu", params, 6, results=tmp_path / "gpu.json", **options)
    assert "parameters in tensorfloat32" in log.text and "fused, by cuDNN with offsets" in log.text
    runs = tmp_path / "gpu", tmp_path / "cpu"
    np.testing.assert_allclose(*([x["loss"] for x in support.metrics(run)] for run in runs), 2e-3)
    ours, expected = (support.evaluations(run)[-1]["results"]["dev"] for run in runs)
    assert ours["settings"]["precision"] == "tensorfloat32"
    assert ours["loss"] == pytest.approx(expected["loss"], rel=2e-3)
    assert ours["rouge1-F"] == pytest.approx(expected["rouge1-F"], abs=0.02)


def traced_step(model, params, width=64):
    replica = Replica(Step(model, params, 2), packing.FixedLayout(2, width, 32, 4), 1)
    return loop.traced_step(replica, loop.Partitioner.of(jax.devices()[:1]), {}), replica


def lowered_for_a_tpu(width=512, **values):
    traced, replica = traced_step(*fitted(attention.Splash(), use_bfloat16=True, **values), width)
    return traced.lower(lowering_platforms=("tpu",)).as_text(), replica


def largest_tensor(text):
    shapes = set(re.findall(r"tensor<((?:\d+x)+)", text))
    return max(math.prod(map(int, shape.split("x")[:-1])) for shape in shapes)


def test_the_whole_step_lowers_with_splash_in_linear_memory(unchecked):
    (short, replica), (long, _) = (lowered_for_a_tpu(width) for width in (2048, 8192))
    assert "tpu_custom_call" in short and "splash_mha_dq" not in short
    assert largest_tensor(long) <= 4 * largest_tensor(short)
    assert largest_tensor(long) < 8192**2
    assert len(re.findall("jax.buffer_donor|tf.aliasing_output", short)) == len(replica.state_spec)


def test_t5s_step_lowers_for_a_tpu_with_plain_attention():
    text, _ = lowered_for_a_tpu(model_name="t5", remat=True, optimizer_name="adamw")
    assert "tpu_custom_call" not in text
    assert largest_tensor(text) >= 512**2


def test_the_search_lowers_with_splash(unchecked):
    values = {"beam_size": 4, "no_repeat_ngram_size": 2, "temperature": 1.0, "top_p": 0.9}
    model, params = fitted(attention.Splash(), training=False, attention="fused", **values)
    search = device_with().jitted(Search.from_params(model, params).whole, "float32")
    weights = {name: np.zeros(s.shape, np.float32) for name, s in model.weight_specs().items()}
    traced = search.trace(weights, *(np.zeros(shape, np.int32) for shape in ([4, 96], [4], [4])))
    assert "tpu_custom_call" in traced.lower(lowering_platforms=("tpu",)).as_text()


@pytest.mark.parametrize(
    ("kernels", "values", "reason"),
    [
        ([], {}, "needs JAX, on a GPU"),
        ([OFFSETS, MASK], {"num_heads": 32}, "not 4"),
        ([OFFSETS], {"model_name": "t5", "max_input_len": 4096}, "too much memory above 2,048"),
        ([OFFSETS], {"precision": "float32"}, "float32"),
        (
            [OFFSETS],
            {"model_name": "t5gemma", "attention_soft_cap": 50},
            "no sliding window or soft",
        ),
        ([attention.Splash()], {"attention_dropout": -1}, "set attention_dropout=0"),
        ([attention.Splash()], {"model_name": "t5"}, "no bias"),
        ([attention.Splash()], {"num_heads": 4}, "not 32"),
    ],
)
def test_only_what_keeps_the_result_is_fused(kernels, values, reason, log):
    values = {"precision": "bfloat16"} | values
    assert not fitted(*kernels, **values)[0].attention_kernel
    assert not kernels or re.search(f"Attention is plain: .*{reason}", log.text)
    with pytest.raises(UserError, match=f"cannot be fused: .*{reason}"):
        fitted(*kernels, attention="fused", **values)


def test_what_auto_chooses(unchecked, log):
    for values in ({"attention_dropout": -1}, {"model_name": "t5"}, {"training": False}):
        assert fitted(OFFSETS, MASK, precision="bfloat16", **values)[0].attention_kernel is OFFSETS
    assert "Attention is fused, by cuDNN with offsets." in log.text
    assert not fitted(OFFSETS, precision="bfloat16", attention="plain")[0].attention_kernel
    # Nothing is dropped outside training.
    values = {"precision": "bfloat16", "attention_dropout": 0.1}
    assert fitted(attention.Splash(), training=False, **values)[0].attention_kernel

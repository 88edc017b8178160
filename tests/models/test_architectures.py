"""Each architecture gets the same step, layouts and search. tests/peers has their arithmetic."""

import dataclasses
import functools

import numpy as np
import pytest

from pegasus.backend import tf
from pegasus.checkpoints.initial import InitialCheckpoint
from pegasus.data import packing
from pegasus.data.packing import Example
from pegasus.errors import UserError
from pegasus.models import attention
from pegasus.models.architectures import build_model
from pegasus.models.dropout import Dropout
from pegasus.models.interface import Rows
from pegasus.models.pegasus_x import GLOBAL_EMBEDDING
from pegasus.training.step import Step
from tests import support
from tests.support import metrics, needs_xla, padded_rows, reference_params

T5 = {"model_name": "t5", "gated_ffn": True, "tie_embeddings": False, "head_size": 6}
T5 |= {"relative_buckets": 8, "relative_max_distance": 12}
PEGASUS_X = {"model_name": "pegasus_x", "block_size": 6, "global_tokens": 3}
BART = {"model_name": "bart", "learned_positions": 48, "decoder_start": "pad", "start_id": 1}
LLAMA = {"model_name": "llama", "num_encoder_layers": 0, "num_kv_heads": 2, "qk_norm": True}
T5GEMMA = {"model_name": "t5gemma", "num_kv_heads": 1, "num_encoder_layers": 1, "sliding_window": 4}
T5GEMMA |= {"attention_soft_cap": 2.0, "logits_soft_cap": 3.0, "tie_embeddings": False}
VALUES = {
    "llama": LLAMA | {"tie_embeddings": False},
    "t5gemma": T5GEMMA,
    "t5": T5,
    "bart": BART | support.TINY | {"max_decode_len": 16},
    "pegasus_x": PEGASUS_X | {"num_decoder_layers": 1},
}
each_model = pytest.mark.parametrize("name", VALUES)
RNG = np.random.default_rng(0)
EXAMPLES = [Example(RNG.integers(2, 454, 7 * n), RNG.integers(2, 454, 3 * n)) for n in range(1, 6)]
PACKED = packing.FixedLayout(2, 60, 30).pack(EXAMPLES)


@functools.cache
def made(name):
    model, rng = build_model(reference_params(**VALUES[name]), 454), np.random.default_rng(0)
    return model, {n: s.initializer(rng, s.shape) for n, s in model.weight_specs().items()}


def gradient(name, batches, pieces=1, engine="tensorflow", queries_at_once=0, **values):
    model, weights = made(name)
    kernels = values.pop("has_bfloat16_kernels", False)
    model = dataclasses.replace(
        model, queries_at_once=queries_at_once, has_bfloat16_kernels=kernels
    )
    step = Step(model, reference_params(**VALUES[name], **{"dropout": 0.0} | values), 8)
    _, gradients = support.gradients(step, weights, batches, pieces, engine)
    assert all(np.any(gradients[name]) for name in weights)
    # JAX sorts a dictionary's keys, and TensorFlow keeps their order.
    return support.flat({each: gradients[each] for each in weights})


@functools.cache
def unpacked(name):
    return gradient(name, [packing.to_arrays([[e] for e in EXAMPLES], len(EXAMPLES), 40, 16)])


def assert_close(actual, expected):
    assert np.linalg.norm(actual - expected) < 1e-4 * np.linalg.norm(expected)


@each_model
@pytest.mark.parametrize("layout", [packing.FittedLayout(128), packing.FixedLayout(2, 60, 30)])
def test_packing_changes_no_gradient(name, layout):
    assert_close(gradient(name, layout.pack(EXAMPLES)), unpacked(name))


@each_model
def test_scores_in_bfloat16_add_little_to_its_error(name):
    wide, narrow = (
        gradient(name, PACKED, precision="bfloat16", has_bfloat16_kernels=has) - unpacked(name)
        for has in (False, True)
    )
    assert (wide != narrow).any()
    assert np.linalg.norm(narrow) < 1.5 * np.linalg.norm(wide)


@each_model
def test_saving_memory_changes_no_gradient_even_with_dropout(name):
    saving = gradient(name, PACKED[:1], 3, remat=True, dropout=0.3)
    assert_close(saving, gradient(name, PACKED[:1], dropout=0.3))


@support.needs_jax
@each_model
def test_both_engines_give_one_gradient(name):
    whole = [packing.to_arrays([EXAMPLES[:3], EXAMPLES[3:]], 2, 64, 30)]
    assert_close(gradient(name, whole, 2, "jax", remat=True), unpacked(name))


@support.on_both_engines
@pytest.mark.parametrize("name", ["t5", "t5gemma"])
def test_attention_in_blocks_changes_no_gradient(name, engine):
    whole = [packing.to_arrays([EXAMPLES[:3], EXAMPLES[3:]], 2, 64, 31)]
    assert_close(gradient(name, whole, 1, engine, queries_at_once=25, remat=True), unpacked(name))


@pytest.mark.long
@needs_xla
@pytest.mark.parametrize(("name", "queries_at_once"), [("t5", 25), ("pegasus_x", 0), ("llama", 0)])
def test_xla_compiles_the_gradient_of_blocks(name, queries_at_once):
    model, weights = made(name)
    model = dataclasses.replace(model, queries_at_once=queries_at_once)
    step = Step(model, reference_params(**VALUES[name], dropout=0.0), 8)
    sides = packing.to_arrays([EXAMPLES[:3], EXAMPLES[3:]], 2, 64, 31)
    compiled = tf.function(step.gradients, jit_compile=True, autograph=False)
    _, gradients = compiled(weights, *(Rows(*side) for side in sides), np.int32([1, 2]), 1)
    assert_close(support.flat({each: gradients[each] for each in weights}), unpacked(name))


def test_blocks_drop_the_same_weights_for_the_gradient_and_each_their_own():
    rows = tf.nest.map_structure(tf.constant, padded_rows(np.ones([1, 32])))
    zeros, values = tf.zeros([1, 1, 32, 32]), tf.eye(32)[None, None]
    with tf.GradientTape() as tape:
        tape.watch(values)
        blocks = attention.blocks_of(16, rows, rows, False)
        kept = attention.attend(zeros, zeros, values, blocks, Dropout(0.5, tf.constant([1, 2])), "")
    assert set(kept.numpy().ravel()) == {0, 2 / 32}
    assert (kept[:16] != kept[16:]).numpy().any()
    np.testing.assert_allclose(tape.gradient(kept, values, tf.eye(32))[0, 0], kept.numpy().T)


def test_blocks_are_for_long_inputs_or_targets():
    lengths = [{"max_input_len": 1024}, {"max_input_len": 1025}, {"max_target_len": 2000}]
    models = [build_model(reference_params(**values), 454) for values in lengths]
    assert [model.queries_at_once for model in models] == [0, 256, 256]


@pytest.mark.long
@each_model
@pytest.mark.parametrize("way", support.WAYS)
def test_the_cache_gives_what_a_whole_pass_gives(name, way):
    (model, weights), inputs = made(name), [example.inputs for example in EXAMPLES[:4]]
    values = VALUES[name] | {"min_decode_len": 16, "max_decode_len": 16}
    decoded = support.decode(model, weights, inputs, 4, **way, **values)
    rows = padded_rows(np.array([np.pad(ids, (0, 35 - len(ids))) for ids in inputs]))
    targets = padded_rows(np.ones_like(decoded))._replace(ids=decoded)
    logits = support.forward(model, weights, rows, targets).copy()
    logits[:, 1] = -np.inf
    assert logits.argmax(1).tolist() == decoded.ravel().tolist()


@pytest.mark.long
def test_a_pegasus_checkpoint_warm_starts_pegasus_x(tmp_path, log):
    params = reference_params(**PEGASUS_X, learning_rate=0.001, dropout=0.0)
    options = {"train_init_checkpoint": str(support.CHECKPOINT), "save_summary_steps": 1}
    support.train(tmp_path / "x", params, 3, **options)
    assert "5 more were made from those" in log.text
    assert "left random" not in log.text
    old, new = support.reference_model()[1], support.tensors(tmp_path / "x/model.ckpt-0")
    np.testing.assert_equal({name: new[name] for name in old}, old)
    scope = "encoder/layer_1/self_attention"
    np.testing.assert_equal(new[f"{scope}/global/LayerNorm/beta"], old[f"{scope}/LayerNorm/beta"])
    distances = np.abs(new[GLOBAL_EMBEDDING][:, None] / 32**0.5 - old["embeddings/weights"])
    assert distances.max(2).min(1).max() < 1e-6
    assert metrics(tmp_path / "x")[0]["loss"] < np.log(454)
    back = reference_params(model_name="transformer")
    with pytest.raises(UserError, match="model_name=pegasus_x"):
        support.train(tmp_path / "back", back, 1, train_init_checkpoint=tmp_path / "x")
    with pytest.raises(UserError, match=r"Set .*model_name=transformer"):
        support.train(tmp_path / "bart", reference_params(model_name="bart"), 1, **options)


def test_a_published_pegasus_warm_starts_pegasus_x(tmp_path):
    trained = support.opened(support.reference_run(tmp_path / "run"))
    initial = InitialCheckpoint.open(
        f"hf:{support.exported(trained, 'huggingface', tmp_path / 'x')}"
    )
    params = initial.adopt_architecture(reference_params(**PEGASUS_X, max_input_len=16_384))
    initial.check(params, trained.vocabulary, strict=False)
    model, rng = build_model(params, 454), np.random.default_rng(0)
    assert (type(model).__name__, model.block_size, model.hidden_size) == ("PegasusX", 6, 32)
    for name, spec in model.weight_specs().items():
        assert initial.weight(name, model, rng).shape == spec.shape


@pytest.mark.long
@pytest.mark.parametrize("xla", [False, pytest.param(True, marks=needs_xla)])
def test_replicas_train_as_one_device_does(tmp_path, xla):
    values = T5 | support.TINY | {"dropout": 0.0, "train_steps": 6}
    alone, spread = tmp_path / "alone", tmp_path / "spread"
    support.train(alone, reference_params(**values, batch_size=8), None, save_summary_steps=1)
    flags = [*support.train_flags(spread, **values, batch_size=4), "--save_summary_steps=1"]
    result = support.pegasus("train", *flags, "--num_shards=2", "--cpu_replicas=2", f"--xla={xla}")
    assert result.returncode == 0, result.stderr
    losses = [[line["loss"] for line in metrics(model_dir)] for model_dir in (alone, spread)]
    np.testing.assert_allclose(*losses, rtol=1e-4)
    assert losses[0][-1] < losses[0][0]

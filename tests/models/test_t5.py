"""T5 gets the same step, layouts, search and replicas. tests/peers has its arithmetic."""

import numpy as np
import pytest

from pegasus.data import packing
from pegasus.data.packing import Example
from pegasus.models.t5 import T5
from pegasus.training.step import Step
from tests import support
from tests.support import PEGASUS, metrics, needs_xla, padded_rows, reference_params, run

VALUES = {"model_name": "t5", "gated_ffn": True, "tie_embeddings": False, "head_size": 6}
VALUES |= {"relative_buckets": 8, "relative_max_distance": 12}
MODEL = T5.from_params(reference_params(**VALUES), 454)
RNG = np.random.default_rng(0)
WEIGHTS = {n: s.initializer(RNG, s.shape) for n, s in MODEL.weight_specs().items()}
EXAMPLES = [Example(RNG.integers(2, 454, 7 * n), RNG.integers(2, 454, 3 * n)) for n in range(1, 6)]


def gradient(batches, pieces=1, engine="tensorflow", **values):
    step = Step(MODEL, reference_params(**VALUES, **{"dropout": 0.0} | values), 8)
    _, gradients = support.gradients(step, WEIGHTS, batches, pieces, engine)
    assert all(np.any(each) for each in gradients.values())
    return support.flat(gradients)


def assert_close(actual, expected):
    assert np.linalg.norm(actual - expected) < 1e-4 * np.linalg.norm(expected)


@pytest.mark.parametrize("layout", [packing.FittedLayout(128), packing.FixedLayout(2, 60, 30)])
def test_packing_changes_no_gradient(layout):
    padded = packing.to_arrays([[example] for example in EXAMPLES], len(EXAMPLES), 40, 16)
    assert_close(gradient(layout.pack(EXAMPLES)), gradient([padded]))


def test_saving_memory_changes_no_gradient_even_with_dropout():
    batches = packing.FixedLayout(2, 60, 30).pack(EXAMPLES)
    assert_close(gradient(batches, 3, remat=True, dropout=0.3), gradient(batches, dropout=0.3))


@support.needs_jax
def test_both_engines_give_one_gradient():
    batches = packing.FixedLayout(2, 60, 30).pack(EXAMPLES)
    assert_close(gradient(batches, 2, "jax", remat=True), gradient(batches))


@pytest.mark.long
@pytest.mark.parametrize("way", support.WAYS)
def test_the_cache_gives_what_a_whole_pass_gives(way):
    inputs = [example.inputs for example in EXAMPLES]
    decoded = support.decode(MODEL, WEIGHTS, inputs, 5, **way, min_decode_len=16)
    rows = padded_rows(np.array([np.pad(ids, (0, 35 - len(ids))) for ids in inputs]))
    targets = padded_rows(np.ones_like(decoded))._replace(ids=decoded)
    logits = support.forward(MODEL, WEIGHTS, rows, targets).copy()
    logits[:, 1] = -np.inf
    assert logits.argmax(1).tolist() == decoded.ravel().tolist()


@pytest.mark.long
@pytest.mark.parametrize("xla", [False, pytest.param(True, marks=needs_xla)])
def test_replicas_train_as_one_device_does(tmp_path, xla):
    values = VALUES | support.TINY | {"dropout": 0.0, "train_steps": 6}
    alone, spread = tmp_path / "alone", tmp_path / "spread"
    support.train(alone, reference_params(**values, batch_size=8), None, save_summary_steps=1)
    flags = [*support.train_flags(spread, **values, batch_size=4), "--save_summary_steps=1"]
    result = run(*PEGASUS, "train", *flags, "--num_shards=2", "--cpu_replicas=2", f"--xla={xla}")
    assert result.returncode == 0, result.stderr
    losses = [[line["loss"] for line in metrics(model_dir)] for model_dir in (alone, spread)]
    np.testing.assert_allclose(*losses, rtol=1e-4)
    assert losses[0][-1] < losses[0][0]

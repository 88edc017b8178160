"""The forms of the step and the search that a GPU gets, against the usual ones, on a CPU."""

import dataclasses

import numpy as np
import pytest

from pegasus.backend import ops
from pegasus.data.packing import FixedLayout
from pegasus.inference.search import Search
from pegasus.models import layers, loss
from pegasus.models.architectures import build_model, with_padded_table
from pegasus.training.batches import make_batches
from pegasus.training.state import TrainState
from pegasus.training.step import Step
from tests import support
from tests.support import TINY, reference_params

pytestmark = support.needs_jax


def examples(count):
    return [support.encoder()(*pair) for pair in support.dev_pairs()[:count]]


def trained(step, layout, batches, engine="jax", compiled=None):
    state = TrainState(step, support.cpu(True, engine=engine))
    loop = state.loop(compiled or layout)
    results = loop.run(make_batches([layout.deal(b, 1) for b in batches], [0.01] * 3), 0, id)
    return (
        np.array([results.summed_losses, results.gradient_norms]),
        state.variables.on_host(step.state_shapes()),
        loop,
    )


def assert_same(ours, expected):
    np.testing.assert_allclose(ours[0], expected[0], rtol=1e-5)
    for name, value in expected[1].items():
        assert np.linalg.norm(ours[1][name] - value) <= 1e-4 * np.linalg.norm(value), name


@pytest.mark.long
@pytest.mark.parametrize(
    ("engine", "values"),
    [
        ("jax", {"weight_decay": 0.1, "weight_averaging_decay": 0.5}),
        ("jax", {"optimizer_name": "adamw"}),
        ("tensorflow", {}),
    ],
    ids=str,
)
def test_weights_that_are_updated_together_change_as_they_do_alone(engine, values):
    params = reference_params(**TINY, **values, max_gradient_norm=0.5)
    alone = Step(build_model(params, 454), params, 3)
    together = dataclasses.replace(alone, model=dataclasses.replace(alone.model, on_gpu=True))
    assert len(together._update_groups()) < len(alone._update_groups()) / 3
    layout, batches = FixedLayout(3, 48, 16), [examples(3)] * 3
    assert_same(*(trained(step, layout, batches, engine) for step in (together, alone)))


@pytest.mark.long
def test_each_step_takes_the_smallest_program_that_it_fits_in():
    params = reference_params(**TINY)
    step = Step(build_model(params, 454), params, 6)
    layout = FixedLayout(2, 48, 16, examples_a_row=1, fewer_rows=(1,))
    batches = [examples(2), examples(6), examples(1)]
    both = trained(step, layout, batches)
    # Like a host that must take the loop for another's sake, this one gets too few rows for it.
    looping = trained(step, layout, batches, compiled=FixedLayout(2, 48, 16, overflow_share=1.0))
    assert_same(both, looping)
    assert [run[2]._program.cache_info().currsize for run in (both, looping)] == [3, 1]


@support.on_both_engines
@pytest.mark.parametrize("centres", [True, False])
def test_the_narrow_norm_has_the_usual_values_and_gradients(centres, engine):
    rng = np.random.default_rng(0)
    x, upstream, weights = (rng.standard_normal((n, 64), np.float32) for n in (9, 9, 2))
    x[0], x[1:] = 0, 30 * x[1:] + 20

    def results(norm):
        def summed(inputs):
            upstream, x, (gamma, beta) = inputs
            return ops.sum(upstream * norm(x, gamma, beta if centres else None))

        inputs = upstream, x, tuple(weights)
        return support.computed(engine, lambda x: ops.value_and_gradient(summed, x)[1], inputs)

    def usual(x, gamma, beta):
        return layers.layer_norm(x, gamma, beta, 1.0) if centres else layers.rms_norm(x, gamma, 1.0)

    narrow = results(lambda *inputs: layers.narrow_norm(*inputs, 1.0, "bfloat16"))
    for ours, expected, bound in zip(narrow, results(usual), (1e-6, 2e-3, 4e-3), strict=True):
        assert np.linalg.norm(np.subtract(ours, expected)) < bound * np.linalg.norm(expected)


@pytest.mark.long
@pytest.mark.parametrize(
    ("engine", "values"),
    [
        ("jax", {"beam_size": 3, "max_decode_len": 5}),  # No beam has ended by then.
        ("jax", {"temperature": 1.0, "max_decode_len": 9, "force_eos": True}),
        ("tensorflow", {"beam_size": 3, "max_decode_len": 19, "beam_early_stopping": "always"}),
    ],
    ids=str,
)
def test_a_search_that_looks_less_often_whether_to_stop_finds_the_same(engine, values):
    (model, weights), params = support.reference_model(), reference_params(**values)
    ids = np.array([np.pad(inputs, (0, 48 - len(inputs))) for inputs, _ in examples(6)])
    inputs = ids, (ids > 0).sum(1, dtype=np.int32), np.arange(6, dtype=np.int32)
    usual = Search.from_params(model, params, candidates=params.beam_size)
    ours = dataclasses.replace(usual, model=dataclasses.replace(model, on_gpu=True), ids_at_once=8)

    def padded(weights, *inputs):
        return ours.ranked(with_padded_table(ours.model, weights), *inputs)

    found, expected = (
        support.computed(engine, f, weights, *inputs) for f in (padded, usual.ranked)
    )
    np.testing.assert_array_equal(found[0], expected[0])
    np.testing.assert_allclose(found[1], expected[1], rtol=1e-5)


def test_the_loss_has_fewer_pieces_on_a_device_with_more_memory():
    pieces = [loss.pieces_for(2048, 96_103, gib * 2**30) for gib in (0, 4, 17, 59, 60)]
    assert pieces == [3, 3, 2, 1, 1]

"""The gradients with frozen weights, LoRA and a teacher, against those of plain training."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pegasus.backend import ops, tf
from pegasus.backend.tensorflow.loop import tensor_specs
from pegasus.data import packing
from pegasus.errors import UserError
from pegasus.models.architectures import build_model
from pegasus.models.interface import Rows
from pegasus.models.pegasus import Transformer
from pegasus.models.trainable import NEW_ROWS, TrainableSet, lora_names, most_new_rows
from pegasus.objectives import Objective, Sums
from pegasus.training.step import Replica, Step
from tests import support
from tests.models.test_architectures import PACKED, VALUES, assert_close
from tests.support import TINY, flat, reference_params

MODELS = {"transformer": {}} | VALUES
BATCH = PACKED[:1]


def made(name, **values):
    """Returns a step, and a state none of whose weights is zero."""
    params = reference_params(**MODELS[name] | TINY | {"dropout": 0.0} | values)
    step, rng = Step(build_model(params, 454), params, 8), np.random.default_rng(0)
    specs = step.model.weight_specs() | step.trainable.trained
    noise = {n: 0.05 * rng.standard_normal(s.shape, np.float32) for n, s in specs.items()}
    return step, {n: np.float32(s.initializer(rng, s.shape) + noise[n]) for n, s in specs.items()}


def chosen(model="transformer", **values):
    params = reference_params(**MODELS[model] | values)
    return TrainableSet.choose(build_model(params, 454).weight_specs(), params)


def test_patterns_match_whole_parts_of_a_name():
    frozen = chosen(num_encoder_layers=11, freeze="encoder/layer_1, *_attention/k_proj").frozen
    assert {name.split("/")[1] for name in frozen if "k_proj" not in name} == {"layer_1"}
    assert sum("k_proj" in name for name in frozen) == 11 + 2 * 2
    assert set(chosen("bart", freeze="embeddings").frozen) == {
        *("embeddings/weights", "encoder/positions", "decoder/positions")
    }
    trained = chosen(lora_rank=2, lora_targets="q_proj", freeze="encoder layer_[1-9]").trained
    assert {name.rpartition("/q_proj")[0] for name in trained} == {
        *("decoder/layer_0/self_attention", "decoder/layer_0/memory_attention")
    }


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"freeze": "encodr"}, "matches no weight. The nearest names are encoder, "),
        ({"freeze": "encoder.layer.0"}, "nearest names are encoder/layer_0, "),
        ({"lora_rank": 2, "lora_targets": "out_proj"}, "no dense layer.* are output_proj, "),
        ({"lora_rank": 2, "lora_targets": "embeddings"}, "matches no dense layer"),
        ({"freeze": "*"}, "Nothing is left to train"),
        ({"lora_rank": 2, "lora_targets": "encoder", "freeze": "encoder"}, "more in lora_targets"),
    ],
)
def test_a_choice_that_makes_no_sense(values, message):
    with pytest.raises(UserError, match=message):
        chosen(**values)


@given(st.text("encodr/_*?[]-!01 ,\\", max_size=12))
def test_any_pattern_splits_the_weights_or_is_explained(pattern):
    params = reference_params(**TINY, freeze=pattern)
    specs = build_model(params, 454).weight_specs()
    try:
        found = TrainableSet.choose(specs, params)
    except UserError as error:
        assert "freeze" in str(error)
    else:
        assert sorted([*found.trained, *found.frozen]) == sorted(specs)


@pytest.mark.parametrize(("pieces", "remat"), [(1, False), (3, True)])
def test_freezing_changes_no_other_gradient(pieces, remat):
    step, state = made("t5", freeze="encoder logits layer_0/ffn", remat=remat)
    _, some = support.gradients(step, state, BATCH, pieces)
    _, whole = support.gradients(made("t5")[0], state, BATCH)
    assert "embeddings/weights" in some
    assert not any(name.startswith(("encoder", "logits")) for name in {*some, *step.state_shapes()})
    assert_close(flat(some), flat({name: whole[name] for name in some}))


def products(step, pieces):
    """Counts the matrix products that the gradients need, in the graph that TensorFlow runs."""
    specs = Replica(step, packing.FixedLayout(2, 60, 30), 1).state_spec
    sides = [Rows(*map(tf.constant, side)) for side in BATCH[0]]
    function = tf.function(
        lambda state: step.gradients(state, *sides, [1, 2], pieces), autograph=False
    )
    graph = function.get_concrete_function(tensor_specs(specs)).graph
    needed, waiting = set(), [tensor.op for tensor in graph.outputs]
    while waiting:
        if (op := waiting.pop()) not in needed:
            needed.add(op)
            waiting += [*(tensor.op for tensor in op.inputs), *op.control_inputs]
    return sum(op.type in ("Einsum", "MatMul") for op in needed)


def test_no_product_is_made_for_what_is_frozen():
    # The encoder has 6 dense layers and the decoder 10, and each piece makes logits.
    assert products(made("transformer")[0], 2) == 3 * (6 + 10 + 2)
    # No gradient is needed for the input of the decoder's first three, or for the memory.
    step, _ = made("transformer", freeze="encoder embeddings LayerNorm")
    assert products(step, 2) == 6 + (3 * 10 - 5) + 2 * 2


class Subclass(Transformer):
    """As a user's model, it is given merged kernels."""


@pytest.mark.parametrize(
    ("name", "engine", "remat"),
    [
        *((name, "tensorflow", name == "t5") for name in MODELS),
        ("subclass", "tensorflow", False),
        pytest.param("t5", "jax", True, marks=[support.needs_jax, pytest.mark.long]),
    ],
)
def test_lora_has_the_loss_and_the_gradients_of_the_merged_model(name, engine, remat):
    built_in = name.replace("subclass", "transformer")
    step, state = made(built_in, lora_rank=3, lora_alpha=6, remat=remat)
    if name == "subclass":
        step = dataclasses.replace(step, model=Subclass.from_params(step.params, 454))
    pairs = {kernel: lora_names(kernel) for kernel in state if kernel.endswith("kernel")}
    merged = state | {k: state[k] + 2 * state[a] @ state[b] for k, (a, b) in pairs.items()}
    expected_loss, whole = support.gradients(made(built_in)[0], merged, BATCH)
    loss, own = support.gradients(step, state, BATCH, 2, engine)
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    assert len(own) == 2 * len(pairs)
    for kernel, (a, b) in pairs.items():
        assert_close(own[a], 2 * whole[kernel] @ state[b].T)
        assert_close(own[b], 2 * state[a].T @ whole[kernel])


@pytest.mark.parametrize(
    ("name", "engine", "pieces"),
    [
        ("t5", "tensorflow", 2),
        ("bart", "tensorflow", 1),
        ("subclass", "tensorflow", 2),
        pytest.param("t5", "jax", 2, marks=[support.needs_jax, pytest.mark.long]),
    ],
)
def test_new_rows_have_the_gradient_of_the_whole_table(name, engine, pieces):
    built_in, count = name.replace("subclass", "transformer"), 200
    plain, state = made(built_in)
    tables = [name for name in state if name.endswith("/weights")]
    step = dataclasses.replace(
        made(built_in, lora_rank=2)[0], new_rows={n: state[n][-count:].shape for n in tables}
    )
    if name == "subclass":
        step = dataclasses.replace(step, model=Subclass.from_params(step.params, 454))
    apart = {name: np.zeros(s.shape, np.float32) for name, s in step.trainable.trained.items()}
    apart |= state | {name + NEW_ROWS: state[name][-count:] for name in tables}
    # The frozen table keeps the values that the rows started with.
    apart |= {name: np.concatenate([state[name][:-count], state[name][:count]]) for name in tables}
    expected_loss, whole = support.gradients(plain, state, BATCH)
    loss, own = support.gradients(step, apart, BATCH, pieces, engine)
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    assert not own.keys() & state.keys()
    for name in tables:
        assert whole[name][-count:].any()
        assert_close(own[name + NEW_ROWS], whole[name][-count:])


@pytest.mark.parametrize(("freeze", "apart"), [("", []), ("logits", ["logits/weights"])])
def test_only_a_frozen_table_has_its_new_rows_apart(freeze, apart):
    params = reference_params(**MODELS["t5"], add_tokens="< {", freeze=freeze)
    model = build_model(params, 456)
    found = TrainableSet.choose(model.weight_specs(), params, most_new_rows(model, params))
    assert found.with_new_rows == apart
    assert [found.trained[name + NEW_ROWS].shape for name in apart] == [(2, 32)] * len(apart)


def test_frozen_kernels_in_bfloat16_change_no_result():
    step, state = made("transformer", lora_rank=2, use_bfloat16=True)
    narrow = [name for name, spec in step.fixed_specs().items() if spec.dtype == "bfloat16"]
    assert narrow == [name for name in state if name.endswith("/kernel")]
    held = state | {name: state[name].astype(ml_dtypes.bfloat16) for name in narrow}
    np.testing.assert_equal(*(support.gradients(step, each, BATCH) for each in (held, state)))


def log_softmax(logits):
    logits = np.float64(logits)
    return logits - np.logaddexp.reduce(logits, 1, keepdims=True)


@pytest.mark.parametrize(
    ("engine", "pieces"),
    [
        ("tensorflow", 1),
        ("tensorflow", 3),
        pytest.param("jax", 3, marks=[support.needs_jax, pytest.mark.long]),
    ],
)
def test_a_teacher_adds_its_divergence(engine, pieces):
    values = {"teacher": "any", "teacher_weight": 0.7, "teacher_temperature": 3.0}
    (alone, state), (other, its) = made("bart", extra_biases=True, **values), made("t5")
    taught = dataclasses.replace(alone, teacher=other.model)
    both = state | {f"teacher/{name}": weight for name, weight in its.items()}
    loss, gradients = support.gradients(taught, both, BATCH, pieces, engine)
    plain_loss, plain = support.gradients(made("bart", extra_biases=True)[0], state, BATCH)

    sides = [Rows(*side) for side in BATCH[0]]
    ours, theirs = (
        log_softmax(support.forward(step.model, weights, *sides)[sides[1].segments.ravel() > 0] / 3)
        for step, weights in ((alone, state), (other, its))
    )
    divergence = np.sum(np.exp(theirs) * (theirs - ours))
    assert loss - plain_loss == pytest.approx(0.7 * 3**2 * divergence, rel=1e-3)
    added = 0.7 * 3 * np.sum(np.exp(ours) - np.exp(theirs), 0)
    assert_close(gradients["logits/bias"], plain["logits/bias"] + added)
    assert gradients.keys() == state.keys()


@pytest.mark.parametrize("pieces", [1, 3])
@support.on_both_engines
def test_an_objective_of_log_probabilities_gets_the_same_gradient(engine, pieces):
    class Summed(Objective):
        def sums(self, forward, params):
            return Sums(-ops.sum(forward.log_probs()), forward.token_count)

    step, state = made("bart", extra_biases=True, label_smoothing=0.0)
    expected_loss, expected = support.gradients(step, state, BATCH)
    vars(step)["objective"] = Summed()
    loss, gradients = support.gradients(step, state, BATCH, pieces, engine)
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    assert_close(*(support.flat({n: own[n] for n in state}) for own in (gradients, expected)))

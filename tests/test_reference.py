"""Agreement with outputs of the original PEGASUS. These tolerances are never to be widened."""

import itertools
import json

import numpy as np
import pytest

from pegasus.checkpoints.initial import InitialCheckpoint
from pegasus.data import packing, shuffling, sources
from pegasus.data.tokenizing import ExampleReader
from pegasus.models.dropout import Dropout
from pegasus.models.interface import Rows
from pegasus.models.loss import Forward
from pegasus.objectives.likelihood import Likelihood
from pegasus.optim.adafactor import Adafactor
from pegasus.optim.schedule import Schedule
from pegasus.training.batches import make_batches
from pegasus.training.state import TrainState
from pegasus.training.step import Replica, Step
from tests.support import (
    CHECKPOINT,
    JAX,
    REFERENCE,
    computed,
    cpu,
    decode,
    encoder,
    forward,
    needs_jax,
    needs_xla,
    on_both_engines,
    padded_rows,
    reference_model,
    reference_params,
    reference_vocabulary,
    tensors,
    unpadded,
    up_to_eos,
)

TOKENS = json.loads((REFERENCE / "tokens.json").read_text())
DECODES = json.loads((REFERENCE / "decodes.json").read_text())
FORWARD = np.load(REFERENCE / "forward.npz")
STEPS = np.load(REFERENCE / "steps.npz")
both_encoders = pytest.mark.parametrize("encoder_type", ["sentencepiece", "sentencepiece_newline"])


def pad(ids, length):
    return [*map(int, ids), *[0] * (length - len(ids))]


@both_encoders
def test_token_ids(encoder_type):
    vocab = reference_vocabulary(encoder_type)
    assert vocab.num_ids == TOKENS["vocab_size"]
    for case in TOKENS["encode"]:
        ids = vocab.encode(case["text"], case["max_len"])
        assert pad(ids, case["max_len"]) == case[encoder_type], case["name"]


@both_encoders
def test_ids_to_text(encoder_type):
    vocab = reference_vocabulary(encoder_type)
    for case in TOKENS["ids_to_text"]:
        # The original's defect: it writes an empty prediction as " <1> <0> <0> ".
        expected = "" if case["name"] == "eos_first_only" else case[encoder_type]
        assert vocab.decode(case["ids"]) == expected, case["name"]


@pytest.mark.parametrize("case", TOKENS["length_bucket"])
def test_length_buckets(case):
    row = json.loads((REFERENCE / "dev.jsonl").read_text().splitlines()[case["dev_index"]])
    lengths = case["max_input_len"], case["max_target_len"]
    names = "max_input_len", "max_target_len", "length_bucket_size"
    example = encoder(**{name: case[name] for name in names})(row["inputs"], row["targets"])
    assert list(map(pad, example, lengths)) == [case["inputs"], case["targets"]]


@pytest.mark.parametrize("kind", ["tfrecord", "jsonl"])
def test_ids_from_files_through_the_workers(kind):
    source = sources.open_source(f"{kind}:{REFERENCE}/dev.{kind}")
    with ExampleReader(source, encoder(), 2) as reader:
        shuffled = list(itertools.islice(reader.shuffled(0, 0), len(source)))
    examples = [shuffled[at] for at in np.argsort(next(shuffling.windows_from(source, 0, 0)).order)]
    assert [pad(example.inputs, 48) for example in examples] == DECODES["inputs"]
    assert [pad(example.targets, 16) for example in examples] == DECODES["targets"]


def test_variable_names_and_shapes():
    shapes = {"global_step": ()}
    for name, spec in reference_model()[0].weight_specs().items():
        shapes |= {name: spec.shape, **Adafactor().slot_shapes({name: spec.shape})}
    expected = json.loads((REFERENCE / "variables.json").read_text())
    assert shapes == {name: tuple(shape) for name, shape in expected.items()}


def logits_of(inputs, targets, engine):
    return forward(*reference_model(), inputs, targets, engine).reshape(*targets.ids.shape, -1)


@on_both_engines
def test_logits_of_padded_rows(engine):
    inputs, targets = padded_rows(FORWARD["inputs"]), padded_rows(FORWARD["targets"])
    # The original's decoder treats padding as part of the example, so this covers every slot.
    targets = targets._replace(segments=np.repeat(inputs.segments[:, :1], 16, axis=1))
    np.testing.assert_allclose(
        logits_of(inputs, targets, engine), FORWARD["logits"], rtol=0, atol=1e-4
    )


@on_both_engines
def test_logits_of_packed_rows(engine):
    examples = unpadded(FORWARD["inputs"], FORWARD["targets"])
    batch = packing.to_arrays([examples[:5], examples[5:]], 3, 256, 80)
    inputs, targets = (Rows(*side) for side in batch)
    real = logits_of(inputs, targets, engine)[targets.segments > 0]
    np.testing.assert_allclose(real, FORWARD["logits"][FORWARD["targets"] > 0], rtol=0, atol=1e-4)


@pytest.mark.parametrize(("smoothing", "name"), [(0.0, "0_0"), (0.1, "0_1")])
@on_both_engines
def test_loss(smoothing, name, engine):
    inputs, targets = padded_rows(FORWARD["inputs"]), padded_rows(FORWARD["targets"])
    model, weights = reference_model()
    params = reference_params(label_smoothing=smoothing)
    loss = computed(
        engine,
        lambda *all_: Likelihood().sums(Forward.of(model, *all_, Dropout()), params).loss,
        weights,
        inputs,
        targets,
    )
    mean = float(loss) / np.count_nonzero(FORWARD["targets"])
    assert mean == pytest.approx(float(FORWARD[f"loss_smoothing_{name}"]), rel=1e-5)


@pytest.mark.parametrize("name", DECODES["runs"])
@pytest.mark.parametrize("batch_size", [1, 5, 32])
def test_decodes(name, batch_size):
    assert_decodes(name, batch_size, xla=False)


@pytest.mark.parametrize("name", ["greedy", "beam4_min5_max10"])
@needs_xla
def test_decodes_with_xla(name):
    assert_decodes(name, 20, xla=True)


@pytest.mark.parametrize("name", DECODES["runs"])
@needs_jax
def test_decodes_on_jax(name):
    assert_decodes(name, 20, engine="jax")


def assert_decodes(name, batch_size, **way):
    run, (model, weights) = DECODES["runs"][name], reference_model()
    inputs = [row[row > 0] for row in np.array(DECODES["inputs"], np.int32)]
    ids = decode(model, weights, inputs, batch_size, **way, **run["params"])
    assert ids.tolist() == [pad(up_to_eos(row), len(row)) for row in run["ids"]]
    assert list(map(reference_vocabulary().decode, ids)) == run["text"]


@pytest.mark.parametrize(
    "path", ["padded", "tuned", pytest.param("tuned_xla", marks=needs_xla), JAX]
)
def test_twenty_steps(path):
    model, start = reference_model()[0], tensors(CHECKPOINT)
    initial = InitialCheckpoint.open(str(CHECKPOINT))
    params = reference_params(dropout=0.0)
    device = cpu(engine="jax") if path == "jax" else cpu(xla=path == "tuned_xla")
    one_step = Step(model, params, global_batch_size=8)
    state = TrainState(one_step, device, initial)
    batches = list(map(unpadded, STEPS["inputs"], STEPS["targets"]))
    layout = device.layout(params, (e for batch in batches * 2 for e in batch))
    replica = Replica(one_step, layout, 1, device.tasks_at_once)
    variables, loop = state.variables, state.variables.loop(replica)
    rates = list(map(Schedule(reference_params(), warmup_steps=5, last_step=20), range(20)))
    np.testing.assert_allclose(rates, STEPS["learning_rate"], rtol=1e-6)

    def take_step(step):
        examples = batches[step]
        padded = [packing.to_arrays([[example] for example in examples], 8, 48, 16)]
        feed = make_batches(
            [[padded if path == "padded" else layout.pack(examples)]], [rates[step]]
        )
        return loop.run(feed, step, lambda _: None).summed_losses[0] / feed.real_tokens[0, 1]

    def values():
        return {name: np.array(variables.value(name)) for name in one_step.state_shapes()}

    def nudged(before, amount):
        bias = "decoder/layer_1/ffn/dense/bias"
        return device.variables((before | {bias: before[bias] + amount * nudge}).items())

    def assert_weights(moment, compare_change):
        names = [key.removeprefix(moment) for key in STEPS if key.startswith(moment)]
        assert len(names) >= 4
        for name in names:
            theirs = STEPS[moment + name]
            scale = np.linalg.norm(theirs - start[name] if compare_change else theirs)
            assert np.linalg.norm(values()[name] - theirs) < 1e-3 * scale, name

    losses = [take_step(0)]
    assert_weights("after_first/", compare_change=True)
    losses += map(take_step, range(1, 19))
    before_last = values()
    losses.append(take_step(19))
    np.testing.assert_allclose(losses, STEPS["loss"], rtol=1e-3)
    assert_weights("final/", compare_change=False)

    # The change since the start is a far stricter test than the value. But in the last step one
    # ReLU's input is zero to within rounding (1e-6), and the original's fell below it. So take
    # that step again with the tie broken the same way.
    nudge = np.float32(5e-6) * (np.arange(128) == 121)
    variables = nudged(before_last, -1)
    loop = variables.loop(replica)
    take_step(19)
    variables = nudged(values(), 1)
    assert_weights("final/", compare_change=True)

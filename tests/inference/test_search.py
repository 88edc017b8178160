"""The search against a plain one that follows the original step by step and never stops early."""

import dataclasses
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pegasus.backend import ops, tf
from pegasus.backend.pool import DevicePool
from pegasus.inference.decoders import decode_all, make_decoder
from pegasus.inference.diverse_search import DiverseSearch
from pegasus.inference.search import IMPOSSIBLE, Search, largest
from pegasus.models.interface import Axis, WeightSpec
from pegasus.models.pegasus import Transformer
from tests import support
from tests.support import padded_rows, reference_params, up_to_eos

IDS, LONGEST, INPUTS = 9, 12, 40


@dataclasses.dataclass(frozen=True)
class Table:
    """A model that looks its logits up by input, position and previous id."""

    steps_taken: tf.Variable | None = None

    def weight_specs(self):
        return {"table": WeightSpec(tuple(Axis(n, "") for n in (INPUTS, LONGEST, IDS, IDS)), None)}

    def encode(self, weights, inputs, dropout):
        return ops.cast(inputs.ids, "float32")

    def project_memory(self, weights, memory, inputs):
        return [memory[:, None, :, None]]

    def decode_next(self, weights, memory, past, previous_ids, position):
        if self.steps_taken is not None:
            self.steps_taken.assign_add(1)
        numbers = ops.cast(memory.projections[0][:, 0, 0, 0], "int32")
        own = ops.take(weights["table"][:, position], numbers, 0)
        return ops.reshape(ops.take_in_rows(own, previous_ids), [-1, IDS]), past.projections

    def logits(self, weights, states):
        return states


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits)


def plain_log_probs(table, ids, p):
    log_probs = log_softmax(table[len(ids), ids[-1] if ids else 0].astype(float))
    if len(ids) < p.min_decode_len:
        log_probs[1] = -np.inf
    if size := p.no_repeat_ngram_size:
        seen = {tuple(ids[at : at + size]) for at in range(len(ids) - size + 1)}
        log_probs[[tuple([*ids, id_][-size:]) in seen for id_ in range(IDS)]] = -np.inf
    ranked = np.argsort(-log_probs)
    if p.top_k:
        log_probs[ranked[p.top_k :]] = -np.inf
    if p.top_p:
        mass = np.exp(log_softmax(log_probs))[ranked]
        log_probs[ranked[np.cumsum(mass) - mass > p.top_p]] = -np.inf
    return log_softmax(log_probs) if p.top_k or p.top_p else log_probs


def plain_search(table, p):
    live, finished = [(0.0, [])], []
    for n in range(1, p.max_decode_len + 1):
        candidates = [
            (total + log_prob, [*ids, id_])
            for total, ids in live
            for id_, log_prob in enumerate(plain_log_probs(table, ids, p))
            if log_prob > -np.inf
        ]
        candidates = sorted(candidates, key=lambda c: -c[0])[: 2 * p.beam_size]
        if p.beam_size == 1 and candidates[0][1][-1] == 1:
            return candidates[0][1]
        live = [c for c in candidates if c[1][-1] != 1][: p.beam_size]
        norm = ((p.beam_start + n) / (p.beam_start + 1)) ** p.beam_alpha
        penalty = 1000 * (n < p.beam_min or 0 < p.beam_max < n)
        if p.beam_size > 1:
            finished += [(total / norm - penalty, ids) for total, ids in candidates if ids[-1] == 1]
    return max(finished or live, key=lambda c: c[0])[1]


def random_settings(seed):
    rng = random.Random(seed)
    return {
        "max_decode_len": rng.choice([3, 7, 7]) if seed % 5 == 0 else LONGEST,
        "beam_size": [1, 2, 3, 6][seed % 4],
        "beam_alpha": rng.choice([-0.5, 0.0, 0.8, 3.0]),
        "beam_start": rng.choice([0, 5]),
        "beam_min": rng.choice([0, 0, 4]),
        "beam_max": rng.choice([-1, -1, 3, 6]),
        "min_decode_len": rng.choice([0, 0, 3]),
        "no_repeat_ngram_size": rng.choice([0, 1, 2, 3]),
        **rng.choice([{}, {}, {"top_k": 1}, {"top_k": 3}, {"top_p": 0.7}]),
    }


def decode(table, batch_size, model=None, inputs=range(INPUTS), **values):
    rows, weights = (
        [np.array([n] * (1 + n), np.int32) for n in inputs],
        {"table": np.array(table, np.float32)},
    )
    return list(
        map(up_to_eos, support.decode(model or Table(), weights, rows, batch_size, **values))
    )


def random_table(seed):
    return 2 * np.random.default_rng(seed).standard_normal([INPUTS, LONGEST, IDS, IDS], np.float32)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(28))
def test_any_settings_give_what_the_plain_search_does(seed):
    values, table = random_settings(seed), random_table(seed)
    expected = [plain_search(own, reference_params(**values)) for own in table]
    assert decode(table, 1 + seed, most_steps=1 + seed % 9, **values) == expected


@pytest.mark.long
@support.needs_jax
@pytest.mark.parametrize("seed", range(0, 28, 3))
def test_so_they_do_on_jax(seed):
    values, table = random_settings(seed), random_table(seed)
    expected = [plain_search(own, reference_params(**values)) for own in table[:20]]
    assert decode(table, 1 + seed, inputs=range(20), engine="jax", **values) == expected


@support.on_both_engines
def test_ties_go_to_the_lower_id(engine):
    flat = np.zeros([INPUTS, LONGEST, IDS, IDS])
    assert decode(flat, 4, inputs=[2], engine=engine, max_decode_len=3) == [[0, 0, 0]]
    assert decode(
        flat, 4, inputs=[2], engine=engine, max_decode_len=5, min_decode_len=2, beam_size=2
    ) == [[0, 0, 1]]


def test_the_search_stops_once_no_beam_can_improve():
    table, model = random_table(0), Table(tf.Variable(0))
    table[:, :2, :, 1], table[:, 2, :, 1] = -50, 50
    outputs = decode(table, INPUTS, model, beam_size=4, max_decode_len=LONGEST)
    assert {len(ids) for ids in outputs} == {3}
    assert int(model.steps_taken) == 3


@pytest.mark.long
@pytest.mark.parametrize(
    ("values", "weights"),
    [
        ({"temperature": 1.0}, [0.4, 0.3, 0.2, 0.1]),
        ({"temperature": 0.5}, [0.16, 0.09, 0.04, 0.01]),
        ({"temperature": 1.0, "top_k": 2}, [0.4, 0.3, 0, 0]),
        # The filter sees the probabilities before the temperature does.
        ({"temperature": 0.5, "top_p": 0.75}, [0.16, 0.09, 0.04, 0]),
    ],
)
@support.on_both_engines
def test_samples_follow_the_filtered_distribution(values, weights, engine):
    logits = np.r_[[-99] * 5, np.log([0.4, 0.3, 0.2, 0.1])]
    table = np.broadcast_to(logits, [INPUTS, LONGEST, IDS, IDS])
    drawn = np.ravel(
        [
            decode(table, INPUTS, max_decode_len=LONGEST, seed=s, engine=engine, **values)
            for s in (1, 2, 3)
        ]
    )
    shares = np.bincount(drawn, minlength=IDS)[5:] / len(drawn)
    np.testing.assert_allclose(shares, weights / np.sum(weights), atol=0.04)
    assert ((shares == 0) == np.equal(weights, 0)).all()


@pytest.mark.long
@pytest.mark.parametrize("beam_size", [1, 3])
@pytest.mark.parametrize("way", support.WAYS)
def test_a_sample_depends_on_its_seed_and_not_its_neighbours(beam_size, way):
    table, values = (
        random_table(1),
        {"temperature": 1.0, "max_decode_len": 9, "beam_size": beam_size},
    )
    values |= way
    together = decode(table, 16, seed=7, **values)
    assert decode(table, 3, inputs=[30, 4, 17, 9], seed=7, **values) == [
        together[n] for n in (30, 4, 17, 9)
    ]
    assert decode(table, 16, seed=8, **values) != together


@support.needs_xla
def test_every_rule_compiles_with_xla():
    values = {"beam_size": 2, "min_decode_len": 3, "no_repeat_ngram_size": 2, "top_p": 0.9}
    values |= {"max_decode_len": LONGEST, "temperature": 1e-6, "inputs": range(20)}
    assert decode(random_table(2), 8, xla=True, **values) == decode(random_table(2), 8, **values)


def test_the_cache_gives_what_decoding_from_the_start_does():
    """With random weights and long outputs, so that beams cross and the cache grows."""
    model, rng = Transformer(30, 16, 32, 2, 1, 2), np.random.default_rng(0)
    weights = {
        name: tf.constant(spec.initializer(rng, spec.shape) * (4 if "proj" in name else 1))
        for name, spec in model.weight_specs().items()
    }
    source = rng.integers(2, 30, [1, 37], np.int32)
    values = {"beam_size": 3, "min_decode_len": 20, "max_decode_len": 20, "no_repeat_ngram_size": 2}
    (cached,) = support.decode(model, weights, source, 1, **values)

    inputs = padded_rows(np.repeat(source, 3, axis=0))
    ids, totals = np.zeros([3, 20], np.int32), np.array([0, -np.inf, -np.inf])
    for at in range(20):
        targets = padded_rows(np.ones_like(ids))._replace(ids=ids)
        logits = support.forward(model, weights, inputs, targets)
        sums = totals[:, None] + tf.nn.log_softmax(logits[at::20]).numpy()
        sums[:, 1] = -np.inf
        for beam, row in enumerate(ids[:, :at]):
            sums[beam, row[1:][row[:-1] == row[-1:]]] = -np.inf
        parents, chosen = np.divmod(np.argsort(-sums, axis=None)[:3], 30)
        ids, totals = ids[parents], sums[parents, chosen]
        ids[:, at] = chosen
    assert cached.tolist() == ids[0].tolist()


@given(st.integers(1, 3000), st.integers(1, 9), st.integers(1, 5000), st.integers(0, 99))
def test_the_largest_are_those_of_top_k_ties_included(size, count, levels, seed):
    values = np.random.default_rng(seed).integers(0, levels, (3, size + 1000)).astype(np.float32)
    values[1, 3:] = IMPOSSIBLE
    ours, theirs = (find(tf.constant(values), count) for find in (largest, tf.math.top_k))
    for own, other in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(own, other)


@support.needs_jax
@pytest.mark.parametrize(("size", "count"), [(1000, 1), (1001, 4), (3000, 8)])
def test_so_they_are_on_jax(size, count):
    values = np.random.default_rng(size).integers(0, 300, (3, size)).astype(np.float32)
    values[1, 3:] = IMPOSSIBLE
    _, ids = support.computed("jax", lambda x: largest(x, count), values)
    np.testing.assert_array_equal(ids, np.argsort(-values, kind="stable")[:, :count])


def plain_diverse_search(table, p, penalty):
    beams = [[] for _ in range(p.beam_size)]
    for _ in range(p.max_decode_len):
        taken = np.zeros(IDS)
        for ids in (ids for ids in beams if ids[-1:] != [1]):
            ids.append(int(np.argmax(plain_log_probs(table, ids, p) - penalty * taken)))
            taken[ids[-1]] += 1
    return beams


@pytest.mark.parametrize("way", support.WAYS)
def test_diverse_beams_choose_in_turn(way):
    rng, rules = np.random.default_rng(0), {"min_decode_len": 2, "no_repeat_ngram_size": 2}
    table = rng.standard_normal((INPUTS, LONGEST, IDS, IDS), np.float32)
    params = reference_params(beam_size=4, max_decode_len=LONGEST, batch_size=8, **rules)
    search = DiverseSearch(**vars(Search.from_params(Table(), params, 4)), penalty=0.7)
    device, inputs = support.cpu(**way), [np.int32([number]) for number in range(INPUTS)]
    pool = DevicePool(device, {"table": table})
    outputs = decode_all(make_decoder(search, device, params), pool, inputs, 8)
    for own, output in zip(table, outputs, strict=True):
        assert list(map(up_to_eos, output.ids)) == plain_diverse_search(own, params, 0.7)

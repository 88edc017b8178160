"""An input is encoded once for all its targets, and each is scored as if it were alone."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pegasus.data import packing
from pegasus.data.packing import Example, SeveralTargets
from pegasus.models.architectures import for_several_targets
from pegasus.models.dropout import Dropout
from pegasus.models.interface import Rows
from pegasus.models.loss import Forward, Marks
from pegasus.objectives.brio import Brio
from pegasus.objectives.dpo import Dpo
from pegasus.objectives.slic import Slic
from pegasus.training.step import Step
from tests import support
from tests.models.test_architectures import VALUES, assert_close, each_model, made
from tests.support import reference_params

RNG = np.random.default_rng(0)
PLAIN = [
    (RNG.integers(2, 454, length), [RNG.integers(2, 454, RNG.integers(1, 8)) for _ in ranks], ranks)
    for length, ranks in [(30, [0, 1, 2, 3]), (9, [1, 2]), (14, [0, 2, 1, 2]), (5, [1, 2])]
]
EXAMPLES = [SeveralTargets.of(*own, [-9.0] * len(own[1])) for own in PLAIN]


@each_model
@pytest.mark.parametrize("queries_at_once", [0, 16])
def test_no_target_sees_another(name, queries_at_once):
    model, weights = made(name)

    def log_probs(model, rows):
        def of_arrays(weights, inputs, targets):
            return Forward.of(model, weights, inputs, targets, Dropout()).log_probs()

        inputs, targets = (Rows(*s[:3]) for s in packing.to_arrays(rows, len(rows), 48, 44))
        found = support.computed("tensorflow", of_arrays, weights, inputs, targets)
        return found[targets.segments > 0]

    several = for_several_targets(dataclasses.replace(model, queries_at_once=queries_at_once))
    alone = [[Example(inputs, target)] for inputs, targets, _ in PLAIN for target in targets]
    together = log_probs(several, [EXAMPLES[:1], EXAMPLES[1:]])
    np.testing.assert_allclose(together, log_probs(model, alone), atol=1e-4)


@pytest.mark.parametrize(
    ("name", "objective", "engine"),
    [("t5", "brio", "tensorflow"), pytest.param("llama", "dpo", "jax", marks=support.needs_jax)],
)
def test_the_layout_changes_no_gradient(name, objective, engine):
    model, weights = made(name)
    step = Step(model, reference_params(**VALUES[name], objective=objective, dropout=0.0), 8)
    unpacked = [packing.to_arrays([[example] for example in EXAMPLES], 5, 32, 32)]
    _, expected = support.gradients(step, weights, unpacked)
    _, packed = support.gradients(
        step, weights, packing.FixedLayout(1, 40, 40).pack(EXAMPLES), 2, engine
    )
    assert_close(support.flat({name: packed[name] for name in expected}), support.flat(expected))


@dataclasses.dataclass(frozen=True)
class Given(Forward):
    def log_probs(self, smoothing=0.0):
        return self.states


def plain_sums(objective, targets, ranks):
    sums, means = [-t.sum() for t in targets], [-t.mean() for t in targets]
    pairs = [(a, b) for a, b in np.ndindex(len(ranks), len(ranks)) if 0 < ranks[a] < ranks[b]]
    if isinstance(objective, Brio):
        scores = [0.002 * -t.sum() / len(t) ** 0.5 for t in targets]
        gaps = [(ranks[b] - ranks[a], scores[a] - scores[b]) for a, b in pairs]
        count = np.count_nonzero(ranks)
        loss = 500 * sum(max(0.001 * g - d, 0) / (count - g) for g, d in gaps) - means[0]
    elif isinstance(objective, Slic):
        loss = 10 * np.mean([max(1 - sums[a] + sums[b], 0) for a, b in pairs]) - sums[0]
    else:
        loss = np.mean([np.logaddexp(0, -0.1 * (sums[a] + a - sums[b] - b)) for a, b in pairs])
        loss -= 0.2 * means[0]
    margins = np.array([means[a] - means[b] for a, b in pairs])
    return np.array([loss, 1, -means[0], np.mean(margins > 0), margins.mean()])


@given(st.integers(0, 10**6), st.sampled_from([Brio(), Slic(), Dpo()]))
def test_the_sums_are_those_of_each_example_with_any_ties(seed, objective):
    rng, examples, expected = np.random.default_rng(seed), [], 0
    for _ in range(rng.integers(1, 6)):
        merits = [0, 1, *rng.integers(0, 3, rng.integers(0, 4))]
        ranks = [0] * rng.integers(2) + [1 + sum(other > m for other in merits) for m in merits]
        targets = [rng.integers(1, 400, rng.integers(1, 5)) for _ in ranks]
        start = [-float(at) for at in range(len(ranks))]
        examples.append(SeveralTargets.of(np.ones(rng.integers(1, 9)), targets, ranks, start))
        expected += plain_sums(objective, targets, ranks)
    ((_, planes),) = packing.FixedLayout(6, 16, 40).pack(examples)
    marks = Marks(planes[3], np.float32(planes[4] * packing.LOG_PROB_UNIT))
    forward = Given(None, {}, Rows(*planes[:3]), -np.float32(planes[0]), marks=marks)
    loss, divisor, figures = objective.sums(forward, reference_params(label_smoothing=0))
    np.testing.assert_allclose([loss, divisor, *figures], expected, rtol=1e-4, atol=1e-3)

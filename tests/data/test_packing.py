import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pegasus.data.packing import Example, FittedLayout, FixedLayout

lengths = st.lists(st.tuples(st.integers(1, 300), st.integers(1, 100)), min_size=1, max_size=150)


def examples_of(pairs):
    """Every id is different, so a misplaced one shows."""
    return [
        Example(np.arange(1, i + 1) + 1000 * n, -np.arange(1, t + 1) - 1000 * n)
        for n, (i, t) in enumerate(pairs)
    ]


def unpack(batch):
    for segment in range(1, batch.inputs[1].max() + 1):
        sides, rows = [], set()
        for ids, segments, positions in batch:
            row, columns = np.nonzero(segments == segment)
            assert (positions[row, columns] == columns - columns[0]).all()
            assert (np.diff(columns) == 1).all()
            rows |= set(row)
            sides.append(ids[row, columns].tolist())
        assert len(rows) == 1
        yield sides


@given(lengths, st.sampled_from(["fitted", "fixed"]), st.integers(1, 8), st.integers(1, 5))
def test_every_example_is_placed_whole_exactly_once(pairs, kind, size, replicas):
    examples = examples_of(pairs)
    layout = FittedLayout(200 * size, in_pairs=replicas % 2 == 1)
    if kind == "fixed":
        # Chosen on other data, so the step may well overflow.
        layout = FixedLayout.for_steps([examples_of([(300, 1)])], (300, 100), size, replicas)
    batches = [batch for share in layout.deal(examples, replicas) for batch in share]
    assert all(batch.targets[0].size <= layout.most_target_slots(100) for batch in batches)
    found = [example for batch in batches for example in unpack(batch)]
    assert sorted(found) == sorted([e.inputs.tolist(), e.targets.tolist()] for e in examples)
    assert all(((ids == 0) == (seg == 0)).all() for b in batches for ids, seg, _ in b)


@given(lengths, st.integers(1, 8), st.integers(1, 5))
def test_a_fixed_shape_is_no_larger_than_the_one_that_preflight_compiles(pairs, rows, replicas):
    layout = FixedLayout.for_steps([examples_of(pairs)], (300, 100), rows, replicas)
    assert layout.rows * layout.input_width**2 <= rows * 300**2
    assert layout.rows * layout.target_width <= rows * 100


@given(lengths, st.integers(1, 5), st.integers(1, 4))
def test_no_row_holds_more_examples_than_a_kernel_is_told_of(pairs, most, replicas):
    layout = FixedLayout(2, 900, 300, examples_a_row=most)
    batches = [batch for share in layout.deal(examples_of(pairs), replicas) for batch in share]
    assert sum(len(list(unpack(batch))) for batch in batches) == len(pairs)
    assert all(len(set(row) - {0}) <= most for batch in batches for row in batch.inputs[1])


def test_the_layout_knows_how_full_its_rows_are_and_how_often_a_step_overflows():
    steps = mail_like_steps(64)
    roomy, tight = (FixedLayout.for_steps(steps[:32], (512, 32), n, fused=True) for n in (64, 4))
    assert 5 <= roomy.examples_a_row <= 16
    assert roomy.overflow_share < 0.2 and tight.overflow_share == 1
    overflows = np.mean([len(roomy.pack(step)) > 1 for step in steps[32:]])
    assert overflows == pytest.approx(roomy.overflow_share, abs=0.1)


def mail_like_steps(batch_size):
    rng = np.random.default_rng(0)
    inputs = np.clip(rng.lognormal(4.7, 0.85, (100, batch_size)), 5, 512).astype(int)
    targets = np.clip(rng.lognormal(1.9, 0.5, inputs.shape), 2, 32).astype(int)
    return [examples_of(zip(*step, strict=True)) for step in zip(inputs, targets, strict=True)]


@pytest.mark.parametrize(
    ("kind", "least_real", "most_shapes"), [("fitted", 0.93, 80), ("fixed", 0.75, 1)]
)
def test_little_padding_and_few_shapes(kind, least_real, most_shapes):
    steps = mail_like_steps(16)
    layout = FittedLayout(1024) if kind == "fitted" else FixedLayout.for_steps(steps, (512, 32), 2)
    batches = [batch for step in steps for batch in layout.pack(step)]
    real = sum(np.count_nonzero(b.inputs[1]) for b in batches)
    assert real / sum(b.inputs[1].size for b in batches) > least_real
    assert len({(b.inputs.shape, b.targets.shape) for b in batches}) <= most_shapes
    assert max(b.inputs[1].size for b in batches) <= 1024


def test_short_inputs_are_spread_where_that_saves_a_round():
    # First fit puts the two long inputs together, and then needs two rows for the targets.
    shares = FixedLayout(1, 100, 10).deal(examples_of([(50, 1), (50, 1), (5, 9), (5, 9)]), 2)
    assert list(map(len, shares)) == [1, 1]


def test_examples_are_swapped_where_that_saves_a_round():
    # Both first fit and spreading leave the last one without room. 5+3+2 and 4+3+3 fit.
    examples = examples_of((10 * n, 1) for n in (5, 4, 3, 3, 3, 2))
    assert list(map(len, FixedLayout(1, 100, 10).deal(examples, 2))) == [1, 1]


def test_micro_batches_that_run_in_pairs_end_closer_together():
    def waiting(layout):
        total = 0
        for step in mail_like_steps(16):
            lead = 0
            for batch in layout.pack(step):
                lead = abs(lead - batch.inputs[0].size)
            total += lead
        return total

    assert waiting(FittedLayout(1536, in_pairs=True)) < 0.7 * waiting(FittedLayout(1536))


def test_a_tpu_step_of_mails_takes_one_round():
    examples = [example for step in mail_like_steps(64) for example in step]
    steps = [examples[at : at + 256] for at in range(0, len(examples), 256)]
    layout = FixedLayout.for_steps(steps, (512, 32), 32, replicas=8, hidden_size=1024)
    shares = [share for step in steps for share in layout.deal(step, 8)]
    assert max(map(len, shares)) == 1
    slots = len(shares) * layout.rows * layout.input_width
    assert sum(len(example.inputs) for example in examples) / slots > 0.85
    slots = len(shares) * layout.rows * layout.target_width
    assert sum(len(example.targets) for example in examples) / slots > 0.65


@pytest.mark.parametrize(("size", "replicas"), [(256, 8), (32, 1)])
def test_a_few_shapes_save_rows_and_lose_no_example(size, replicas):
    examples = [example for step in mail_like_steps(64) for example in step]
    steps = [examples[at : at + size] for at in range(0, len(examples), size)]

    def rows_run(most_shapes):
        layout = FixedLayout.for_steps(steps[:32], (512, 32), 32, replicas, 1024, True, most_shapes)
        dealt = [[batch for share in layout.deal(s, replicas) for batch in share] for s in steps]
        assert len({batch.inputs.shape for step in dealt for batch in step}) <= most_shapes
        assert all(sum(len(list(unpack(batch))) for batch in step) == size for step in dealt)
        return sum(batch.inputs.shape[1] for step in dealt for batch in step)

    assert rows_run(3) < 0.97 * rows_run(1)

import collections
import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pegasus.data import shuffling
from pegasus.data.sources import open_source
from pegasus.data.sources.blocks import Block, DataFile, Member, Part, Source
from pegasus.data.tokenizing import ExampleEncoder, ExampleReader, HostShare, is_here
from pegasus.params import registry
from tests import support
from tests.support import write_jsonl

file_sizes = st.lists(st.integers(0, 5000), min_size=1, max_size=6).filter(any)


def fake_source(sizes, files_at_once=None):
    """Shuffling reads nothing, so a file needs only a name."""
    files = (DataFile(name, *[None] * 4, stamp="late") for name in range(len(sizes)))
    return Source(list(map(Part, files, map(range, sizes))), files_at_once)


def order(source, seed, position, count):
    def examples():
        for window in shuffling.windows_from(source, seed, position):
            places = [(block.file.name, n) for block in window.blocks for n in block.examples]
            yield from (places[n] for n in window.order)

    return list(itertools.islice(examples(), count))


@settings(max_examples=30)
@given(file_sizes, st.sampled_from([None, 2]), st.floats(0, 2))
def test_each_epoch_has_every_example_once_and_any_position_can_be_entered(sizes, at_once, share):
    source, size = fake_source(sizes, at_once), sum(sizes)
    everything = [(file, n) for file, count in enumerate(sizes) for n in range(count)]
    two_epochs = order(source, 3, 0, 2 * size)
    assert sorted(two_epochs[:size]) == sorted(two_epochs[size:]) == everything
    position = int(share * size)
    assert order(source, 3, position, 2 * size - position) == two_epochs[position:]


def places(source):
    return [(block.file.name, n) for block in source.blocks() for n in block.examples]


@settings(max_examples=30)
@given(file_sizes, st.integers(1, 3), st.sampled_from([0, 0.01, 0.5, 0.99]), st.integers(0, 99))
def test_any_examples_can_be_kept_or_left_out(sizes, shard, share, seed):
    source = fake_source([size // 8 + 1 for size in sizes]).subset(shard, None)
    every = places(source)
    numbers = np.flatnonzero(np.random.default_rng(seed).random(len(every)) < share)
    assert places(source.at(numbers)) == [every[n] for n in numbers]
    rest, expected = (
        source.without(numbers),
        [every[n] for n in sorted({*range(len(every))} - {*numbers})],
    )
    assert (places(rest), len(rest)) == (expected, len(expected))
    assert places(rest.subset(2, 90)) == expected[::2][:90]
    assert (rest.fingerprint() == source.fingerprint()) == (not len(numbers))
    if rest:
        assert sorted(order(rest, seed, 0, len(rest))) == expected


@settings(max_examples=30)
@given(file_sizes, st.sampled_from([None, 2]), st.integers(0, 900), st.integers(0, 99))
def test_a_sample_has_its_size_and_repeats_nothing(sizes, at_once, count, seed):
    source = fake_source(sizes, at_once)
    every, numbers = places(source), source.sample_numbers(count, seed)
    assert list(numbers) == sorted(set(numbers))
    assert places(source.sample(count, seed)) == [every[n] for n in numbers]
    assert len(numbers) == min(count, len(source))


def test_a_sample_is_even_and_follows_the_seed_and_the_weights():
    source = fake_source([1000] * 10)
    numbers = source.sample_numbers(2000, 0)
    np.testing.assert_allclose(np.bincount(numbers // 1000), 200, atol=50)
    assert (
        list(source.sample_numbers(2000, 0))
        == list(numbers)
        != list(source.sample_numbers(2000, 1))
    )
    assert len(fake_source([1000] * 10, 3).sample(500, 0).parts) == 3
    mixture = Source.mixture([Member(source, 1), Member(source, 3), Member(fake_source([5]), 9)])
    assert [len(member.source) for member in mixture.sample(45, 0).members] == [10, 30, 5]


@given(file_sizes, st.integers(1, 400), st.none() | st.integers(1, 3000))
def test_subsets(sizes, shard, take):
    source = fake_source(sizes)
    assert places(source.subset(shard, take)) == places(source)[::shard][:take]


def test_a_sorted_file_is_mixed_anew_for_each_seed_and_epoch():
    source = fake_source([200_000])
    first = order(source, 0, 0, 200)
    assert len({n // 20_000 for _, n in first}) == 10
    assert first != order(source, 1, 0, 200)
    assert first != order(source, 0, 200_000, 200)


@pytest.mark.parametrize("topics", [2, 20])
def test_a_large_file_sorted_by_topic_is_not_trained_topic_by_topic(topics):
    size = 1_000_000
    seen = np.array([n * topics // size for _, n in order(fake_source([size]), 0, 0, 64_000)])
    # A perfect shuffle gives 1 / topics.
    assert np.mean(seen[1:] == seen[:-1]) < 1.4 / topics
    assert min(len(set(steps)) for steps in seen.reshape(-1, 1000)) >= 0.85 * topics


@settings(max_examples=30)
@given(st.lists(st.floats(1e-3, 1e3), min_size=1, max_size=5), st.integers(0, 2000))
def test_a_mixture_keeps_its_weights_and_can_be_entered_anywhere(weights, position):
    turns = list(itertools.islice(shuffling.mixture_order(weights, 1, 0)[1], 20_000))
    shares = np.bincount(turns, minlength=len(weights)) / len(turns)
    np.testing.assert_allclose(shares, np.divide(weights, sum(weights)), atol=0.002)
    given, rest = shuffling.mixture_order(weights, 1, position)
    assert given == [turns[:position].count(task) for task in range(len(weights))]
    assert list(itertools.islice(rest, 500)) == turns[position : position + 500]


def test_a_mixture_gives_each_set_its_task_id_and_resumes_late_at_once(tmp_path):
    first = write_jsonl(tmp_path / "a.jsonl", [(f"{n}", "budget") for n in range(7)])
    (tmp_path / "b.csv").write_text("body,title\n" + "".join(f"{n},due\n" for n in range(300)))
    source = open_source(f"mix:{first}@3+{tmp_path}/b.csv#body:title@1")
    encoder = support.encoder(max_input_len=9, max_target_len=9, add_task_id=True)
    with ExampleReader(source, encoder, 1) as reader:
        late = list(itertools.islice(reader.shuffled(0, 256 * 10**9), 1024))
        later = list(itertools.islice(reader.shuffled(0, 256 * 10**9 + 1000), 24))
    np.testing.assert_equal(later, late[1000:])
    kinds = collections.Counter((e.inputs[0], encoder.vocabulary.decode(e.targets)) for e in late)
    assert kinds == {(50, "budget"): 768, (51, "due"): 256}


def test_reading_is_streamed_and_does_not_depend_on_the_workers(tmp_path, monkeypatch):
    source = open_source(write_jsonl(tmp_path / "x", [(f"{n} ", "t") for n in range(60_000)]))
    reads, read = [], Block.read
    monkeypatch.setattr(Block, "read", lambda block: reads.append(block) or read(block))
    position = 5 * 60_000 + 55_000
    encoder = support.encoder(max_input_len=9, max_target_len=9)
    places = order(fake_source([60_000]), 7, position, 100)
    expected = [encoder(f"{n} ", "t") for _, n in places]
    for parallelism in (1, 2):
        reads.clear()
        with ExampleReader(source, encoder, parallelism) as reader:
            np.testing.assert_equal(
                list(itertools.islice(reader.shuffled(7, position), 100)), expected
            )
        assert len(reads) <= 2 * shuffling.WINDOW_BLOCKS  # Of the file's 469.


@pytest.mark.parametrize("least", [0, 12])
def test_hosts_share_the_examples_and_agree_on_every_position(tmp_path, least):
    # A control character is not blank, but gives no ids, so that its row is filtered.
    texts = [f"Plan {n} is late. {'Go on. ' * (n % 9)}" if n % 7 else "\x01" for n in range(200)]
    (tmp_path / "a.txt").write_text("\n".join(texts))
    values = {"parser_strategy": "random", "pretrain_target_filter_min": least}
    params = registry.get_params("pegasus_small")(support.override_string(**values))
    source = open_source(f"mix:{tmp_path}/a.txt@2+{support.DEV}@1", params)
    encoder = ExampleEncoder.from_params(params, support.reference_vocabulary())
    with ExampleReader(source, encoder, 1) as reader:
        whole, *shares = (
            list(itertools.islice(reader.with_positions(3, 50, share), 400))
            for share in (HostShare(), *(HostShare(host, 3) for host in range(3)))
        )
    assert whole[-1][0] > 50 + 400
    for (position, example), *of_hosts in zip(whole, *shares, strict=True):
        assert {after for after, _ in of_hosts} == {position}
        np.testing.assert_equal([own for _, own in of_hosts if is_here(own)], [example])
    assert all(100 < sum(is_here(own) for _, own in share) < 167 for share in shares)


def test_a_mixture_that_loses_nothing_keeps_its_fingerprint():
    mixture = Source.mixture([Member(fake_source([3]), 3.0), Member(fake_source([2]), 2.0)])
    assert mixture.without([]).fingerprint() == mixture.fingerprint()

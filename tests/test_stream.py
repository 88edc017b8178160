import itertools
import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from pegasus.data import shuffling
from pegasus.data.blocks import Block, Part, Source
from pegasus.data.sources import open_source
from pegasus.data.stream import ExampleReader
from tests.support import write_jsonl

file_sizes = st.lists(st.integers(0, 5000), min_size=1, max_size=6).filter(any)


def fake_source(sizes, files_at_once=None):
    """Shuffling reads nothing, so a number can stand for each file."""
    return Source([Part(file, range(size)) for file, size in enumerate(sizes)], files_at_once)


def order(source, seed, position, count):
    def examples():
        for window in shuffling.windows_from(source, seed, position):
            places = [(block.file, n) for block in window.blocks for n in block.examples]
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


@given(file_sizes, st.integers(1, 400), st.none() | st.integers(1, 3000))
def test_subsets(sizes, shard, take):
    def places(source):
        return [(b.file, n) for part in source.parts for b in part.blocks() for n in b.examples]

    source = fake_source(sizes)
    assert places(source.subset(shard, take)) == places(source)[::shard][:take]


def test_a_sorted_file_is_mixed_anew_for_each_seed_and_epoch():
    source = fake_source([200_000])
    first = order(source, 0, 0, 200)
    assert len({n // 20_000 for _, n in first}) == 10
    assert first != order(source, 1, 0, 200)
    assert first != order(source, 0, 200_000, 200)


def test_reading_is_streamed_and_does_not_depend_on_the_workers(tmp_path, monkeypatch):
    source = open_source(write_jsonl(tmp_path / "x", [(f"{n} ", "t") for n in range(60_000)]))
    reads, read = [], Block.read
    monkeypatch.setattr(Block, "read", lambda block: reads.append(block) or read(block))
    position = 5 * 60_000 + 55_000
    expected = [f"{n} t" for _, n in order(fake_source([60_000]), 7, position, 100)]
    for parallelism in (1, 2):
        reads.clear()
        with ExampleReader(source, operator.add, parallelism) as reader:
            assert list(itertools.islice(reader.shuffled(7, position), 100)) == expected
        assert len(reads) <= 2 * shuffling.WINDOW_BLOCKS  # Of the file's 469.

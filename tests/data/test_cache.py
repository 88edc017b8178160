"""The cache that spares a later start from reading the corpus again."""

import gc
import gzip
import json
import logging
import os
import random
import shutil
import time

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from pegasus.data import sources
from pegasus.data.formats import references_of
from pegasus.data.sources import cache, user_files
from pegasus.params.schema import Params
from tests import support
from tests.support import all_texts, table

PAIRS = [(f"Ticket {n} is about the café's budget.", f"ticket {n}") for n in range(700)]
ROWS = [{"text": text, "summary": summary} for text, summary in PAIRS]
TABLE = pyarrow.Table.from_pylist(ROWS)
LINES = "".join(json.dumps(row) + "\n" for row in ROWS).encode()


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PEGASUS_DATA_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "LEAST_BYTES", 1)
    return tmp_path / "cache"


@pytest.fixture
def passes(monkeypatch):
    """The names of the files that were read from their start."""
    names, rows = [], user_files.FileOpener._rows

    def counted(self, path, stack):
        names.append(path.name)
        return rows(self, path, stack)

    monkeypatch.setattr(user_files.FileOpener, "_rows", counted)
    return names


def start(pattern, **values):
    """Returns all that a run gets from its data."""
    gc.collect()  # A file that is still open is not read again, with or without a cache.
    params = Params(train_pattern=pattern, **values)
    sources.check_fields(pattern, params)
    train = sources.open_source(pattern, params)
    return all_texts(train), all_texts(sources.open_held_out(params)), train.fingerprint()


def write_csv(path, pairs=PAIRS):
    path.write_bytes(table(pairs).encode())


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.csv", write_csv),
        ("a.jsonl", lambda path: path.write_bytes(LINES)),
        ("a.jsonl.gz", lambda path: path.write_bytes(gzip.compress(LINES))),
        ("a.json", lambda path: path.write_text(json.dumps(ROWS))),
        ("a.parquet", lambda path: pyarrow.parquet.write_table(TABLE, path)),
    ],
)
def test_a_second_start_gets_the_same_data_without_a_pass(name, write, tmp_path, passes):
    write(tmp_path / name)
    first = start(name)
    assert first[1] and sorted(first[0] + first[1]) == sorted(PAIRS)
    passes.clear()
    assert start(name) == first
    assert not passes


def test_only_a_changed_file_is_read_again_and_its_old_copy_goes(tmp_path, directory, passes):
    for number in range(3):
        write_csv(tmp_path / f"{number}.csv", PAIRS[number::3])
    start("*.csv")
    write_csv(tmp_path / "1.csv", [("Another text.", "another")])
    passes.clear()
    train, held_out, _ = changed = start("*.csv")
    assert sorted(train + held_out) == sorted(
        [*PAIRS[::3], ("Another text.", "another"), *PAIRS[2::3]]
    )
    assert start("*.csv") == changed
    assert passes == ["1.csv"]
    assert len(list(directory.iterdir())) == 1


def test_other_params_for_reading_get_a_copy_of_their_own(tmp_path):
    write_csv(tmp_path / "a.csv")
    assert start("a.csv", dev_share=0)[0] == PAIRS
    swapped = start("a.csv", dev_share=0, input_field="summary", target_field="text")
    assert swapped[0] == [pair[::-1] for pair in PAIRS]
    assert start("a.csv")[1]


def test_references_and_groups_are_kept(tmp_path, passes):
    rows = [row | {"second": "other", "thread": n // 10} for n, row in enumerate(ROWS)]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    values = {"reference_fields": "summary,second", "dev_group_field": "thread"}
    first = start("a.json", **values)
    passes.clear()
    again = start("a.json", **values)
    assert again == first and not passes
    assert list(references_of(again[1][0])) == [again[1][0].targets, "other"]


def test_every_start_hears_the_warnings_of_the_first(tmp_path, caplog, passes):
    book = openpyxl.Workbook()
    for row in [("text", "summary"), ("x" * 32_767, "cut"), ("No summary.", "")]:
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    heard = []
    for _ in range(2):
        passes.clear()
        caplog.clear()
        start("a.xlsx", dev_share=0)
        heard.append({r.getMessage() for r in caplog.records if r.levelno == logging.WARNING})
    assert not passes
    assert heard[0] == heard[1] and "Excel's limit" in " ".join(heard[1])


def test_it_may_be_deleted_during_a_run(tmp_path, directory):
    write_csv(tmp_path / "a.csv")
    start("a.csv", dev_share=0)
    gc.collect()
    source = sources.open_source("a.csv", Params(train_pattern="a.csv", dev_share=0))
    assert source.parts[0].file.copy
    shutil.rmtree(directory)
    assert all_texts(source) == PAIRS


def test_a_damaged_cache_is_rebuilt(tmp_path, directory):
    write_csv(tmp_path / "a.csv", PAIRS[:200])
    expected = start("a.csv")
    (path,) = directory.iterdir()
    whole, rng = path.read_bytes(), random.Random(0)
    for trial in range(20):
        damaged = bytearray(whole)
        # The table of contents is at the end, and is small.
        at = len(whole) - 1 - rng.randrange(len(whole) if trial % 2 else 500)
        if trial % 5:
            damaged[at] ^= 1 << rng.randrange(8)
        else:
            del damaged[at:]
        path.write_bytes(damaged)
        assert start("a.csv") == expected
        assert path.read_bytes() == whole


def test_another_release_reads_the_files_again(tmp_path, monkeypatch, passes):
    write_csv(tmp_path / "a.csv")
    first = start("a.csv")
    monkeypatch.setattr(cache, "_reading_code", lambda: b"other")
    passes.clear()
    assert start("a.csv") == first and passes


def test_a_cache_that_cannot_be_written_is_a_warning(tmp_path, directory, caplog):
    write_csv(tmp_path / "a.csv")
    directory.write_text("A file is in the way.")
    assert start("a.csv", dev_share=0)[0] == PAIRS
    assert "Set PEGASUS_DATA_CACHE to another directory, or to off." in caplog.text


def test_one_host_writes_and_what_a_killed_one_left_is_removed(tmp_path, directory):
    write_csv(tmp_path / "a.csv")
    first = start("a.csv")
    (path,) = directory.iterdir()
    assert path.stat().st_mode & 0o777 == 0o600
    partial = path.rename(path.with_suffix(".partial"))
    assert start("a.csv") == first
    assert list(directory.iterdir()) == [partial]

    unused, foreign = directory / f"{'0' * 64}.examples", directory / "my.examples"
    for old in (partial, unused, foreign):
        old.touch()
        os.utime(old, (time.time() - 31 * 24 * 3600,) * 2)
    start("a.csv")
    assert set(directory.iterdir()) == {path, foreign}


def test_what_is_not_cached(tmp_path, directory, monkeypatch):
    write_csv(tmp_path / "a.csv")
    sources.open_inputs("a.csv")
    with monkeypatch.context() as patch:
        patch.setattr(cache, "LEAST_BYTES", 2**20)
        start("a.csv")
    monkeypatch.setenv("PEGASUS_DATA_CACHE", "off")
    start("a.csv")
    assert os.listdir(tmp_path) == ["a.csv"]


def test_another_process_finds_the_copy(tmp_path, directory):
    write_csv(tmp_path / "a.csv", [(f"{n} " + "word " * 4000, "words") for n in range(900)])
    flags = ["--params=aeslc_transformer", "--param_overrides=train_pattern=a.csv", "--limit=1"]
    first, second = (support.pegasus("data", *flags, PYTHONHASHSEED=seed) for seed in "12")
    assert "Cached a.csv" in first.stderr and "Cached" not in second.stderr
    assert second.stdout == first.stdout != ""
    assert len(list(directory.iterdir())) == 1

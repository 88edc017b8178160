import gzip
import os

import pytest

from pegasus.data.sources import open_inputs, open_source, patterns, synthetic, user_files
from pegasus.data.sources.blocks import read_index_cache, write_index_cache
from pegasus.errors import UserError
from tests.support import ROOT, all_texts, json_lines, tf_example, write_jsonl, write_tfrecord

ROW = b'{"inputs": "a", "targets": "b"}'


def test_globs_read_files_in_order_across_blocks(tmp_path, monkeypatch):
    pairs = [(str(n), "t") for n in range(700)]
    for number, (start, end) in enumerate([(0, 128), (128, 128), (128, 429), (429, 700)]):
        write_jsonl(path := tmp_path / f"part-{number}", pairs[start:end])
        if number != 1:
            path.write_bytes(gzip.compress(path.read_bytes()))
    (tmp_path / "part-9").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for glob in ("part-*", f"{tmp_path}/part-[0-3]", "~/part-?"):
        assert all_texts(open_source(f"jsonl:{glob}")) == pairs


def test_a_name_with_brackets_is_taken_as_it_is(tmp_path):
    assert len(open_source(write_jsonl(tmp_path / "a [1].jsonl", [("a", "b")]))) == 1


def test_jsonl_as_editors_save_it(tmp_path):
    (tmp_path / "x").write_bytes(b"\xef\xbb\xbf" + ROW + b"\r\n \r\n\n\xef\xbb\xbf" + ROW)
    assert all_texts(open_source(f"jsonl:{tmp_path}/x")) == [("a", "b")] * 2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"inputs": "a"', "not JSON at column 15"),
        (b'["a", "b"]', "not a JSON object"),
        (b'{"text": "a", "summary": "b"}', r'no field "inputs" \(found: text, summary\)'),
        (b'{"inputs": "a", "targets": [1]}', '"targets" is a number'),
        (b'{"inputs": 7, "targets": "b"}', '"inputs" is a number'),
        (b'{"inputs": "a", "inputs": "c", "targets": "b"}', '"inputs" occurs twice'),
        (b'{"inputs": "caf\xe9", "targets": "b"}', "not UTF-8"),
        (ROW.decode().encode("utf-16-le"), "not JSON"),
        (b'{"inputs": "\\ud83d", "targets": "b"}', '"inputs" holds half'),
        (b"[" * 200_000, "too deeply nested"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named(tmp_path, line, message):
    (tmp_path / "x.jsonl").write_bytes(
        (ROW.replace(b"b", "é".encode()) + b"\n") * 200 + b"\n" + line
    )
    with pytest.raises(UserError, match=rf"x\.jsonl, line 202: {message}"):
        open_source(f"jsonl:{tmp_path}/x.jsonl")


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (tf_example(inputs=[b"a"]), r'no field "targets" \(found: inputs, number\)'),
        (b"\xff\xff", "not a tf.Example"),
    ],
)
def test_a_bad_record_is_named(tmp_path, record, message):
    good = tf_example(inputs=[b"a"], targets=[b"b"])
    with pytest.raises(UserError, match=f"record 2: {message}"):
        open_source(write_tfrecord(tmp_path / "x", [good, record]))


@pytest.mark.parametrize("compression", ["", "GZIP"])
def test_no_cut_or_changed_byte_goes_unnoticed(tmp_path, compression):
    path = tmp_path / "x"
    pattern = write_tfrecord(path, [tf_example(inputs=[b"a"], targets=[b"b"])], compression)
    whole = path.read_bytes()
    for at in range(10 if compression else 0, len(whole)):  # gzip's header has no checksum.
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(UserError, match=r"damaged|ends in the middle|no examples"):
                open_source(pattern)


def test_a_record_whose_length_looks_like_gzip(tmp_path):
    overhead = len(tf_example(inputs=[b"a" * 30_000], targets=[b"b"])) - 30_000
    text = "a" * (0x8B1F - overhead)
    pattern = write_tfrecord(tmp_path / "x", [tf_example(inputs=[text.encode()], targets=[b"b"])])
    assert (tmp_path / "x").read_bytes().startswith(b"\x1f\x8b")
    assert all_texts(open_source(pattern)) == [(text, "b")]


def test_a_file_that_changes_after_indexing(tmp_path):
    source = open_source(write_jsonl(tmp_path / "x", [("a", "b")] * 3))
    write_jsonl(tmp_path / "x", [("a", "b")])
    with pytest.raises(UserError, match="changed while"):
        all_texts(source)


def test_nothing_to_read(tmp_path):
    (tmp_path / "empty").write_text("\n")
    os.mkfifo(tmp_path / "pipe")
    cases = {
        "missing*": "No file matches",
        "empty": "no examples",
        "": "directory",
        "pipe": "pipe,",
    }
    for name, message in cases.items():
        with pytest.raises(UserError, match=message):
            open_source(f"jsonl:{tmp_path}/{name}")


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("", "Set train_pattern"),
        ("train.data", "jsonl:train.data"),
        ("data/tfrecords/a", "tfrecord:data/tfrecords/a"),
        ("Book1.xls", "Save it as .xlsx or CSV"),
        ("parallel:a.txt", "needs two files"),
        ("mix:a.csv@2+b.csv", "every set a weight"),
        ("mix:a.csv@0+b.csv@1", "above 0"),
        ("mix:a.csv+mix:b.csv", "cannot stand inside"),
        ("a.txt#body", "has no fields"),
        ("tfrecords:x", 'Did you mean "tfrecord"'),
        ("tfds:aeslc,train", "tfds:aeslc-train"),
        ("tfds:aeslc-take_5", "needs NAME-SPLIT"),
        ("synthetic:dev", "train, validation or test"),
        ("tfds:aeslc-train-take_0", "N at least 1"),
        ("tfds:aeslc-train-skip_5", "shard_N or take_N"),
        ("tfds:aeslc-train-take_5-take_6", "twice"),
        ("tfds_transformed:aeslc-train", "begin it with tfds:"),
    ],
)
def test_bad_patterns(pattern, message):
    with pytest.raises(UserError, match=message):
        patterns.parse(pattern)


@pytest.mark.parametrize(
    ("pattern", "parsed"),
    [
        ("a.CSV.gz", ("csv", "a.CSV.gz")),
        ("c#/no#1.json", ("json", "c#/no#1.json")),
        ("csv:c#/data", ("csv", "c#/data")),
        ("2026-01-01T10:30.csv", ("csv", "2026-01-01T10:30.csv")),
        ("a.tsv#Mail body:In/Out", ("tsv", "a.tsv", ("Mail body", "In/Out"))),
        ("parquet:gs://b/x*#body", ("parquet", "gs://b/x*", ("body", ""))),
        ("train.source.gz", ("text", "train.source.gz", None, "train.target.gz")),
    ],
)
def test_patterns_of_files(pattern, parsed):
    assert patterns.parse(pattern) == patterns.FilePattern(*parsed)


def test_the_synthetic_splits_share_no_summary():
    train, dev, test = ({p.targets for p in synthetic.generate(s)} for s in patterns.SPLITS)
    assert len(train) + len(dev) + len(test) == len(train | dev | test)
    assert all_texts(open_source("synthetic:test")) == list(synthetic.generate("test"))


def test_each_sample_file_holds_the_same_examples():
    expected = [(row["inputs"], row["targets"]) for row in json_lines(ROOT / "data/sample.jsonl")]
    names = [
        p.name for p in (ROOT / "data").glob("sample.*") if p.suffix not in (".txt", ".target")
    ]
    assert (len(expected), len(names)) == (8, 7)
    for name in names:
        one_line = [(i.replace("\n", " "), t) for i, t in expected]
        read = all_texts(open_source(f"{ROOT}/data/{name}"))
        assert read == (one_line if name == "sample.source" else expected), name
    assert len(open_inputs(f"{ROOT}/data/sample.txt")) == 8


def test_a_cached_index_saves_the_scan_until_the_file_changes(tmp_path, monkeypatch):
    pattern = write_jsonl(tmp_path / "x.jsonl", [(f"text {n}", "t") for n in range(300)])
    first = open_source(pattern)
    write_index_cache(tmp_path / "index", first)
    known, texts, fingerprint = (
        read_index_cache(tmp_path / "index"),
        all_texts(first),
        first.fingerprint(),
    )
    del first
    with monkeypatch.context() as patch:
        patch.setattr(user_files, "build_index", None)
        again = open_source(pattern, None, known)
    assert (all_texts(again), again.fingerprint()) == (texts, fingerprint)
    write_jsonl(tmp_path / "x.jsonl", [(f"other {n}", "t") for n in range(300)])
    assert open_source(pattern, None, known).fingerprint() != fingerprint
    for damaged in ((tmp_path / "index").read_text().replace("[0,128,", "[0,127,"), "[1"):
        (tmp_path / "index").write_text(damaged)
        assert read_index_cache(tmp_path / "index") == {}

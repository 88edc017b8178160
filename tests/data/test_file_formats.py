"""Files as people save them, each with its right value."""

import csv
import gzip
import json
import pathlib
import tempfile
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from pegasus import text_files
from pegasus.data import sources
from pegasus.errors import UserError
from pegasus.params.schema import Params
from tests.support import PAIRS, all_texts, table, tf_example, write_tfrecord


def objects(pairs):
    return [{"inputs": inputs, "targets": targets} for inputs, targets in pairs]


WRITERS = {
    "csv": table,
    "tsv": lambda pairs: table(pairs, "\t"),
    "jsonl": lambda pairs: "".join(
        json.dumps(o, ensure_ascii=False) + "\n" for o in objects(pairs)
    ),
    "json": lambda pairs: json.dumps(objects(pairs), ensure_ascii=False, indent=1) + "\n",
}


texts = st.text(st.characters(codec="utf-8") | st.sampled_from('",;|\t\n\r \\'), min_size=1)
some_pairs = st.lists(st.tuples(*[texts.filter(str.strip)] * 2), min_size=1, max_size=5)


@pytest.mark.long
@pytest.mark.parametrize("kind", [*WRITERS, "parquet", "tfrecord", "source"])
@settings(max_examples=150)
@given(pairs=some_pairs, compress=st.booleans(), encoding=st.sampled_from(["utf-8", "utf-16"]))
def test_any_text_round_trips(kind, pairs, compress, encoding):
    with tempfile.TemporaryDirectory() as directory:
        path = pathlib.Path(directory, f"x.{kind}")
        if kind in ("csv", "tsv", "source"):
            # At the start of a line it is a byte-order mark.
            assume(not any(text.startswith("\ufeff") for pair in pairs for text in pair))
        if kind in ("csv", "tsv"):
            # Before 3.13, Python's writer leaves a bare CR unquoted unless it ends lines.
            has_cr = any("\r" in text for pair in pairs for text in pair)
            text = table(pairs, ",\t"[kind == "tsv"], quoting=csv.QUOTE_ALL * has_cr)
            path.write_bytes(text.encode(encoding))
        elif kind in WRITERS:
            path.write_bytes(WRITERS[kind](pairs).encode(encoding))
        elif kind == "parquet":
            pq.write_table(pa.Table.from_pylist(objects(pairs)), path)
        elif kind == "tfrecord":
            write_tfrecord(
                path, (tf_example(text=[i.encode()], summary=[t.encode()]) for i, t in pairs)
            )
        else:
            one_line = str.maketrans("\n\0", "NZ")
            pairs = [tuple(text.translate(one_line).rstrip("\r") for text in p) for p in pairs]
            for side, ending in enumerate((".source", ".target")):
                lines = "".join(f"{pair[side]}\n" for pair in pairs)
                path.with_suffix(ending).write_bytes(lines.encode(encoding))
        if compress:
            path.write_bytes(gzip.compress(path.read_bytes()))
        try:
            assert all_texts(sources.open_source(str(path))) == pairs
        except UserError as error:
            assert kind == "tsv" and "could be one row or several" in str(error)
            assert all_texts(sources.open_source(f"csv:{path}")) == pairs


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("encoding", "mark", "named"),
    [
        ("utf-8", "", ""),
        *((encoding, "\ufeff", "") for encoding in ("utf-8", "utf-16-le", "utf-16-be")),
        *((encoding, "\ufeff", "cp1252") for encoding in ("utf-8", "utf-16-le")),
        *((encoding, "", encoding) for encoding in ("cp1252", "utf-16-be", "utf-32-le")),
    ],
)
def test_encodings_and_line_ends(read, kind, encoding, mark, named, line_end):
    text = mark + WRITERS[kind](PAIRS).replace("\n", line_end)
    assert read(f"a.{kind}", text.encode(encoding), text_encoding=named) == PAIRS
    assert read(f"b.{kind}", text.rstrip().encode(encoding), text_encoding=named) == PAIRS


@pytest.mark.parametrize("kind", WRITERS)
def test_an_accent_late_in_a_windows_file_and_cells_of_megabytes(read, kind):
    pairs = [("plain, long\n" * 100_000, "t"), ("café", "naïve")]
    content = WRITERS[kind](pairs).encode("cp1252")
    with pytest.raises(UserError, match="not UTF-8 text"):
        read(f"x.{kind}", content)
    assert read(f"x.{kind}", content, text_encoding="cp1252") == pairs


def test_nan_in_a_json_array_is_an_empty_text(read):
    """As json.dump writes a data frame's missing value. A strict parser refuses the whole file."""
    assert read("x.json", json.dumps(objects([("a", "b"), (float("nan"), "c")]))) == [("a", "b")]


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize(
    ("text", "encoding"),
    [("Zażółć gęślą jaźń", "cp1250"), ("Işık yanmıyor", "cp1254"), ("Бюджет", "cp1251")],
)
def test_no_encoding_is_guessed(read, kind, text, encoding):
    pairs = [("plain", "first"), ("two\nlines", text)]
    content = WRITERS[kind](pairs)
    line = content[: content.index(text)].count("\n") + 1
    with pytest.raises(UserError, match=f"line {line}: not UTF-8 text.*text_encoding=cp1252"):
        read(f"x.{kind}", content.encode(encoding))
    assert read(f"x.{kind}", content.encode(encoding), text_encoding=encoding) == pairs


@pytest.mark.parametrize(
    ("name", "content", "line"),
    [
        ("x.csv", "Title\ntext,résumé\na,b".encode("cp1252"), 2),
        ("x.json", '{"data": [\n{"text": "a",\n"résumé": "b"}]}'.encode("cp1252"), 3),
        ("x.json", '{"text": {"0": "a"},\n"résumé": {"0": "b"}}'.encode("cp1252"), 2),
        *(("x.csv", "text,résumé\na,b".encode(name), 1) for name in ("utf-16-le", "utf-32")),
    ],
)
def test_a_name_in_another_encoding_is_not_called_missing(read, name, content, line):
    with pytest.raises(UserError, match=f"line {line}: not UTF-.* text.*text_encoding"):
        read(name, content, target_field="résumé")


def test_a_bad_byte_in_a_tfrecord_is_a_bad_record(tmp_path):
    records = [tf_example(inputs=[text], targets=[b"b"]) for text in (b"a", b"caf\xe9")]
    pattern = write_tfrecord(tmp_path / "x", records)
    with pytest.raises(UserError, match='record 2: "inputs" is not UTF-8'):
        sources.open_source(pattern)
    assert all_texts(sources.open_source(pattern, Params(max_bad_records=1))) == [("a", "b")]


def test_a_character_across_the_end_of_a_chunk(read):
    for shift in range(3):
        pairs = [("a" * (text_files.CHUNK - len("text,summary\n") - shift) + "語", "t")]
        assert read("x.csv", table(pairs)) == pairs


@pytest.mark.parametrize(
    "text",
    [
        table(PAIRS, ";"),
        table(PAIRS, "\t"),
        table(PAIRS, "|"),
        "sep=:\n" + table(PAIRS, ":"),
        '"sep=;"\n' + table(PAIRS, ";", quoting=csv.QUOTE_ALL),
        'Tickets, 12" screens\nExported today,\n\n' + table(PAIRS),
        '"Unclosed title\n' + table(PAIRS, ";"),
        "\n,\n" + table([(), PAIRS[0], ("", " "), *PAIRS[1:], (), ("", "")]),
        table(PAIRS, header=(" Text", "SUMMARY ")),
        table(
            [(7, t, "x,y", i, "", "") for i, t in PAIRS], header=("", "summary", "a\nb", "text", "")
        ),
        table(PAIRS[:1]) + "\ufeff" + table(PAIRS[1:]),
    ],
    ids=[
        "semicolons",
        "tabs",
        "bars",
        "sep",
        "quoted sep",
        "title",
        "quote in title",
        "blank rows",
        "header",
        "other columns",
        "cat",
    ],
)
def test_tables(read, text):
    assert read("x.csv", text) == PAIRS


def test_spaces_after_the_commas(read):
    assert read("x.csv", 'text, "summary"\na, "b, c"\n') == [("a", "b, c")]


def test_a_tsv_without_quoting(read):
    pairs = [('"Stop," she said', 'a 12" screen'), ('"Never closed', "b"), ("c", '"d"')]
    text = "source\ttarget\n" + "".join(f"{i}\t{t}\n" for i, t in pairs)
    assert read("x.tsv", text) == pairs
    assert read("x.tsv", f"{text}ragged", max_bad_records=1) == pairs


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("x.json", WRITERS["jsonl"](PAIRS)),
        ("x.jsonl", WRITERS["json"](PAIRS)),
        ("x.json", json.dumps(objects(PAIRS))),
        ("x.jsonl", "\n".join(json.dumps(row, indent=2) for row in objects(PAIRS))),
    ],
)
def test_json_in_any_layout(read, name, text):
    assert read(name, text) == PAIRS


def test_a_json_array_is_read_across_any_chunk_boundary(read, monkeypatch):
    rows = [row | {"flags": [True, None, -1.5e10]} for row in objects(PAIRS)]
    for size in range(8, 60):
        monkeypatch.setattr(text_files, "CHUNK", size)
        assert read("x.json", json.dumps(rows)) == PAIRS


@pytest.mark.parametrize(
    "names",
    ["inputs targets", "text summary", "article highlights", "document summary", "source target"],
)
def test_well_known_fields(read, names):
    inputs, targets = names.split()
    assert read("x.csv", f"{targets},id,{inputs}\nb,1,a") == [("a", "b")]


def test_a_source_column_that_is_no_input(read):
    assert read("x.csv", "source,text,summary\nweb,a,b") == [("a", "b")]
    assert [pair.inputs for pair in sources.open_inputs("x.csv").texts()] == ["a"]


def test_named_and_nested_fields_and_lists_of_sentences(read, tmp_path):
    rows = [{"id": 1, "Body": ["One.", " Two. ", None], "meta": {"title": "t", "n": 2}}]
    rows += [{"id": 2, "Body": [], "meta": None}]
    names = {"input_field": "body", "target_field": "meta.title"}
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "t")
    forms = {"x.json": json.dumps(rows), "x.jsonl": "\n".join(map(json.dumps, rows))}
    for name, content in (forms | {"x.parquet": (tmp_path / "t").read_bytes()}).items():
        assert read(name, content, **names) == [("One. Two.", "t")]
    pattern = write_tfrecord(tmp_path / "r", [tf_example(a=[b"One.", b"Two."], b=[b"t"])])
    assert all_texts(sources.open_source(f"{pattern}#a:b")) == [("One. Two.", "t")]
    with pytest.raises(UserError, match='"number" holds numbers'):
        sources.open_source(f"{pattern}#a:number")
    with pytest.raises(UserError, match='"id" holds int64, not text'):
        sources.open_source("x.parquet#Body:id")


def test_empty_rows_are_counted_and_stay_in_line_for_summaries(read, log):
    assert read("x.csv", "id,text,summary\n1,a,b\n2, ,b\n3,c,\n") == [("a", "b")]
    assert "Skipped 2 rows of x.csv whose input or target is empty" in log.text
    assert [pair.inputs for pair in sources.open_inputs("x.csv").texts()] == ["a", " ", "c"]
    rows = '{"text": "a", "summary": null}\n{"text": NaN, "summary": "b"}\n'
    rows += '{"text": "a", "summary": "b"}'
    assert read("x.jsonl", rows) == [("a", "b")]


def test_rows_to_summarize_keep_their_places(read, tmp_path):
    files = {
        "x.tsv": 'text\na, b\n""\nc\n\n',
        "x.jsonl": '{"text": "a, b"}\n{"te\n{"text": "c"}',
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
        rows = sources.open_inputs(name, Params(max_bad_records=1)).texts()
        assert [row.inputs for row in rows] == ["a, b", "", "c"]


def test_a_directory_as_spark_leaves_it(read, tmp_path):
    (tmp_path / "out.csv").mkdir()
    (tmp_path / "out.csv/_SUCCESS").write_text("done")
    read("out.csv/part-0_10:30.csv", table(PAIRS))
    with pytest.raises(UserError, match=r"as in out.csv/\*\.csv"):
        sources.open_source("out.csv")
    assert all_texts(sources.open_source("csv:out.csv/*")) == PAIRS


def test_line_aligned_files(read, tmp_path):
    (tmp_path / "x.tgt").write_bytes("é\r\n\r\nc\r\n\r\n".encode("utf-16"))
    assert read("x.src", "a\rstray\u2028\nb\nc") == [("a\rstray\u2028", "é"), ("c", "c")]
    assert len(sources.open_source("parallel:*.src+*.tgt")) == 2
    with pytest.raises(UserError, match=r"x\.src, line 3: the file has ended, and x\.tgt has not"):
        read("x.src", "a\nb\n", max_bad_records=9)


GOOD = "text,summary\né,b\n"
EXCUSABLE = [
    ("x.csv", GOOD + "a,b,c\né,b", "line 3: 3 cells, where the header has 2"),
    ("x.csv", GOOD + '"two\nlines"\né,b', "line 3: 1 cells"),
    ("x.csv", GOOD + '"a" b,c\né,b', "line 3: text follows a closing quote"),
    ("x.csv", GOOD + 'é,b\n"cut,sh', "line 4: a quote is still open where the file ends"),
    ("x.csv", GOOD.encode() + b"caf\xe9,b\n\xc3\xa9,b", "line 3: not UTF-8 text"),
    ("x.jsonl", '{"te\n' + WRITERS["jsonl"]([("é", "b")] * 2), "line 1: not JSON"),
    ("x.json", WRITERS["json"]([("é", "b")] * 3)[:-12], "line 10: the file ends in the middle"),
    ("x.json", json.dumps([*objects([("é", "b")] * 2), None], indent=1), "line 10: not a JSON obj"),
]


@pytest.mark.parametrize(("name", "content", "message"), EXCUSABLE, ids=[e[2] for e in EXCUSABLE])
def test_a_bad_record_stops_the_run_unless_it_is_allowed(read, log, name, content, message):
    with pytest.raises(UserError, match=f"{name}, {message}.*set max_bad_records"):
        read(name, content)
    assert read(name, content, max_bad_records=1) == [("é", "b")] * 2
    assert f"Skipped 1 bad records of {name}." in log.text
    assert f"The first:\n  {name}, {message}" in log.text


def test_the_rows_that_an_open_quote_swallows_all_count(read):
    with pytest.raises(UserError, match=r"quote is still open.*raise max_bad_records"):
        read("x.csv", GOOD + '"stray,b\nc,d\ne,f\n', max_bad_records=2)


def test_bad_records_are_counted_over_all_the_files(read):
    for name in ("a.csv", "b.csv"):
        read(name, GOOD + "odd", max_bad_records=1)
    with pytest.raises(UserError, match=r"2 bad records, such as a\.csv, line 3.*raise max_bad"):
        sources.open_source("?.csv", Params(max_bad_records=1))


FATAL = [
    ("x.csv", "Title\nid,body,title\n1,a,b", r"line 2: no well-known .*\(found: id, body, title\)"),
    ("x.jsonl", '{"body": "a", "title": "b"}', r"\(found: body, title\). Set input_field and"),
    ("x.csv", "text,summary,source,target\na,b,c,d", "line 1: several columns could be"),
    ("x.csv", "text,summary,summary\na,b,c", 'line 1: "summary" occurs twice'),
    (
        "x.csv",
        GOOD + '"stray,b\nc,d\n"e",f',
        "line 3: a quote opens here and is closed wrongly on line 5",
    ),
    ("x.tsv", 'text\tsummary\n"a\tb\nc"\td\n', "line 2: .*could be one row or several"),
    ("x.json", '[{"text": "a", "summary": "b"}\n{}]', "line 2: not JSON: a comma"),
    ("x.json", '[\n{"text": \'a\', "summary": "long enough"}]', r"line 2: not JSON \(Expecting"),
    ("x.csv", "id,a,b\n1,text,summary\n2,c,d", r"line 1: no well-known .*found: id, a, b"),
    ("x.tsv", '"text"\t"summary"\n"a \\"b\\" c"\t"d"', "line 2: quotes are escaped as"),
    ("x.tsv", 'text\tsummary\n"a\tb\nc"\td\nodd', "line 2: .*could be one row"),
    ("x.json", '{"text": ["a", "b"], "summary": ["c", "d"]}', "one object holds all"),
    ("x.csv.gz", gzip.compress(b"a,b\n1,2\n3,4")[:-9], "damaged gzip file .*ended before"),
    (
        "x.csv.gz",
        gzip.compress(GOOD.encode() + (b"a" * 400 + b",b\n") * 10**4)[:-12],
        "damaged gzip file",
    ),
    ("x.parquet.gz", gzip.compress(b"PAR1" * 100)[:-8] + b"badcheck", "damaged gzip file .CRC"),
    ("x.json", "[" * 100_000, "line 1: too deeply nested"),
    ("x.csv", b"PK\x03\x04....", "a damaged zip file"),
    ("x.csv", b"PAR1\x15\x04", "Name it as parquet:x.csv"),
    ("x.parquet", b"PAR1\x15\x04 and then it is cut", "row 1: damaged, cut short or not Parquet"),
]


@pytest.mark.parametrize(("name", "content", "message"), FATAL, ids=[f[2] for f in FATAL])
def test_what_no_setting_excuses(read, name, content, message):
    with pytest.raises(UserError, match=f"^{name}.*{message}"):
        read(name, content, max_bad_records=100)


def test_a_field_that_is_not_there(read):
    message = r'x.csv, line 1: no column "bdy" \(found: id, body, summary\).*Did you mean "body"'
    with pytest.raises(UserError, match=message):
        read("x.csv", "id,body,summary\n1,a,b", input_field="bdy")


@pytest.mark.parametrize(
    ("kind", "start"), [("csv", 'text,summary\na,"'), ("jsonl", '{"a": "'), ("json", '[{"a": "')]
)
def test_a_record_over_the_limit_is_refused_in_bounded_memory(read, kind, start):
    gigabyte = gzip.compress(start.encode() + "é".encode()) + gzip.compress(b"a" * 2**24) * 64
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match="over the limit of 64 MiB"):
            read(f"x.{kind}.gz", gigabyte, max_bad_records=5)
        assert tracemalloc.get_traced_memory()[1] < 500e6
    finally:
        tracemalloc.stop()


def test_huge_documents_get_small_blocks_and_deep_json_is_read(read):
    row = '{"text": "%s", "summary": "b", "deep": %s}\n' % ("a" * 5 * 2**20, "[" * 200 + "]" * 200)  # noqa: UP031
    assert len(read("x.jsonl", row * 3)) == 3
    assert [len(block.examples) for block in sources.open_source("x.jsonl").blocks()] == [1, 1, 1]

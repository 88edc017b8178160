"""Fields that are kept, and the formats that rows are written in."""

import csv
import datetime
import io
import json

import openpyxl
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pegasus import files
from pegasus.data import sources, writing
from pegasus.data.sources import patterns
from pegasus.errors import UserError
from tests import support


def written(path, rows, columns=()):
    with writing.rows_into(files.Output(str(path), "--output"), columns) as write:
        for row in rows:
            write(row)
    return path


def kept(path, *names):
    return [row.kept for row in sources.open_inputs(str(path), kept=names).texts()]


# How a file of each name begins.
STARTS = {
    "out.CSV": b'\xef\xbb\xbf"@id","text"',
    "out.tsv": b'\xef\xbb\xbf"@id"\t"text"',
    "out.jsonl": b'{"@id"',
    "out.json": b"[",
    "out.parquet": b"PAR1",
    "out.arrow": b"ARROW1",
    "out.xlsx": b"PK",
    "out.csv.gz": b"\x1f\x8b",
    "out.json.bz2": b"BZh",
    "out.tsv.xz": b"\xfd7zXZ",
    "out.jsonl.zst": b"\x28\xb5\x2f\xfd",
}


@pytest.mark.parametrize("name", STARTS)
def test_what_the_name_says_is_written_and_read_again(tmp_path, name):
    texts = [support.PAIRS[0][0], "tab\there", "", "NA", "- van ready", "'=1", "'Tis", "#N/A"]
    texts += ["=1+1", " \x1b_x000D_\r "]
    rows = [{"@id": f"0000{n}", "text": text} for n, text in enumerate(texts)]
    path = written(tmp_path / name, rows)
    assert path.read_bytes().replace(b"'@", b"@").startswith(STARTS[name])
    source = sources.open_inputs(str(path), kept=["@id"])
    assert [{"@id": row.kept[0], "text": row.inputs} for row in source.texts()] == rows


def test_plain_text_has_a_line_for_each_row(tmp_path):
    rows = [{"summary": text} for text in ("a\nb", "", "c")]
    assert written(tmp_path / "out.txt", rows).read_text() == "a b\n\nc\n"


@pytest.mark.parametrize("name", ["a.xls", "a.html", "a.tfrecord", "a.csv.zip", "a.pq.gz", "a.gz"])
def test_a_format_that_cannot_be_written_is_refused(tmp_path, name):
    with pytest.raises(UserError, match=rf"Cannot write .*{name} as .*End its name in \.jsonl"):
        written(tmp_path / name, [{"summary": "a"}])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("data --params=demo --results=r.csv", "would hold JSON, which .csv does not say"),
        ("score --predictions=a --references=b --per_example=e.txt", "cannot hold several columns"),
        ("vocab --input=synthetic:test --output=tokenizer.json", r"End its name in \.model"),
    ],
)
def test_other_outputs_keep_to_their_names_too(tmp_path, command, message):
    support.assert_error(support.pegasus(*command.split(), cwd=tmp_path), message)


@pytest.mark.parametrize("name", ["rate-0.01", "tmp.Xq3LbT0aZk"])
def test_a_name_without_an_ending_gets_json_lines_and_is_read_as_that(tmp_path, name):
    path = written(tmp_path / name, [{"summary": "a"}])
    assert patterns.or_text_file(str(path)) == f"jsonl:{path}"
    path.write_text("{a} b\n")
    assert patterns.or_text_file(str(path)) == f"text:{path}"


def test_a_workbook_has_no_formula_and_loses_nothing(tmp_path):
    row = {"a": "=1+1", "b": 2**60, "c": 1.5, "d": float("nan"), "e": ["é"]}
    _, cells = openpyxl.load_workbook(written(tmp_path / "a.xlsx", [row])).active.iter_rows()
    assert [cell.value for cell in cells] == ["=1+1", str(2**60), 1.5, None, '["é"]']
    assert cells[0].data_type == "s"
    with pytest.raises(UserError, match='"text" of row 2 is over the 32,767 characters'):
        written(tmp_path / "b.xlsx", [{"text": "a"}, {"text": "a" * 40_000}])
    assert not (tmp_path / "b.xlsx").exists()


def test_the_apostrophes_of_another_table_are_data(read):
    assert read("x.csv", "text,summary\n'@ann said',\"'- b\"") == [("'@ann said'", "'- b")]


def test_times_in_nanoseconds_and_nan_are_kept(tmp_path):
    times = pyarrow.array([1_700_000_000_123_456_789, None, 10**9], pyarrow.timestamp("ns"))
    columns = {"seen": times, "rating": [4.5, float("nan"), float("inf")], "text": list("abc")}
    columns["meta"] = pyarrow.StructArray.from_arrays([times], ["at"])
    columns["waits"] = pyarrow.array([[1], [], None], pyarrow.list_(pyarrow.duration("ns")))
    pyarrow.parquet.write_table(table := pyarrow.table(columns), tmp_path / "in.parquet")
    names = ["seen", "rating", "meta", "waits"]
    rows = [dict(zip(names, row, strict=True)) for row in kept(tmp_path / "in.parquet", *names)]
    again = pyarrow.parquet.read_table(written(tmp_path / "out.parquet", rows))
    assert all(again[name].equals(table[name]) for name in ("seen", "meta", "waits"))
    lines = support.json_lines(written(tmp_path / "out.jsonl", rows))
    assert [(line["seen"], line["rating"]) for line in lines] == [
        ("2023-11-14 22:13:20.123456789", 4.5),
        (None, None),
        ("1970-01-01 00:00:01", None),
    ]


@pytest.mark.parametrize("name", ["in.jsonl", "in.json"])
def test_values_of_json_stay_as_they_are(tmp_path, name):
    values = [7, 2**64 + 1, 1.5, "00007", None, True, {"a": [1, "b"]}]
    lines = [json.dumps({"id": value, "text": "a"}) for value in values]
    (tmp_path / name).write_text("\n".join(lines) if "jsonl" in name else f"[{','.join(lines)}]")
    assert json.dumps(kept(tmp_path / name, "id")) == json.dumps([[value] for value in values])


def test_values_of_parquet_and_tfrecord_keep_their_types(tmp_path):
    rows = [{"day": None, "text": "a"}] * 5000 + [{"day": datetime.date(2020, 2, 1), "text": "b"}]
    path = written(tmp_path / "out.parquet", rows)
    assert kept(path, "day") == [[row["day"]] for row in rows]
    pattern = support.write_tfrecord(tmp_path / "in", [support.tf_example(inputs=[b"a"])])
    assert kept(pattern, "number", "inputs") == [[7, "a"]]


def test_fields_that_cannot_be_kept(tmp_path):
    (tmp_path / "in.txt").write_text("a\n")
    with pytest.raises(UserError, match="has no fields"):
        kept(tmp_path / "in.txt", "id")
    with pytest.raises(UserError, match=r'no column "id".*Correct --keep_fields'):
        kept(support.DEV, "id")
    output = files.Output(str(tmp_path / "out.parquet"), "--output")
    for values in ([1, "a"], [2**64], [{}]):
        with pytest.raises(UserError, match='"id" fit no one type of Parquet'):
            writing.check_rows(output, [{"id": value} for value in values])


def test_a_table_without_rows_has_its_columns(tmp_path):
    assert written(tmp_path / "a.csv", [], ["summary"]).read_text() == '\ufeff"summary"\n'
    table = pyarrow.parquet.read_table(written(tmp_path / "a.parquet", [], ["summary"]))
    assert (table.column_names, len(table)) == (["summary"], 0)


@given(st.text("=+-@ \t\r\n1.a,;\"'", max_size=6))
def test_no_cell_is_a_formula_and_each_is_read_again(tmp_path_factory, text):
    path = written(tmp_path_factory.getbasetemp() / "a.csv", [{"id": 1, "text": text}])
    _, (_, cell) = csv.reader(io.StringIO(path.read_bytes().decode("utf-8-sig"), newline=""))
    assert cell in (text, f"'{text}")
    if cell.lstrip().startswith(tuple("=+-@")):
        assert float(cell) == float(text)
    if not text.lstrip("'").lstrip().startswith(tuple("=+-@")):
        assert cell == text
    assert [row.inputs for row in sources.open_inputs(str(path)).texts()] == [
        text.replace("\r\n", "\n")
    ]

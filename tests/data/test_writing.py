"""Fields that are kept, and the formats that rows are written in."""

import csv
import datetime
import io
import json

import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pegasus import files
from pegasus.data import sources, writing
from pegasus.errors import UserError
from tests import support


def written(path, rows, columns=()):
    with writing.rows_into(files.Output(str(path), "--output"), columns) as write:
        for row in rows:
            write(row)
    return path


def kept(path, *names):
    return [row.kept for row in sources.open_inputs(str(path), kept=names).texts()]


@pytest.mark.parametrize("name", ["out.CSV", "out.tsv", "out.parquet", "out.jsonl"])
def test_what_is_written_is_read_again(tmp_path, name):
    texts = [support.PAIRS[0][0], "tab\there", "", "NA"]
    rows = [{"id": f"0000{n}", "text": text} for n, text in enumerate(texts)]
    source = sources.open_inputs(str(written(tmp_path / name, rows)), kept=["id"])
    assert [{"id": row.kept[0], "text": row.inputs} for row in source.texts()] == rows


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
            writing.check_types(output, [{"id": value} for value in values])


def test_a_table_without_rows_has_its_columns(tmp_path):
    assert written(tmp_path / "a.csv", [], ["summary"]).read_text() == '\ufeff"summary"\n'
    table = pyarrow.parquet.read_table(written(tmp_path / "a.parquet", [], ["summary"]))
    assert (table.column_names, len(table)) == (["summary"], 0)


@given(st.text('=+-@ \t\r\n1.a,;"', max_size=6))
def test_no_cell_is_a_formula(text):
    file = io.BytesIO()
    writing._Delimited(file, "csv", ()).write({"summary": text})
    _, (cell,) = csv.reader(io.StringIO(file.getvalue().decode("utf-8-sig"), newline=""))
    assert cell in (text, f"'{text}")
    if cell.lstrip().startswith(tuple("=+-@")):
        assert float(cell) == float(text)
    if not text.lstrip().startswith(tuple("=+-@")):
        assert cell == text

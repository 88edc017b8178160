"""Files in the shapes in which data sets are published, each with its right value."""

import bz2
import datetime
import gzip
import io
import json
import lzma
import shutil
import zipfile

import openpyxl
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pegasus import text_files
from pegasus.data import sources
from pegasus.data.formats import json_file, jsonl
from pegasus.errors import UserError
from pegasus.params import registry
from pegasus.params.schema import Params
from tests.support import CASES, PAIRS, ROOT, all_texts, table, tf_example, write_tfrecord

QMSUM = ROOT.parent / "shared/data/qmsum/val.jsonl.gz"
ROWS = [{"id": n, "text": text, "summary": summary} for n, (text, summary) in enumerate(PAIRS)]
POOL = "Pool shut until Friday."


def texts(pattern, **values):
    params = Params(**{"train_pattern": str(pattern), "dev_share": 0} | values)
    return all_texts(sources.open_source(str(pattern), params))


def inputs(pattern, **values):
    return [row.inputs for row in sources.open_inputs(str(pattern), Params(**values)).texts()]


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def written(write, *arguments):
    write(*arguments, file := io.BytesIO())
    return file.getvalue()


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
        for cell in (cell for row in sheet for cell in row if cell.data_type == "f"):
            cell.data_type = "s"  # As after typing '=1+1.
    return written(book.save)


def zipped(**members):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def arrow_stream(rows, file):
    whole = pa.Table.from_pylist(rows)
    with pa.ipc.new_stream(file, whole.schema) as writer:
        writer.write_table(whole, max_chunksize=2)


@pytest.mark.parametrize(
    ("name", "values", "count"),
    [
        ("wrapped.json", {}, 3),
        ("keyed_by_id.json", {}, 3),
        ("saved_to_disk", {}, 2),
        ("dialogue.jsonl", {}, 1),
        ("turns.jsonl", {"input_field": "turns.content", "target_field": "answers.0.text"}, 2),
    ],
)
def test_the_cases(name, values, count):
    pairs = texts(CASES / name, **values)
    assert (len(pairs), pairs[0].targets) == (
        count,
        "Pool shut." if name == "saved_to_disk" else POOL,
    )


def test_the_lines_of_a_cell_are_not_taken_for_the_header(read):
    found = r"\(found: id, dialogue, note\)"
    with pytest.raises(UserError, match=f'line 1: no column "notes" {found}'):
        texts(CASES / "multiline_cells.csv", input_field="dialogue", target_field="notes")
    with pytest.raises(UserError, match=f"line 1: no well-known .*{found}.*register_dataset"):
        texts(CASES / "multiline_cells.csv")
    with pytest.raises(UserError, match="line 1: no well-known"):
        read("x.csv", 'id,body,title\n1,"It has\ntext,summary\nas a line",b\n')


def test_a_blank_row_of_a_sheet_gets_an_answer(read, tmp_path):
    assert inputs(CASES / "blank_row.csv") == ["Note =HYPERLINK(x)", "", "Note line one"]
    for name, content, expected in [
        ("a.csv", b"id,text\r\n1,a\r\n,\r\n\r\n3,c\r\n,\r\n", ["a", "", "c"]),
        ("b.csv", b"text\r\r\na\r\r\nc\r\r\n", ["a", "c"]),  # Python's csv module on Windows.
        ("c.xlsx", workbook(a=[["text"], ["a"], [], ["c"], [None]]), ["a", "", "c"]),
    ]:
        (tmp_path / name).write_bytes(content)
        assert inputs(name) == expected


def by_column(rows, index=str):
    return {key: {index(n): row[key] for n, row in enumerate(rows)} for key in rows[0]}


LAYOUTS = {
    "under a key": lambda rows: {"version": 1.25, "authors": [{"name": "x"}], "data": rows},
    "by id": lambda rows: {f"doc{n}": row for n, row in enumerate(rows)},
    "by number": lambda rows: dict(enumerate(rows)),
    "by id under a key": lambda rows: {"about": "a b", "docs": dict(enumerate(rows))},
    "pandas": by_column,
    "pandas with names": lambda rows: by_column(rows, "doc{}".format),
    "pandas split": lambda rows: {
        "columns": list(rows[0]),
        "index": list(range(1000, 1000 + len(rows))),
        "data": [list(row.values()) for row in rows],
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
@settings(max_examples=25, suppress_health_check=list(HealthCheck))
@given(
    pairs=st.lists(st.tuples(*[st.text(min_size=1).filter(str.strip)] * 2), min_size=1, max_size=4),
    indent=st.sampled_from([None, 1]),
    chunk=st.integers(8, 80) | st.just(2**20),
)
def test_json_that_holds_its_rows_in_an_object(read, monkeypatch, layout, pairs, indent, chunk):
    monkeypatch.setattr(text_files, "CHUNK", chunk)
    rows = [{"id": 10**n + 0.5, "text": i, "summary": t} for n, (i, t) in enumerate(pairs)]
    assert read("x.json", json.dumps(LAYOUTS[layout](rows), indent=indent)) == pairs


@pytest.mark.parametrize("layout", LAYOUTS)
def test_such_an_object_has_no_limit_and_its_faults_are_named(read, monkeypatch, layout):
    monkeypatch.setattr(json_file, "MOST_RECORD_BYTES", 1000)
    monkeypatch.setattr(text_files, "CHUNK", 100)
    text = json.dumps(LAYOUTS[layout](ROWS * 100))
    assert read("x.json", text) == PAIRS * 100
    with pytest.raises(UserError, match="the file ends in the middle"):
        read("x.json", text[:-30], max_bad_records=9)
    if layout not in ("under a key", "by id under a key", "pandas with names"):
        with pytest.raises(UserError, match=r'no column "body" \(found: id, text, summary\)'):
            read("x.json", text, input_field="body")


def test_one_of_several_keys_or_sheets_is_chosen(read):
    sheets = {"train": [["text", "summary"], *PAIRS[:2]], "test": [["text", "summary"], PAIRS[2]]}
    for name, content in [
        ("x.json", json.dumps({"train": ROWS[:2], "test": ROWS[2:]})),
        ("x.xlsx", workbook(notes=[["Read me"]], **sheets)),
    ]:
        with pytest.raises(UserError, match=rf"hold rows \(train, test\).* as in {name}@train"):
            read(name, content)
        assert texts(f"{name}@test") == texts(f"{name[2:]}:{name}@test#text:summary") == PAIRS[2:]
        assert texts(f"mix:{name}@train@1+{name}@test@2") == PAIRS
        with pytest.raises(UserError, match=r'"dev".*train, test'):
            texts(f"{name}@dev")


def test_a_lone_row_stays_one_and_all_the_rows_never_become_one(read):
    row = {"text": "a b", "summary": "c", "replies": ROWS}
    assert read("x.json", json.dumps(row)) == [("a b", "c")]
    with pytest.raises(UserError, match=r'no column "data\.text" \(found: id, text, summary\)'):
        read(
            "x.json",
            json.dumps({"data": ROWS}),
            input_field="data.text",
            target_field="data.summary",
        )


FILES = {
    "x.csv": lambda: table(PAIRS).encode(),
    "x.jsonl": lambda: lines(ROWS).encode(),
    "x.json": lambda: json.dumps({"data": ROWS}).encode(),
    "x.parquet": lambda: written(pq.write_table, pa.Table.from_pylist(ROWS)),
    "x.arrow": lambda: written(arrow_stream, ROWS),
    "x.feather": lambda: written(pyarrow.feather.write_feather, pa.Table.from_pylist(ROWS)),
    "x.xlsx": lambda: workbook(
        a=[["Tickets"], [], ["id", "Text", "Summary"], *map(list, map(dict.values, ROWS))]
    ),
}
COMPRESSORS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    ".zip": lambda data: zipped(**{"a/": b"", "a/x": data, "__MACOSX/a/._x": b"junk"}),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("ending", COMPRESSORS)
def test_every_format_in_every_compression(read, name, ending):
    content = COMPRESSORS[ending](FILES[name]())
    assert read(name + ending, content) == PAIRS
    with pytest.raises(UserError, match=f"^{name}"):
        read(name + ending, content[: len(content) * 2 // 3 if name != "x.csv" or ending else 25])


def test_a_zip_archive_takes_the_kind_of_its_file(read):
    assert read("data.zip", zipped(**{"train.jsonl": lines(ROWS)})) == PAIRS
    for members, message in [
        ({"a.csv": "", "b.csv": ""}, r"holds 2 files \(a\.csv, b\.csv\)"),
        ({"a.txt": "no target"}, "Plain text has no targets"),
        ({"a.dat": ""}, "Put a kind in front"),
    ]:
        with pytest.raises(UserError, match=message):
            read("data.zip", zipped(**members))
    with pytest.raises(UserError, match=r"Name it as xlsx:x\.csv"):
        read("x.csv", FILES["x.xlsx"]())


def test_a_saved_folder_is_read_without_its_caches_and_a_split_at_a_time(tmp_path):
    folder = shutil.copytree(CASES / "saved_to_disk", tmp_path / "train")
    (folder / "cache-1.arrow").write_bytes(FILES["x.arrow"]())
    assert len(texts(folder)) == len(texts(f"arrow:{folder}")) == 2
    (tmp_path / "dataset_dict.json").write_text("{}")
    with pytest.raises(UserError, match=rf"several splits \(train\). Name one, as in {folder}"):
        texts(tmp_path)


def test_cells_of_a_workbook_that_are_not_plain_text(read, log):
    header = ["text", "summary"]
    rows = [header, ["a_x000D_\nb", 2024], ["x" * 32_767, "c"]]
    assert read("x.xlsx", workbook(a=rows)) == [("a\nb", "2024"), ("x" * 32_767, "c")]
    assert "1 rows of x.xlsx have a cell that was cut at Excel's limit" in log.text
    for value, message in [
        ("#NAME?", "cell B2 holds the error"),
        (datetime.date.min.replace(2024), "a datetime"),
    ]:
        with pytest.raises(UserError, match=f"row 2: .*{message}"):
            read("x.xlsx", workbook(a=[header, ["a", value]]))


def test_the_later_well_known_pairs_give_way(read):
    assert read("x.csv", "abstract,article\nb,a") == [("a", "b")]
    assert read("x.csv", "abstract,article,highlights\nx,a,b") == [("a", "b")]
    assert read("x.csv", "dialogue,text,summary\nx,a,b") == [("a", "b")]
    read("x.csv", "abstract,article\nb,a")
    assert all_texts(sources.open_source("x.csv", Params(pretrains=True))) == [("a", "")]


MEETING = {
    "query": "When?",
    "year": 2024,
    "turns": [
        {"speaker": "A", "content": "Is it open?"},
        {"speaker": "B", "content": "On {Friday}."},
    ],
    "answers": [{"text": "Friday."}, {"text": "Soon."}],
}


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{query} {turns.content}", "When? Is it open? On {Friday}."),
        ("{Query}\n{turns:{speaker}: {content}}", "When?\nA: Is it open?\nB: On {Friday}."),
        ("{{{year}}} {turns.1.speaker}{turns.7.speaker}", "{2024} B"),
    ],
)
def test_templates_and_paths_through_lists(read, template, expected):
    values = {"input_template": template, "target_field": "answers.1.text"}
    for name, content in [
        ("x.jsonl", lines([MEETING] * 2)),
        ("x.json", json.dumps({"rows": [MEETING] * 2})),
        ("x.parquet", written(pq.write_table, pa.Table.from_pylist([MEETING] * 2))),
        ("x.arrow", written(arrow_stream, [MEETING] * 2)),
    ]:
        assert read(name, content, **values) == [(expected, "Soon.")] * 2
        assert inputs(name, **values) == [expected] * 2


def test_a_template_over_flat_files(read, tmp_path, log):
    values = {"input_template": "{title}: {body}"}
    assert read("x.csv", "title,body,summary\na,b,c\n,,d", **values) == [("a: b", "c")]
    record = tf_example(title=[b"a"], body=[b"b"], summary=[b"c"])
    assert texts(write_tfrecord(tmp_path / "r", [record]), **values) == [("a: b", "c")]
    read("other.csv", "text,summary\na,b")
    assert inputs("other.csv", **values) == ["a"]
    assert "other.csv has no title or body, so its text will be read" in log.text


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"input_template": "{qery}"}, 'Correct input_template. Did you mean "query"'),
        ({"input_template": "{turns:{name}}"}, 'no column "turns.name"'),
        *(
            ({"input_template": text}, "Put each field in braces")
            for text in ("a", "{a", "{}", "{a!r}")
        ),
        ({"input_field": "turns"}, r"found: speaker, content\). Name a field.*register_dataset"),
        ({"input_template": "{query.__class__}"}, "no column"),
    ],
)
def test_a_template_or_path_that_will_not_do(read, values, message):
    with pytest.raises(UserError, match=message):
        read("x.jsonl", lines([MEETING] * 2), target_field="answers.0.text", **values)


def test_a_list_of_targets_can_mean_two_things():
    path = CASES / "several_references.jsonl"
    assert texts(path, target_lists="references")[0].targets == POOL
    joined = texts(path, target_lists="sentences")
    assert joined[0].targets.startswith(f"{POOL} The pool")
    with pytest.raises(UserError, match="set target_lists=references"):
        texts(path)


def test_whole_groups_are_held_out_whatever_the_format(read, tmp_path):
    rows = [{"meeting": n % 40, "text": f"turn {n}", "summary": str(n % 40)} for n in range(400)]
    forms = {
        "x.jsonl": lines(rows).encode(),
        "x.csv": table(map(dict.values, rows), header=rows[0]).encode(),
        "x.parquet": written(pq.write_table, pa.Table.from_pylist(rows)),
    }
    held = []
    for name, content in forms.items():
        (tmp_path / name).write_bytes(content)
        params = Params(train_pattern=name, dev_share=0.25, dev_group_field="meeting")
        kept = all_texts(sources.open_source(name, params))
        held.append(all_texts(sources.open_held_out(params)))
        assert len(kept) + len(held[-1]) == 400
        assert not {pair.targets for pair in kept} & {pair.targets for pair in held[-1]}
    assert held[0] == held[1] == held[2] != []
    with pytest.raises(UserError, match=r'no column "meting".*Set dev_group_field'):
        texts("x.csv", dev_share=0.25, dev_group_field="meting")
    with pytest.raises(UserError, match="dev_group_field would do nothing"):
        registry.get_params("small")("dev_group_field=meeting,dev_pattern=x.csv").validate()


@pytest.mark.parametrize("name", ["x.json", "x.jsonl"])
def test_the_depth_of_json_is_the_stated_one(read, name):
    def nested(depth):
        return '{"text": "a", "summary": "b", "deep": ' + "[" * depth + "]" * depth + "}\n"

    assert (
        f"JSON nested {jsonl.MOST_DEPTH} deep"
        in (ROOT / "docs/reference/data-files.md").read_text()
    )
    assert len(read(name, nested(jsonl.MOST_DEPTH) * 2)) == 2
    for depth in (jsonl.MOST_DEPTH + 1, 10**5):
        with pytest.raises(UserError, match="too deeply nested"):
            read(name, nested(depth) * 2)


@pytest.mark.parametrize("encoding", ["iso2022_jp", "utf-7", "hz", "utf-16-le", "shift_jis"])
def test_a_named_encoding_counts_though_its_bytes_are_valid_utf8(read, encoding):
    pairs = [("plain " * 200_000, "first"), ("会場は東京です", "東京")]
    pairs[1] = pairs[1] if encoding != "hz" else ("会议在北京", "北京")
    assert read("x.csv", table(pairs).encode(encoding), text_encoding=encoding) == pairs


@pytest.mark.skipif(not QMSUM.exists(), reason=f"QMSum is not at {QMSUM}")
def test_qmsum_loads_with_params_alone():
    template = "{general_query_list.0.query}\n{meeting_transcripts:{speaker}: {content}}"
    pairs = texts(QMSUM, input_template=template, target_field="general_query_list.0.answer")
    meetings = [
        m
        for m in map(json.loads, gzip.decompress(QMSUM.read_bytes()).splitlines())
        if m["general_query_list"]
    ]
    assert [pair.targets for pair in pairs] == [
        m["general_query_list"][0]["answer"] for m in meetings
    ]
    turn = meetings[0]["meeting_transcripts"][0]
    assert pairs[0].inputs.splitlines()[1] == f"{turn['speaker']}: {turn['content']}"

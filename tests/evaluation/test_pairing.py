"""Each prediction is scored against its own reference, or the files are refused."""

import json
import random

import pytest

from pegasus.data import sources
from pegasus.errors import UserError
from pegasus.evaluation import metrics, report, sets
from pegasus.evaluation.comparison import Comparison
from pegasus.evaluation.predictions import References
from pegasus.params.schema import Params
from tests import support
from tests.evaluation.test_score import scored, write_rows

ROWS = [{"text": f"Item {n}.", "summary": f"about{n}"} for n in range(12)]


def summaries(rows, *kept):
    return [{name: row[name] for name in (*kept, "summary")} for row in rows]


@pytest.mark.parametrize("split", [["out"], ["dev"], ["out", "dev"]])
def test_part_10_comes_after_part_2(tmp_path, split):
    for name in ("out", "dev"):
        for n, some in enumerate([[row] for row in ROWS] if name in split else [ROWS]):
            write_rows(tmp_path / f"{name}-part-{n}.jsonl", some)
    dev, out = (f"{tmp_path}/{name}-part-*.jsonl" for name in ("dev", "out"))
    assert scored(dev, out).scores["rouge1-F"] == 1
    # summarize and evaluate must write their predictions in that order too.
    (evaluated,) = sets.open_all(["dev"], Params(dev_pattern=dev))
    for source in (sources.open_inputs(dev), evaluated.source):
        assert [row.inputs for row in source.texts()] == [row["text"] for row in ROWS]
    assert evaluated.fingerprint == sources.open_source(dev).fingerprint()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", ["id", "doc_id", "docId", "fname"])
def test_files_with_ids_are_paired_by_them(tmp_path, name, seed):
    rows = [row | {name: 2**60 + n} for n, row in enumerate(ROWS)]
    dev = write_rows(tmp_path / "dev.jsonl", [{name: 5, "text": "No.", "summary": ""}, *rows])
    random.Random(seed).shuffle(rows)
    lines = [(row[name], row["summary"]) for row in rows]
    (tmp_path / "out.csv").write_text(support.table(lines, header=(name, "summary")))
    assert scored(dev, tmp_path / "out.csv").scores["rouge1-F"] == 1


def test_ids_under_two_names_are_not_paired_by_place(tmp_path):
    dev = write_rows(tmp_path / "dev.jsonl", [row | {"fname": row["text"]} for row in ROWS])
    rows = [{"id": row["text"], "summary": row["summary"]} for row in ROWS]
    assert scored(dev, write_rows(tmp_path / "same.jsonl", rows)).scores["rouge1-F"] == 1
    with pytest.raises(UserError, match=r"column id of .* holds the fname of .* in another order"):
        scored(dev, write_rows(tmp_path / "other.jsonl", rows[::-1]))


def test_rows_that_share_an_id_are_paired_in_order(tmp_path):
    rows = [row | {"user_id": n % 2} for n, row in enumerate(ROWS)]
    out = write_rows(tmp_path / "out.jsonl", summaries(rows[1::2] + rows[::2], "user_id"))
    assert scored(write_rows(tmp_path / "dev.jsonl", rows), out).scores["rouge1-F"] == 1


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ([0, 2], '0 summaries with id "1", and .* has 1 such'),
        ([0, 1, 1], '2 summaries with id "1"'),
        ([0, 1, 2, 3], '1 summaries with id "3", and .* has 0 such'),
    ],
)
def test_ids_that_do_not_fit(tmp_path, ids, message):
    dev = write_rows(tmp_path / "dev.jsonl", [ROWS[n] | {"id": n} for n in range(3)])
    out = write_rows(tmp_path / "out.jsonl", [{"id": n, "summary": "a"} for n in ids])
    with pytest.raises(UserError, match=message):
        scored(dev, out)


def test_an_empty_reference_hides_no_missing_prediction(tmp_path):
    dev = write_rows(tmp_path / "dev.jsonl", [*ROWS[:-1], ROWS[-1] | {"summary": ""}])
    with pytest.raises(UserError, match=r"has 11 summaries, and .* has 12 .* even an empty one"):
        scored(dev, write_rows(tmp_path / "out.jsonl", summaries(ROWS[1:])))


def test_references_are_not_taken_for_predictions(tmp_path):
    results = support.CASES / "own_references.csv"
    copy = tmp_path / "dev.csv"
    copy.write_bytes(results.read_bytes())
    for references in (results, copy):
        with pytest.raises(UserError, match=r"FILE#FIELD, as in .*#generated_summary"):
            scored(references, results)
    assert scored(results, f"{results}#generated_summary").scores["rouge2-F"] == 0
    both = write_rows(tmp_path / "both.jsonl", [row | {"bart": row["summary"]} for row in ROWS])
    with pytest.raises(UserError, match=r"are the references themselves.*#FIELD"):
        scored(both, both)
    assert scored(both, f"{both}#bart").scores["rouge1-F"] == 1


def test_a_limit_takes_a_sample_of_the_whole_file(tmp_path):
    rows = [{"text": f"Item {n}.", "summary": "right"} for n in range(400)]
    dev, out = write_rows(tmp_path / "dev.jsonl", rows), tmp_path / "out.txt"
    out.write_text("right\n" * 200 + "wrong\n" * 200)
    first, second = (scored(dev, out, eval_max_predictions=100, seed=seed) for seed in (0, 1))
    assert first.results()["examples"] == 100
    assert 0.35 < first.scores["rouge1-F"] == second.scores["rouge1-F"] < 0.65


def dump(path, numbers):
    path.write_text("".join(f"-----:{n}\n{ROWS[n]['summary']}\n" for n in numbers))
    return str(path)


def test_a_sample_is_compared_with_a_whole_file_on_its_own_examples(tmp_path):
    dev, params = write_rows(tmp_path / "dev.jsonl", ROWS), Params()
    numbers = sets.open_all([f"dev={dev}"], params)[0].capped(4).numbers
    assert numbers != [0, 1, 2, 3]
    names = [dump(tmp_path / "some.txt", numbers), dump(tmp_path / "all.txt", range(12))]
    references = References.open(dev, params, "dev")
    dataset, found = references.lined_up({n: references.summaries_in(n, params) for n in names})
    outcome = Comparison(dataset, params, metrics.build([], params), found)
    assert [system.evaluation.scores["rouge1-F"] for system in outcome.systems] == [1, 1]
    page = report.render_comparison(outcome)
    assert all(f'data-number="{n}"' in page and f">about{n}<" in page for n in numbers)


def test_numbered_predictions_that_do_not_fit(tmp_path):
    dev = write_rows(tmp_path / "dev.jsonl", ROWS[:10])
    with pytest.raises(UserError, match=r"4 of the 10 examples .* not their sample"):
        scored(dev, dump(tmp_path / "cut.txt", range(4)))
    with pytest.raises(UserError, match="a summary of example 11"):
        scored(dev, dump(tmp_path / "other.txt", range(12)))
    rows = [{"set": name, "example": 0, "summary": "a"} for name in ("dev", "test")]
    with pytest.raises(UserError, match="several sets"):
        scored(dev, write_rows(tmp_path / "each.jsonl", rows))


@pytest.mark.long
def test_the_command_compares_a_sample_without_an_engine(tmp_path):
    dev = write_rows(tmp_path / "dev.jsonl", ROWS)
    out = dump(tmp_path / "out.txt", sets.open_all([f"dev={dev}"], Params())[0].capped(5).numbers)
    flags = [out, "lead", f"--references={dev}", f"--results={tmp_path}/r.json"]
    result = support.pegasus("compare", *flags, **support.NO_ENGINE)
    assert result.returncode == 0, result.stderr
    systems = json.loads((tmp_path / "r.json").read_text())["systems"]
    assert [(s["examples"], s["rouge1-F"]) for s in systems.values()] == [(5, 1), (5, 0)]

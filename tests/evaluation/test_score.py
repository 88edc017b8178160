"""`pegasus score`, and several references."""

import json

import pytest

from pegasus.data import sources
from pegasus.data.formats import references_of
from pegasus.errors import UserError
from pegasus.evaluation import metrics, scoring
from pegasus.evaluation.evaluator import are_comparable, score_settings
from pegasus.evaluation.metrics.text import TextScorer
from pegasus.evaluation.predictions import References, paired
from pegasus.params.schema import Params
from tests import support
from tests.support import NO_ENGINE, PEGASUS, json_lines, run

DIALOGSUM = support.ROOT.parent / "shared/data/dialogsum"
ROWS = [
    {"text": "The lift is out. Use the stairs.", "a": "lift is out", "b": "use the stairs"},
    {"text": "The canteen opens at seven.", "a": "", "b": "canteen opens"},
]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def scored(references, predictions, **values):
    params = Params(**values)
    opened = References.open(str(references), params, "set")
    found = {"system": opened.summaries_in(str(predictions), params)}
    dataset, summaries = opened.lined_up(found, params.eval_max_predictions)
    pairs = paired(dataset, summaries["system"])
    return scoring.score(
        dataset, scoring.settings_of(params, dataset), pairs, metrics.build([], params)
    )


@pytest.mark.long
@pytest.mark.skipif(not DIALOGSUM.is_dir(), reason=f"DialogSum is not at {DIALOGSUM}")
@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"target_field": "summary1"}, [45.91, 21.32, 38.71]),
        ({"reference_fields": "summary1,summary2,summary3"}, [45.05, 20.07, 37.88]),
        (
            {"reference_fields": "summary1, summary2, summary3", "multi_reference": "max"},
            [53.65, 30.07, 47.08],
        ),
    ],
)
def test_the_published_output_of_bart(values, expected):
    scores = scored(DIALOGSUM / "test.jsonl", DIALOGSUM / "bart_test_output.txt", **values).scores
    assert [round(100 * scores[f"rouge{n}-F"], 2) for n in "12L"] == expected


def test_the_mean_and_the_best_of_several_references():
    scorer, references = TextScorer("ascii", "punctuation"), ["a b c d", "d c"]
    mean, best = (scorer.score_against("x.", references, "a b c", by) for by in ("mean", "max"))
    assert mean["rouge1-F"] == pytest.approx((6 / 7 + 2 / 5) / 2)
    assert [best[f"rouge1-{part}"] for part in "PRF"] == pytest.approx([1, 3 / 4, 6 / 7])
    assert mean["word-T"] == best["word-T"] == 3


@pytest.mark.parametrize("kind", ["jsonl", "csv", "list"])
def test_references_come_from_fields_or_from_a_list(tmp_path, kind):
    params, path = Params(reference_fields="a,b"), tmp_path / f"rows.{kind}"
    if kind == "csv":
        path.write_text(support.table([row.values() for row in ROWS], header=ROWS[0]))
    elif kind == "list":
        params, path = Params(target_lists="references"), tmp_path / "rows.jsonl"
        write_rows(path, [{"text": row["text"], "summary": [row["a"], row["b"]]} for row in ROWS])
    else:
        write_rows(path, ROWS)
    rows = list(sources.open_source(str(path), params).texts())
    assert [row.targets for row in rows] == ["lift is out", "canteen opens"]
    assert list(map(references_of, rows)) == [["lift is out", "use the stairs"], ["canteen opens"]]


def test_reference_fields_change_nothing_that_is_trained_on(tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", [row | {"summary": "own"} for row in ROWS])
    plain, other = (Params(train_pattern=path, reference_fields=names) for names in ("", "a,b"))
    ours, theirs = (sources.open_source(path, params) for params in (plain, other))
    assert (list(ours.texts()), ours.fingerprint()) == (list(theirs.texts()), theirs.fingerprint())


def test_reference_fields_that_a_file_lacks(tmp_path, log):
    path = write_rows(tmp_path / "rows.jsonl", ROWS)
    for names in ("a,c", "c"):
        with pytest.raises(UserError, match=r'no column "c".*Correct reference_fields'):
            sources.open_source(path, Params(reference_fields=names))
    with pytest.raises(UserError, match=r'no column "a".*#INPUT:TARGET'):
        sources.open_source(support.DEV, Params(reference_fields="a,b"))
    params = Params(reference_fields="a,b", dev_pattern=support.DEV, test_pattern=path)
    assert sources.open_source(support.DEV, params)
    assert "has no a or b, so its inputs and targets will be read" in log.text


def test_scores_by_other_references_are_not_comparable(tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", ROWS[:1])
    choices = [("a", "mean"), ("a,b", "mean"), ("a,b", "max"), ("a,text", "max")]
    each = [Params(reference_fields=names, multi_reference=by) for names, by in choices]
    settings = [score_settings(p, References.open(path, p, "set").dataset, False) for p in each]
    for ours in settings:
        alike = [theirs for theirs in settings if are_comparable({"settings": ours}, theirs)]
        assert alike == [ours]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("out.txt", "lift is out\nanything\ncanteen opens\n\n\n"),
        ("test.hypo", "\ufefflift is out\r\n\r\ncanteen opens"),
        ("out.csv", "id;Summary\n1;lift is out\n2;\n3;canteen opens\n"),
        ("each.csv", "set,example,summary\ndev,1,canteen opens\ndev,0,lift is out\n"),
        ("predictions-9-.txt", "-----:0\nlift is out\n-----:1\nx\n-----:2\ncanteen opens\n"),
        ("predictions-9-.dev.txt", "-----:0\nlift is\nout\n-----:1\ncanteen opens\n"),
    ],
)
def test_predictions_line_up_past_an_empty_row(tmp_path, name, content):
    pairs = [("A lift.", "lift is out"), ("Nothing.", " "), ("Food.", "canteen opens")]
    references = support.write_jsonl(tmp_path / "references", pairs)
    (tmp_path / name).write_text(content)
    results = scored(references, tmp_path / name).results()
    assert (results["examples"], results["rouge2-F"]) == (2, 1)


@pytest.mark.parametrize("name", ["references.txt", "references.csv"])
def test_references_need_no_inputs(tmp_path, name):
    (tmp_path / name).write_text("summary\n" * name.endswith("csv") + "a b\nc d\n")
    (tmp_path / "out.txt").write_text("a b\nc e\n")
    scores = scored(tmp_path / name, tmp_path / "out.txt").scores
    assert scores["rouge1-F"] == 0.75
    assert not [name for name in scores if name.startswith(("lead", "coverage", "density"))]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("out.txt", "one\n", r"out\.txt has 1 summaries, and .* has 32 examples"),
        ("out.csv", "id,output\n1,a\n", r'no column "summary".*out\.csv#NAME'),
    ],
)
def test_predictions_that_do_not_fit(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=message):
        scored(support.DEV, tmp_path / name)


@pytest.mark.long
def test_score_gives_what_evaluate_does_without_an_engine(tmp_path):
    pairs = support.dev_pairs()
    rows = [{"inputs": text, "a": target, "b": text[:30]} for text, target in pairs]
    path = write_rows(tmp_path / "rows.jsonl", rows)
    support.reference_run(tmp_path / "run", dev_pattern=path)
    values = '--param_overrides=reference_fields="a,b",rouge_sentence_end=punctuation'
    values += ",rouge_tokenizer=auto"
    flags = ["--model_dir=run", "--results=ours.json", "--per_example=ours.csv", values]
    result = support.pegasus("evaluate", *flags, cwd=tmp_path)
    assert "by the mean of up to 2 references" in result.stdout, result.stderr
    assert (tmp_path / "run/eval.dev").is_dir()

    score = [*PEGASUS, "score", "--predictions=ours.csv", f"--references={path}", values]
    flags = ["--results=again.json", "--per_example=again.jsonl", "--report=again.html"]
    result = run(*score, *flags, cwd=tmp_path, **NO_ENGINE)
    assert result.returncode == 0, result.stderr
    ours = json.loads((tmp_path / "ours.json").read_text())["dev"]
    again = json.loads((tmp_path / "again.json").read_text())["predictions"]
    assert again.pop("settings").items() <= ours["settings"].items()
    assert again.items() <= ours.items()
    each = json_lines(tmp_path / "again.jsonl")
    assert sum(row["rouge1-F"] for row in each) / 32 == pytest.approx(ours["rouge1-F"])
    assert "Loss" not in (tmp_path / "again.html").read_text()
    for name in ("ours.csv", "rows.jsonl"):
        support.assert_error(run(*score, f"--per_example={name}", cwd=tmp_path), "would replace")

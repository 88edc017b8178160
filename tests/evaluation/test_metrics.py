"""Any metric works in each verb. tests/peers checks BERTScore."""

import json

import hypothesis
import pytest
import sacrebleu
from hypothesis import strategies as st

from pegasus.evaluation import metrics
from pegasus.evaluation.metrics import Example
from pegasus.params.schema import Params
from tests import support
from tests.support import DEV, PEGASUS, assert_error, json_lines, run

MODULE = """
from pegasus.params import registry

@registry.register_metric("excess", direction="min")
def excess(inputs, predictions, references, *, unit=1.0):
    assert all(inputs)
    return [abs(len(p) - len(r)) / unit for p, r in zip(predictions, references)]

@registry.register_metric("short")
def short(inputs, predictions, references):
    return [1.0]
"""
ROWS = [
    {"id": f"<i>{n}", "desk": ["news", "<b>sport", ""][n % 3], "text": f"Then Ada won {n} cups."}
    | {"summary": f"Cups for Ada: {n}."}
    for n in range(40)
]


def scores_of(name, inputs, prediction, *references, **settings):
    metric = metrics.build([name], Params())[name]
    return next(metric.score([Example(inputs, references or [""], prediction)], settings)).values


def succeeds(*arguments, cwd):
    result = support.pegasus(*arguments, cwd=cwd)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture
def home(tmp_path):
    inputs = [{name: row[name] for name in ("id", "desk", "text")} for row in ROWS]
    for name, rows in (("data", ROWS), ("inputs", inputs)):
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    # The first is nearer to the references' words, and invents a name.
    (tmp_path / "invents.txt").write_text("".join(f"Cups for Bob: {n}.\n" for n in range(40)))
    (tmp_path / "keeps.txt").write_text("So Ada won.\n" * 40)
    (tmp_path / "mine.py").write_text(MODULE)
    return tmp_path


@pytest.mark.parametrize("by", ["mean", "max"])
def test_chrf_is_sacrebleus(by):
    each = [sacrebleu.sentence_chrf("the café", [text]).score for text in ("a café", "the cat")]
    found = scores_of("chrf", "", "the cafe\u0301", "a café", "the cat", references={"by": by})
    assert found["chrf"] == pytest.approx(max(each) if by == "max" else sum(each) / 2)


def test_novel_ngrams():
    found = scores_of("novel_ngrams", "The cat sat on the mat.", "the cat lay on THE mat")
    assert list(found.values()) == [1 / 6, 2 / 5, 3 / 4]


@hypothesis.given(st.lists(st.sampled_from(["a", "Bo", "12", "猫"]), min_size=1), st.data())
def test_a_copied_span_has_nothing_new(words, data):
    texts = " ".join(words), " ".join(words[data.draw(st.integers(0, len(words) - 1)) :])
    assert not any(scores_of("novel_ngrams", *texts).values())
    assert scores_of("entity_precision", *texts)["entity_precision"] == 1


@pytest.mark.parametrize(
    ("summary", "share"),
    [("Yes, Mr. Lee paid 1200 to Kim. Later he left.", 3 / 4), ("It was paid.", 1), (" ", 0)],
)
def test_entity_precision(summary, share):
    found = scores_of("entity_precision", "Mr. Lee paid $1,200.", summary)
    assert found["entity_precision"] == share


def test_compare_gives_a_verdict_for_each_metric_and_ranks_by_the_first(home):
    flags = "--references=data.jsonl", "--results=r.json", "--report=r.html", "--group_by=desk"
    said = succeeds(
        "compare",
        "invents.txt",
        "keeps.txt",
        "lead",
        "--metrics=entity_precision,chrf",
        *flags,
        cwd=home,
    )
    assert "keeps.txt is better than invents.txt by entity_precision" in said
    assert "keeps.txt is worse than invents.txt by ROUGE" in said
    found = json.loads((home / "r.json").read_text())
    assert found["ranking"] == ["keeps.txt", "lead", "invents.txt"]
    own = found["differences"]["keeps.txt"]
    assert (own["verdict"], own["entity_precision"]["verdict"]) == ("worse", "better")
    assert own["entity_precision"]["mean"] == 0.5
    page = (home / "r.html").read_text()
    assert "&lt;i&gt;7" in page and "&lt;b&gt;sport" in page and "<b>sport" not in page

    succeeds(
        "compare", "invents.txt", "keeps.txt", "--best_metric=entity_precision", *flags, cwd=home
    )
    assert (
        json.loads((home / "r.json").read_text())["differences"]["keeps.txt"]["verdict"] == "better"
    )


def test_groups_have_their_own_means(home):
    flags = "--predictions=invents.txt", "--references=data.jsonl", "--per_example=each.jsonl"
    said = succeeds(
        "score", *flags, "--group_by=desk", "--metrics=chrf", "--results=r.json", cwd=home
    )
    groups = json.loads((home / "r.json").read_text())["predictions"]["groups"]
    assert {name: own["examples"] for name, own in groups.items()} == {
        "news": 14,
        "": 13,
        "<b>sport": 13,
    }
    sport = [row["chrf"] for row in json_lines(home / "each.jsonl")[1::3]]
    assert groups["<b>sport"]["chrf"] == pytest.approx(sum(sport) / 13) and "(empty)" in said
    assert_error(
        support.pegasus("score", *flags, "--group_by=topic", cwd=home), 'column "topic". Correct'
    )


@pytest.mark.parametrize(
    ("predictions", "references", "share"),
    [("invents.txt", "inputs.jsonl", 0.5), ("data.jsonl", "data.jsonl", 1)],
)
def test_a_metric_that_needs_no_references_gets_by_without(home, predictions, references, share):
    flags = f"--predictions={predictions}", f"--references={references}"
    outputs = "--results=r.json", "--report=r.html", "--per_example=each.csv"
    said = succeeds("score", *flags, *outputs, "--metrics=entity_precision,novel_ngrams", cwd=home)
    found = json.loads((home / "r.json").read_text())["predictions"]
    assert found["entity_precision"] == share and "rouge1-F" not in found and "ROUGE" not in said
    assert (
        support.pegasus("score", *flags, "--metrics=entity_precision,chrf", cwd=home).returncode
        == 2
    )


@pytest.mark.long
def test_a_model_is_evaluated_and_compared_on_inputs_alone(home):
    model = support.reference_run(home / "run")
    flags = "--metrics=entity_precision", "--group_by=desk", "--results=r.json"
    succeeds(
        "evaluate",
        f"--model_dir={model}",
        "--eval_sets=new=inputs.jsonl,old=data.jsonl",
        *flags,
        cwd=home,
    )
    found = json.loads((home / "r.json").read_text())
    assert "loss" not in found["new"] and "loss" in found["old"]
    assert found["new"]["entity_precision"] == found["old"]["entity_precision"]
    assert found["new"]["groups"]["news"]["examples"] == 14
    assert "&lt;i&gt;7" in next(model.glob("report-*.html")).read_text()
    said = succeeds(
        "compare",
        "invents.txt",
        "keeps.txt",
        model,
        "--references=inputs.jsonl",
        "--report=r.html",
        *flags,
        cwd=home,
    )
    assert "keeps.txt is better than invents.txt by entity_precision" in said


@pytest.mark.long
def test_a_users_metric_scores_and_chooses_the_best_checkpoint(home):
    flags = "--predictions=keeps.txt", "--references=data.jsonl", "--import_modules=mine.py"
    own = "--metrics=excess", "--param_overrides=excess.unit=2", "--results=r.json"
    assert run(*PEGASUS, "score", *flags, *own, cwd=home).returncode == 0
    found = json.loads((home / "r.json").read_text())["predictions"]
    assert found["excess"] == (10 * 5 + 30 * 6) / 40 / 2
    assert found["settings"]["excess"] == {"excess.unit": 2}
    result = run(*PEGASUS, "score", *flags, "--metrics=short", cwd=home)
    assert_error(result, "a finite number for each of its 40 predictions")

    flags = support.train_flags(home / "run", train_steps=60, dev_pattern=DEV, max_decode_len=8)
    own = "--import_modules=mine.py", "--best_metric=excess", "--eval_every_steps=20"
    result = run(*PEGASUS, "train", *flags, *own, cwd=home)
    assert result.returncode == 0, result.stderr
    scores = {
        line["step"]: line["results"]["dev"]["excess"] for line in support.evaluations(home / "run")
    }
    assert json.loads((home / "run/best.json").read_text())["step"] == min(scores, key=scores.get)


@pytest.mark.long
def test_a_published_base_decodes_as_its_run_does_and_runs_are_ranked(home):
    base = support.write_chat_model(home / "base")
    for name, rate in (("slow", 1e-5), ("fast", 0.01)):
        changes = (
            f"train_pattern=data.jsonl,dev_pattern=data.jsonl,train_steps=40,learning_rate={rate}"
        )
        changes += ",batch_size=4,max_target_len=24,eval_every_ratio=0,input_prefix=Gist:"
        flags = "--params=fine_tune", f"--train_init_checkpoint={base}", f"--model_dir={name}"
        succeeds("train", *flags, f"--param_overrides={changes}", cwd=home)
    result = support.pegasus("compare", base, "slow", "fast", "--results=r.json", cwd=home)
    assert result.returncode == 0, result.stderr
    assert "decodes as slow does, with " in result.stderr and "beam_size=4" in result.stderr
    found = json.loads((home / "r.json").read_text())
    assert found["ranking"][0] == "fast" and found["differences"]["fast"]["verdict"] == "better"
    assert found["differing_params"] == {
        "slow": {"learning_rate": 1e-5},
        "fast": {"learning_rate": 0.01},
    }
    assert "fast  learning_rate=0.01" in result.stdout

"""`pegasus compare`."""

import json
import random

import pytest

from pegasus.errors import UserError
from pegasus.evaluation import metrics, report
from pegasus.evaluation.comparison import Comparison, require_same_settings
from pegasus.evaluation.evaluator import score_settings
from pegasus.evaluation.predictions import References
from pegasus.params.schema import Params
from tests import support
from tests.evaluation.test_report import MARKUP, Page
from tests.support import DEV

TARGETS = [target for _, target in support.dev_pairs()]


@pytest.fixture(scope="module")
def references():
    return References.open(DEV, Params(), "dev")


def compared(references, **summaries):
    return Comparison(references.dataset, Params(), metrics.build([], Params()), summaries)


def damaged(rng, share):
    return [" ".join(w for w in text.split() if rng.random() > share) for text in TARGETS]


@pytest.mark.long
def test_equally_good_systems_seldom_differ(references):
    rng = random.Random(0)
    trials = (compared(references, a=damaged(rng, 0.3), b=damaged(rng, 0.3)) for _ in range(100))
    assert sum(trial.differences[0].verdicts["rouge-combined"] == "noise" for trial in trials) >= 90


def test_a_better_a_worse_and_the_same_system(references):
    first = damaged(random.Random(0), 0.3)
    outcome = compared(references, first=first, good=TARGETS, bad=[""] * 32, same=first)
    assert [d.verdicts["rouge-combined"] for d in outcome.differences] == [
        "better",
        "worse",
        "noise",
    ]
    assert outcome.differences[0].sentences[0].startswith("good is better than first")
    results = outcome.results()
    gain = results["differences"]["good"]["rouge1-F"]
    assert gain["mean"] == pytest.approx(1 - results["systems"]["first"]["rouge1-F"])
    assert gain["interval"][0] < gain["mean"] < gain["interval"][1]
    assert results["differences"]["same"]["rouge1-F"] == {"mean": 0, "interval": [0, 0]}
    margins = [abs(case.margin) for case in outcome.largest_differences()]
    assert margins == sorted(margins, reverse=True)


def test_a_few_examples_decide_nothing(tmp_path):
    few = References.open(support.write_jsonl(tmp_path / "few", [("a", "b")] * 3), Params(), "few")
    assert compared(few, a=["x"] * 3, b=["b"] * 3).differences[0].verdicts == {
        "rouge-combined": "too_few"
    }


def test_the_report_shows_markup_as_text(references):
    outcome = compared(references, **{"<img src=y>": TARGETS, "other": [MARKUP] * 32})
    page = Page(report.render_comparison(outcome))
    assert (len(page.all("script")), page.all("img"), page.texts.count(MARKUP)) == (1, [], 32)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"beam_size": 4}, "beam_size is 1 and 4"),
        ({"rouge_tokenizer": "unicode"}, r"rouge\.tokenizer is 'mixed' and 'unicode'"),
        ({"input_prefix": "summarize:", "seed": 5, "label_smoothing": 0.3}, None),
    ],
)
def test_other_settings_are_refused(references, values, message):
    each = {"a": Params(), "b": Params(**values)}
    settings = {name: score_settings(p, references.dataset, False) for name, p in each.items()}
    if not message:
        assert require_same_settings(settings, dict.fromkeys(settings, Params())) is None
        return
    with pytest.raises(UserError, match=f"a and b would be scored with other settings: {message}"):
        require_same_settings(settings, dict.fromkeys(settings, Params()))


@pytest.mark.long
def test_runs_checkpoints_files_and_lead(tmp_path):
    support.reference_run(tmp_path / "run")
    support.reference_run(tmp_path / "beams", beam_size=4)
    greedy = support.reference_json("decodes.json")["runs"]["greedy"]["text"]
    (tmp_path / "out.jsonl").write_text("\n".join(json.dumps({"summary": s}) for s in greedy))

    def compare(*arguments):
        return support.pegasus("compare", *arguments, cwd=tmp_path, **support.NO_ENGINE)

    support.assert_error(compare("run", "beams"), "beam_size is 1 and 4")
    support.assert_error(compare("run", "out.jsonl", "--report=out.jsonl"), "would replace")
    support.assert_error(compare("lead", "out.jsonl"), "Name one with --references")
    support.assert_error(compare("lead", "out.jsonl", "--noxla"), "--xla is for runs")
    support.assert_error(compare("run"), "Name from 2 to")
    names = ["run", "beams/model.ckpt-1500", "out.jsonl", "lead"]
    flags = ["--param_overrides=beam_size=1", "--results=r.json", "--report=r.html"]
    result = support.pegasus("compare", *names, *flags, cwd=tmp_path)
    assert "lead is worse than run" in result.stdout, result.stderr
    differences = json.loads((tmp_path / "r.json").read_text())["differences"]
    assert [differences[name]["rouge1-F"]["interval"] for name in names[1:3]] == [[0, 0]] * 2
    assert greedy[0] in Page((tmp_path / "r.html").read_text()).texts

"""--faithfulness on each of its verbs, with a published model."""

import json

import pytest

from tests import support
from tests.evaluation.test_report import MARKUP, Page
from tests.inference.test_faithfulness import DOCUMENT
from tests.support import json_lines

pytestmark = pytest.mark.peers

FLAGS = ["--faithfulness", "--param_overrides=faithfulness_model=hf:google/flan-t5-small"]


def test_an_invented_sentence_is_found_in_a_long_input(tmp_path):
    true, invented = "The lift is out of order.", "Mr. Tanaka has sold 40 horses in Peru."
    summaries = [true, f"{true} {invented}", MARKUP]
    text = "The weather was fine all week. " * 3000 + DOCUMENT
    pattern = support.write_jsonl(tmp_path / "in", [(text, summary) for summary in summaries])
    flags = [f"--predictions={pattern}#targets", f"--references={pattern}", "--faithfulness"]
    result = support.pegasus(
        "score", *flags, "--per_example=out", "--report=out.html", cwd=tmp_path
    )
    assert "Faithfulness 0." in result.stdout, result.stderr
    good, bad, _ = (row["faithfulness"] for row in json_lines(tmp_path / "out"))
    assert good > 0.5 > bad
    source = (tmp_path / "out.html").read_text()
    assert '<span class="doubt">Mr. <mark class="unseen">Tanaka</mark> has sold <mark' in source
    assert (len(Page(source).all("script")), Page(source).all("img")) == (1, [])


def test_evaluate_and_summarize_agree(tmp_path):
    pattern = support.write_jsonl(tmp_path / "in", support.dev_pairs()[:3])
    flags = [f"--model_dir={support.reference_run(tmp_path / 'run', dev_pattern=pattern)}", *FLAGS]
    result = support.pegasus("evaluate", *flags, "--results=scores.json", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    lines = support.pegasus("summarize", *flags, f"--input={pattern}").stdout.splitlines()
    mean = sum(json.loads(line)["faithfulness"] for line in lines) / 3
    assert json.loads((tmp_path / "scores.json").read_text())["dev"]["faithfulness"] == (
        pytest.approx(mean)
    )

"""--faithfulness on each of its verbs, with a published model."""

import json

import numpy as np
import pytest

from pegasus.checkpoints.hub.model import HubModel
from pegasus.errors import UserError
from pegasus.params.schema import Params
from tests import support
from tests.evaluation.test_report import MARKUP, Page
from tests.inference.test_faithfulness import DOCUMENT, float32_checker
from tests.support import json_lines

pytestmark = pytest.mark.peers

FLAGS = ["--faithfulness", "--param_overrides=faithfulness_model=hf:google/flan-t5-small"]


YES_OR_NO = support.AESLC.parents[1] / "cases/yes_or_no/data.jsonl"


@pytest.fixture
def default_judge():
    try:
        HubModel(Params()["faithfulness_model"]).params.validate()
    except UserError as error:
        pytest.skip(f"this hub does not serve the default judge: {error}")


@pytest.mark.skipif(not YES_OR_NO.exists(), reason=f"there is no {YES_OR_NO}")
def test_short_answers_in_a_dialogue(default_judge, tmp_path):
    flags = [f"--predictions={YES_OR_NO}#summary", f"--references={YES_OR_NO}", "--faithfulness"]
    fields = "--param_overrides=reference_fields=text"
    result = support.pegasus("score", *flags, fields, "--per_example=out", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    found = [row["faithfulness"] > 0.5 for row in json_lines(tmp_path / "out")]
    assert found == [row["supported"] for row in json_lines(YES_OR_NO)]


def test_a_minicheck_is_asked_as_its_authors_ask(peer, tmp_path, monkeypatch):
    path, claim = tmp_path / "MiniCheck-random", "The lift works."
    vocabulary = HubModel("hf:google/flan-t5-small")
    (spiece := tmp_path / "spiece.model").write_bytes(
        vocabulary.vocabulary(vocabulary.params).model
    )
    peer("make", path=path, kind="T5", vocabulary=spiece, config={})
    ids = peer("ids", path=path, texts=[f"predict: {DOCUMENT}</s>{claim}"], max_len=512)
    peer("logits", path=path, inputs=ids, targets=[[1]], output=tmp_path / "logits.npy")
    no, yes = np.exp(np.load(tmp_path / "logits.npy")[0, [3, 209]])
    ((sentence,),) = float32_checker(f"hf:{path}", monkeypatch).check([(DOCUMENT, claim)])
    assert sentence.support == pytest.approx(yes / (yes + no), abs=1e-4)


def test_an_invented_sentence_is_found_in_a_long_input(tmp_path):
    true, invented = "The lift is out of order.", "Mr. Tanaka has sold 40 horses in Peru."
    summaries = [true, f"{true} {invented}", MARKUP]
    text = "The weather was fine all week. " * 3000 + DOCUMENT
    pattern = support.write_jsonl(tmp_path / "in", [(text, summary) for summary in summaries])
    flags = [f"--predictions={pattern}#targets", f"--references={pattern}", "--faithfulness"]
    flags.append("--param_overrides=faithfulness_model=hf:google/flan-t5-base")
    result = support.pegasus(
        "score", *flags, "--per_example=out", "--report=out.html", cwd=tmp_path
    )
    assert "faithfulness 0." in result.stdout, result.stderr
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

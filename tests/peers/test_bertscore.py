"""BERTScore on a published RoBERTa, against what the package bert-score gives."""

import json

import pytest

from tests import support

pytestmark = pytest.mark.peers

DIALOGSUM = support.AESLC.parent / "dialogsum"
FLAGS = "--metrics=bertscore", "--predictions=p.txt", "--references=r.jsonl", "--results=r.json"
MODEL = "bertscore_model=hf:FacebookAI/roberta-base"


def scored(home, *flags):
    result = support.pegasus("score", *FLAGS, *flags, cwd=home)
    assert result.returncode == 0, result.stderr
    return json.loads((home / "r.json").read_text())["predictions"]


@pytest.mark.skipif(not DIALOGSUM.exists(), reason=f"DialogSum is not at {DIALOGSUM}")
@support.on_both_engines
def test_the_published_values(tmp_path, engine):
    for name, source in (("p.txt", "bart_test_output.txt"), ("r.jsonl", "test.jsonl")):
        (tmp_path / name).write_text(
            "".join((DIALOGSUM / source).read_text().splitlines(True)[:40])
        )
    fields = "input_field=dialogue,target_field=summary1"
    found = scored(tmp_path, f"--param_overrides={MODEL},{fields}", f"--engine={engine}")
    ours = [found[f"bertscore-{part}"] for part in "PRF"]
    print(ours)
    assert ours == pytest.approx([0.91665, 0.91508, 0.91575], abs=1e-4)


def test_a_paraphrase_beats_shared_words(tmp_path):
    reference = "The physician purchased a car."
    texts = [
        reference,
        "A doctor bought an automobile.",
        "car a The wet purchased",
        "",
        "so " * 900,
    ]
    (tmp_path / "p.txt").write_text("\n".join(texts))
    support.write_jsonl(tmp_path / "r.jsonl", [("An input.", reference)] * len(texts))
    scored(tmp_path, f"--param_overrides={MODEL}", "--per_example=each.jsonl")
    same, paraphrase, jumble, empty, long = support.json_lines(tmp_path / "each.jsonl")
    assert same["bertscore-F"] == pytest.approx(1) and empty["bertscore-F"] == 0
    assert paraphrase["bertscore-F"] > jumble["bertscore-F"] > long["bertscore-F"] > 0
    assert paraphrase["rouge1-F"] < jumble["rouge1-F"]

    other = f"--param_overrides=bertscore_model=hf:{support.ROOT}/tests/published/t5"
    support.assert_error(support.pegasus("score", *FLAGS, other, cwd=tmp_path), "is no RoBERTa")

import json
import shutil

import pytest
from huggingface_hub import ModelCard

import pegasus
from pegasus.errors import UserError
from tests import mock_hub, support
from tests.support import opened, reference_run


def card_of(trained, output):
    return ModelCard.load(support.exported(trained, "huggingface", output) / "README.md")


@pytest.mark.long
def test_it_has_the_scores_of_these_weights_and_this_decoding(tmp_path):
    run = reference_run(tmp_path / "run", steps=(1000, 1500))
    model = pegasus.load(run)
    pegasus.load(run / "model.ckpt-1000").evaluate("test")
    model.export("huggingface", tmp_path / "out")
    assert "have not been scored" in (tmp_path / "out/README.md").read_text()
    scores = model.evaluate()
    model.export("huggingface", tmp_path / "out")
    card = ModelCard.load(tmp_path / "out/README.md")
    found = {(each.dataset_name, each.metric_type): each for each in card.data.eval_results}
    assert found["dev", "rouge1"].metric_value == round(100 * scores["rouge1-F"], 2)
    assert len(found) == 4
    assert f"| `dev` | 32 | {100 * scores['rouge1-F']:.2f} |" in card.text
    for private in tmp_path, support.ROOT, "/moved", *support.dev_pairs()[0]:
        assert str(private) not in card.content
    pegasus.load(run, param_overrides="beam_size=2").export("huggingface", tmp_path / "other")
    assert "have not been scored" in (tmp_path / "other/README.md").read_text()
    assert pegasus.load(tmp_path / "out").summarize("Budget") == model.summarize("Budget")


def test_a_prefix_stays_text_and_a_key_is_left_out(tmp_path):
    prefix = "```\n<script>hf_" + "a1" * 17
    trained = opened(reference_run(tmp_path / "run"), {"input_prefix": prefix, "max_input_len": 99})
    card = card_of(trained, tmp_path / "out")
    assert "````text\n```\n<script>[redacted]\n````" in card.text


def test_an_edited_card_is_not_replaced(tmp_path):
    trained, card = opened(reference_run(tmp_path / "run")), tmp_path / "out/README.md"
    card.write_text(edited := card_of(trained, tmp_path / "out").content + "Ask before use.")
    with pytest.raises(
        UserError, match=r"README\.md, which is not of an export or has been edited"
    ):
        card_of(trained, tmp_path / "out")
    assert card.read_text() == edited


@pytest.fixture
def base(tmp_path):
    path = support.exported(opened(reference_run(tmp_path / "run")), "huggingface", tmp_path / "b")
    (path / "export.json").unlink()
    return path


@pytest.mark.parametrize(
    ("readme", "expected"),
    [
        ("---\r\nlicense: mit\r\nbase_model: a/b\r\n---\r\n", ("mit", "a/b")),
        ("\ufeff---\nlicense: mit\nbase_model: /home/models/b\n---\n", ("mit", None)),
        ("---\nlicense: [\n---\n", (None, None)),
        ("No metadata.", (None, None)),
    ],
)
def test_the_licence_of_a_local_base(base, readme, expected, tmp_path):
    (base / "README.md").write_bytes(readme.encode())
    card = card_of(opened(f"hf:{base}"), tmp_path / "out")
    assert (card.data.license, card.data.base_model) == expected
    assert ("was not recorded" in card.text) == (not expected[0])
    assert str(tmp_path) not in card.content


@pytest.mark.long
def test_a_run_keeps_the_name_and_licence_of_a_base_on_the_hub(base, tmp_path):
    flags = [f"--model_dir={tmp_path / 'tuned'}", "--train_init_checkpoint=hf:owner/base"]
    changes = f"train_pattern={support.DEV},train_steps=1,batch_size=2"
    with mock_hub.serving(base, "owner/base", tmp_path / "home") as (variables, _):
        flags += ["--params=fine_tune", f"--param_overrides={changes}"]
        result = support.pegasus("train", *flags, **variables)
    assert result.returncode == 0, result.stderr
    shutil.rmtree(tmp_path / "home")
    card = card_of(opened(tmp_path / "tuned"), tmp_path / "out")
    assert (card.data.license, card.data.base_model) == ("mit", "owner/base")
    # An earlier release recorded no card.
    facts = json.loads((record := tmp_path / "tuned/run.json").read_text())
    del facts["published"]["card"]
    record.write_text(json.dumps(facts))
    card = card_of(opened(tmp_path / "tuned"), tmp_path / "out")
    assert (card.data.license, card.data.base_model) == (None, "owner/base")

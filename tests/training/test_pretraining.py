"""From documents to a fine-tuned model, through the commands."""

import itertools
import json
import shutil

import numpy as np
import pytest
import sentencepiece

from pegasus.data import sources
from pegasus.data.formats import Document
from pegasus.data.tokenizing import ExampleEncoder, ExampleReader
from pegasus.errors import UserError
from pegasus.params import registry
from pegasus.text.vocabulary import load_vocabulary
from tests import support
from tests.support import DEV, REFERENCE, ROOT, TINY, all_texts, assert_error

DOCUMENTS = [
    f"Plan {n} is late. Ask team {n % 7}. The budget is due. {'Go on. ' * (n % 5)}"
    for n in range(30)
]


def pretraining(name="pegasus_small", **values):
    return registry.get_params(name)(support.override_string(**TINY | values))


@pytest.fixture
def corpus(tmp_path):
    (tmp_path / "corpus.txt").write_text("\n".join(DOCUMENTS))
    return str(tmp_path / "corpus.txt")


@pytest.mark.long
def test_the_documented_path(tmp_path):
    shutil.copytree(ROOT / "data", tmp_path / "data")
    result = support.run_example("pretraining.md", tmp_path)
    shown = list(map(json.loads, result.stdout.splitlines()))
    assert "<mask_1>" in shown[0]["inputs"]
    assert f"```\n{result.stdout}```" in (ROOT / "docs/pretraining.md").read_text()
    assert "Of 8 sampled documents, 0 have one sentence" in result.stderr
    assert "Warm start: loaded 95 of 95 weights" in result.stderr
    vocabulary = load_vocabulary(tmp_path / "runs/tuned/vocab.model", support.reference_params())
    assert vocabulary.model == (tmp_path / "runs/mine.model").read_bytes()
    pieces = sentencepiece.SentencePieceProcessor(model_proto=vocabulary.model)
    assert pieces.id_to_piece([0, 1, 2, 3]) == ["<pad>", "</s>", "<unk>", "<n>"]
    again = support.pegasus(
        "vocab", "--input=data/sample.csv", "--output=runs/mine.model", cwd=tmp_path
    )
    assert_error(again, "exists, and a model may depend on it")


@pytest.mark.long
def test_params_that_a_vocabulary_does_not_take_are_named(corpus, tmp_path, log):
    flags = f"--input={corpus}", f"--output={tmp_path}/v.model", "--param_overrides=add_tokens=☃"
    assert "does not hold add_tokens" in support.pegasus("vocab", *flags).stderr
    params = support.reference_params(vocab_size=500)
    support.train(tmp_path / "run", params, 1, train_init_checkpoint=str(support.CHECKPOINT))
    assert "vocab_size is for a new vocabulary" in log.text


def kinds(pattern, **values):
    rows = all_texts(sources.open_source(pattern, pretraining(train_pattern=pattern, **values)))
    return [(isinstance(row, Document), *row) for row in rows]


def test_what_is_a_document(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text("one\n\n")
    (tmp_path / "a.jsonl").write_text('{"source": "u", "text": "one"}\n{"url": "u", "text": " "}')
    (tmp_path / "a.csv").write_text("text,summary,body\none,two,three\n")
    support.write_tfrecord(tmp_path / "a.tfrecord", [support.tf_example(text=[b"one"])])
    document, labelled = (True, "one", ""), (False, "one", "two")
    for pattern in ("a.txt", "a.jsonl", "a.tfrecord", "a.csv#text"):
        assert kinds(pattern) == [document]
    assert kinds("a.csv") == [labelled]
    assert kinds("a.csv", input_field="body") == [(True, "three", "")]
    assert kinds("a.csv", input_field="body", target_field="text") == [(False, "three", "one")]
    assert kinds("mix:a.txt+a.csv+a.jsonl") == [document, labelled, document]
    with pytest.raises(UserError, match="--params=pegasus_small"):
        sources.open_source("a.txt")


def test_an_epoch_masks_anew_and_a_filtered_row_keeps_its_place(corpus):
    params = pretraining(
        train_pattern=corpus, parser_strategy="random", pretrain_target_filter_min=12
    )
    source = sources.open_source(corpus, params)
    encoder = ExampleEncoder.from_params(params, support.reference_vocabulary())
    with ExampleReader(source, encoder, 2) as reader:
        taken = list(itertools.islice(reader.with_positions(0, 0), 60))
        np.testing.assert_equal(
            list(itertools.islice(reader.with_positions(0, taken[39][0]), 20)), taken[40:]
        )
    assert taken[-1][0] > 60
    assert all(len(example.targets) > 12 for _, example in taken)
    first, second = (
        {e.inputs.tobytes() for after, e in taken if (after - 1) // 30 == epoch} for epoch in (0, 1)
    )
    assert first == {
        encoder(*item.sides).inputs.tobytes() for item in encoder.kept_items(source, 0)
    }
    assert len(first & second) < len(first) / 2


@pytest.mark.long
def test_a_mixed_run_is_evaluated_and_resumes_exactly(corpus, tmp_path):
    values = {"train_pattern": f"mix:{corpus}@2+{DEV}@1", "dev_pattern": corpus, "train_steps": 9}
    values |= {"add_task_id": True, "length_bucket_size": 4, "pretrain_target_filter_min": 8}
    params = pretraining("pegasus_large", **values, parser_masked_words_ratio=0.1)
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    support.train(whole, params, 9, eval_every_steps=9)
    for steps in (4, 9):
        support.train(parts, params, steps)
    last = support.tensors(whole / "model.ckpt-9")
    np.testing.assert_equal(support.tensors(parts / "model.ckpt-9"), last)
    assert last["examples_seen"] > 9 * 16

    result = support.pegasus("evaluate", f"--model_dir={parts}", f"--results={tmp_path}/r")
    assert result.returncode == 0, result.stderr
    results = json.loads((tmp_path / "r").read_text())
    assert results["dev"].pop("trained_on") >= results["dev"]["examples"]
    assert results == support.evaluations(whole)[0]["results"]
    assert "<mask_1>" in (parts / "inputs-9-.dev.txt").read_text()
    references = (parts / "targets-9-.dev.txt").read_text().splitlines()[1::2]
    assert 0 < len(references) < 30 and all(reference.endswith(".") for reference in references)


def data(changes, *flags):
    changes += f",vocab_filename={REFERENCE}/vocab.model"
    return support.pegasus("data", "--params=pegasus_base", f"--param_overrides={changes}", *flags)


def test_limit_shows_the_masks(tmp_path):
    (tmp_path / "x.txt").write_text("The plan is late.[SEP]budget")
    changes = (
        "parser_strategy=lead,parser_masked_words_ratio=1,parser_mask_word_by_msk_token_prob=1"
    )
    changes += ",parser_mask_word_by_random_token_prob=0,parser_mask_word_by_intact_prob=0"
    changes += ",parser_mask_sentence_by_msk_token_prob=1,parser_mask_sentence_by_intact_prob=0"
    result = data(f"train_pattern={tmp_path}/x.txt,{changes}", "--limit=1")
    assert json.loads(result.stdout) == {
        "inputs": "<mask_1> <mask_2>",
        "targets": "The plan is late.",
    }


def test_odd_documents_are_counted(tmp_path):
    lines = [*DOCUMENTS[:12], "", " ", "[SEP]", *["One sentence."] * 5, *["no stop at all"] * 3]
    (tmp_path / "x.txt").write_text("\n".join(lines))
    result = data(f"train_pattern={tmp_path}/x.txt", f"--results={tmp_path}/r")
    found = json.loads((tmp_path / "r").read_text())
    names = ["documents", "documents_of_one_sentence", "documents_without_punctuation", "filtered"]
    assert [found[name] for name in [*names, "skipped_empty"]] == [21, 8, 3, 1, 2]
    assert "38% of the rows are documents of one sentence" in result.stderr


def test_a_filter_that_leaves_nothing(tmp_path):
    (tmp_path / "x.txt").write_text("a. b.\n" * 500)
    params = pretraining(
        train_pattern=f"{tmp_path}/x.txt", dev_share=0, pretrain_target_filter_min=15
    )
    with pytest.raises(UserError, match=r"gave no example\. Lower pretrain_target_filter_min"):
        support.train(tmp_path / "run", params, 1)
    params.train_pattern, params.dev_pattern = DEV, params.train_pattern
    with pytest.raises(UserError, match="No document of dev gives an example"):
        support.train(tmp_path / "run", params, 1)
    assert not (tmp_path / "run").exists()
    encoder = ExampleEncoder.from_params(params, support.reference_vocabulary())
    assert len(list(encoder.kept_items(sources.open_source(DEV, params)))) == 32  # It has labels.

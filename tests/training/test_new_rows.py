"""Tokens that are added while the embedding is frozen. tests/peers/test_peft.py has PEFT's side."""

import numpy as np
import pytest

from pegasus.checkpoints.initial import InitialCheckpoint
from tests import mock_hub, support
from tests.support import CHECKPOINT, arrays, opened, reference_params, tensors

EMBEDDING = "embeddings/weights"
PAIRS = [("The budget is due.", "{budget} due"), ("Mail Nuñez.", "ñ due")]


def train(home, start, steps, engine="tensorflow", **values):
    pattern = support.write_jsonl(home.parent / "data.jsonl", PAIRS)
    params = reference_params(train_pattern=pattern, dev_share=0, batch_size=2, **values)
    options = {"train_init_checkpoint": str(start), "train_warmup_steps": 0, "engine": engine}
    support.train(home, params, steps, **options)


@pytest.mark.long
@support.on_both_engines
def test_only_the_new_rows_train_and_a_resume_is_exact(tmp_path, engine):
    values = {"lora_rank": 2, "lora_targets": "v_proj", "add_tokens": "{ }", "weight_decay": 0.1}
    values |= {"weight_averaging_decay": 0.5, **support.TINY}
    train(tmp_path / "calm", CHECKPOINT, 2, engine, **values)
    for steps in (1, 2):
        train(tmp_path / "rough", CHECKPOINT, steps, engine, **values)
    calm, rough = (arrays(opened(tmp_path / name)) for name in ("calm", "rough"))
    np.testing.assert_equal(rough, calm)

    first = arrays(opened(tmp_path / "calm/model.ckpt-0"))[EMBEDDING]
    np.testing.assert_equal(first, tensors(tmp_path / "calm/base.ckpt")[EMBEDDING])
    np.testing.assert_equal(calm[EMBEDDING][:454], support.reference_model()[1][EMBEDDING])
    assert (calm[EMBEDDING][454:] != first[454:]).all()
    saved = tensors(tmp_path / "calm/model.ckpt-2")
    assert EMBEDDING not in saved
    average = saved[f"{EMBEDDING}/new_rows/ExponentialMovingAverage"]
    np.testing.assert_equal(calm[EMBEDDING][454:], average)
    whole = support.exported(opened(tmp_path / "calm"), "peft", tmp_path / "whole")
    np.testing.assert_equal(opened(f"hf:{whole}").weights[EMBEDDING], calm[EMBEDDING])


@pytest.mark.long
def test_the_tokens_of_an_earlier_run_keep_their_ids_and_stay_frozen(tmp_path, log):
    values = {"freeze": "*", **support.TINY}
    train(tmp_path / "first", CHECKPOINT, 1, add_tokens="{ }", **values)
    log.clear()
    for steps in (1, 2):
        train(tmp_path / "next", tmp_path / "first", steps, add_tokens="ñ }", **values)
    assert "Training 32 parameters" in log.text
    assert "Not in the" not in log.text
    before, after = opened(tmp_path / "first"), opened(tmp_path / "next")
    assert after.vocabulary.tokens() == [*before.vocabulary.tokens(), "ñ"]
    np.testing.assert_equal(after.weights[EMBEDDING][:-1], before.weights[EMBEDDING])


def test_a_hub_model_is_still_the_base_of_an_adapter_that_adds_tokens(tmp_path, monkeypatch):
    run = support.reference_run(tmp_path / "run")
    initial = InitialCheckpoint.open(
        f"hf:{support.exported(opened(run), 'huggingface', run / 'x')}"
    )
    monkeypatch.setattr(initial.tensors._repository, "revision", mock_hub.COMMIT)
    assert initial.is_published(initial.adopt_architecture(reference_params(add_tokens="ñ")))

"""Running a CTranslate2 export as --model_dir."""

import dataclasses
import json
import shutil

import pytest

import pegasus
from pegasus.errors import UserError
from pegasus.inference import ctranslate2
from tests import support
from tests.support import DEV, TINY, exported, opened, reference_params

pytest.importorskip("ctranslate2")
TEXTS = [text for text, _ in support.dev_pairs()]


@pytest.fixture(scope="module")
def model_dir(tmp_path_factory):
    return support.reference_run(tmp_path_factory.mktemp("run"))


@pytest.fixture(scope="module")
def export(model_dir, tmp_path_factory):
    return exported(opened(model_dir), "ctranslate2", tmp_path_factory.mktemp("export") / "out")


def test_it_writes_the_summaries_of_its_run(model_dir, export):
    texts, model = [*TEXTS, " ", "a literal </s>\nand Café ☃", "long " * 500], pegasus.load(export)
    assert model.summarize(texts) == pegasus.load(model_dir).summarize(texts)
    assert all(len(summary.split()) <= 2 for summary in model.summarize(TEXTS, max_decode_len=2))
    found = model.candidates(TEXTS[0], 3, beam_size=4)
    assert len({each.summary for each in found}) == 3
    assert found == sorted(found, key=lambda each: -each.score)
    assert found[0].summary == model.summarize(TEXTS[0], beam_size=4)


def test_it_takes_the_params_of_its_run_and_those_that_say_what_it_does(export):
    changes = support.override_string(precision="float32", beam_start=0)
    model = pegasus.load(export, params="small", param_overrides=changes)
    assert model.summarize(TEXTS[0], force_eos=True, min_decode_len=8, max_decode_len=8)
    samples = model.candidates(TEXTS[0], 4, temperature=20.0, min_decode_len=8)
    assert len({each.summary for each in samples}) == 4


@pytest.mark.parametrize("beam_size", [1, 4])
@pytest.mark.parametrize("top_k", [1, 8, 453, 454, 10**6])
def test_it_samples_with_any_top_k(export, top_k, beam_size):
    options = {"temperature": 1e-3, "top_k": top_k, "top_p": 0.5, "beam_size": beam_size}
    assert pegasus.load(export).summarize(TEXTS[0], **options)


@pytest.mark.parametrize(
    ("changes", "num_ids", "on_a_cpu", "on_a_gpu"),
    [
        ({"top_p": 0.9}, 32128, 0, 4096),
        ({"top_p": 0.9, "top_k": 10**6}, 32128, 0, 4096),
        ({"top_p": 0.9, "top_k": 50}, 32128, 50, 50),
        ({"top_p": 0.9}, 8192, 0, 0),
        ({"top_p": 1.0}, 32128, 0, 0),
        ({}, 32128, 0, 0),
    ],
)
def test_a_gpu_gets_a_top_k_that_it_can_take(changes, num_ids, on_a_cpu, on_a_gpu):
    params = reference_params(temperature=1.0, **changes)
    each = (ctranslate2.decoding_options(params, ["a"] * num_ids, gpu) for gpu in (False, True))
    assert [options["sampling_topk"] for options in each] == [on_a_cpu, on_a_gpu]


def test_a_top_k_beyond_a_gpus_is_refused(export):
    trained = opened(export, "temperature=1,top_k=5000")
    trained.place.tokens += [f"more_{number}" for number in range(32_000)]
    gpu = dataclasses.replace(support.cpu(), kind="GPU")
    with pytest.raises(UserError, match=r"top_k up to 4096\. Lower it"):
        ctranslate2.CTranslate2Decoder(trained.place, trained.params, gpu, 1)


@pytest.mark.long
def test_added_tokens_survive(model_dir, tmp_path):
    params = reference_params(add_tokens="☃ <b>", learning_rate=1e-6)
    support.train(tmp_path / "run", params, 1, train_init_checkpoint=str(model_dir))
    trained = opened(tmp_path / "run")
    theirs = opened(exported(trained, "ctranslate2", tmp_path / "out")).vocabulary
    text = "a ☃ <b>budget\ndue"
    assert theirs.encode(text, 40) == trained.vocabulary.encode(text, 40)
    summaries = [pegasus.load(tmp_path / name).summarize(TEXTS[:4]) for name in ("run", "out")]
    assert summaries[0] == summaries[1]


@pytest.mark.long
def test_int8_is_scored_by_the_same_scorer(model_dir, tmp_path):
    small = exported(opened(model_dir), "ctranslate2_int8", tmp_path / "int8")
    before = support.snapshot(small)
    flags = [f"--model_dir={small}", f"--eval_sets=dev={DEV}", "--results=results.json"]
    result = support.pegasus("evaluate", *flags, "--report=report.html", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    scores = json.loads((tmp_path / "results.json").read_text())["dev"]
    assert (scores["step"], scores["settings"]["precision"]) == (1500, "int8")
    assert scores["rouge1-F"] == pytest.approx(0.6884, abs=0.03)
    assert "loss" not in scores
    flags = [f"--model_dir={small}", f"--input={DEV}"]
    assert support.pegasus("summarize", *flags, "--output=out.jsonl", cwd=tmp_path).returncode == 0
    rows = support.json_lines(tmp_path / "out.jsonl")
    assert [row["summary"] for row in rows] == pegasus.load(small).summarize(TEXTS)
    refused = support.pegasus("summarize", *flags, f"--output={small}/model.bin")
    support.assert_error(refused, "--output")
    assert support.snapshot(small) == before


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"best": True}, "only one set of weights"),
        ({"averaged": True}, "only one set of weights"),
        ({"param_overrides": "precision=bfloat16"}, "precision=bfloat16 would do nothing"),
        ({"param_overrides": "beam_size=2,beam_min=3"}, "beam_min=3 would do nothing"),
        ({"param_overrides": "beam_size=2,top_k=3"}, "top_k=3 would do nothing.*a temperature"),
        ({"param_overrides": "beam_size=4,temperature=1,top_k=7"}, "needs top_k of 8 or more"),
        ({"param_overrides": "add_tokens=☃"}, "cannot take more tokens"),
        ({"param_overrides": "hidden_size=64"}, "has hidden_size=32"),
        ({"param_overrides": "max_input_len=2000"}, "has 1024 positions"),
    ],
)
def test_what_it_cannot_do_is_refused(export, keywords, message):
    with pytest.raises(UserError, match=message):
        pegasus.load(export, **keywords)


@pytest.mark.parametrize("option", [{"precision": "bfloat16"}, {"beam_min": 3}, {"top_p": 0.5}])
def test_what_it_cannot_do_is_refused_for_one_call_too(export, option):
    with pytest.raises(UserError, match="would do nothing"):
        pegasus.load(export).summarize(TEXTS[0], beam_size=2, **option)


def test_it_cannot_be_trained_or_exported(export, tmp_path):
    with pytest.raises(UserError, match="cannot be exported again"):
        exported(opened(export), "huggingface", tmp_path / "out")
    with pytest.raises(UserError, match="none can be trained"):
        support.train(tmp_path, reference_params(**TINY), 1, train_init_checkpoint=str(export))


@pytest.mark.parametrize("name", ["model.bin", "export.json", "shared_vocabulary.json"])
def test_a_damaged_file_is_named(export, name, tmp_path):
    copy = shutil.copytree(export, tmp_path / "copy")
    (copy / name).write_bytes((copy / name).read_bytes()[:200])
    with pytest.raises(UserError, match=f"Cannot read {name}"):
        pegasus.load(copy)

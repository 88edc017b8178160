"""`pegasus export` and `train --export_format`. tests/peers runs the other two consumers."""

import importlib.util
import json
import re
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pegasus
from pegasus.errors import Failure, UserError
from pegasus.export import huggingface
from tests import support
from tests.support import DEV, TINY, assert_error, exported, opened, reference_params

needs_text_ops = pytest.mark.skipif(
    not importlib.util.find_spec("tensorflow_text"), reason="needs the saved-model extra"
)
TEXTS = [text for text, _ in support.dev_pairs()]


@pytest.fixture(scope="module")
def model_dir(tmp_path_factory):
    return support.reference_run(tmp_path_factory.mktemp("run"))


def steps_of(model_dir, format_="huggingface"):
    return sorted(path.name for path in (model_dir / "export" / format_).iterdir())


@pytest.mark.long
@needs_text_ops
@pytest.mark.parametrize(
    "changes", ["", "beam_size=3,batch_size=5,input_prefix=due:,add_task_id=1"]
)
def test_a_saved_model_needs_only_tensorflow(model_dir, changes, tmp_path):
    flags = [f"--model_dir={model_dir}", "--format=saved_model", f"--param_overrides={changes}"]
    result = support.pegasus("export", *flags, "--output=out", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    batches = [TEXTS, [], TEXTS[:1], ["", " \n", "Café\n☃", "long " * 500]]
    model = pegasus.load(model_dir, param_overrides=changes)
    assert support.served(tmp_path / "out", batches) == list(map(model.summarize, batches))
    assert (tmp_path / "out/variables/variables.data-00000-of-00001").stat().st_size > 4 * 70_000


@needs_text_ops
@pytest.mark.parametrize("convention", ["pegasus", "transformers", "t5"])
def test_the_graph_reads_and_writes_text_as_the_vocabulary_does(convention):
    from pegasus.backend import tf
    from pegasus.export.saved_model import GraphText
    from pegasus.text.vocabulary import load_vocabulary

    params = reference_params(vocab_convention=convention, vocab_rows=454, max_input_len=9)
    vocabulary = load_vocabulary(support.REFERENCE / "vocab.model", params)
    graph = GraphText(params, vocabulary)
    ids = st.lists(st.integers(0, 453) | st.sampled_from([0, 1, 2, 105]), min_size=6, max_size=6)

    @settings(max_examples=40)
    @given(st.lists(ids, min_size=1, max_size=3), st.text("ab é\n<n>☃", max_size=20))
    def check(rows, text):
        decoded = [each.decode() for each in graph.decode(tf.constant(rows)).numpy()]
        assert decoded == list(map(vocabulary.decode, rows))
        assert graph.encode(tf.constant([text])).to_list() == [list(vocabulary.encode(text, 9))]

    check()


@pytest.mark.long
@pytest.mark.parametrize("model_name", ["transformer", "t5"])
def test_importing_an_export_gives_back_the_model(model_dir, model_name, tmp_path):
    if model_name == "t5":
        model_dir = tmp_path / "run"
        support.train(
            model_dir, reference_params(**TINY, model_name="t5", gated_ffn=True, head_size=6), 2
        )
    changes = "beam_size=3,input_prefix=due:"
    trained = opened(model_dir, changes)
    again = opened(f"hf:{exported(trained, 'huggingface', tmp_path / 'out')}")
    np.testing.assert_equal(support.arrays(again), support.arrays(trained))
    assert (again.model, again.vocabulary.model) == (trained.model, trained.vocabulary.model)
    ours = pegasus.load(model_dir, param_overrides=changes).summarize(TEXTS)
    assert pegasus.load(f"hf:{tmp_path}/out").summarize(TEXTS) == ours
    assert "train.tfrecord" not in (tmp_path / "out/export.json").read_text()


@pytest.mark.long
@needs_text_ops
@pytest.mark.parametrize(
    "values",
    [
        {"model_name": "pegasus_x", "block_size": 6, "global_tokens": 3},
        {"model_name": "bart", "forced_first_id": 200, "learned_positions": 64},
    ],
    ids=["pegasus_x", "bart"],
)
def test_a_saved_model_of_another_architecture(values, tmp_path):
    params = reference_params(**TINY, **values, max_decode_len=6, beam_size=2)
    support.train(tmp_path / "run", params, 2)
    output = exported(opened(tmp_path / "run"), "saved_model", tmp_path / "out")
    assert support.served(output, [TEXTS]) == [pegasus.load(tmp_path / "run").summarize(TEXTS)]


def test_ctranslate2_refuses_pegasus_x_before_the_first_step(tmp_path):
    params = reference_params(**TINY, model_name="pegasus_x")
    with pytest.raises(UserError, match=r"cannot hold PEGASUS-X.* Use huggingface or saved_model"):
        support.train(tmp_path / "run", params, 1, export_format=["ctranslate2"])
    assert not (tmp_path / "run").exists()


def test_a_failed_export_leaves_the_earlier_one(model_dir, tmp_path, monkeypatch):
    trained = opened(model_dir)
    exported(trained, "ctranslate2", tmp_path / "out")
    exported(trained, "huggingface", tmp_path / "out")
    assert not (tmp_path / "out/model.bin").exists()
    before = support.snapshot(tmp_path)

    def fill_the_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(huggingface.consumers, "write_tokenizer", fill_the_disk)
    with pytest.raises(Failure, match="No space left"):
        exported(trained, "huggingface", tmp_path / "out")
    assert support.snapshot(tmp_path) == before
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_nothing_but_an_export_is_replaced(model_dir, tmp_path):
    trained = opened(model_dir)
    notes = exported(trained, "huggingface", tmp_path / "out") / "README.md"
    notes.write_text("mine")
    before = support.snapshot(tmp_path) | support.snapshot(model_dir)
    for output, message in [
        (notes.parent, "holds README.md"),
        (notes, "is a file"),
        (model_dir, "holds"),
    ]:
        with pytest.raises(UserError, match=message):
            exported(trained, "huggingface", output)
    assert support.snapshot(tmp_path) | support.snapshot(model_dir) == before


@pytest.mark.long
def test_a_missing_library_is_named_before_the_first_step(tmp_path):
    (tmp_path / "ctranslate2.py").write_text("raise ModuleNotFoundError(name='ctranslate2')")
    flags = [*support.train_flags(tmp_path / "run"), "--export_format=ctranslate2_int8"]
    result = support.pegasus("train", *flags, PYTHONPATH=f"{tmp_path}:{support.ROOT}")
    assert_error(result, r"pip install .*\[ctranslate2\]")
    assert not (tmp_path / "run").exists()


@pytest.mark.long
def test_a_run_exports_its_end_and_keeps_the_latest(tmp_path):
    params = reference_params(**TINY, weight_averaging_decay=0.9)
    options = {"export_format": ["huggingface", "ctranslate2_int8"], "keep_export_max": 2}
    estimator = support.make_estimator(tmp_path, params, **options)
    for steps in (1, 2, 3):
        estimator.train(support.input_fn(params), max_steps=steps)
    assert steps_of(tmp_path) == steps_of(tmp_path, "ctranslate2_int8") == ["2", "3"]
    newest = tmp_path / "export/huggingface/3"
    averaged = support.tensors(tmp_path / "model.ckpt-3")[
        "embeddings/weights/ExponentialMovingAverage"
    ]
    np.testing.assert_equal(support.arrays(opened(f"hf:{newest}"))["embeddings/weights"], averaged)

    shutil.rmtree(newest)  # As if it had been killed after its last checkpoint.
    support.train(tmp_path, params, 3, **options)
    assert steps_of(tmp_path) == ["2", "3"]
    with pytest.raises(UserError, match="would delete --train_init_checkpoint"):
        support.train(
            tmp_path, params, 1, overwrite_output=True, train_init_checkpoint=f"hf:{newest}"
        )
    support.train(tmp_path, params, 1, overwrite_output=True, **options)
    assert steps_of(tmp_path) == ["1"]


@pytest.mark.long
@pytest.mark.parametrize(("direction", "steps"), [("min", ["2", "4", "6"]), ("max", ["2"])])
def test_each_new_best_is_exported(tmp_path, direction, steps):
    flags = [*support.train_flags(tmp_path, dev_pattern=DEV, train_steps=6), "--eval_every_steps=2"]
    flags += ["--best_metric=loss", f"--best_direction={direction}"]
    result = support.pegasus("train", *flags, "--export_format=huggingface", "--export_when=best")
    assert result.returncode == 0, result.stderr
    assert steps_of(tmp_path) == steps
    flags = [f"--model_dir={tmp_path}", "--format=huggingface", "--output=best"]
    result = support.pegasus("export", *flags, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert (f"step {steps[-1]} scored best" in result.stderr) == (steps[-1] != "6")
    assert support.pegasus("export", *flags, "--best", cwd=tmp_path).returncode == 0
    assert json.loads((tmp_path / "best/export.json").read_text())["step"] == int(steps[-1])


@pytest.mark.parametrize("rule", ["top_k=3", "top_p=0.5", "beam_min=3", "beam_max=9"])
def test_a_rule_of_the_search_that_the_export_would_lose_is_refused(model_dir, rule, tmp_path):
    trained = opened(model_dir, f"beam_size=2,{rule}")
    for format_ in ("huggingface", "ctranslate2"):
        with pytest.raises(UserError, match=f"{rule.partition('=')[0]}.*other summaries"):
            exported(trained, format_, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_norm_that_transformers_lacks_is_refused():
    with pytest.raises(UserError, match="fixes this architecture's layer_norm_epsilon"):
        huggingface.check(reference_params(layer_norm_epsilon=1e-3), support.reference_vocabulary())


def test_the_overrides_that_give_the_exports_search_are_named(model_dir, tmp_path, log):
    exported(opened(model_dir, "beam_size=2"), "huggingface", tmp_path / "out")
    (advised,) = re.findall(r"another beam search.*--param_overrides=(.*)\.$", log.text, re.M)
    assert advised == "search_rules=transformers,beam_start=0,unfinished_beams_compete=true"
    log.clear()
    exported(opened(model_dir, f"beam_size=2,{advised}"), "huggingface", tmp_path / "out")
    assert "beam search" not in log.text

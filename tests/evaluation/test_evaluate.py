"""`pegasus evaluate` and `pegasus continuous_eval`."""

import errno
import importlib.util
import json
import os
import re
import sys

import numpy as np
import pytest

from pegasus import files
from pegasus.checkpoints.run_directory import RunDirectory
from pegasus.checkpoints.store import CheckpointList
from pegasus.checkpoints.trained import TrainedModel
from pegasus.data import infeed
from pegasus.errors import Outage, UserError
from pegasus.evaluation import jobs, metrics, sets
from pegasus.evaluation.jobs import ContinuousEvaluator
from pegasus.evaluation.metrics import text as text_metric
from pegasus.evaluation.outputs import ScoreFiles
from pegasus.evaluation.selector import CheckpointSelector
from pegasus.evaluation.table import (
    read_text_metrics,
)
from pegasus.params.schema import Params
from tests import mock_gcs, support
from tests.support import (
    CHECKPOINT,
    REFERENCE,
    assert_error,
    read_until,
    reference_run,
    run,
    started,
)

ROWS = support.json_lines(REFERENCE / "dev.jsonl")


def evaluate(model_dir, *flags, **options):
    return support.pegasus("evaluate", f"--model_dir={model_dir}", *flags, **options)


def dump(path):
    return re.split(r"(?m)^-----:\d+\n(?:\[0\]:\n)?", path.read_text())[1:]


@pytest.fixture(scope="module")
def evaluated(tmp_path_factory):
    """The original's own command line, but with a batch size that leaves a last short batch."""
    directory = tmp_path_factory.mktemp("original")
    support.copy_checkpoint(directory)
    changes = support.override_string(
        dev_pattern=f"tfrecord:{REFERENCE}/dev.tfrecord", beam_size=4, batch_size=5
    )
    flags = ["--params=aeslc_transformer", f"--param_overrides={changes}", "--results=results.json"]
    result = evaluate(directory / "model.ckpt-1500", *flags, cwd=directory)
    assert result.returncode == 0, result.stderr
    return directory, result


@pytest.mark.long
def test_the_originals_files_with_raw_references(evaluated):
    directory, _ = evaluated
    name = "predictions-1500-.dev.txt"
    assert (directory / name).read_bytes() == (REFERENCE / name).read_bytes()
    for kind in ("inputs", "targets"):
        assert dump(directory / f"{kind}-1500-.dev.txt") == [row[kind] + "\n" for row in ROWS]
    first = (REFERENCE / "inputs-1500-.dev.txt").read_text().partition("-----:2")[0]
    assert (directory / "inputs-1500-.dev.txt").read_text().startswith(first)


def test_files_with_texts_are_for_their_owner_alone(evaluated):
    for kind in ("inputs", "targets", "predictions", "report"):
        (path,) = evaluated[0].glob(f"{kind}-1500-.dev.*")
        assert path.stat().st_mode & 0o777 == 0o600


def test_every_output_has_the_same_scores(evaluated):
    directory, result = evaluated
    results = json.loads((directory / "results.json").read_text())
    assert results == json.loads((directory / "results-1500-.dev.json").read_text())
    dev = results["dev"]
    assert (list(results), dev["examples"], dev["step"]) == (["dev"], 32, 1500)
    assert dev.keys() > metrics.build([], Params())["text"].directions.keys()
    assert metrics.LIKELIHOOD.keys() - dev.keys() == metrics.OF_PAIRS.keys()
    assert dev["settings"]["params"]["beam_size"] == 4
    assert dev["libraries"]["rouge-score"]
    middles = read_text_metrics(directory / "text_metrics-1500-.dev.txt")
    assert middles == pytest.approx({name: dev[name] for name in middles}, abs=1e-6)
    board = support.board(directory / "eval.dev")
    assert board["text_eval/rouge1-F"] == {1500: pytest.approx(dev["rouge1-F"])}
    assert board["text_eval/regs1-P"] == {1500: 0}
    assert re.search(rf"ROUGE-1 +{100 * dev['rouge1-F']:.2f} ", result.stdout)
    assert not [tag for tag in board if tag.startswith("samples")]
    assert "ROUGE ignores the words in other scripts than Latin that 2 of" in result.stderr


def test_scores_are_the_originals_where_it_did_not_cut_the_reference(evaluated, tmp_path):
    directory, _ = evaluated
    theirs, cut = support.reference_json("scores.json"), dump(REFERENCE / "targets-1500-.dev.txt")
    pairs = [(row["inputs"], target[:-1]) for row, target in zip(ROWS, cut, strict=True)]
    params = support.reference_params(beam_size=4)
    input_fn = infeed.get_input_fn(
        params.parser, support.write_jsonl(tmp_path / "cut", pairs), "eval"
    )
    ours = support.make_estimator(directory, params).evaluate(input_fn)
    for name in set(text_metric.ORIGINAL) - {"bleu"}:
        assert ours[name] == pytest.approx(theirs["dev_mean"][name], abs=1e-7), name


@pytest.mark.long
@support.with_and_without_xla
def test_the_likelihood_is_that_of_the_originals_logits(tmp_path, xla):
    forward, params = np.load(REFERENCE / "forward.npz"), support.reference_params(batch_size=3)
    pattern = support.write_jsonl(tmp_path / "eight", [row.values() for row in ROWS[:8]])
    estimator = support.make_estimator(tmp_path, params, xla=xla)
    ours = estimator.evaluate(
        infeed.get_input_fn(params.parser, pattern, "eval"), checkpoint_path=CHECKPOINT
    )
    right = (forward["logits"].argmax(-1) == forward["targets"])[forward["targets"] > 0]
    assert ours["loss"] == pytest.approx(forward["loss_smoothing_0_1"], rel=1e-5)
    assert ours["perplexity"] == pytest.approx(np.exp(forward["loss_smoothing_0_0"]), rel=1e-5)
    assert ours["token_accuracy"] == pytest.approx(right.mean())


@pytest.mark.long
def test_an_estimator_scores_every_example_unless_there_is_a_limit(tmp_path):
    pattern = support.write_jsonl(tmp_path / "many", [("Budget due.", "budget")] * 1001)

    def examples(**values):
        params = support.reference_params(max_decode_len=2, batch_size=512, **values)
        input_fn = infeed.get_input_fn(params.parser, pattern, "eval")
        estimator = support.make_estimator(tmp_path / "run", params)
        return estimator.evaluate(input_fn, checkpoint_path=CHECKPOINT)["examples"]

    assert (examples(train_pattern=pattern), examples(eval_max_predictions=7)) == (1001, 7)


@pytest.mark.long
def test_an_estimators_input_is_read_by_its_own_params(tmp_path):
    file = tmp_path / "other.jsonl"
    rows = ({"a": text, "b": title} for text, title in support.dev_pairs()[:4])
    file.write_text("\n".join(map(json.dumps, rows)))
    own = support.reference_params(input_field="a", target_field="b", max_input_len=6)

    def results(params):
        estimator = support.make_estimator(tmp_path / "run", params)
        scored, read = (infeed.get_input_fn(own.parser, str(file), m) for m in ("eval", "infer"))
        loss = estimator.evaluate(scored, checkpoint_path=CHECKPOINT)["loss"]
        return loss, list(estimator.predict(read, checkpoint_path=CHECKPOINT))

    assert results(support.reference_params()) == results(own)


@pytest.mark.long
def test_named_sets_caps_and_tags(tmp_path):
    model_dir = reference_run(tmp_path / "run", eval_max_predictions=3)
    tricky = support.write_jsonl(tmp_path / "x", [("a\n-----:1\nb", "budget"), ("", "due")])
    flags = [f"--eval_sets=test,mine={tricky}", "--eval_tag=v2", "--eval_dir=out", "--results=r"]
    flags.append("--store_samples")
    before, result = support.snapshot(model_dir), evaluate(model_dir, *flags, cwd=tmp_path)
    assert "Pass --full" in result.stderr
    assert support.snapshot(model_dir) == before
    results = json.loads((tmp_path / "r").read_text())
    assert {name: scores["examples"] for name, scores in results.items()} == {"test": 3, "mine": 1}
    assert "Skipped 1 rows" in result.stderr
    assert dump(tmp_path / "out/inputs-1500-v2.mine.txt") == ["a\n -----:1\nb\n"]
    assert (tmp_path / "out/report-1500-v2.test+mine.html").exists()
    assert support.board(tmp_path / "out/v2.mine")["samples/0"]

    RunDirectory(files.Path(model_dir)).mark_best({"step": 1500})
    support.copy_checkpoint(model_dir, 1600)
    result = evaluate(model_dir, "--evaluate_test", "--full", "--best", "--noenable_logging")
    assert result.stdout.startswith("test at step 1500, 32 examples"), result.stderr
    written = {path.name for path in model_dir.glob("*.best.*")}
    assert written == {
        "text_metrics-1500-.best.test.full.txt",
        "results-1500-.best.test.full.json",
        "eval.best.test.full",
    }


@pytest.mark.long
@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--eval_sets=dev,none=empty.jsonl", "has no examples"),
        ("--param_overrides=dev_pattern=", "Set dev_pattern"),
        ("--eval_dir=empty.jsonl/x", "Set --eval_dir"),
        ("--report=empty.jsonl/x", "Set --report"),
        ("--model_dir=run/model.ckpt-7", "damaged or incomplete"),
        ("--eval_sets=../x=empty.jsonl", "a name of letters"),
        ("--eval_sets=dev,dev", "twice"),
        ("--results=run/best.json", "would replace a file"),
        ("--report=results", "would replace a file"),
        ("--text_metrics_pattern=*", "Add --best"),
        ("--eval_tag=a/b", "Remove its slash"),
    ],
)
def test_a_mistake_writes_nothing(tmp_path, flag, message):
    reference_run(tmp_path / "run", steps=[7, 1500])
    (tmp_path / "run/model.ckpt-7.data-00000-of-00001").write_text("cut")
    (tmp_path / "empty.jsonl").write_text("\n")
    (tmp_path / "results").write_text("earlier")
    before = support.snapshot(tmp_path)
    assert_error(evaluate("run", "--results=results", flag, cwd=tmp_path), message)
    assert support.snapshot(tmp_path) == before


def test_best_by_the_files_of_an_original_run(tmp_path, log):
    def file(step, tag, rouge1, rouge2):
        lines = (
            f"rouge1-F,0,{rouge1},1\nrouge2-F,0,{rouge2},1\nrougeL-F,0,0,1\nword-hist-T,[0]: 1, \n"
        )
        (tmp_path / f"text_metrics-{step}-{tag}.txt").write_text(lines)

    def best(**options):
        return CheckpointSelector(str(tmp_path), best=True, **options).find().name

    reference_run(tmp_path, steps=[1, 2, 3])
    file(1, ".dev", 0.1, 0.1)
    assert best() == "model.ckpt-1"
    file(2, "eval_decode_dev", 0.1, 0.3)
    file(3, "eval_decode_dev", 0.4, 0.1)
    file(9, "eval_decode_dev", 0.9, 0.9)
    assert best() == "model.ckpt-2"
    assert "Step 9 scored best but was deleted" in log.text
    RunDirectory(files.Path(tmp_path)).mark_best({"step": 3})
    assert (best(), best(text_metrics_pattern="*-.dev.txt")) == ("model.ckpt-3", "model.ckpt-1")
    with pytest.raises(UserError, match="has been deleted"):
        best(text_metrics_pattern="*-9-*")
    with pytest.raises(UserError, match="within a directory"):
        CheckpointSelector(str(tmp_path / "model.ckpt-1"), best=True).find()


@pytest.mark.long
def test_evaluate_can_wait(tmp_path):
    with started("evaluate", f"--model_dir={tmp_path}/run", "--wait") as process:
        read_until(process, "Waiting for a checkpoint")
        reference_run(tmp_path / "run")
        assert process.wait(120) == 0
    assert (tmp_path / "run/text_metrics-1500-.dev.txt").exists()


@pytest.mark.long
def test_continuous_eval_follows_a_run_to_its_end(tmp_path):
    model_dir = tmp_path / "run"
    with started("continuous_eval", f"--model_dir={model_dir}", "--min_interval_secs=0") as process:
        read_until(process, "Watching")
        reference_run(model_dir, steps=[10], last_step=99, eval_max_predictions=6)
        read_until(process, "model.ckpt-10 on 6 examples")
        for path in model_dir.glob("model.ckpt-10.*"):
            path.unlink()
        (model_dir / "model.ckpt-20.index").write_text("half copied")
        read_until(process, "model.ckpt-20 is damaged")
        support.copy_checkpoint(model_dir, 20)
        read_until(process, "model.ckpt-20 on 6 examples")
        RunDirectory(files.Path(model_dir)).end_at(20)  # As an early stop does.
        assert process.wait(120) == 0
    tags = [
        "10-eval_decode_dev",
        "20-eval_decode_dev",
        "20-eval_decode_final_dev",
        "20-eval_decode_final_test",
    ]
    assert sorted(p.name for p in model_dir.glob("text_*")) == [
        f"text_metrics-{t}.txt" for t in tags
    ]
    assert [len(dump(model_dir / f"predictions-{tag}.txt")) for tag in tags] == [6, 6, 32, 32]
    for name in ("eval_train", "eval_dev"):
        board = support.board(model_dir / name)
        assert board.keys() == {
            "loss",
            "metrics/accuracy_pad_masked",
            "metrics/perplexity_pad_masked",
        }
        assert list(board["loss"]) == [10, 20]
    assert (
        "dev, scored 6, step 10: " in (model_dir / "report-20-eval_decode_final.html").read_text()
    )


def follow(model_dir, timeout_secs=0):
    follower = ContinuousEvaluator(
        CheckpointSelector(str(model_dir)), support.cpu(), ["dev"], dumps=False
    )
    return [(e.step, e.dataset.name) for e in follower.follow(0, timeout_secs)]


def test_a_checkpoint_that_goes_as_it_is_opened_is_passed_over(tmp_path, monkeypatch, log):
    reference_run(tmp_path, steps=[10], last_step=20, test_pattern="")
    open_checkpoint = TrainedModel.open

    def rotate_first(prefix, *arguments):
        for path in tmp_path.glob("model.ckpt-10.*"):
            path.unlink()
        support.copy_checkpoint(tmp_path, 20)
        return open_checkpoint(prefix, *arguments)

    monkeypatch.setattr(TrainedModel, "open", rotate_first)
    assert follow(tmp_path) == [(20, "dev"), (20, "dev")]
    assert "model.ckpt-10 was deleted before it could be read" in log.text
    assert not list(tmp_path.glob("*-10-*"))


@pytest.mark.long
def test_a_restart_scores_only_what_has_changed(tmp_path):
    reference_run(tmp_path, test_pattern="", train_pattern="jsonl:gone", eval_max_predictions=2)
    assert len(follow(tmp_path)) == 2
    assert follow(tmp_path) == []
    reference_run(tmp_path, steps=[], test_pattern="", eval_max_predictions=3)
    assert len(follow(tmp_path)) == 1
    os.utime(tmp_path / "model.ckpt-1500.index", (2**33, 2**33))  # As if trained again.
    assert len(follow(tmp_path)) == 2


@pytest.mark.long
def test_following_scores_a_sample_and_at_the_end_all(tmp_path, monkeypatch):
    dev = support.write_jsonl(tmp_path / "dev.jsonl", [(f"Text {n}.", "text") for n in range(3)])
    reference_run(tmp_path, dev_pattern=str(dev), test_pattern="", train_pattern="")
    monkeypatch.setattr(sets, "SAMPLE_WHILE_TRAINING", 2)
    follower = ContinuousEvaluator(CheckpointSelector(str(tmp_path)), support.cpu(), ["dev"], False)
    assert [e.results()["examples"] for e in follower.follow(0, 0)] == [2, 3]


def failing(function, times):
    """As the function behaves while a network disk is away."""
    failures = iter(range(times))

    def call(*arguments, **keywords):
        if next(failures, None) is not None:
            raise OSError(errno.EHOSTUNREACH, os.strerror(errno.EHOSTUNREACH))
        return function(*arguments, **keywords)

    return call


@pytest.mark.long
def test_following_outlasts_an_outage(tmp_path, monkeypatch, log):
    reference_run(tmp_path, test_pattern="", train_pattern="", eval_max_predictions=2)
    monkeypatch.setattr(jobs, "_OUTAGE_SECONDS", 0)
    monkeypatch.setattr(CheckpointList, "newest", failing(CheckpointList.newest, 3))
    monkeypatch.setattr(ScoreFiles, "write_report", failing(ScoreFiles.write_report, 1))
    follower = ContinuousEvaluator(CheckpointSelector(str(tmp_path)), support.cpu(), ["dev"], True)
    assert list(follower.follow(0, 0))
    assert (tmp_path / "report-1500-eval_decode_final.html").exists()
    assert log.text.count("No route to host") == 1

    monkeypatch.setattr(CheckpointList, "newest", failing(CheckpointList.newest, 10**9))
    with pytest.raises(Outage):
        follow(tmp_path, timeout_secs=0.01)


@pytest.mark.long
@pytest.mark.skipif(not importlib.util.find_spec("gcsfs"), reason="needs gcsfs")
def test_following_outlasts_a_buckets_503(tmp_path):
    script = """
import asyncio
from pegasus import files
from pegasus.evaluation import jobs, selector

asyncio.sleep = lambda _, sleep=asyncio.sleep: sleep(0)  # Between gcsfs's tries.
jobs._sleep = lambda _: files.user_path("gs://bucket/up").write_bytes(b"")
choice = selector.CheckpointSelector("gs://bucket/run")
list(jobs.ContinuousEvaluator(choice, None, ["dev"], False).follow(0, 0.01))
"""
    with mock_gcs.serving(tmp_path) as (storage, variables):
        storage.refusal = lambda _, path: "run" in path and "up" not in storage.objects and 503
        result = run(sys.executable, "-c", script, **variables | {"EPATH_USE_TF": "0"})
    assert re.search(r"(?s)503.*Trying again.*has had no new checkpoint", result.stderr)


def test_following_gives_up(tmp_path):
    with pytest.raises(UserError, match="raise --timeout_secs"):
        follow(tmp_path, timeout_secs=0.1)
    (reference_run(tmp_path) / "model.ckpt-1500.index").write_text("damaged")
    with pytest.raises(UserError, match="damaged"):
        follow(tmp_path)

"""Scores of other settings get files of their own, and are never ranked together."""

import json

import pytest

from pegasus import files
from pegasus.checkpoints.run_directory import RunDirectory
from pegasus.errors import UserError
from pegasus.evaluation import sets
from pegasus.evaluation.evaluator import are_comparable, score_settings
from pegasus.evaluation.jobs import EvaluationJob
from pegasus.evaluation.outputs import ScoreFiles, format_table
from pegasus.evaluation.selector import CheckpointSelector
from tests import support
from tests.evaluation.test_score import scored


@pytest.mark.long
def test_a_second_evaluation_keeps_the_firsts_files(tmp_path):
    support.reference_run(tmp_path)
    (tmp_path / "text_metrics-1500-.test.txt").write_text("the original's")
    trained = support.opened(tmp_path)
    job = EvaluationJob(trained, support.cpu(), ScoreFiles(files.Path(tmp_path)), dumps=True)
    (dev,) = sets.open_all(["dev"], trained.params)

    def evaluate(count, tag=".dev"):
        evaluation = job.evaluate(trained, dev.capped(count), tag)
        job.write_report(trained, [evaluation], tag)
        return evaluation

    some = evaluate(5)
    first = {path: path.read_bytes() for path in tmp_path.glob("*-1500-.dev.*")}
    evaluate(3), evaluate(3), evaluate(3, ".test")
    assert len(first) == 6
    assert {path: path.read_bytes() for path in first} == first
    assert len(list(tmp_path.glob("*-1500-.dev.2.*"))) == 6
    assert sorted(path.name[18:-4] for path in tmp_path.glob("text_metrics-*")) == [
        *(".dev", ".dev.2", ".test", ".test.2")
    ]
    again = scored(support.DEV, tmp_path / "predictions-1500-.dev.txt", rouge_tokenizer="pegasus")
    assert again.scores.items() <= some.scores.items()


@pytest.mark.long
def test_an_evaluation_counts_the_inputs_that_were_trained_on(tmp_path):
    pairs = support.dev_pairs()
    values = {"train_pattern": support.write_jsonl(tmp_path / "train", pairs[:8]), **support.TINY}
    support.train(tmp_path / "run", support.reference_params(**values), 1)
    trained = support.opened(tmp_path / "run", "max_decode_len=2")
    mine = support.write_jsonl(tmp_path / "mine", pairs[5:12])
    (dataset,) = sets.open_all([f"mine={mine}"], trained.params)
    evaluation = EvaluationJob(trained, support.cpu(), None, False).evaluate(trained, dataset, "")
    assert evaluation.results()["trained_on"] == 3
    assert "The run trained on 3 of these inputs" in format_table(evaluation)


def settings_of(count=0, **values):
    params = support.reference_params(dev_pattern=support.DEV, **values)
    return score_settings(params, sets.open_all(["dev"], params)[0].capped(count), False)


def test_the_first_examples_of_an_earlier_release_are_no_sample():
    for count, is_comparable in [(5, False), (32, True)]:
        now = settings_of(count)
        data = {"first" if key == "scored" else key: value for key, value in now["data"].items()}
        assert are_comparable({"settings": now | {"data": data}}, now) == is_comparable


def file(directory, step, tag, rouge, **values):
    lines = "".join(f"rouge{kind}-F,0,{rouge},1\n" for kind in "12L")
    (directory / f"text_metrics-{step}-{tag}.txt").write_text(lines)
    results = {"dev": {"settings": settings_of(**values)}}
    (directory / f"results-{step}-{tag}.json").write_text(json.dumps(results))


def test_best_ranks_only_comparable_scores(tmp_path, log):
    selector = CheckpointSelector(str(support.reference_run(tmp_path, [1, 2, 3])), best=True)
    file(tmp_path, 1, ".dev", 0.2)
    file(tmp_path, 2, ".dev", 0.9, beam_size=4)
    with pytest.raises(UserError, match=r"cannot rank steps \[1\] and \[2\]"):
        selector.find()
    file(tmp_path, 2, ".dev.2", 0.1)
    file(tmp_path, 3, ".dev", 0.9, count=5)
    assert selector.find().name == "model.ckpt-1"
    assert "Steps [3] were scored under other settings" in log.text
    file(tmp_path, 3, ".dev.full", 0.3)
    assert selector.find().name == "model.ckpt-3"


def test_using_another_checkpoint_than_the_best_is_mentioned(tmp_path, log):
    selector = CheckpointSelector(str(support.reference_run(tmp_path, [1, 2])))

    def said():
        log.clear()
        selector.say_if_another_is_best(selector.find())
        return log.text

    assert not said()
    file(tmp_path, 1, ".dev", 0.2)
    assert not said()
    file(tmp_path, 2, ".dev", 0.1)
    assert "This is model.ckpt-2, but step 1 scored best" in said()
    RunDirectory(files.Path(tmp_path)).mark_best({"step": 2})
    assert not said()

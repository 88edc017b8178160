"""Calibration and preferences, from the command line. tests/peers has their arithmetic."""

import csv
import json
import stat

import numpy as np
import pytest

from pegasus.data import sources
from pegasus.errors import UserError
from pegasus.params import overrides, registry, resolver, saved
from pegasus.training.callbacks.evaluation import collapse
from pegasus.training.candidates import Candidates
from tests import distributed, support
from tests.faults import exact_figures
from tests.support import CHECKPOINT, DEV, assert_error, evaluations, metrics, reference_params

PAIRS = support.dev_pairs()
ROWS = [
    {"prompt": text, "chosen": summary, "rejected": PAIRS[at - 1][1]}
    for at, (text, summary) in enumerate(PAIRS)
]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.fixture
def base(tmp_path):
    values = {"train_pattern": write(tmp_path / "pairs.jsonl", ROWS), "test_pattern": ""}
    values |= {"dev_pattern": values["train_pattern"], "no_repeat_ngram_size": 2}
    return support.reference_run(tmp_path / "base", **values)


def flags(base, name, preset="calibrate", **changes):
    values = {"batch_size": 1, "train_steps": 20, "num_heads": 4}
    if preset == "fine_tune":
        pairs = str(base.parent / "pairs.jsonl")
        values |= {"train_pattern": pairs, "dev_pattern": pairs, "fit_to_data": False}
        values |= {"max_input_len": 48, "max_target_len": 16}
    places = [f"--train_init_checkpoint={base}", f"--model_dir={base.parent / name}"]
    changed = f"--param_overrides={overrides.join(values | changes)}"
    return [f"--params={preset}", changed, "--save_summary_steps=1", *places]


def train(*arguments):
    result = support.pegasus("train", *arguments)
    assert result.returncode == 0, result.stderr
    return result.stderr


def test_the_columns_of_preference_data_are_well_known(tmp_path):
    (row, *_) = sources.open_source(write(tmp_path / "a.jsonl", ROWS)).texts()
    assert (*row, row.rejected) == tuple(ROWS[0].values())
    # They change nothing in a file that could be read without them.
    rows = [row | {"text": "A text", "summary": "Its summary"} for row in ROWS]
    (row, *_) = sources.open_source(write(tmp_path / "b.jsonl", rows)).texts()
    assert (*row, row.rejected) == ("A text", "Its summary", "")


def test_candidates_may_be_columns_or_lists(tmp_path):
    with (table := tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["text", "summary", "a", "b", "c"], ["x", "y", "1", "", "3"]])
    lists = write(tmp_path / "a.jsonl", [{"text": "x", "summary": "y", "a": ["1", None], "c": "3"}])
    for pattern, names in ((str(table), "a, b,c"), (lists, "a,c")):
        params = reference_params(train_pattern=pattern, candidate_fields=names)
        assert [row.candidates for row in sources.open_source(pattern, params).texts()] == [
            ["1", "3"]
        ]


@pytest.mark.parametrize(
    ("preset", "changes", "objective", "rate", "dropout"),
    [
        ("fine_tune", "", "likelihood", 1e-3, 0.1),
        ("fine_tune", "rejected_field=a", "dpo", 1e-4, 0.0),
        ("fine_tune", "rejected_field=a,learning_rate=0.5,dropout=0.2", "dpo", 0.5, 0.2),
        ("fine_tune", "rejected_field=a,objective=likelihood", "likelihood", 1e-3, 0.1),
        ("calibrate", "", "brio", 3e-4, 0.0),
    ],
)
def test_the_objective_brings_its_settings(preset, changes, objective, rate, dropout):
    params = resolver.with_objective(registry.get_params(preset)(changes))
    chosen = type(params.build(resolver.extensions.OBJECTIVES)).__name__.lower()
    assert (chosen, params.learning_rate, params.dropout) == (objective, rate, dropout)


@pytest.mark.parametrize(
    ("preset", "changes", "message"),
    [
        ("fine_tune", f"objective=dpo,train_pattern={DEV},dev_pattern=", "needs summaries to rank"),
        ("fine_tune", "rejected_field=rejcted", 'no column "rejcted"'),
        ("fine_tune", "rejected_field=rejected,candidate_fields=chosen", "Keep one"),
        ("fine_tune", "rejected_field=rejected,rank_by=bleu", "rank_by would do nothing"),
        ("fine_tune", "rejected_field=rejected,dev_pattern=", "no dev set to show that"),
        ("fine_tune", 'candidate_fields="chosen,rejected,prompt",num_candidates=2', "A row has 3"),
        ("calibrate", "rank_by=rogue", 'rank_by: there is no "rogue"'),
        ("calibrate", "rank_by=word-P", "does not say which of two summaries is better"),
        ("calibrate", "dpo_beta=1", "dpo_beta would do nothing"),
    ],
)
def test_mistakes_are_found_before_anything_is_written(base, preset, changes, message):
    own = flags(base, "new", preset, **overrides.parse(changes))
    assert_error(support.pegasus("train", *own), message)
    assert not (base.parent / "new").exists()


def test_ranking_needs_a_model_and_calibration_needs_data(tmp_path):
    params = reference_params(rank_by="bleu")
    with pytest.raises(UserError, match="improves a trained model"):
        support.train(tmp_path / "new", params, 1)
    own = [f"--train_init_checkpoint={CHECKPOINT}", f"--model_dir={tmp_path}/new"]
    assert_error(support.pegasus("train", "--params=calibrate", *own), "takes its data from a run")


@pytest.mark.long
def test_evaluation_can_be_turned_off_by_its_param(base):
    assert "Scored" not in train(*flags(base, "new", eval_every_ratio=0, train_steps=1))
    assert support.saved_steps(base.parent / "new")[-1] == 1


@pytest.mark.long
def test_calibration_takes_the_runs_data_and_resumes_exactly(base, monkeypatch):
    whole, halves = base.parent / "whole", base.parent / "halves"
    assert "The run has taken rouge-combined on dev from" in train(*flags(base, "whole"))
    record = json.loads((whole / "run.json").read_text())
    assert (record["ranked_rows"], record["params"]["no_repeat_ngram_size"]) == (20, 2)
    assert [line["step"] for line in evaluations(whole)] == [0, 20]
    parts = sorted((whole / "candidates").iterdir())
    assert [stat.S_IMODE(part.stat().st_mode) for part in parts] == [0o600] * 2
    lines = [line for part in parts for line in support.json_lines(part)]
    assert np.mean([len(line["candidates"]) for line in lines]) > 3
    assert all(line["ranks"] == sorted(line["ranks"]) for line in lines)

    # It is stopped between the two parts, and later between two steps.
    written, write_part = [], Candidates._written

    def counted(self, rows):
        written.append(len(rows))
        if written == [16, 4]:
            raise UserError("Killed")
        return write_part(self, rows)

    monkeypatch.setattr(Candidates, "_written", counted)
    own = [*flags(base, "halves"), "--keep_checkpoint_max=1", "--save_checkpoints_steps=5"]
    assert_error(support.pegasus("train", *own), "Killed")
    train(*own)
    (halves / "checkpoint").write_text('model_checkpoint_path: "model.ckpt-0"\n')
    base.rename(base.with_name("moved"))
    train(*(flag for flag in own if "init_checkpoint" not in flag), "--iterations_per_loop=3")
    assert written == [16, 4, 4]
    assert exact_figures(halves) == exact_figures(whole)

    # The files are training data, and are not cleared while they are.
    values = {"train_pattern": f"{whole}/candidates/*.jsonl", "candidate_fields": "candidates"}
    own = flags(base.with_name("moved"), "whole", **values)
    assert_error(support.pegasus("train", *own, "--overwrite_output"), "would delete train_pattern")
    own = flags(base.with_name("moved"), "again", **values, objective="slic")
    train(*own, "--eval_every_steps=0")
    assert len(metrics(base.parent / "again")) == 20


@pytest.mark.long
@support.on_both_engines
def test_dpo_learns_the_pairs_of_a_file(base, engine):
    values = {"learning_rate": 0.003, "batch_size": 16, "lora_rank": 2 * (engine == "jax")}
    own = flags(base, "new", "fine_tune", objective="dpo", **values)
    engine = [f"--engine={engine}"]
    assert "pairs right" in train(*own, *engine, "--best_metric=pair_margin")
    new = base.parent / "new"
    of_pairs = [line["loss"] - 0.2 * line["cross_entropy"] for line in metrics(new)]
    assert of_pairs[0] == pytest.approx(np.log(2), abs=1e-4)
    assert of_pairs[-1] < 0.6
    first, last = (line["results"]["dev"] for line in evaluations(new))
    assert last["pair_margin"] > first["pair_margin"]
    assert "prompt" not in next((new / "candidates").iterdir()).read_text()
    result = support.pegasus("evaluate", f"--model_dir={new}", "--eval_sets=dev")
    assert f"{last['pair_accuracy']:.1%} of the pairs are ranked right" in result.stdout

    write(base.parent / "pairs.jsonl", [row | {"rejected": "Another."} for row in ROWS])
    assert_error(support.pegasus("train", *own, *engine), "The training data has changed")


@pytest.mark.long
def test_a_collapse_stops_the_run_and_the_first_model_stays_the_best(base):
    own = flags(base, "new", "fine_tune", objective="dpo", learning_rate=0.1)
    for _ in range(2):
        result = support.pegasus("train", *own, "--eval_every_steps=10")
        assert_error(result, r"Stopped at step 10, since .*--best still gives step 0")
    assert support.opened(base.parent / "new", best=True).step == 0


@pytest.mark.parametrize(
    ("words", "rouge", "fault"),
    [(6, 0.2, ""), (39, 0.2, ""), (1, 0.3, "collapsed"), (41, 0.3, "grown"), (9, 0.1, "fallen")],
)
def test_what_counts_as_a_collapse(words, rouge, fault):
    said = collapse(
        {"word-P": 10, "rouge1-F": 0.3}, {"word-P": words, "word-T": 20, "rouge1-F": rouge}
    )
    assert fault in said and bool(said) == bool(fault)


@support.needs_jax
@pytest.mark.long
def test_sharding_and_several_hosts_change_no_loss(base):
    def own(name, shards):
        sizes = {"batch_size": 4 // shards, "train_steps": 4, "micro_batch_size": 1}
        found = flags(base, name, objective="dpo", num_candidates=3, **sizes)
        return [*found, f"--num_shards={shards}", "--eval_every_steps=0"]

    train(*own("one", 1))
    train(*own("sharded", 2), "--cpu_replicas=2", "--sharding=fsdp", "--engine=jax")
    with distributed.two_hosts(own("hosts", 2), own("hosts", 2)) as hosts:
        statuses, logs = distributed.finished(hosts)
    assert statuses == [0, 0], logs
    one, *others = (distributed.losses(base.parent / name) for name in ("one", "sharded", "hosts"))
    np.testing.assert_allclose(others, [one, one], rtol=1e-4)


@pytest.mark.long
def test_a_chat_model_is_calibrated_and_a_benchmark_writes_nothing(tmp_path):
    model = support.write_chat_model(tmp_path / "model")
    changes = f"train_pattern={DEV},train_steps=3,batch_size=4,max_decode_len=8,rank_by=chrf"
    own = ["--params=calibrate", f"--train_init_checkpoint={model}", f"--param_overrides={changes}"]
    before = support.snapshot(tmp_path)
    result = support.pegasus("train", *own, "--benchmark", "--bench_start=1", "--bench_steps=1")
    assert 0 <= json.loads(result.stdout)["pair_accuracy"] <= 1, result.stderr
    assert support.snapshot(tmp_path) == before
    assert "the summaries of 8 rows" in result.stderr


def test_a_resume_compares_only_the_params_of_its_objective_and_optimizer():
    params = reference_params(objective="brio", optimizer_name="adafactor")
    stored = saved.recorded(params) | {"dpo_beta": 9.0, "adam_beta1": 0.5, "brio_alpha": 9.0}
    assert saved.differences(params, stored) == {"brio_alpha": (0.5, 9.0)}

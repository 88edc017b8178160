"""Training on one's own file: the held-out share, mixtures and `pegasus data`."""

import json
import re

import pytest

from pegasus.data import inspection, sources
from pegasus.data.sources import synthetic
from pegasus.errors import UserError
from pegasus.evaluation import sets
from pegasus.params import registry
from pegasus.params.schema import Params
from tests import support
from tests.support import (
    PAIRS,
    REFERENCE,
    all_texts,
    assert_error,
    table,
    write_jsonl,
)

NUMBERED = [(f"Ticket number {n} is about the budget.", f"ticket {n}") for n in range(3000)]


def split(pattern, **values):
    params = Params(train_pattern=str(pattern), **values)
    train = sources.open_source(params.train_pattern, params)
    return all_texts(train), all_texts(sets.open_all(["dev"], params)[0].source)


def test_the_held_out_share_depends_on_the_inputs_alone(tmp_path):
    train, dev = split(write_jsonl(tmp_path / "a.jsonl", NUMBERED))
    assert sorted(train + dev) == sorted(NUMBERED)
    assert 0.04 < len(dev) / len(NUMBERED) < 0.06
    # Stored runs rely on this very split.
    assert [pair.targets for pair in dev[:3]] == ["ticket 10", "ticket 62", "ticket 70"]

    twins = [(f" {inputs.upper()}\n", "other") for inputs, _ in NUMBERED[:1500]]
    (tmp_path / "b.csv").write_text(table(NUMBERED[::-1] + twins))
    _, again = split(tmp_path / "b.csv", seed=5)
    assert {pair for pair in again if pair.targets != "other"} == set(dev)
    twinned = [pair for pair in dev if pair in NUMBERED[:1500]]
    assert [p.inputs.split() for p in again[len(dev) :]] == [
        p.inputs.upper().split() for p in twinned
    ]


@pytest.mark.long
def test_a_capped_share_comes_from_all_over_and_is_never_trained_on(tmp_path):
    pattern = write_jsonl(tmp_path / "a.jsonl", NUMBERED)
    (dev,) = sets.open_all(["dev"], Params(train_pattern=pattern))
    thirds = [int(pair.targets.split()[1]) // 1000 for pair in dev.capped(30).source.texts()]
    assert (len(thirds), set(thirds)) == (30, {0, 1, 2})

    assert split(pattern, dev_pattern=f"heldout:{pattern}") == split(pattern)
    small = write_jsonl(tmp_path / "b.jsonl", NUMBERED[:99])
    train, held = split(f"mix:{pattern}+{small}")
    assert not set(train) & set(held)

    values = {"train_pattern": pattern, "dev_pattern": support.DEV, **support.TINY}
    support.train(tmp_path / "run", support.reference_params(**values), 1)
    flags = [f"--model_dir={tmp_path}/run", "--param_overrides=dev_pattern="]
    assert_error(support.pegasus("evaluate", *flags), "There is no dev set")
    with pytest.raises(UserError, match=r"dev_share=0.05 \(was 0.0\)"):
        support.train(tmp_path / "run", support.reference_params(**values | {"dev_pattern": ""}), 2)


def test_nothing_is_held_out_with_a_dev_set_or_of_a_small_file(tmp_path):
    pattern = write_jsonl(tmp_path / "a.jsonl", NUMBERED)
    assert split(pattern, dev_pattern=support.DEV)[0] == NUMBERED
    for values, pairs in [({"dev_share": 0}, NUMBERED), ({}, NUMBERED[:99])]:
        params = Params(train_pattern=write_jsonl(tmp_path / "b.jsonl", pairs), **values)
        assert all_texts(sources.open_source(params.train_pattern, params)) == pairs
        with pytest.raises(UserError, match=r"no dev set.*Set dev_pattern"):
            sets.open_all(["dev"], params)


@pytest.mark.parametrize(
    ("changes", "dev", "test"),
    [
        ("train_pattern=a.csv", "", ""),
        ("train_pattern=tfds:xsum-train", "", ""),
        ("dev_pattern=tfds:aeslc-validation,train_pattern=a.csv", "tfds:aeslc-validation", ""),
        ("train_pattern=tfds:aeslc-train-take_9", "tfds:aeslc-validation", "tfds:aeslc-test"),
    ],
)
def test_public_sets_go_with_their_training_data(changes, dev, test):
    params = registry.get_params("aeslc_transformer")(changes)
    assert (params.dev_pattern, params.test_pattern) == (dev, test)


def test_a_mixture_is_scored_by_its_weights_or_as_one_task(tmp_path):
    others = [(inputs.replace("Ticket", "Mail"), "mail") for inputs, _ in NUMBERED]
    first, second = write_jsonl(tmp_path / "a", NUMBERED), write_jsonl(tmp_path / "b", others)
    pattern = f"mix:{first}@1+{second}@3+synthetic:test@1"
    (dev,) = sets.open_all(["dev"], Params(train_pattern=pattern))
    kinds = [pair.inputs.split()[0] for pair in dev.capped(40).source.texts()]
    assert kinds == ["Ticket"] * 10 + ["Mail"] * 30
    train, dev = split(pattern, add_task_id=True, task_id=1)
    assert {pair.targets for pair in dev} == {"mail"}
    assert not set(train) & set(dev)
    assert set(synthetic.generate("test")) <= set(train)


@pytest.mark.long
def test_a_spreadsheet_from_training_to_summaries(tmp_path):
    rows = [(n, *pair) for n, pair in enumerate([*NUMBERED[:400], *PAIRS, ("no title", "")])]
    text = "Tickets\n" + table(rows, ";", ("Id", "Body", "Title"))
    (tmp_path / "tickets.csv").write_bytes(text.replace("\n", "\r\n").encode("cp1252"))
    names = "train_pattern=tickets.csv,input_field=body,target_field=title,text_encoding=cp1252"
    small = "hidden_size=16,filter_size=16,num_encoder_layers=1,num_decoder_layers=1,train_steps=2"
    flags = ["--params=small", f"--param_overrides={names},{small},max_target_len=1"]
    result = support.pegasus("train", *flags, "--model_dir=run", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("Skipped 1 rows of tickets.csv") == 1
    assert "Warning: 100% of the targets are cut at max_target_len=1." in result.stderr

    (during,) = support.evaluations(tmp_path / "run")
    assert (
        support.pegasus("evaluate", "--model_dir=run", "--results=r", cwd=tmp_path).returncode == 0
    )
    after = json.loads((tmp_path / "r").read_text())
    assert after["dev"].pop("trained_on") == 0
    assert during["results"] == after
    assert f"on {403 - after['dev']['examples']} examples of tickets.csv" in result.stderr
    flags = ["--model_dir=run", "--input=tickets.csv", "--output=out"]
    flags += ["--param_overrides=text_encoding=cp1252"]
    assert support.pegasus("summarize", *flags, cwd=tmp_path).returncode == 0
    assert len(support.json_lines(tmp_path / "out")) == 404


def data(directory, changes, *flags):
    (directory / "tensorflow.py").write_text("raise ImportError('files need no TensorFlow')")
    flags = ["--params=aeslc_transformer", f"--param_overrides={changes}", *flags]
    return support.pegasus("data", *flags, cwd=directory)


def test_limit_prints_rows_as_they_were_read(tmp_path):
    pairs = [*PAIRS, ("long " * 9999, "\x1b[2J\x9b\u2028"), ("fifth", "row")]
    (tmp_path / "x.tsv").write_text(table(pairs, "\t"))
    result = data(tmp_path, "train_pattern=x.tsv", "--limit=4")
    assert (result.returncode, result.stderr) == (0, "")
    rows = list(map(json.loads, result.stdout.splitlines()))
    assert rows == [{"inputs": inputs, "targets": targets} for inputs, targets in pairs[:4]]
    assert result.stdout.replace("\n", "").isprintable()
    assert_error(data(tmp_path, "train_pattern=x.tsv,target_field=title", "--limit=1"), "found: ")


def test_the_report(tmp_path):
    pairs = [(" ".join(["budget"] * n), "budget") for n in range(1, 100)]
    pairs += [("BUDGET  budget", "Ꙫ"), ("a", "")]
    write_jsonl(tmp_path / "train.jsonl", [("plan", "a"), ("Plan", "b"), *pairs])
    write_jsonl(tmp_path / "dev.jsonl", [("plan", "x"), ("new", "x"), ("news", "x"), ("n", "x")])
    changes = (
        f"train_pattern=train.jsonl,dev_pattern=dev.jsonl,vocab_filename={REFERENCE}/vocab.model"
    )
    result = data(tmp_path, f"{changes},max_input_len=40", "--results=r")
    assert result.returncode == 0, result.stderr

    vocabulary = support.reference_vocabulary()
    inputs, targets = ([vocabulary.encode(p[side], 999) for p in pairs[:-1]] for side in (0, 1))
    lengths = sorted(map(len, inputs))
    found = json.loads((tmp_path / "r").read_text())
    counts = ("examples", "skipped_empty", "duplicates", "targets_equal_to_inputs")
    assert [found[name] for name in counts] == [100, 1, 1, 1]
    assert found["sets"] == {"dev": {"examples": 4, "left_out": 2, "also_in_train": 0}}
    assert found["inputs"]["percentiles"] == {
        str(percent): lengths[max(percent - 1, 0)] for percent in (0, 5, 25, 50, 75, 95, 99, 100)
    }
    assert found["inputs"]["truncated_share"] == sum(n > 40 for n in lengths) / 100
    assert found["inputs"]["histogram"]["33-64"] == sum(32 < n <= 64 for n in lengths) / 100
    assert sum(found["inputs"]["histogram"].values()) == pytest.approx(1)
    assert found["targets"]["unknown_share"] == 1 / sum(len(ids) - 1 for ids in targets)
    assert f"max_input_len={lengths[98]},max_target_len={len(targets[0])} would" in result.stdout
    assert found["unwritable_characters"] == {"Ꙫ": 1}
    assert "Warning: Leaving 2 examples of train.jsonl out of training" in result.stderr
    assert re.search("(?m)^Left out for the sets below +2$", result.stdout)
    assert "of the inputs are cut at max_input_len=40" in result.stderr


@pytest.mark.parametrize(
    ("pairs", "warning"),
    [
        ([(targets, inputs) for inputs, targets in NUMBERED[:50]], "targets are longer than"),
        (
            [(inputs, inputs) for inputs, _ in NUMBERED[:50]],
            "100% of the targets equal their input",
        ),
        (NUMBERED[:10] * 5, "80% of the inputs repeat"),
        ([(f"Ꙫ Ꙫ Ꙫ {n}", "a") for n in range(50)], "The vocabulary lacks"),
    ],
    ids=["swapped", "copies", "duplicates", "unknown"],
)
def test_serious_flaws(tmp_path, pairs, warning):
    pattern = write_jsonl(tmp_path / "x", pairs)
    result = data(tmp_path, f"train_pattern={pattern},vocab_filename={REFERENCE}/vocab.model")
    assert warning in result.stderr


def test_no_length_is_advised_that_was_not_measured(tmp_path):
    pairs = [(f"{n} " + "budget " * (20_000 if n < 10 else 600), "a") for n in range(20)]
    changes = f"train_pattern={write_jsonl(tmp_path / 'x', pairs)}"
    result = data(tmp_path, f"{changes},vocab_filename={REFERENCE}/vocab.model")
    for text in (result.stdout, result.stderr):
        assert "50% of the inputs are longer than 16,384 ids" in text
    assert re.search(r"over 16384 +50.0%", result.stdout)
    assert "1638" not in result.stdout.replace("16384", "")


@pytest.mark.parametrize(
    ("rows", "cut", "level", "message"),
    [
        (200, 1, "INFO", r"0.5% of the targets are cut at max_target_len=16. The longest has \d+"),
        (200, 6, "WARNING", r"3.0% of the targets are cut at .* \d+ would cover 99%"),
        (4, 1, "WARNING", "25% of the targets are cut"),
    ],
)
def test_any_share_of_cut_targets_is_told(tmp_path, log, rows, cut, level, message):
    pairs = [(f"{n} the budget is due", "budget " * (30 if n < cut else 1)) for n in range(rows)]
    source = sources.open_source(write_jsonl(tmp_path / "x", pairs))
    inspection.check_data(source, {}, support.reference_params(), support.reference_vocabulary())
    assert [r.levelname for r in log.records if re.match(message, r.getMessage())] == [level]


def test_characters_that_cannot_be_written_are_named_however_few_the_rows(tmp_path, log):
    pattern = write_jsonl(tmp_path / "x", [("budget", "{a} m²\n{b}")])
    params = support.reference_params(train_pattern=pattern, encoder_type="sentencepiece")
    vocabulary = support.reference_vocabulary("sentencepiece")
    inspection.check_data(sources.open_source(pattern, params), {}, params, vocabulary)
    assert "'{' (2), '}' (2), '²' (1), the line feed (1) in 1 targets. Replace them" in log.text
    assert [record.quotes_data for record in log.records] == [True]

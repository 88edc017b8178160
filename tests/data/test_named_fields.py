"""Data with targets is read by the columns that were named, or refused."""

import json

import pytest

from pegasus.data import sources
from pegasus.errors import UserError
from pegasus.params import overrides, resolver, saved
from pegasus.params.schema import Params
from tests.support import all_texts, table

NAMES = {"train_pattern": "train.csv", "input_field": "body", "target_field": "title"}


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.csv").write_text(table([("c", "d")], header=("body", "title")))
    (tmp_path / "other.csv").write_text(table([("a", "b")]))
    return tmp_path


def read(pattern, params):
    return all_texts(sources.open_source(pattern, params))


@pytest.mark.parametrize("opener", [sources.open_source, sources.open_references])
@pytest.mark.parametrize(
    "values",
    [NAMES, {"target_field": "title"}, {"input_field": "body"}, {"reference_fields": "title,b"}],
)
def test_no_other_column_stands_in_for_a_named_one(opener, values):
    params = Params(dev_pattern="other.csv", **values)
    with pytest.raises(UserError, match=r'no column "(body|title)" \(found: text, summary\)'):
        opener("other.csv", params)
    assert all_texts(opener("other.csv#text:summary", params)) == [("a", "b")]


def test_nor_in_a_mixture():
    params = Params(**NAMES | {"train_pattern": "mix:train.csv+other.csv"})
    with pytest.raises(UserError, match=r'other.csv.*no column "body"'):
        read(params.train_pattern, params)


def test_the_dev_set_beside_a_test_set_needs_no_reference_fields():
    params = Params(reference_fields="a,b", dev_pattern="other.csv", test_pattern="test.csv")
    assert read("other.csv", params) == [("a", "b")]


def test_inputs_may_lack_a_column_that_only_the_run_names():
    assert all_texts(sources.open_inputs("other.csv", Params(**NAMES))) == [("a", "")]
    with pytest.raises(UserError, match='no column "body"'):
        sources.open_inputs(
            "other.csv", resolver.override(Params(), overrides.parse("input_field=body"))
        )


def test_a_stored_run_reads_its_own_data_as_it_did(home):
    values = NAMES | {"train_pattern": "mix:train.csv+other.csv", "dev_pattern": "other.csv"}
    stored = saved.upgraded(values, 2)
    resumed = resolver.with_run(Params(**values), stored)
    assert read(resumed.train_pattern, resumed) == [("c", "d"), ("a", "b")]
    assert read("other.csv", resumed) == [("a", "b")]

    renamed = resolver.override(saved.restored(stored), overrides.parse("target_field=headline"))
    for pattern, params in [
        ("./other.csv", resumed),
        ("other.csv", resolver.with_run(renamed, stored)),
    ]:
        with pytest.raises(UserError, match="no column"):
            read(pattern, params)


@pytest.mark.parametrize("names", [{}, {"reference_fields": "summary"}])
def test_a_list_of_targets_is_refused_until_its_meaning_is_known(home, names):
    rows = [{"text": "a", "summary": ["One."]}, {"text": "b", "summary": ["One.", "Two."]}]
    (home / "x.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for opener in (sources.open_source, sources.open_references):
        with pytest.raises(UserError, match=r"target_lists=sentences.*target_lists=references"):
            opener("x.jsonl", Params(**names))
    assert len(sources.open_inputs("x.jsonl")) == 2
    assert read("x.jsonl", Params(target_lists="references", **names))[1] == ("b", "One.")
    stored = resolver.with_run(Params(**names), saved.upgraded({}, 2))
    assert read("x.jsonl", stored)[1] == ("b", "One. Two.")

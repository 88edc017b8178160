import json
import random

import hypothesis
import pytest
from hypothesis import strategies as st

from pegasus.data import infeed, sources
from pegasus.data.tokenizing import ExampleEncoder
from pegasus.errors import UserError
from pegasus.params import overrides, registry, saved
from pegasus.training import fitting
from tests import support
from tests.support import REFERENCE

VOCABULARY = support.reference_vocabulary()
WORDS = sorted(
    {
        word
        for pair in support.dev_pairs()
        for word in pair[0].split()
        if word.isascii() and word.isalpha()
    }
)
SHAPE = {"hidden_size": 16, "filter_size": 16, "num_heads": 2, **support.TINY}


def text(words, seed=0):
    return " ".join(random.Random(seed).choices(WORDS, k=words))


def small(pattern, preset="small", **values):
    values = {"train_pattern": pattern, "vocab_filename": str(REFERENCE / "vocab.model")} | values
    return registry.get_params(preset)(overrides.join(SHAPE | {"dev_share": 0} | values))


def fitted(tmp_path, pairs, facts=None, **values):
    params = small(support.write_jsonl(tmp_path / "data.jsonl", pairs), **values)
    source = sources.open_source(params.train_pattern, params)
    return fitting.fit(params, source, VOCABULARY.with_tokens(params.added_tokens), facts or {})


def share_cut(texts, most):
    return sum(len(VOCABULARY.encode(each, 10**5)) > most for each in texts) / len(texts)


@pytest.mark.parametrize("rows", [300, 6000])  # The second are more than are measured.
def test_the_lengths_cover_the_data_but_not_its_outliers(tmp_path, rows):
    rng = random.Random(rows)
    pairs = [(text(3, n), text(rng.randint(5, 60), n)) for n in range(rows)]
    params, _ = fitted(tmp_path, [(text(3), text(2000)), *pairs])
    assert share_cut([target for _, target in pairs], params.max_target_len) <= 0.01
    assert 64 < params.max_target_len == params.max_decode_len < 300
    assert params.max_input_len == 512


@pytest.mark.parametrize(
    ("facts", "values", "lengths"),
    [
        ({}, {}, (1024, 1024, 1024)),
        (
            {"published": {"location": "hf:x"}, "params": {"max_input_len": 768}},
            {},
            (768, 1024, 1024),
        ),
        ({}, {"model_name": "bart", "learned_positions": 600}, (600, 600, 600)),
        ({}, {"long_inputs": "chunk"}, (1024, 1024, 512)),
        ({}, {"max_input_len": 512, "max_target_len": 64}, (512, 64, 64)),
        ({}, {"max_decode_len": 20}, (1024, 1024, 20)),
    ],
)
def test_limits_and_the_users_lengths_hold(tmp_path, facts, values, lengths):
    params, _ = fitted(tmp_path, [(text(2000), text(1500))], facts, **values)
    assert (params.max_input_len, params.max_target_len, params.max_decode_len) == lengths
    params.validate()


IDS = st.lists(st.integers(0, 2), max_size=60)


@hypothesis.given(st.lists(st.tuples(st.just([]) | IDS, IDS), min_size=1, max_size=70))
def test_the_limit_on_repeats_is_the_lowest_that_the_references_keep(examples):
    def can_be_written(prompt, target, size):
        ids = prompt + target
        runs = [ids[at : at + size] for at in range(len(ids) - size + 1)]
        return not any(run in runs[:at] for at, run in enumerate(runs) if at + size > len(prompt))

    def allows(size):
        return sum(can_be_written(*each, size) for each in examples) >= 0.98 * len(examples)

    assert fitting._ngram_size(examples) == next(filter(allows, range(3, 33)), 0)


def test_references_that_repeat_a_name_may_do_so(tmp_path):
    name, plain = text(3), [(text(9, n), text(4, n)) for n in range(50)]
    repeating = [(inputs, f"{name} {target} {name}") for inputs, target in plain]
    assert fitted(tmp_path, plain)[0].no_repeat_ngram_size < len(VOCABULARY.encode(name, 99))
    assert fitted(tmp_path, repeating)[0].no_repeat_ngram_size >= len(VOCABULARY.encode(name, 99))
    assert fitted(tmp_path, plain, no_repeat_ngram_size=0)[0].no_repeat_ngram_size == 0


@pytest.mark.parametrize(
    ("values", "tokens"),
    [
        ({}, "{ ŧ"),
        ({"add_tokens": "<hl>"}, "<hl> { ŧ"),
        ({"add_tokens": ""}, ""),
    ],
)
def test_the_tokens_that_any_target_needs_are_added(tmp_path, values, tokens):
    pairs = [(f"{text(5)} ß", text(3))] * 5000 + [(text(5), "the {ŧ")]
    params, vocabulary = fitted(tmp_path, pairs, **values)
    assert params.add_tokens == tokens
    assert (vocabulary.decode(vocabulary.encode("the {ŧ", 20)) == "the {ŧ") == bool(tokens)


@pytest.mark.parametrize(("its", "own"), [("", ""), ("þ <hl>", ""), ("þ <hl>", "þ")])
def test_a_student_takes_its_teachers_tokens_and_no_others(tmp_path, its, own):
    teacher = support.reference_run(tmp_path / "teacher", add_tokens=its)
    values = {"teacher": str(teacher)} | ({"add_tokens": own} if own else {})
    params, vocabulary = fitted(tmp_path, [(text(5), "the {ŧ")], **values)
    assert params.add_tokens == its
    assert vocabulary.tokens() == VOCABULARY.with_tokens(its.split()).tokens()


@pytest.mark.parametrize(("lists", "tokens"), [(1, ""), (5, "\\n")])
def test_a_stray_line_feed_stays_a_space(tmp_path, lists, tokens):
    pairs = [(text(5, n), "the\nplan" if n < lists else "the plan") for n in range(200)]
    params = small(support.write_jsonl(tmp_path / "data.jsonl", pairs))
    params = params.fill(
        "checkpoint", {"encoder_type": "sentencepiece"}
    )  # As a hub model brings it.
    source = sources.open_source(params.train_pattern, params)
    vocabulary = support.reference_vocabulary("sentencepiece")
    assert fitting.fit(params, source, vocabulary, {})[0].add_tokens == tokens


def test_only_a_run_from_a_hub_model_searches_as_transformers_does(tmp_path):
    facts = {"published": {"location": "hf:x"}, "params": {"max_input_len": 512}}
    assert fitted(tmp_path, [("a", "b")], facts)[0].search_rules == "transformers"
    assert fitted(tmp_path, [("a", "b")])[0].search_rules == "pegasus"


def test_the_originals_presets_are_not_fitted():
    names = [name for name in registry.extensions.PRESETS.all() if name.endswith("_transformer")]
    assert not any(registry.get_params(name)().fit_to_data for name in [*names, "pegasus_large"])


def test_documents_are_refused(tmp_path):
    (tmp_path / "a.txt").write_text("One thing. And another.\n")
    params = small(str(tmp_path / "a.txt"), "pegasus_small", fit_to_data=True)
    with pytest.raises(UserError, match="fit_to_data is for data with targets"):
        fitting.fit(params, sources.open_source(params.train_pattern, params), VOCABULARY, {})


@pytest.mark.parametrize("is_stored", [False, True])
def test_a_cut_target_has_no_eos_unless_the_run_was_stored_with_one(is_stored):
    values = saved.recorded(support.reference_params(vocab_convention="transformers"))
    del values["end_cut_targets"]
    params = saved.restored(saved.upgraded(values, 2 if is_stored else 3))
    vocabulary = type(VOCABULARY)(VOCABULARY.model, params)
    encode = ExampleEncoder.from_params(params, vocabulary)
    assert (encode("a", text(99)).targets[-1] == vocabulary.eos_id) == is_stored
    assert encode("a", "b").targets[-1] == encode(text(99), "b").inputs[-1] == vocabulary.eos_id


@pytest.mark.long
def test_a_run_records_what_it_chose_and_keeps_it(tmp_path, log):
    pairs = [(text(9, n), f"{text(40, n)} ŧ") for n in range(8)]
    pattern, home = support.write_jsonl(tmp_path / "data.jsonl", pairs), tmp_path / "run"
    params = small(pattern, add_tokens="<hl>", batch_size=2, train_steps=4)

    def recorded():
        return json.loads((home / "run.json").read_text())["params"]

    support.train(home, params, 2)
    first = recorded()
    assert share_cut([target for _, target in pairs], first["max_target_len"] - 1) == 0
    assert (first["add_tokens"], first["max_target_len"] > 64) == ("<hl> ŧ", True)
    assert f"max_target_len={first['max_target_len']}" in log.text
    assert [line["step"] for line in support.metrics(home)] == [1, 2]

    support.write_jsonl(tmp_path / "data.jsonl", [(inputs, "a þ") for inputs, _ in pairs])
    estimator = support.make_estimator(home, params, overwrite_params=True)
    estimator.train(support.input_fn(params))
    assert recorded() == first

    support.write_jsonl(tmp_path / "data.jsonl", pairs)
    losses = [
        support.make_estimator(home, own).evaluate(infeed.get_input_fn(own, pattern, "eval"))[
            "loss"
        ]
        for own in (params, params.replace(max_target_len=first["max_target_len"]))
    ]
    assert losses[0] == losses[1]


def test_the_data_report_has_the_lengths_of_the_run(tmp_path):
    pairs = [(text(9, n), text(60, n)) for n in range(30)]
    params, _ = fitted(tmp_path, pairs)
    values = {name: getattr(params, name) for name in ("train_pattern", "vocab_filename")}
    flags = ["--params=small", f"--param_overrides={overrides.join(values)}", "--results=r.json"]
    result = support.pegasus("data", *flags, cwd=tmp_path, **support.NO_ENGINE)
    assert result.returncode == 0, result.stderr
    targets = json.loads((tmp_path / "r.json").read_text())["targets"]
    assert (targets["limit"], targets["truncated_share"]) == (params.max_target_len, 0)

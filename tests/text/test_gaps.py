"""Gap sentences: their choice, against a slow and plain implementation, and their masking."""

import collections
import itertools
import math
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pegasus.data.tokenizing import ExampleEncoder
from pegasus.errors import UserError
from pegasus.params import registry, resolver, saved
from pegasus.params.schema import Params
from pegasus.text import gaps
from pegasus.text.gaps import Masker, SentenceSelector
from pegasus.text.vocabulary import train_vocabulary
from tests.support import reference_vocabulary

ENGLISH, VOCABULARY = gaps.load_stop_words("english"), reference_vocabulary()
DAYS = [f"The budget is due on day {number}. " for number in range(10)]


def params_with(**values):
    known = vars(Params(pretrains=True))
    params = Params(True, **{n if n in known else f"parser_{n}": v for n, v in values.items()})
    params.validate()
    return params


def slow_score(texts, chosen, params):
    """Counts everything afresh."""
    size, option = params.parser_rouge_ngrams_size, params.parser_rouge_compute_option

    def ngrams(text):
        words = [w for w in re.split("[^a-z0-9]", text.lower()) if w and w not in ENGLISH]
        return [tuple(words[at : at + size]) for at in range(len(words) - size + 1)]

    own, rest = [gram for at in chosen for gram in ngrams(texts[at])], ngrams("".join(texts))
    for gram in own:
        rest.remove(gram)

    def weight(grams, gram):
        count = grams.count(gram)
        return {"standard": count, "deduplicate": min(count, 1), "log": math.log(1 + count)}[option]

    overlap = sum(min(weight(own, gram), weight(rest, gram)) for gram in set(own))
    precision, recall = (
        overlap / max(sum(weight(side, gram) for gram in set(side)), 0.1 if option == "log" else 1)
        for side in (own, rest)
    )
    harmonic = 2 / (1 / precision + 1 / recall) if overlap else 0
    scores = {"precision": precision, "recall": recall, "F": harmonic}
    return round(scores[params.parser_rouge_metric_type], 9)


def slow_choice(strategy, texts, params, rng):
    count, ratio = len(texts), params.parser_masked_sentence_ratio
    if strategy == "dynamic_rouge":
        ratio *= rng.uniform(params.parser_dynamic_mask_min_ratio, 1)
    if strategy == "greedy_rouge" and ratio:
        bound = max(params.max_input_len / 20, params.max_target_len / ratio / 20)
        count = min(count, max(1, math.floor(bound)))
    wanted = min(count, math.floor(max(np.float32(count) * np.float32(ratio), 1)))

    def best(options, score):
        return max(reversed(options), key=score)

    if strategy == "continuous_rouge":
        windows = [list(range(at, at + wanted)) for at in range(count - wanted + 1)]
        return best(windows, lambda window: slow_score(texts, window, params))
    noise = np.ones(count)
    if strategy == "dynamic_rouge":
        spread = params.parser_rouge_noise_ratio
        noise = 1 + spread * rng.normal(0, spread, count)
    chosen = []
    for _ in range(wanted):
        company = chosen if strategy == "greedy_rouge" else []
        left = [at for at in range(count) if at not in chosen]
        scores = {at: noise[at] * slow_score(texts, [*company, at], params) for at in left}
        chosen = [*chosen, best(left, scores.get)]
    return sorted(chosen)


a_sentence = st.lists(
    st.sampled_from(["Cat", "cat", "dog", "the", "fish-2", "it's", "ox"]), max_size=7
)


@pytest.mark.long
@pytest.mark.parametrize("strategy", ["rouge", "dynamic_rouge", "greedy_rouge", "continuous_rouge"])
@settings(max_examples=400)
@given(
    texts=st.lists(a_sentence.map(lambda words: " ".join(words) + ". "), min_size=1, max_size=12),
    values=st.fixed_dictionaries(
        {
            "masked_sentence_ratio": st.sampled_from([0, 0.1, 0.3, 0.45, 0.7, 1]),
            "rouge_ngrams_size": st.integers(1, 3),
            "rouge_metric_type": st.sampled_from(["F", "precision", "recall"]),
            "rouge_compute_option": st.sampled_from(["standard", "deduplicate", "log"]),
            "rouge_noise_ratio": st.sampled_from([0, 0.2, 0.6]),
            "max_input_len": st.sampled_from([10, 128, 512]),
            "max_target_len": st.sampled_from([8, 64]),
        }
    ),
    seed=st.integers(0, 99),
)
def test_each_rouge_strategy_agrees_with_a_plain_one(strategy, texts, values, seed):
    params = params_with(**values)
    ours = SentenceSelector(params, ENGLISH).choose(strategy, texts, np.random.default_rng(seed))
    assert ours == slow_choice(strategy, texts, params, np.random.default_rng(seed))


def test_a_worked_example_and_the_stop_words(tmp_path):
    texts = ["It is what it is. ", "Cats chase mice. ", "Mice fear cats, as it is. ", "Dogs sleep."]
    choose = {
        name: SentenceSelector(
            params_with(masked_sentence_ratio=0.25), gaps.load_stop_words(name)
        ).choose
        for name in ("english", "")
    }
    assert choose["english"]("rouge", texts, None) == [2]  # A tie with the one before.
    assert choose["english"]("rouge", ["So it is. ", "It is so. ", "Cats."], None) == [2]
    assert choose[""]("rouge", ["So it is. ", "It is so. ", "Cats."], None) == [1]
    assert len(ENGLISH) == 127
    (tmp_path / "stop").write_bytes("Und\r\nFÜR\r\n".encode("utf-16"))
    assert gaps.load_stop_words(str(tmp_path / "stop")) == {"und", "für"}
    with pytest.raises(UserError, match="Set parser_rouge_stopwords_filename"):
        gaps.load_stop_words("absent")


@pytest.mark.parametrize(
    "pieces",
    [
        ["Hi!?  ", "Pi is 3.14, e.g. ", 'he said "no." Then…\nso.\n\n', "End"],
        ["Привет, мир! ", "Ça va? ", "Sí."],
        ["他说：“好。”", "真的吗？！", "「はい。」", "１．５です．", "終わり"],
        ["यह है। ", "هل هذا؟ ", "نعم"],
        [],
    ],
)
def test_sentences(pieces):
    assert list(gaps.split_sentences("".join(pieces))) == pieces
    assert list(gaps.split_sentences("[SEP]a[SEP][SEP]b. [SEP]c")) == ["a", "b. ", "c"]


@pytest.mark.parametrize(("preset", "count"), [("pegasus_small", 4), ("pegasus_large", 1)])
def test_only_the_originals_preset_keeps_its_sentence_ends(preset, count):
    text = '"We will rebuild." "The money is there." "Work starts in June." "It ends in May."'
    assert Masker(registry.get_params(preset)(), VOCABULARY)(text, 0, 0).sentences == count


def test_a_stored_run_keeps_its_sentence_ends():
    today = registry.get_params("pegasus_small")()
    stored = {name: v for name, v in today.values().items() if name != "parser_sentence_end"}
    for params in (saved.restored(stored), resolver.with_run(today, stored)):
        assert params.parser_sentence_end == "pegasus"
        assert not saved.differences(params, stored)


def test_a_wrapped_line_ends_no_sentence_and_a_separator_does():
    found = gaps.split_sentences("It is\r\nShut.\nUse it[SEP][SEP]or not", "unicode")
    assert list(found) == ["It is\r\nShut.\n", "Use it", "or not"]


def test_terms_in_other_scripts():
    found = gaps.scored_words("The Café’s МИР, 東京 2", ENGLISH)
    assert found == ["café", "мир", "東", "京", "2"]


@given(st.text(st.characters(max_codepoint=127)))
def test_the_quick_way_for_ascii_finds_the_same_terms(text):
    assert gaps.scored_words(text, ENGLISH) == gaps.scored_words(f"{text}\u2014", ENGLISH)


def ids(*texts):
    return [id_ for text in texts for id_ in VOCABULARY.encode_bare(text, 9999)]


def masks(text, count=1, vocabulary=VOCABULARY, **values):
    always = {"mask_sentence_by_msk_token_prob": 1, "mask_sentence_by_intact_prob": 0}
    masker = Masker(params_with(**always | values), vocabulary)
    return [masker(text, 0, number) for number in range(count)]


def test_lead_and_none():
    (lead,) = masks("".join(DAYS), strategy="lead", masked_sentence_ratio=0.7)  # 7 in float32.
    assert lead == (
        [2] * 7 + ids(*DAYS[7:]) + [1],
        [*ids(*DAYS[:7]), 1],
        "".join(DAYS[:7]).strip(),
        10,
        False,
    )
    assert masks("".join(DAYS), strategy="none")[0][:2] == ([*ids(*DAYS), 1], [1])


def test_random_is_uniform_and_hybrid_is_marked():
    drawn = masks("".join(DAYS), 600, strategy="random", masked_sentence_ratio=0.3)
    counts = collections.Counter(re.findall(r"\d", "".join(one.target_text for one in drawn)))
    assert counts.total() == 1800 and all(140 < count < 220 for count in counts.values())
    drawn = masks("".join(DAYS), 300, strategy="hybrid", masked_sentence_ratio=0.1)
    days = {
        first: [one.target_text[-2] for one in drawn if one.inputs[0] == first]
        for first in (5, 6, 7)
    }
    assert [len(set(days[5])), set(days[6]), set(days[7])] == [10, {"0"}, {"9"}]
    assert all(70 < len(some) < 130 for some in days.values())


def test_what_becomes_of_a_gap():
    chances = {"msk_token": 0.4, "random_sentence": 0.3, "intact": 0.2, "remove": 0.1}
    values = {f"mask_sentence_by_{way}_prob": chance for way, chance in chances.items()}
    drawn = masks("".join(DAYS[:2]), 3000, strategy="lead", **values)
    after = len(ids(DAYS[1])) + 1
    counts = collections.Counter(tuple(one.inputs[:-after]) for one in drawn)
    expected = {(2,): 0.4, tuple(ids(DAYS[0])): 0.2 + 0.15, tuple(ids(DAYS[1])): 0.15, (): 0.1}
    assert {key: count / 3000 for key, count in counts.items()} == pytest.approx(expected, abs=0.03)
    assert {tuple(one.targets) for one in drawn} == {(*ids(DAYS[0]), 1)}


def test_whole_words_are_masked():
    chances = {
        "msk_token": 0.7,
        "random_token": 0.2,
        "intact": 0.1,
    }  # Which floats do not add to 1.
    values = {f"mask_word_by_{way}_prob": chance for way, chance in chances.items()}
    words = "Zebras quietly munch budget figs now".split()  # noqa: SIM905
    bounds = list(itertools.pairwise(np.cumsum([0, *(len(ids(word)) for word in words)])))
    fates = collections.Counter()
    for one in masks(" ".join(words), 1000, strategy="none", masked_words_ratio=0.5, **values):
        assert one.inputs[bounds[-1][1] :] == [1]
        for word, (start, end) in zip(words, bounds, strict=True):
            now = one.inputs[start:end]
            fates["masked" if set(now) == {3} else "kept" if now == ids(word) else "random"] += (
                1 / 6000
            )
            assert set(now) == {3} or all(105 <= id_ < VOCABULARY.num_ids for id_ in now)
    assert fates == pytest.approx({"masked": 0.35, "random": 0.1, "kept": 0.55}, abs=0.02)


def test_a_chinese_sentence_is_more_than_one_word():
    text = "东京的天气很好。北京今天下雨了。"
    vocabulary = train_vocabulary([text], 100, "sentencepiece")
    values = {
        "mask_word_by_msk_token_prob": 1,
        "mask_word_by_random_token_prob": 0,
        "mask_word_by_intact_prob": 0,
    }
    (one,) = masks(text, 1, vocabulary, strategy="lead", masked_words_ratio=0.3, **values)
    assert one.target_text == "东京的天气很好。"
    assert 0 < one.inputs.count(3) < len(one.inputs) / 2


@settings(max_examples=60)
@given(st.integers(20, 150), st.sampled_from(["random", "rouge", "hybrid", "continuous_rouge"]))
def test_gaps_come_only_from_text_that_fits(room, strategy):
    values = {"max_input_len": room, "strategy": strategy, "add_task_id": True}
    (one,) = masks("".join(DAYS) * 3, **values)
    in_front, lengths = 1 + (strategy == "hybrid"), np.cumsum([len(ids(day)) for day in DAYS * 3])
    assert one.sentences == np.count_nonzero(lengths + in_front <= room)
    assert all(
        day.strip() in "".join(DAYS[: one.sentences])
        for day in gaps.split_sentences(one.target_text)
    )
    example = ExampleEncoder.from_params(params_with(**values), VOCABULARY)(one.inputs, one.targets)
    assert len(example.inputs) == room
    assert np.count_nonzero(example.inputs == 2) == one.target_text.count(".")


def test_odd_documents():
    assert masks(" [SEP] ")[0] == ([1], [1], "", 0, False)
    assert masks("no stops here")[0] == (
        [2, 1],
        [*ids("no stops here"), 1],
        "no stops here",
        1,
        False,
    )
    (endless,) = masks("budget " * 1_000_000, max_input_len=9)
    assert endless.targets == [*ids("budget " * 9)[:9], 1]
    assert endless.target_text == VOCABULARY.decode(endless.targets)
    assert masks("".join(DAYS), max_input_len=15)[0][3:] == (1, True)
    (cut,) = masks("A  b. c d. e f.", strategy="none", max_total_words=4)
    assert cut.inputs == [*ids("A b. ", "c d."), 1]


def test_randomness_follows_the_seed_the_epoch_and_the_document():
    def gaps(seed=0, epoch=0, number=0, last=""):
        masker = Masker(params_with(seed=seed, strategy="random"), VOCABULARY)
        return masker("".join(DAYS) * 2 + last, epoch, number).target_text

    assert gaps() == gaps()
    assert len({gaps(), gaps(seed=1), gaps(epoch=1), gaps(number=1), gaps(last=" ")}) == 5
    counts = {one.target_text.count(".") for one in masks("".join(DAYS) * 2, 200)}
    assert counts - {2} == set(range(3, 9))  # 20 x 0.45 x [0.33, 1)

"""The scores of texts. Those that are compared with the original's are never to be loosened."""

import itertools
import re
import unicodedata

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rouge_score import rouge_scorer

from pegasus.evaluation import sets
from pegasus.evaluation.evaluator import (
    are_comparable,
    score_settings,
)
from pegasus.evaluation.metrics import Criterion, Example, rouge
from pegasus.evaluation.metrics import text as text_metric
from pegasus.evaluation.metrics.text import TextScorer, lead
from pegasus.evaluation.scoring import ExampleSample, ScoredExample
from pegasus.evaluation.table import (
    ScoreTable,
    format_text_metrics,
    histogram,
)
from pegasus.inference.predictor import Prediction
from pegasus.params import registry, saved
from tests import support
from tests.support import CASES, REFERENCE, json_lines, reference_json

ORIGINAL = reference_json("scores.json")
SCORERS = {name: TextScorer(name, "line_feed") for name in ("ascii", "mixed", "unicode")}


def scorer_of(references):
    """As the original's presets score a set with these references."""
    preset = registry.get_params("aeslc_transformer")()
    return SCORERS[text_metric.tokenizer_for(preset.rouge_tokenizer, references)]


def score(document, target, prediction):
    return scorer_of([target]).score(document, target, prediction)


def dump(kind):
    text = (REFERENCE / f"{kind}-1500-.dev.txt").read_text()
    return [entry.removesuffix("\n") for entry in re.split(r"-----:\d+\n", text)[1:]]


@pytest.fixture(scope="module")
def dev_table():
    """Of the very texts that the original scored."""
    table, scorer = ScoreTable(), scorer_of(dump("targets"))
    for target, prediction in zip(dump("targets"), dump("predictions"), strict=True):
        table.add(scorer.score("", target, prediction))
    return table


@pytest.mark.parametrize("pair", ORIGINAL["pairs"], ids=lambda pair: pair["prediction"])
def test_the_originals_pairs(pair):
    expected = pair["scores"]
    if pair["target"] == pair["prediction"]:
        expected = expected | {"bleu": 100}  # Its defect: 0 for anything under four tokens.
    scorer = scorer_of(each["target"] for each in ORIGINAL["pairs"])
    ours = scorer.score("", pair["target"], pair["prediction"])
    assert {name: ours[name] for name in text_metric.ORIGINAL} == pytest.approx(expected, abs=1e-7)


def test_the_originals_dev_scores(dev_table):
    long_enough = np.array([len(re.findall(r"\w+|\S", text)) >= 4 for text in dump("predictions")])
    assert 10 < long_enough.sum() < 32
    for name, theirs in ORIGINAL["dev_per_example"].items():
        rows = long_enough if name == "bleu" else slice(None)
        np.testing.assert_allclose(dev_table.column(name)[rows], np.array(theirs)[rows], atol=1e-7)
        if name != "bleu":
            assert dev_table.means()[name] == pytest.approx(ORIGINAL["dev_mean"][name], abs=1e-7)


def test_text_metrics_has_the_originals_lines(dev_table):
    lines = format_text_metrics(dev_table, dev_table.intervals(0)).splitlines()
    theirs = (REFERENCE / "text_metrics-1500-.dev.txt").read_text().splitlines()
    for our_line, their_line in zip(lines, theirs, strict=False):
        name, *ours = our_line.split(",")
        assert their_line.startswith(f"{name},")
        if "hist" not in name and name != "bleu":
            assert ours[1] == f"{ORIGINAL['dev_mean'][name]:.6f}"
            low, _, high = map(float, their_line.split(",")[1:])
            assert [float(ours[0]), float(ours[2])] == pytest.approx(
                [low, high], abs=(high - low) / 8
            )
    # Its labels are one bin too high.
    assert "char-hist-T,(0, 20): 0.4062, [20, 40): 0.2812, [40, 60): 0.3125, " in lines
    assert "word-hist-P,(0, 5): 0.4688, [5, 10): 0.5312, " in lines
    assert [line.split(",")[0] for line in lines[len(theirs) :]] == text_metric.ADDED


def test_a_value_lies_in_the_bin_that_is_named():
    shown = histogram(np.array([0, 0.05, 3 / 10, 7 / 10, 1]), 0.1)
    assert re.findall(r"(\S+(?: \S+)?): 0.2000, ", shown) == [
        "[0]",
        "(0, 0.10)",
        "[0.30, 0.40)",
        "[0.70, 0.80)",
        "[1.00, 1.10)",
    ]


def test_the_bootstrap_follows_its_seed(dev_table):
    assert dev_table.intervals(1) == dev_table.intervals(1) != dev_table.intervals(2)


@pytest.mark.parametrize(
    "text",
    [
        "Цены на книги выросли",
        "东京的咖啡馆关门了",
        "ราคาหนังสือสูงขึ้น",
        "किताबें महंगी हुईं",
        "ارتفعت أسعار الكتب",
        "책 가격이 올랐다",
        "Οι τιμές ανέβηκαν 9 %",
    ],
)
def test_other_scripts_are_scored(text):
    perfect = score(text, text, text)
    assert [perfect[name] for name in ("rouge1-F", "rouge2-F", "rougeLsum-F", "coverage-P")] == [
        1
    ] * 4
    assert perfect["bleu"] == pytest.approx(100)
    assert 0 < score(text, text, text[: len(text) // 2 + 2])["rouge1-F"] < 1
    assert score(text, text, "猫 кот")["rouge1-F"] == 0


def test_unspaced_scripts_count_by_character():
    scores = score("", "东京下雨", "东京下雪")
    assert (scores["rouge1-F"], scores["word-T"]) == (0.75, 4)
    assert scores["rouge2-F"] == pytest.approx(2 / 3)
    assert 0 < scores["bleu"] < 100


def test_the_tokenizer_can_be_chosen():
    texts = "", "café broken in 東京", "café broken in 北京"
    assert SCORERS["ascii"].score(*texts)["rouge1-F"] == 1
    assert SCORERS["unicode"].score(*texts)["rouge1-F"] == pytest.approx(0.8)
    assert SCORERS["ascii"].score("", "кот", "кот")["rouge1-F"] == 0


def test_a_mostly_english_set_keeps_its_words_in_other_scripts():
    references = ["The museum is shut to the public", "The café in São Paulo is shut", "кот спит"]
    for name in ("small", "fine_tune", "pegasus_small"):
        setting = registry.get_params(name)().rouge_tokenizer
        assert text_metric.tokenizer_for(setting, references) == "mixed"
    mixed = SCORERS["mixed"]
    assert mixed.score("", "кот спит", "Кот спит")["rouge2-F"] == 1
    assert mixed.score("", "Broken in 東京", "broken in 北京")["rouge1-F"] == 0.75
    latin = "", references[1], "São Paulo's cafés shut"
    assert mixed.score(*latin) == SCORERS["ascii"].score(*latin)


@pytest.mark.parametrize(("end", "tokenizer"), [("line_feed", "pegasus"), ("punctuation", "auto")])
def test_a_stored_run_of_the_originals_presets_keeps_its_tokenizer(end, tokenizer):
    values = {"rouge_tokenizer": "auto", "rouge_sentence_end": end}
    assert saved.upgraded(values, 2)["rouge_tokenizer"] == tokenizer


@pytest.mark.parametrize("name", ["quotes.jsonl", "japanese.jsonl"])
def test_sentences_end_inside_quotes_and_at_a_wide_stop(name):
    (row,) = json_lines(CASES / name)
    scorer = TextScorer(text_metric.tokenizer_for("auto", [row["summary"]]), "punctuation")
    scores = scorer.score(row["text"], row["summary"], row["prediction"])
    assert scores["rougeLsum-F"] == scores["lead-rougeLsum-F"] == 1


@pytest.mark.parametrize(
    ("document", "target", "expected"),
    [
        ("so we met and then we left", "They met.", "so we"),
        ("so we met " * 500 + "and left.", "They met and left.", "so we met so"),
        ("Hello. " + "So we met " * 500, "They met. They left.", "Hello. So we met"),
        ("今天下雨桥关了明天再开", "桥关了", "今天下"),
        ('He said "we met."', "Met.", 'He said "we met."'),
        ("we met . then we left .", "they met", "we met ."),
    ],
)
def test_the_baseline_of_an_input_without_sentence_ends(document, target, expected):
    assert lead(document, target) == expected


def test_accented_words_stay_whole_but_english_keeps_its_figures():
    (row,) = json_lines(CASES / "accented_latin.jsonl")
    assert score("", row["summary"], row["prediction"])["rouge1-F"] == 0
    for text in ("Łódź ma nowy most", "Le musée est fermé jusqu'à vendredi"):
        assert text_metric.tokenizer_for("auto", ["Ok", "Plan B", text]) == "unicode"
    english = ["The museum is shut until Friday", "The café in São Paulo is shut"]
    assert text_metric.tokenizer_for("auto", english) == "ascii"


@pytest.mark.parametrize(("end", "expected"), [("punctuation", 1), ("line_feed", 0.5)])
def test_the_baseline_gets_the_sentences_that_a_model_gets(end, expected):
    (row,) = json_lines(CASES / "swapped_sentences.jsonl")
    scores = TextScorer("ascii", end).score(row["prediction"], row["summary"], row["prediction"])
    assert scores["rougeLsum-F"] == scores["lead-rougeLsum-F"] == pytest.approx(expected)
    assert scores["rougeL-F"] == pytest.approx(0.5)


def test_only_the_originals_presets_end_sentences_at_line_feeds():
    for name in ("small", "base", "large", "fine_tune", "demo", "pegasus_small", "pegasus_base"):
        assert registry.get_params(name)().rouge_sentence_end == "punctuation"
    for name in ("aeslc_transformer", "pegasus_large"):
        assert registry.get_params(name)().rouge_sentence_end == "line_feed"
    assert saved.restored({}).rouge_sentence_end == "line_feed"
    assert saved.restored({"encoder_type": "sentencepiece"}).rouge_sentence_end == "punctuation"


def test_earlier_results_still_count_where_the_rules_make_no_difference():
    params = support.reference_params(dev_pattern=support.DEV, rouge_sentence_end="punctuation")
    now = score_settings(params, sets.open_all(["dev"], params)[0], averaged=False)
    assert now["rouge"] == {
        "tokenizer": "ascii",
        "stemmer": "porter",
        "sentence_end": "punctuation",
        "sentence_rules": "unicode",
    }
    then = now | {"rouge": {"tokenizer": "auto", "stemmer": "porter", "sentence_end": "\n"}}
    results = {"settings": then, "examples": 32, "scored_as_unicode": 0}
    assert are_comparable(results, now, "rouge-combined")
    assert not are_comparable(results, now, "rougeLsum-F")
    assert not are_comparable(results, now)
    assert not are_comparable(results | {"scored_as_unicode": 5}, now, "rouge-combined")
    assert are_comparable(results | {"scored_as_unicode": 5}, now, "loss")


english = st.lists(
    st.sampled_from(
        ["Rises", "rising", "it's", "a_b", "3.5%", "the", "PRICES", "\n", "-", "price."]
    )
).map(" ".join)


@given(english, english)
def test_on_ascii_every_tokenizer_is_the_librarys(target, prediction):
    library = rouge_scorer.RougeScorer(text_metric.ROUGE_TYPES, use_stemmer=True).score(
        target, prediction
    )
    for scorer in SCORERS.values():
        ours = scorer.score("", target, prediction)
        assert {kind: tuple(ours[f"{kind}-{p}"] for p in "PRF") for kind in library} == library


@given(*[st.text(st.sampled_from("ab İKßé.\n") | st.characters(), max_size=300)] * 2)
def test_on_any_text_the_ascii_tokenizer_gives_the_librarys_rouge(target, prediction):
    library = rouge_scorer.RougeScorer(rouge.TYPES, use_stemmer=True).score(target, prediction)
    ours = rouge.Rouge("ascii", "line_feed")
    assert ours.score(ours.counted(target), ours.counted(prediction)) == list(library.values())


def test_workers_give_the_same_scores_in_the_same_order(monkeypatch):
    texts = [f"The price rose {'a b ' * (n % 7)}by {n}." for n in range(600)]
    examples = [Example(a + b, [b], a) for a, b in itertools.pairwise(texts)]
    settings = text_metric.scorer_settings("ascii", "line_feed")
    alone = list(text_metric.TextMetric().score(examples, settings))
    monkeypatch.setattr(text_metric, "_EXAMPLES_WITHOUT_WORKERS", 3)
    assert list(text_metric.TextMetric().score(examples, settings)) == alone


@given(st.text(), st.text(), st.text())
def test_any_text_gets_every_score(document, target, prediction):
    scores = score(document, target, prediction)
    assert scores.keys() == {*text_metric.ORIGINAL, *text_metric.ADDED}
    assert np.isfinite(list(scores.values())).all()
    shares = [*text_metric.ROUGE, *text_metric.REPETITION, *text_metric.LEAD, "coverage-P"]
    assert all(0 <= scores[name] <= 1 for name in shares)


few_words = st.lists(st.sampled_from(["a", "b", "ab", "c"]), max_size=12)


@given(few_words, few_words)
def test_fragments_are_the_longest_that_start_at_each_place(document, summary):
    spans = {tuple(document[i:j]) for i in range(13) for j in range(13)}
    lengths, rest = [], summary
    while rest:
        lengths.append(max(n for n in range(len(rest) + 1) if tuple(rest[:n]) in spans))
        rest = rest[max(lengths[-1], 1) :]
    expected = np.array([sum(lengths), np.square(lengths).sum()]) / max(len(summary), 1)
    assert text_metric.coverage_and_density(document, summary) == tuple(expected)


def test_extraction_emptiness_and_lead():
    document = "\n--\nThe Bridge is shut. It opens on Monday!\nUse the ferry."
    scores = score(document, "Bridge shut", "the bridge is closed, Monday")
    assert (scores["coverage-P"], scores["density-P"]) == (4 / 5, (9 + 1) / 5)
    assert (scores["empty-P"], score(document, "x", " \n")["empty-P"]) == (0, 1)
    assert scores["lead-rouge1-F"] == pytest.approx(2 / 3)
    assert lead(document, "One.\nTwo.") == "The Bridge is shut.\nIt opens on Monday!"
    assert lead(document, "One. Two.") == "The Bridge is shut. It opens on Monday!"
    assert lead("下雨了。桥关了。", "桥") == "下雨了。"


@pytest.mark.parametrize(("total", "kept"), [(1, 1), (2000, 2000), (9000, 2000)])
def test_the_gallery_is_bounded_and_has_the_worst(total, kept):
    sample = ExampleSample(total, [Criterion("rouge-combined", "max")])
    values = np.random.default_rng(0).random(total)
    for number, value in enumerate(values):
        scores = dict.fromkeys(text_metric.ROUGE, value)
        sample.add(ScoredExample(number, "x" * 5000, "", Prediction("", False, False), scores))
    cases = sample.worst_first()
    assert (len(cases), len(cases[0].inputs)) == (kept, 3000)
    assert [case.number for case in cases[:1000]] == np.argsort(values)[:1000].tolist()


def test_the_gallery_keeps_the_worst_by_each_criterion_and_the_cut_summaries():
    sample = ExampleSample(9000, [Criterion("a", "min"), Criterion("b", "max")])
    for number in range(9000):
        scores = {"a": number, "b": number}
        sample.add(ScoredExample(number, "", "", Prediction("", False, number == 4501), scores))
    numbers = [case.number for case in sample.worst_first()]
    assert numbers[:500] == list(range(8999, 8499, -1)) and {*range(500), 4501} < set(numbers)


@pytest.mark.parametrize("scorer", SCORERS.values())
@pytest.mark.parametrize("changed", range(3))
def test_accents_score_alike_however_they_are_saved(scorer, changed):
    texts = ["Zoë's café opens today. It is new.", "Zoë's café is open.", "The café of Zoë opens."]
    expected = scorer.score(*texts)
    texts[changed] = unicodedata.normalize("NFD", texts[changed])
    assert scorer.score(*texts) == expected


@pytest.mark.parametrize(("stored", "now"), [("base", "large"), ("small", "small")])
def test_an_earlier_run_gets_todays_judge_unless_it_chose_one(stored, now):
    values = saved.upgraded({"faithfulness_model": f"hf:google/flan-t5-{stored}"}, 2)
    assert values["faithfulness_model"] == f"hf:google/flan-t5-{now}"

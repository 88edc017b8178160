"""The parts of the check. tests/peers/test_faithfulness.py asks a real model."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pegasus.errors import UserError
from pegasus.inference import faithfulness
from pegasus.inference.faithfulness import FaithfulnessChecker, _Input, _sentences
from tests import support

DOCUMENT = (
    "The lift is out of order. Dr. Okafor will replace its motor on Thursday. "
    "The repair costs 1,200 euros. The canteen opens at seven."
)


def count_words(text):
    return len(text.split())


def test_a_title_ends_no_sentence():
    assert len(_sentences(DOCUMENT, 99, count_words)) == 4


@given(st.lists(st.sampled_from(["Mr.", "a", "word.", "U.S.", "\n", "!"])).map(" ".join))
def test_sentences_fit_and_lose_no_word(text):
    found = _sentences(text, 3, count_words)
    assert all(count_words(sentence) <= 3 for sentence in found)
    assert [c for c in "".join(found) if c.isalpha()] == [c for c in text if c.isalpha()]


FILLER = "The weather was fine. " * 2000


def test_a_passage_covers_each_part_of_the_claim_wherever_it_lies():
    source = _Input(
        f"{FILLER}The lift is out of order. {FILLER}The canteen opens at 7.", count_words
    )
    passage = source.most_like("The canteens opened when the lift was out of order")
    assert "The lift is out of order." in passage and passage.endswith("The canteen opens at 7.")


def test_a_passage_is_longer_for_a_paraphrase():
    source = _Input(FILLER + DOCUMENT, count_words)
    copied, paraphrased = map(source.most_like, ["The lift is out of order.", "A lift broke."])
    least, most = faithfulness.PASSAGE_IDS
    assert count_words(copied) <= least < count_words(paraphrased) <= most


def test_an_answer_stays_with_its_question():
    chat = "".join(f"Any trouble with part{n}?\nNo, number {n}.\n" for n in range(300))
    passage = _Input(chat, count_words).most_like("Trouble with part250 is denied.")
    assert passage.count("?") == passage.count("? No, number") > 0


def test_numbers_and_names_that_the_input_lacks():
    claim = "Soon Okafor and Tanaka will charge 1200 or 1,300 euros on THURSDAY."
    assert _Input(DOCUMENT, count_words).lacks(claim) == {"Tanaka", "1,300"}


def float32_checker(location, monkeypatch, **options):
    device = support.cpu(**options)
    monkeypatch.setattr(type(device), "has_bfloat16", False)
    return FaithfulnessChecker(location, device)


@pytest.mark.long
@support.on_both_engines
def test_support_is_the_models_chance_of_yes(tmp_path, monkeypatch, engine):
    location = str(support.reference_run(tmp_path))
    checker = float32_checker(location, monkeypatch, engine=engine)
    pairs = [("It rains.", "It is wet. It is dry."), ("It rains.", " "), ("", "It is wet.")]
    two, none, without_input, *others = checker.check([*pairs, *support.dev_pairs()])
    assert (len(two), faithfulness.score(none), faithfulness.score(without_input)) == (2, 0, 0)
    assert faithfulness.score(two) == min(sentence.support for sentence in two)

    # They were packed, and here each is asked alone.
    trained = support.opened(location, "max_input_len=512")
    for text, found, passage, _ in [*two, *(own[0] for own in others[:6])]:
        question = f'{passage} Question: Does it follow from this text that "{text.strip()}"?'
        yes, no = support.encoded(trained, [(f"{question} Yes or No?", a) for a in ("Yes", "No")])
        at = int(np.flatnonzero(yes.targets[:2] != no.targets[:2])[0])
        logits = support.logits(trained, [yes])[at]
        odds = np.exp(logits[yes.targets[at]] - logits[no.targets[at]])
        assert found == pytest.approx(odds / (1 + odds), abs=1e-5)


def test_a_model_that_is_missing():
    with pytest.raises(UserError, match="faithfulness_model=/no/run: There is no checkpoint"):
        FaithfulnessChecker("/no/run", support.cpu())

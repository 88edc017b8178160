"""long_inputs=truncate and long_inputs=chunk."""

import logging
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import pegasus
from pegasus.inference import chunking
from tests import support

TEXTS = [text for text, _ in support.dev_pairs()]
ENCODER = support.encoder(max_input_len=12)


def in_words(text):
    return len(text.split())


@given(st.text("ab .\n。語", max_size=300), st.integers(4, 40))
def test_every_part_fits_and_nothing_is_lost(text, room):
    parts = chunking.chunks(text, room, len)
    assert all(len(part) <= room for part in parts)
    assert "".join("".join(parts).split()) == "".join(text.split())


@given(st.lists(st.sampled_from(TEXTS), min_size=1, max_size=4).map(" ".join))
def test_no_part_is_truncated(text):
    parts = chunking.chunks(text, ENCODER.room, ENCODER.text_length)
    assert not any(ENCODER.encode_input(part, 0)[1] for part in parts)


def test_parts_end_with_sentences_and_are_even():
    text = "One two. Three four!\nFive six\nSeven eight? Nine ten. Eleven twelve."
    parts = ["One two. Three four!\nFive six", "Seven eight? Nine ten. Eleven twelve."]
    assert chunking.chunks(text, 10, in_words) == parts


def test_summaries_are_summarized_until_they_fit():
    rounds = []

    def first_words(parts):
        rounds.append(len(parts))
        return [" ".join(part.split()[:2]) for part in parts]

    texts = ["Short one.", " ".join(f"w{n}." for n in range(64))]
    assert chunking.shortened(texts, 8, in_words, first_words) == [
        "Short one.",
        "w0. w1. w32. w33.",
    ]
    assert rounds == [8, 2]


def test_it_ends_when_summaries_are_no_shorter():
    text = "One two. Three four. Five six."
    assert chunking.shortened([text], 2, in_words, list) == [text]


@pytest.mark.long
def test_through_the_model(tmp_path, log):
    model_dir, long = support.reference_run(tmp_path), " ".join(TEXTS[:6])
    plain = pegasus.load(model_dir)
    cut = len(support.reference_vocabulary().encode_bare(long, 10_000)) - 48
    truncated = plain.summarize(long)
    (warning,) = (r.getMessage() for r in log.records if r.levelno == logging.WARNING)
    assert re.search(f"Truncation cut {cut} ids, .*Set long_inputs=chunk", warning)

    encoder = support.encoder()
    short = chunking.shortened([long], encoder.room, encoder.text_length, plain.summarize)
    expected = [*plain.summarize([*short, "Due now."]), ""]
    chunked = pegasus.load(model_dir, param_overrides="long_inputs=chunk")
    assert chunked.summarize([long, "Due now.", " "]) == expected
    assert expected[0] != truncated
    assert re.search("0 of 3 inputs were truncated.* 1 inputs were summarized in parts", log.text)

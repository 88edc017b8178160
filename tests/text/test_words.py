"""Where sentences end."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pegasus.text import words


@pytest.mark.parametrize(
    "pieces",
    [
        ['He said "no." ', "(It rained.) ", "Pi is 3.14, i.e. about three! ", "A\n", "b"],
        ["橋を閉じる．", "幅は１．５です．", "「はい。」", "「いいえ。」", "終わり"],
        ["यह है। ", "هل هذا؟ ", "نعم"],
        ["the 😀 cat sat . ", "see example.com . ", '"it left." ', "then it rained"],
        [],
    ],
)
def test_sentences(pieces):
    assert words.after_sentences("".join(pieces)) == pieces


@given(st.text() | st.text('aB. "\r\n\0!1😀。ß'))
def test_splitting_keeps_every_character(text):
    pieces = words.after_sentences(text)
    assert "".join(pieces) == text
    assert all(pieces)

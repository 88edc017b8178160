"""ROUGE with the values of the package rouge-score, in less time and for any script."""

import collections
import functools
import itertools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from pegasus.text import words

TYPES = ("rouge1", "rouge2", "rougeL", "rougeLsum")
_ASCII_WORD = re.compile("[a-z0-9]+")


class Score(NamedTuple):
    precision: float
    recall: float
    fmeasure: float


class Counted(NamedTuple):
    """A text with what ROUGE needs of it, so that it can be compared several times."""

    lines: str
    tokens: list[str]
    ngrams: tuple[collections.Counter[Any], ...]  # Of one token, and of two.


class Rouge:
    def __init__(self, tokenizer: str, sentence_end: str) -> None:
        """Takes a result of `tokenizer_for`, and the param rouge_sentence_end."""
        # Late, because NLTK takes seconds to import, and many runs score nothing.
        from nltk.stem import porter
        from rouge_score import rouge_scorer

        self._tokenizer, self._splits = tokenizer, sentence_end == "punctuation"
        self._of_several_lines = rouge_scorer.RougeScorer(["rougeLsum"], tokenizer=self)
        stem = porter.PorterStemmer().stem
        self._stem = functools.lru_cache(maxsize=2**16)(
            lambda word: stem(word) if word.isascii() and len(word) > 3 else word
        )

    def tokenize(self, text: str) -> list[str]:
        if self._tokenizer == "unicode":
            return list(map(self._stem, words.words(text)))
        pieces = words.split_at_non_latin_words(text) if self._tokenizer == "mixed" else [text]
        tokens: list[str] = []
        for at, piece in enumerate(pieces):
            is_latin = at % 2 == 0
            tokens += (
                map(self._stem, _ASCII_WORD.findall(piece.lower()))
                if is_latin
                else words.words(piece)
            )
        return tokens

    def counted(self, text: str) -> Counted:
        lines = "\n".join(words.sentences(text)) if self._splits else text
        tokens = self.tokenize(lines)
        ngrams = collections.Counter(tokens), collections.Counter(itertools.pairwise(tokens))
        return Counted(lines, tokens, ngrams)

    def score(self, target: Counted, prediction: Counted) -> list[Score]:
        """Returns a score for each of `TYPES`."""
        scores = [
            _score(sum(min(a[n], b[n]) for n in a.keys() & b.keys()), a.total(), b.total())
            for a, b in zip(target.ngrams, prediction.ngrams, strict=True)
        ]
        longest = _longest_common_subsequence(target.tokens, prediction.tokens)
        scores += [_score(longest, len(target.tokens), len(prediction.tokens))] * 2
        if "\n" in target.lines or "\n" in prediction.lines:  # Otherwise Lsum is the same as L.
            found = self._of_several_lines.score(target.lines, prediction.lines)
            scores[-1] = Score(*found["rougeLsum"])
        return scores


def _score(shared: int, in_target: int, in_prediction: int) -> Score:
    if not shared:
        return Score(0.0, 0.0, 0.0)
    precision, recall = shared / in_prediction, shared / in_target
    return Score(precision, recall, 2 * precision * recall / (precision + recall))


def _longest_common_subsequence(first: Sequence[str], second: Sequence[str]) -> int:
    """Returns its length. One integer's bits hold a row of the usual table (Hyyrö, 2004)."""
    places: dict[str, int] = {}
    for at, token in enumerate(first):
        places[token] = places.get(token, 0) | 1 << at
    row = whole = (1 << len(first)) - 1
    for token in second:
        if matches := row & places.get(token, 0):
            row = (row + matches) | (row - matches)
    return len(first) - (row & whole).bit_count()

"""Judges whether an input supports its summary, by a yes-or-no question for each sentence."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import regex

from pegasus.backend.device import Device
from pegasus.errors import UserError
from pegasus.inference import chunking
from pegasus.inference.decoders import ResultCache
from pegasus.inference.entailment import EntailmentModel
from pegasus.params import overrides
from pegasus.text import words

NAME = "faithfulness"
DOUBTFUL = 0.5

# A passage's room when it has the whole claim word for word, and when it has none of it.
PASSAGE_IDS = 80, 272
_LONGEST_CLAIM, _LONGEST_SENTENCE = 192, 128  # In ids too.
_STEM = 5  # Words that begin with so many of the same letters are sought as one.
_SUMMARIES_AT_ONCE = 32
# The end of a title or an initial, such as "Mr." or "U.S.", rather than of a sentence.
_ABBREVIATION = regex.compile(r"\b(\p{Lu}\p{Ll}{0,2}|\p{L}\.\p{L})\. *\Z")
# "Kim." looks like a title too, so `sentences` leaves the next sentence attached to it.
_SHORT_NAME_AT_THE_END = regex.compile(r"\b(?!(Mr|Mrs|Ms|Dr|St)\.)\p{Lu}\p{Ll}{1,2}\. +\Z")
_NUMBER_OR_NAME = regex.compile(r"(\d+(?:[.,]\d+)*|\b\p{Lu}[\p{L}\p{M}]+\d*)")
_THOUSANDS = regex.compile(r"(?<=\d),(?=\d{3})")


class Sentence(NamedTuple):
    text: str
    support: float  # From 0 to 1.
    passage: str  # The part of the input that it was judged by.
    unseen: frozenset[str]  # Its numbers and names that the input lacks.

    def pieces(self) -> list[tuple[str, bool]]:
        """Splits the text, and tells of each piece whether it is unseen."""
        return [(piece, piece in self.unseen) for piece in _NUMBER_OR_NAME.split(self.text)]


def score(checked: Sequence[Sentence]) -> float:
    """A summary is as faithful as its weakest sentence. An empty one must not come out best."""
    return min((sentence.support for sentence in checked), default=0.0)


class FaithfulnessChecker:
    def __init__(self, location: str, device: Device) -> None:
        try:
            self._model = EntailmentModel(location, device)
        except UserError as error:
            raise UserError(f"faithfulness_model={overrides.spell(location)}: {error}") from error

    def check(
        self, pairs: Iterable[tuple[str, str]], cached: ResultCache = lambda key, work: work()
    ) -> Iterator[list[Sentence]]:
        """Takes inputs with their summaries, and yields each summary's sentences."""
        rest, length = iter(pairs), self._model.length
        while some := list(itertools.islice(rest, _SUMMARIES_AT_ONCE)):
            inputs = {text: _Input(text, length) for text in {text for text, _ in some}}
            drafts = [
                [
                    Sentence(claim, 0.0, inputs[text].most_like(claim), inputs[text].lacks(claim))
                    for claim in _sentences(summary, _LONGEST_CLAIM, length)
                ]
                for text, summary in some
            ]
            asked = sorted(
                {(s.passage, s.text.strip()) for own in drafts for s in own if s.passage}
            )
            support = dict(zip(asked, self._model.support(asked, cached), strict=True))
            for own in drafts:
                yield [
                    s._replace(support=support.get((s.passage, s.text.strip()), 0.0)) for s in own
                ]


def sentences(text: str) -> list[str]:
    """Splits a text at the ends of sentences, but not after a title or an initial."""
    found, unfinished = list[str](), ""
    for piece in [*words.after_sentences(text), ""]:
        unfinished += piece
        if not (piece and _ABBREVIATION.search(piece[-8:])):
            found.append(unfinished)
            unfinished = ""
    return found


def _sentences(text: str, room: int, length: chunking.Length) -> list[str]:
    """Also splits within a sentence that is longer than `room`."""
    parts = (part for whole in sentences(text) for part in chunking.fitting(whole, room, length))
    return [part for part in parts if words.words(part)]


def names_and_numbers(sentence: str) -> list[str]:
    """The first word of a sentence has its capital anyway, so it does not count as a name."""

    def is_first(before: str) -> bool:
        return not words.words(before) or bool(_SHORT_NAME_AT_THE_END.search(before[-8:]))

    return [
        found[0]
        for found in _NUMBER_OR_NAME.finditer(sentence)
        if found[0][0].isdigit() or not is_first(sentence[: found.start()])
    ]


def terms(text: str, letters: int | None = None) -> set[object]:
    """Returns the words, cut to so many letters, and the pairs of them."""
    split = [word[:letters] for word in words.words(_THOUSANDS.sub("", text))]
    return {*split, *itertools.pairwise(split)}


class _Input:
    """An input's sentences, to be searched by their words and pairs of words."""

    def __init__(self, text: str, length: chunking.Length) -> None:
        self._sentences: list[str] = []
        length = functools.cache(length)
        for sentence in map(str.strip, _sentences(text, _LONGEST_SENTENCE, length)):
            # An answer such as "No." shares no word with a claim, so it stays with its question.
            last = "".join(self._sentences[-1:])
            if last.endswith("?") and length(last) + length(sentence) <= _LONGEST_SENTENCE:
                self._sentences[-1] += f" {sentence}"
            else:
                self._sentences.append(sentence)
        self._lengths = list(map(length, self._sentences))
        self._stems = [terms(sentence, _STEM) for sentence in self._sentences]
        self._counts = Counter(itertools.chain.from_iterable(self._stems))
        self._terms = terms(text)

    def most_like(self, claim: str) -> str:
        """Returns the sentences that cover the claim best, in their own order."""
        sought = terms(claim, _STEM)
        weights = {stem: 1 / self._counts[stem] for stem in sought & self._counts.keys()}
        least, most = PASSAGE_IDS
        chosen, missing, room = set[int](), set(sought), float(most)

        def gain(at: int) -> float:
            # A neighbour says who "she" is, so it is worth as much as a rare word.
            is_neighbour = at - 1 in chosen or at + 1 in chosen
            return math.fsum(weights[stem] for stem in sought & self._stems[at]) + is_neighbour

        left = list(range(len(self._sentences)))
        while left := [at for at in left if at not in chosen and self._lengths[at] <= room]:
            chosen.add(best := max(left, key=gain))
            # What has been found counts for less, so that the rest of the claim is sought next.
            weights |= {stem: weights[stem] / 4 for stem in sought & self._stems[best]}
            missing -= self._stems[best]
            used = sum(self._lengths[at] for at in chosen)
            room = least + (most - least) * len(missing) / len(sought) - used
        return " ".join(self._sentences[at] for at in sorted(chosen))

    def lacks(self, sentence: str) -> frozenset[str]:
        known = self._terms
        return frozenset(each for each in names_and_numbers(sentence) if not terms(each) <= known)

"""Judges whether an input supports its summary, by a yes-or-no question for each sentence."""

import functools
import hashlib
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import regex

from pegasus.backend import ops
from pegasus.backend.device import Device
from pegasus.backend.ops import Spec, Tensor
from pegasus.backend.pool import DevicePool
from pegasus.checkpoints.trained import TrainedModel, with_own_params
from pegasus.data.packing import bucket_size
from pegasus.data.tokenizing import ExampleEncoder
from pegasus.errors import UserError
from pegasus.inference import chunking
from pegasus.inference.decoders import ResultCache
from pegasus.models.dropout import Dropout
from pegasus.models.interface import Rows, Weights, weight_signature
from pegasus.models.loss import Forward
from pegasus.params import overrides
from pegasus.params.schema import PROGRAM
from pegasus.text import words

NAME = "faithfulness"
DOUBTFUL = 0.5

_QUESTION = '{} Question: Does it follow from this text that "{}"? Yes or No?'
# Lengths in ids: of a question, of the sentence in it, and of the two texts that it is put to.
_LONGEST_QUESTION, _LONGEST_SENTENCE, _CONTEXT, _PASSAGE = 1024, 192, 768, 128
_LEAST_WIDTH = 32
_SUMMARIES_AT_ONCE = 16
# The end of a title or an initial, such as "Mr." or "U.S.", rather than of a sentence.
_ABBREVIATION = regex.compile(r"\b(\p{Lu}\p{Ll}{0,2}|\p{L}\.\p{L})\. *\Z")
# "Kim." looks like a title too, so `sentences` leaves the next sentence attached to it.
_SHORT_NAME_AT_THE_END = regex.compile(r"\b(?!(Mr|Mrs|Ms|Dr|St)\.)\p{Lu}\p{Ll}{1,2}\. +\Z")
_NUMBER_OR_NAME = regex.compile(r"(\d+(?:[.,]\d+)*|\b\p{Lu}[\p{L}\p{M}]+\d*)")
_THOUSANDS = regex.compile(r"(?<=\d),(?=\d{3})")


class Sentence(NamedTuple):
    text: str
    support: float  # From 0 to 1.
    passage: str  # The part of the input that is most like it.
    unseen: frozenset[str]  # Its numbers and names that the input lacks.

    def pieces(self) -> list[tuple[str, bool]]:
        """Splits the text, and tells of each piece whether it is unseen."""
        return [(piece, piece in self.unseen) for piece in _NUMBER_OR_NAME.split(self.text)]


def score(checked: Sequence[Sentence]) -> float:
    """A summary is as faithful as its weakest sentence. An empty one must not come out best."""
    return min((sentence.support for sentence in checked), default=0.0)


class FaithfulnessChecker:
    def __init__(self, location: str, device: Device) -> None:
        self.location, self._device = location, device
        try:
            trained = _open(location, device)
            self._encoder = ExampleEncoder.from_params(trained.params, trained.vocabulary, False)
            yes, no = (self._encoder("", answer).targets for answer in ("Yes", "No"))
            if (yes[:2] == no[:2]).all():
                raise UserError("Its vocabulary cannot tell Yes from No. Name a FLAN-T5.")
        except UserError as error:
            raise UserError(f"faithfulness_model={overrides.spell(location)}: {error}") from error
        # The answers part at this position, after any id that every text begins with.
        at = int(yes[0] == no[0])
        self._answer, self._choices = yes[None, : at + 1], np.array([yes[at], no[at]])
        self._model, self._pool = trained.model, DevicePool(device, trained.weights)
        self._odds = device.compile(
            self._odds_of_yes, weight_signature(self._model), Spec((3, 1, None), "int32")
        )

    def check(
        self, pairs: Iterable[tuple[str, str]], cached: ResultCache = lambda key, work: work()
    ) -> Iterator[list[Sentence]]:
        """Takes inputs with their summaries, and yields each summary's sentences."""
        rest = iter(pairs)
        while some := list(itertools.islice(rest, _SUMMARIES_AT_ONCE)):
            drafts = [list(self._questions(*pair)) for pair in some]
            asked = list(dict.fromkeys(q for own in drafts for _, each in own for q in each))
            with self._device.failures_explained("Name a smaller faithfulness_model."):
                answers = self._pool.map(functools.partial(self._ask, cached), asked)
                odds = dict(zip(asked, answers, strict=True))
            for own in drafts:
                yield [
                    sentence._replace(support=sum(odds[q] for q in each) / max(len(each), 1))
                    for sentence, each in own
                ]

    def _questions(self, document: str, summary: str) -> Iterator[tuple[Sentence, list[str]]]:
        """Yields each sentence with its questions: one on much of the input, one on a passage."""
        length = functools.cache(self._encoder.text_length)
        source = _Input(document, length)
        for sentence in _sentences(summary, _LONGEST_SENTENCE, length):
            context, passage = (source.most_like(sentence, room) for room in (_CONTEXT, _PASSAGE))
            questions = [_QUESTION.format(t, sentence.strip()) for t in (context, passage) if t]
            yield Sentence(sentence, 0.0, passage, source.lacks(sentence)), questions

    def _ask(self, cached: ResultCache, weights: Weights, question: str) -> float:
        def answer() -> float:
            ids, _ = self._encoder.encode_input(question, 1)
            row = np.stack([ids, np.ones_like(ids), np.arange(len(ids), dtype=np.int32)])
            padding = bucket_size(len(ids), _LEAST_WIDTH) - len(ids)
            return float(self._odds(weights, np.pad(row, [(0, 0), (0, padding)])[:, None]))

        return float(cached(hashlib.sha256(question.encode()).hexdigest(), answer))

    def _odds_of_yes(self, weights: Weights, side: Tensor) -> Tensor:
        inputs, ids, model = Rows(side[0], side[1], side[2]), self._answer, self._model
        positions = np.arange(ids.size, dtype=np.int32)[None]
        targets = Rows(*map(ops.asarray, (ids, np.ones_like(ids), positions)))
        logits = model.logits(
            weights, Forward.of(model, weights, inputs, targets, Dropout()).states
        )
        return ops.softmax(ops.take(logits, ops.asarray(self._choices), axis=1))[-1, 0]


def _open(location: str, device: Device) -> TrainedModel:
    place, params = with_own_params(location, "faithfulness_model")
    if not params:
        raise UserError("It has no run.json. Name a run, or hf:NAME.")
    most = min(params["learned_positions"] or params.longest_input or math.inf, _LONGEST_QUESTION)
    params = params.replace(PROGRAM, max_input_len=most, long_inputs="truncate")
    trained = TrainedModel.open(place, params, device=device)
    return trained.with_params(trained.params.replace(input_prefix=""))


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


def terms(text: str) -> set[object]:
    split = words.words(_THOUSANDS.sub("", text))
    return {*split, *itertools.pairwise(split)}


class _Input:
    """An input's sentences, to be searched by their words and pairs of words."""

    def __init__(self, text: str, length: chunking.Length) -> None:
        self._sentences = [each.strip() for each in _sentences(text, _PASSAGE, length)]
        self._lengths = list(map(length, self._sentences))
        self._terms = list(map(terms, self._sentences))
        self._counts = Counter(itertools.chain.from_iterable(self._terms))

    def most_like(self, claim: str, room: int) -> str:
        """Fills the room with the sentences that cover the claim best, in their own order."""
        wanted = {term: 1 / self._counts[term] for term in terms(claim) if term in self._counts}
        left, chosen = list(range(len(self._sentences))), []
        while left := [at for at in left if self._lengths[at] <= room]:
            best = max(
                left, key=lambda at: math.fsum(wanted[t] for t in wanted.keys() & self._terms[at])
            )
            # What has been found counts for less, so that the rest of the claim is sought next.
            wanted |= {term: wanted[term] / 4 for term in wanted.keys() & self._terms[best]}
            chosen.append(best)
            left.remove(best)
            room -= self._lengths[best]
        return " ".join(self._sentences[at] for at in sorted(chosen))

    def lacks(self, sentence: str) -> frozenset[str]:
        known = self._counts.keys()
        return frozenset(each for each in names_and_numbers(sentence) if not terms(each) <= known)

"""Makes the input and the target of a document. docs/pretraining.md has the steps."""

import itertools
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pegasus.gaps import sentences, stop_words, strategies
from pegasus.params.pretrain_params import PretrainParams
from pegasus.text.front import Front
from pegasus.text.vocabulary import Vocabulary

_HYBRID_IDS = {"random": 5, "lead": 6, "rouge": 7}


class Masked(NamedTuple):
    """The ids end with EOS, and have not been cut."""

    inputs: list[int]
    targets: list[int]
    target_text: str
    sentences: int  # That could be chosen.
    has_more: bool  # Sentences, which did not fit.


class _Sentence(NamedTuple):
    text: str
    ids: list[int]


class Masker:
    def __init__(self, params: PretrainParams, vocabulary: Vocabulary) -> None:
        self._params, self._vocabulary = params, vocabulary
        self._in_front = Front.from_params(params, vocabulary).length
        ignored = stop_words.load(params.parser_rouge_stopwords_filename)
        self._chooser = strategies.Chooser(params, ignored)

    def __call__(self, text: str, epoch: int, number: int) -> Masked:
        """`number` is the document's in its file, so that copies of one get different gaps."""
        params, vocabulary = self._params, self._vocabulary
        rng = np.random.default_rng([params.seed, epoch, number, zlib.crc32(text.encode())])
        strategy, marker = params.parser_strategy, []
        if strategy == "hybrid":
            strategy = list(_HYBRID_IDS)[rng.integers(len(_HYBRID_IDS))]
            marker = [vocabulary.reserved_id(_HYBRID_IDS[strategy])]
        in_front = len(marker) + self._in_front
        fitting, later = _fitting(self._sentences(text), params.max_input_len - in_front)

        chosen = self._chooser.choose(strategy, [sentence.text for sentence in fitting], rng)
        inputs = marker + self._with_gaps([sentence.ids for sentence in fitting], chosen, rng)
        has_more = False
        for sentence in later:  # They take the room that the gaps have made.
            inputs, has_more = inputs + sentence.ids, True
            if len(inputs) > params.max_input_len:
                break
        if params.parser_masked_words_ratio:
            self._mask_words(inputs, rng)
        targets = [id_ for at in chosen for id_ in fitting[at].ids]
        target_text = "".join(fitting[at].text for at in chosen).strip()
        eos = [vocabulary.eos_id]
        return Masked(inputs + eos, targets + eos, target_text, len(fitting), has_more)

    def _sentences(self, text: str) -> Iterator[_Sentence]:
        params = self._params
        if params.max_total_words:
            text = sentences.first_words(text, params.max_total_words)
        for sentence in sentences.split(text):
            if ids := self._vocabulary.encode_bare(sentence, params.max_input_len):
                is_cut = len(ids) == params.max_input_len
                yield _Sentence(self._vocabulary.decode(ids) if is_cut else sentence, ids)

    def _with_gaps(
        self, ids: list[list[int]], chosen: list[int], rng: np.random.Generator
    ) -> list[int]:
        ways = ("msk_token", "random_sentence", "intact", "remove")
        for at, way in zip(chosen, self._draw("sentence", ways, len(chosen), rng), strict=True):
            if way == "msk_token":
                ids[at] = [self._vocabulary.reserved_id(Vocabulary.SENTENCE_MASK)]
            elif way == "random_sentence":
                ids[at] = ids[rng.integers(len(ids))]
            elif way == "remove":
                ids[at] = []
        return list(itertools.chain.from_iterable(ids))

    def _mask_words(self, ids: list[int], rng: np.random.Generator) -> None:
        vocabulary, ways = self._vocabulary, ("msk_token", "random_token", "intact")
        words = vocabulary.word_spans(ids)
        count = strategies.share_of(len(words), self._params.parser_masked_words_ratio)
        picked = rng.choice(len(words), count, replace=False)
        for at, way in zip(picked, self._draw("word", ways, count, rng), strict=True):
            start, end = words[at]
            if way == "msk_token":
                ids[start:end] = [vocabulary.reserved_id(Vocabulary.WORD_MASK)] * (end - start)
            elif way == "random_token":
                bounds = vocabulary.text_ids.start, vocabulary.text_ids.stop
                ids[start:end] = rng.integers(*bounds, end - start).tolist()

    def _draw(
        self, unit: str, ways: tuple[str, ...], count: int, rng: np.random.Generator
    ) -> list[str]:
        chances = [getattr(self._params, f"parser_mask_{unit}_by_{way}_prob") for way in ways]
        bounds = np.cumsum(chances)
        return [ways[at] for at in np.searchsorted(bounds / bounds[-1], rng.random(count), "right")]


def _fitting(found: Iterator[_Sentence], room: int) -> tuple[list[_Sentence], Iterator[_Sentence]]:
    """Returns the sentences that the input could hold, or else the first one, and the others."""
    fitting: list[_Sentence] = []
    for sentence in found:
        room -= len(sentence.ids)
        if room < 0 and fitting:
            return fitting, itertools.chain([sentence], found)
        fitting.append(sentence)
    return fitting, found

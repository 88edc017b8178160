"""Gap-sentence generation: turns a document into an input with gaps, and the text of the gaps.

`Masker` splits the document into sentences, `SentenceSelector` chooses the gaps, and
`SentenceScorer` gives the ROUGE scores that it chooses by. docs/pretraining.md has the steps.
"""

import collections
import dataclasses
import itertools
import math
import re
import zlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pegasus import files, text_files
from pegasus.params.schema import Params
from pegasus.text import words
from pegasus.text.vocabulary import InputPrefix, Vocabulary
from pegasus.text.vocabulary.interface import SENTENCE_MASK, WORD_MASK

_HYBRID_IDS = {"random": 5, "lead": 6, "rouge": 7}


class Masked(NamedTuple):
    """A document with its gaps. The ids end with EOS, and have not been cut to length."""

    inputs: list[int]
    targets: list[int]
    target_text: str
    sentences: int  # How many fitted in the input, and so could become gaps.
    has_more: bool  # Whether there were sentences that did not fit.


class _Sentence(NamedTuple):
    text: str
    ids: list[int]


class Masker:
    def __init__(self, params: Params, vocabulary: Vocabulary) -> None:
        self._params, self._vocabulary = params, vocabulary
        prefix = InputPrefix.from_params(params, vocabulary)
        self._in_front = len(vocabulary.leading_ids) + prefix.length
        ignored = load_stop_words(params.parser_rouge_stopwords_filename)
        self._chooser = SentenceSelector(params, ignored)

    def __call__(self, text: str, epoch: int, number: int) -> Masked:
        """Masks a document. Its `number` in the file gives copies of one text different gaps."""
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

    def has_sentences(self, text: str) -> bool:
        return any(self._sentences(text))

    def _sentences(self, text: str) -> Iterator[_Sentence]:
        params = self._params
        if params.max_total_words:
            text = first_words(text, params.max_total_words)
        for sentence in split_sentences(text, params.parser_sentence_end):
            if ids := self._vocabulary.encode_following(sentence, params.max_input_len):
                is_cut = len(ids) == params.max_input_len
                yield _Sentence(self._vocabulary.decode(ids) if is_cut else sentence, ids)

    def _with_gaps(
        self, ids: list[list[int]], chosen: list[int], rng: np.random.Generator
    ) -> list[int]:
        ways = ("msk_token", "random_sentence", "intact", "remove")
        for at, way in zip(chosen, self._draw("sentence", ways, len(chosen), rng), strict=True):
            if way == "msk_token":
                ids[at] = [self._vocabulary.reserved_id(SENTENCE_MASK)]
            elif way == "random_sentence":
                ids[at] = ids[rng.integers(len(ids))]
            elif way == "remove":
                ids[at] = []
        return list(itertools.chain.from_iterable(ids))

    def _mask_words(self, ids: list[int], rng: np.random.Generator) -> None:
        vocabulary, ways = self._vocabulary, ("msk_token", "random_token", "intact")
        words = vocabulary.word_spans(ids)
        count = share_of(len(words), self._params.parser_masked_words_ratio)
        picked = rng.choice(len(words), count, replace=False)
        for at, way in zip(picked, self._draw("word", ways, count, rng), strict=True):
            start, end = words[at]
            if way == "msk_token":
                ids[start:end] = [vocabulary.reserved_id(WORD_MASK)] * (end - start)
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


_IDS_A_SENTENCE = 20  # What greedy_rouge assumes, to bound its candidates.


@dataclasses.dataclass(frozen=True)
class SentenceSelector:
    """Chooses the sentences that become gaps. Of two with the same score, the later wins."""

    params: Params
    stop_words: frozenset[str]

    def choose(self, strategy: str, texts: Sequence[str], rng: np.random.Generator) -> list[int]:
        """Returns the sentences' numbers, in order."""
        params, candidates = self.params, len(texts)
        ratio = params.parser_masked_sentence_ratio
        if strategy == "dynamic_rouge":
            ratio *= rng.uniform(params.parser_dynamic_mask_min_ratio, 1)
        elif strategy == "greedy_rouge" and ratio:
            ids = max(params.max_input_len, params.max_target_len / ratio)
            candidates = min(candidates, max(math.floor(ids / _IDS_A_SENTENCE), 1))
        count = 0 if strategy == "none" else share_of(candidates, ratio)
        if strategy == "lead" or count in (0, candidates):
            return list(range(count))
        if strategy == "random":
            return sorted(rng.choice(candidates, count, replace=False).tolist())

        scorer = SentenceScorer(
            [scored_words(text, self.stop_words) for text in texts],
            params.parser_rouge_ngrams_size,
            params.parser_rouge_compute_option,
            params.parser_rouge_metric_type,
        )
        if strategy == "greedy_rouge":
            return _greedy(scorer, candidates, count)
        if strategy == "continuous_rouge":
            return _continuous(scorer, candidates, count)
        scores = np.array([scorer.score_with(number) for number in range(candidates)], float)
        if strategy == "dynamic_rouge":
            scores *= rng.normal(1, params.parser_rouge_noise_ratio**2, candidates)
        return sorted(np.argsort(scores, kind="stable")[-count:].tolist())


def share_of(count: int, ratio: float) -> int:
    """Returns `ratio` of `count`, and at least 1. It rounds in float32, as the original does."""
    return min(count, max(int(np.float32(count) * np.float32(ratio)), 1))


def _greedy(scorer: "SentenceScorer", candidates: int, count: int) -> list[int]:
    left = set(range(candidates))
    for _ in range(count):
        _, best = max((scorer.score_with(number), number) for number in left)
        scorer.add(best)
        left.remove(best)
    return [number for number in range(candidates) if number not in left]


def _continuous(scorer: "SentenceScorer", candidates: int, count: int) -> list[int]:
    windows = []
    for last in range(candidates):
        if (first := last - count + 1) >= 0:
            windows.append((scorer.score_with(last), first))
        scorer.add(last)
        if first >= 0:
            scorer.remove(first)
    _, first = max(windows)
    return list(range(first, first + count))


# How a count is weighted, and the least that a total of weights is taken to be.
_WEIGHTINGS: dict[str, tuple[Callable[[int], float], float]] = {
    "standard": (float, 1.0),
    "deduplicate": (bool, 1.0),
    "log": (math.log1p, 0.1),
}
# So that sums which differ only in their order make a tie.
_DIGITS = 9


class _Sums(NamedTuple):
    overlap: float
    chosen: float
    rest: float


class SentenceScorer:
    """ROUGE-N of a set of sentences against the rest of their document.

    The score is updated as sentences are added or removed, at the cost of one sentence's length.
    """

    def __init__(self, terms: Sequence[list[str]], size: int, weighting: str, metric: str) -> None:
        self._weight, self._least = _WEIGHTINGS[weighting]
        self._metric = metric
        self._sentences = [_ngrams(sentence, size) for sentence in terms]
        # N-grams that straddle two sentences belong to neither, and so stay in the rest.
        self._whole = _ngrams(list(itertools.chain.from_iterable(terms)), size)
        self._chosen: collections.Counter[Hashable] = collections.Counter()
        self._sums = _Sums(0, 0, sum(map(self._weight, self._whole.values())))

    def score_with(self, sentence: int) -> float:
        """Returns the score that the set would have with this sentence added."""
        overlap, chosen, rest = self._after(sentence, 1)
        precision, recall = overlap / max(chosen, self._least), overlap / max(rest, self._least)
        if self._metric != "F":
            return round(precision if self._metric == "precision" else recall, _DIGITS)
        return round(2 * precision * recall / (precision + recall), _DIGITS) if overlap > 0 else 0

    def add(self, sentence: int) -> None:
        self._sums = self._after(sentence, 1)
        self._chosen.update(self._sentences[sentence])

    def remove(self, sentence: int) -> None:
        self._sums = self._after(sentence, -1)
        self._chosen.subtract(self._sentences[sentence])

    def _after(self, sentence: int, sign: int) -> _Sums:
        (overlap, chosen, rest), weight = self._sums, self._weight
        for ngram, count in self._sentences[sentence].items():
            total, before = self._whole[ngram], self._chosen.get(ngram, 0)
            after = before + sign * count
            overlap += weight(min(after, total - after)) - weight(min(before, total - before))
            chosen += weight(after) - weight(before)
            rest += weight(total - after) - weight(total - before)
        return _Sums(overlap, chosen, rest)


def _ngrams(terms: list[str], size: int) -> collections.Counter[Hashable]:
    if size == 1:
        return collections.Counter(terms)
    return collections.Counter(tuple(terms[at : at + size]) for at in range(len(terms) - size + 1))


_SEPARATOR = "[SEP]"
# The original's ends of sentences, and their likes in other scripts.
_BREAK = re.compile(
    r"\[SEP\]"
    # Latin and Cyrillic, Devanagari, Arabic, Armenian, Ethiopic, Burmese and Khmer.
    r"|[.!?\u0964\u0965\u061f\u06d4\u0589\u1362\u104b\u17d4]\s+"
    # Chinese and Japanese put no space after a stop, and close their quotes after it.
    r"|(?:[\u3002\uff01\uff1f\uff61]+|\uff0e(?!\d))[\u300d\u300f\u201d\u2019\uff09\u3011]*\s*"
)
_ASCII_WORD = re.compile("[a-z0-9]+")


def split_sentences(text: str, rules: str = "pegasus") -> Iterator[str]:
    """Splits by a value of parser_sentence_end. White space stays with the sentence before it."""
    return _by_unicode(text) if rules == "unicode" else _as_the_original(text)


def _by_unicode(text: str) -> Iterator[str]:
    for part in text.split(_SEPARATOR):
        # The lines of a document may be wrapped, so their ends count as spaces.
        found = words.after_sentences(part.replace("\r", " ").replace("\n", " "))
        for start, end in itertools.pairwise(itertools.accumulate(map(len, found), initial=0)):
            yield part[start:end]


def _as_the_original(text: str) -> Iterator[str]:
    start = 0
    for found in _BREAK.finditer(text):
        if sentence := text[start : found.start() if found[0] == _SEPARATOR else found.end()]:
            yield sentence
        start = found.end()
    if start < len(text):
        yield text[start:]


def has_sentence_end(text: str) -> bool:
    return bool(_BREAK.search(text + " ")) or words.ends_with_a_stop(text)


def first_words(text: str, count: int) -> str:
    found = [word[0] for word in itertools.islice(re.finditer("[^ ]+", text), count + 1)]
    return " ".join(found[:count]) if len(found) > count else text


def scored_words(sentence: str, stop_words: frozenset[str]) -> list[str]:
    # The same words either way, and ten times as fast.
    found = _ASCII_WORD.findall(sentence.lower()) if sentence.isascii() else words.words(sentence)
    return [word for word in found if word not in stop_words]


# The 127 words of NLTK's older English list, which come from Snowball's and which PEGASUS used.
_ENGLISH_STOP_WORDS = """
    a about above after again against all am an and any are as at be because been before being below
    between both but by can did do does doing don down during each few for from further had has have
    having he her here hers herself him himself his how i if in into is it its itself just me more
    most my myself no nor not now of off on once only or other our ours ourselves out over own s
    same she should so some such t than that the their theirs them themselves then there these they
    this those through to too under until up very was we were what when where which while who whom
    why will with you your yours yourself yourselves
"""


def load_stop_words(name: str) -> frozenset[str]:
    if name in ("english", ""):
        return frozenset(_ENGLISH_STOP_WORDS.split() if name else ())
    path, fix = (
        files.user_path(name),
        'Set parser_rouge_stopwords_filename to a file, english or "".',
    )
    with files.reported(f"read the stop words in {name}", fix):
        data = path.read_bytes()
    return frozenset(words.words(text_files.decode(data, name, fix="Save it as UTF-8.")))

"""The scores that every evaluation has. docs/reference/scores.md says what each means."""

import collections
import contextlib
import dataclasses
import functools
import importlib.metadata
import itertools
import operator
import statistics
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from pegasus.data.workers import WorkerPool
from pegasus.evaluation.metrics import COMBINED_ROUGE, Example, Metric, Scores, rouge
from pegasus.params.extensions import METRICS
from pegasus.params.fields import param
from pegasus.text import words

ROUGE_TYPES = rouge.TYPES

# T is the target, P the prediction and R their ratio; for ROUGE, R and P are recall and precision.
ROUGE = [f"{kind}-{part}" for kind in ROUGE_TYPES for part in "RPF"]
REPETITION = [f"regs{kind}-{side}-token" for kind in ("1", "2", "3", "TCR") for side in "TP"]
LENGTH = [f"{unit}-{side}" for unit in ("char", "word") for side in "TPR"]
EXTRACTION = [f"{kind}-{side}" for kind in ("coverage", "density") for side in "TP"]
LEAD = [f"lead-{kind}-F" for kind in ROUGE_TYPES]

ORIGINAL = [*ROUGE, "bleu", *REPETITION, *LENGTH]
ADDED = [*EXTRACTION, "empty-P", *LEAD]


_BLEU = {"tokenize": "intl", "smooth_method": "exp", "lowercase": False, "effective_order": True}
# A letter and its accent may be saved as one character or as two, which must score alike.
_composed = functools.partial(unicodedata.normalize, "NFC")
_EXAMPLES_WITHOUT_WORKERS = 4096  # They take about as long as a worker takes to start.
_EXAMPLES_A_TASK = 256
_MOST_WORKERS = 8  # One process reads all the rows, and each worker loads its own NLTK.


@METRICS.add("text")
@dataclasses.dataclass
class TextMetric(Metric):
    directions = (
        dict.fromkeys([*ORIGINAL, *ADDED], "")
        | dict.fromkeys([*ROUGE, COMBINED_ROUGE, "bleu"], "max")
        | dict.fromkeys(["empty-P", *(name for name in REPETITION if "-P-" in name)], "min")
    )

    rouge_tokenizer: str = param(
        "auto",
        "How ROUGE finds words. auto and pegasus choose for each set, by its references.",
        choices=("auto", "pegasus", "ascii", "mixed", "unicode"),
    )
    rouge_sentence_end: str = param(
        "line_feed", "Where ROUGE-Lsum ends a sentence.", choices=("line_feed", "punctuation")
    )
    multi_reference: str = param("mean", "How several references count.", choices=("mean", "max"))

    def score(self, examples: Iterable[Example], settings: Mapping[str, Any]) -> Iterator[Scores]:
        of_rouge, rest = settings["rouge"], iter(examples)
        work = functools.partial(
            _scored, of_rouge["tokenizer"], of_rouge["sentence_end"], self.multi_reference
        )
        for example in itertools.islice(rest, _EXAMPLES_WITHOUT_WORKERS):
            yield from work([example])
        tasks = iter(lambda: list(itertools.islice(rest, _EXAMPLES_A_TASK)), [])
        if first := next(tasks, None):
            with contextlib.closing(WorkerPool(work, _MOST_WORKERS)) as pool:
                loaders = (task.copy for task in itertools.chain([first], tasks))
                yield from itertools.chain.from_iterable(pool.map(loaders, 2 * _MOST_WORKERS))


def _scored(tokenizer: str, sentence_end: str, by: str, examples: list[Example]) -> list[Scores]:
    scorer = _scorer(tokenizer, sentence_end)
    return [Scores(scorer.score_against(*example, by)) for example in examples]


class TextScorer:
    def __init__(self, tokenizer: str, sentence_end: str) -> None:
        """Takes what `Rouge` takes."""
        import sacrebleu

        self._any_script, self._rouge = tokenizer != "ascii", rouge.Rouge(tokenizer, sentence_end)
        self._bleu = sacrebleu.BLEU(**_BLEU)  # type: ignore[arg-type]

    def score_against(
        self, document: str | None, references: Sequence[str], prediction: str, by: str
    ) -> dict[str, float]:
        """Joins the scores against each reference, `by` the param multi_reference."""
        baseline = lead(document or "", references[0])
        each = [self.score(document, target, prediction, baseline) for target in references]
        if len(each) == 1:
            return each[0]
        scores = {name: statistics.fmean(own[name] for own in each) for name in each[0]}
        for name in scores.keys() & {*ROUGE, *LEAD, "bleu"} if by == "max" else ():
            # Precision and recall are those against the reference with the best F1.
            deciding = f"{name[:-1]}F" if name in ROUGE else name
            scores[name] = max(each, key=operator.itemgetter(deciding))[name]
        return scores

    def score(
        self, document: str | None, target: str, prediction: str, baseline: str | None = None
    ) -> dict[str, float]:
        """Returns the scores in `ORIGINAL` and `ADDED`, or those that need no `document`."""
        target, prediction = _composed(target), _composed(prediction)
        scores: dict[str, float] = {"empty-P": float(not prediction.strip())}
        reference = self._rouge.counted(target)
        found = self._rouge.score(reference, self._rouge.counted(prediction))
        parts = (part for own in found for part in (own.recall, own.precision, own.fmeasure))
        scores.update(zip(ROUGE, parts, strict=True))
        if document is not None:
            counted = self._rouge.counted(_composed(baseline or lead(document, target)))
            found = self._rouge.score(reference, counted)
            scores.update(zip(LEAD, (own.fmeasure for own in found), strict=True))

        texts = {"T": target, "P": prediction}
        spaced = {s: words.spaced(text) if self._any_script else text for s, text in texts.items()}
        scores["bleu"] = self._bleu.corpus_score([spaced["P"]], [[spaced["T"]]]).score
        document_words = words.words(document or "")
        for side, text in texts.items():
            split = spaced[side].split()
            scores |= {f"char-{side}": len(text), f"word-{side}": len(split)}
            scores |= {f"regs{n}-{side}-token": ngram_share(split, n) for n in (1, 2, 3)}
            scores[f"regsTCR-{side}-token"] = consecutive_share(split)
            if document is not None:
                copied = coverage_and_density(document_words, words.words(text))
                scores[f"coverage-{side}"], scores[f"density-{side}"] = copied
        for unit in ("char", "word"):
            length = scores[f"{unit}-T"]
            scores[f"{unit}-R"] = scores[f"{unit}-P"] / length if length else 0.0
        return {name: scores[name] for name in (*ORIGINAL, *ADDED) if name in scores}


_scorer = functools.cache(TextScorer)
# In English these outnumber the accented names and loans, however many a set has.
_COMMON_IN_ENGLISH = frozenset(["the", "of", "and", "to", "is", "for", "with"])


def tokenizer_for(rouge_tokenizer: str, references: Iterable[str]) -> str:
    """Chooses by the references alone, so that every system is scored on the same terms."""
    if rouge_tokenizer not in ("auto", "pegasus"):
        return rouge_tokenizer
    beyond_ascii = english = non_latin = 0
    for word in (word for text in references for word in words.words(text)):
        beyond_ascii += not word.isascii()
        english += word in _COMMON_IN_ENGLISH
        non_latin += words.has_non_latin_words(word)
    if beyond_ascii > english:
        return "unicode"
    return "mixed" if non_latin and rouge_tokenizer == "auto" else "ascii"


_LONGEST_SENTENCE = 600  # In characters. A longer one is taken for text without sentence ends.


def lead(document: str, target: str) -> str:
    """Returns the baseline summary: as many first sentences as the reference has.

    They are on lines of their own only if the reference's are, as a model would write them.
    Of an input without sentence ends, the baseline is as many first words as the reference has.
    """
    found = words.sentences(document)
    first = found[: max(len(words.sentences(target)), 1)]
    has_no_end = len(found) == 1 and not words.ends_with_a_stop(found[0])
    if has_no_end or any(len(sentence) > _LONGEST_SENTENCE for sentence in first):
        return words.as_long_as(document, target)
    return ("\n" if "\n" in target.strip() else " ").join(first)


def scorer_settings(tokenizer: str, sentence_end: str) -> dict[str, Any]:
    # Earlier results have no sentence_rules, so their ROUGE-Lsum is not compared with this.
    by_rules = {"sentence_end": sentence_end, "sentence_rules": "unicode"}
    ends = {"sentence_end": "\n"} if sentence_end == "line_feed" else by_rules
    return {
        "rouge": {"tokenizer": tokenizer, "stemmer": "porter", **ends},
        "bleu": {"average": "examples", **_BLEU},
    }


def library_versions() -> dict[str, str]:
    names = ("rouge-score", "nltk", "sacrebleu", "icu4py")
    return {name: importlib.metadata.version(name) for name in names}


def coverage_and_density(document: Sequence[str], summary: Sequence[str]) -> tuple[float, float]:
    """Measures how much of a summary is copied from its input (Grusky, Naaman and Artzi, 2018).

    Returns the share of words in copied fragments, and a word's mean fragment length.
    """
    # As one string, so that the search for a fragment runs in C.
    text = f" {' '.join(document)} "
    lengths, start = [], 0
    while start < len(summary):
        end, found_at = start, 0
        while end < len(summary):
            found_at = text.find(f" {' '.join(summary[start : end + 1])} ", found_at)
            if found_at < 0:
                break
            end += 1
        lengths.append(end - start)
        start = max(end, start + 1)
    count = max(len(summary), 1)
    return sum(lengths) / count, sum(length**2 for length in lengths) / count


def ngram_share(split: Sequence[str], size: int) -> float:
    """Returns the share of n-grams that occur more than once."""
    if len(set(split)) == len(split):
        return 0.0
    counts = collections.Counter(words.ngrams(split, size))
    return sum(count for count in counts.values() if count > 1) / max(counts.total(), 1)


def consecutive_share(words: Sequence[str]) -> float:
    """Returns the share of words in back-to-back repeats, counted as the original counts them."""
    if len(set(words)) == len(words):
        return 0.0
    words = tuple(words)
    marked: set[int] = set()
    known: set[Sequence[str]] = set()
    for period in range(1, len(words) // 2 + 1):
        start = 0
        while start <= len(words) - 2 * period:
            if known and words[start : start + period] in known:
                start += period
                continue
            end = start + period
            while end < len(words) and words[end] == words[end - period]:
                end += 1
            copies, extra = divmod(end - start, period)
            if copies > 1:
                marked.update(range(start, end))
                known.update(
                    words[at : at + count * period]
                    for count in range(1, copies)
                    for at in range(start, start + extra + 1)
                )
            start = max(start, end - period) + 1
    return len(marked) / max(len(words), 1)

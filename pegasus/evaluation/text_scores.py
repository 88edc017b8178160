"""Every score of one prediction against its reference and input."""

import functools
import importlib.metadata
from typing import Any

import sacrebleu

from pegasus.evaluation import extraction, names, repetition
from pegasus.text import words

_BLEU = {"tokenize": "intl", "smooth_method": "exp", "lowercase": False, "effective_order": True}


class _Tokenizer:
    """rouge-score's own, which sees only a-z and 0-9, or one that agrees with it on those."""

    def __init__(self, unicode: bool) -> None:
        # Late, because NLTK takes seconds to import, and many runs score nothing.
        from nltk.stem import porter
        from rouge_score import tokenize

        self._unicode, self._ascii_words = unicode, tokenize.tokenize
        # Stemming is most of the cost of ROUGE.
        self.stem = functools.lru_cache(maxsize=2**16)(porter.PorterStemmer().stem)

    def tokenize(self, text: str) -> list[str]:
        if not self._unicode:
            return list(self._ascii_words(text, self))
        return [self.stem(w) if w.isascii() and len(w) > 3 else w for w in words.words(text)]


class TextScorer:
    def __init__(self, rouge_tokenizer: str) -> None:
        from rouge_score import rouge_scorer

        self._rouge_tokenizer = rouge_tokenizer
        self._rouge = {
            unicode: rouge_scorer.RougeScorer(names.ROUGE_TYPES, tokenizer=_Tokenizer(unicode))
            for unicode in (False, True)
        }
        self._bleu = sacrebleu.BLEU(**_BLEU)  # type: ignore[arg-type]

    def uses_unicode(self, target: str) -> bool:
        """Looks at the reference alone, so every system is scored on the same terms."""
        if self._rouge_tokenizer == "auto":
            return words.non_latin_share(target) >= 0.5
        return self._rouge_tokenizer == "unicode"

    def score(self, document: str, target: str, prediction: str) -> dict[str, float]:
        """Returns `names.ORIGINAL` and `names.ADDED`."""
        unicode = self.uses_unicode(target)
        scores: dict[str, float] = {"empty-P": float(not prediction.strip())}
        for kind, rouge in self._rouge[unicode].score(target, prediction).items():
            scores |= {f"{kind}-{part}": value for part, value in zip("PRF", rouge, strict=True)}
        for kind, rouge in self._rouge[unicode].score(target, lead(document, target)).items():
            scores[f"lead-{kind}-F"] = rouge.fmeasure

        texts = {"T": target, "P": prediction}
        spaced = {side: words.spaced(text) if unicode else text for side, text in texts.items()}
        scores["bleu"] = self._bleu.corpus_score([spaced["P"]], [[spaced["T"]]]).score
        document_words = words.words(document)
        for side, text in texts.items():
            split = spaced[side].split()
            scores |= {f"char-{side}": len(text), f"word-{side}": len(split)}
            scores |= {f"regs{n}-{side}-token": repetition.ngram_share(split, n) for n in (1, 2, 3)}
            scores[f"regsTCR-{side}-token"] = repetition.consecutive_share(split)
            copied = extraction.coverage_and_density(document_words, words.words(text))
            scores[f"coverage-{side}"], scores[f"density-{side}"] = copied
        for unit in ("char", "word"):
            length = scores[f"{unit}-T"]
            scores[f"{unit}-R"] = scores[f"{unit}-P"] / length if length else 0.0
        return scores


def lead(document: str, target: str) -> str:
    """The baseline: as many of the input's first sentences as the reference has."""
    return "\n".join(words.sentences(document)[: max(len(words.sentences(target)), 1)])


def settings(rouge_tokenizer: str) -> dict[str, Any]:
    return {
        "rouge": {"tokenizer": rouge_tokenizer, "stemmer": "porter", "sentence_end": "\n"},
        "bleu": {"average": "examples", **_BLEU},
    }


def library_versions() -> dict[str, str]:
    return {name: importlib.metadata.version(name) for name in ("rouge-score", "nltk", "sacrebleu")}

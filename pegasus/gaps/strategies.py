"""Which sentences become gaps. Of two with one score, the later wins."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from pegasus.gaps import sentences
from pegasus.gaps.scoring import Scorer
from pegasus.params.pretrain_params import PretrainParams

_IDS_A_SENTENCE = 20  # What greedy_rouge assumes, to bound its candidates.


@dataclasses.dataclass(frozen=True)
class Chooser:
    params: PretrainParams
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

        scorer = Scorer(
            [sentences.terms(text, self.stop_words) for text in texts],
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
    """At least one, if there is one. The product is float32's, as the original's was."""
    return min(count, max(int(np.float32(count) * np.float32(ratio)), 1))


def _greedy(scorer: Scorer, candidates: int, count: int) -> list[int]:
    left = set(range(candidates))
    for _ in range(count):
        _, best = max((scorer.score_with(number), number) for number in left)
        scorer.add(best)
        left.remove(best)
    return [number for number in range(candidates) if number not in left]


def _continuous(scorer: Scorer, candidates: int, count: int) -> list[int]:
    windows = []
    for last in range(candidates):
        if (first := last - count + 1) >= 0:
            windows.append((scorer.score_with(last), first))
        scorer.add(last)
        if first >= 0:
            scorer.remove(first)
    _, first = max(windows)
    return list(range(first, first + count))

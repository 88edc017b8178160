"""The names of the scores. docs/evaluation.md says what each means."""

from collections.abc import Mapping

ROUGE_TYPES = ("rouge1", "rouge2", "rougeL", "rougeLsum")
COMBINED_ROUGE = "rouge-combined"

# T is the target, P the prediction and R their ratio; for ROUGE, R and P are recall and precision.
ROUGE = [f"{kind}-{part}" for kind in ROUGE_TYPES for part in "RPF"]
REPETITION = [f"regs{kind}-{side}-token" for kind in ("1", "2", "3", "TCR") for side in "TP"]
LENGTH = [f"{unit}-{side}" for unit in ("char", "word") for side in "TPR"]
EXTRACTION = [f"{kind}-{side}" for kind in ("coverage", "density") for side in "TP"]
LEAD = [f"lead-{kind}-F" for kind in ROUGE_TYPES]

ORIGINAL = [*ROUGE, "bleu", *REPETITION, *LENGTH]
ADDED = [*EXTRACTION, "empty-P", *LEAD]
LIKELIHOOD = ["loss", "perplexity", "token_accuracy"]
ALL = [*LIKELIHOOD, COMBINED_ROUGE, *ORIGINAL, *ADDED]

HIGHER_IS_BETTER = {*ROUGE, COMBINED_ROUGE, "bleu", "token_accuracy"}
LOWER_IS_BETTER = {"loss", "perplexity", "empty-P", *(n for n in REPETITION if "-P-" in n)}


def combined_rouge(scores: Mapping[str, float]) -> float:
    """What the original ranks checkpoints by."""
    return scores["rouge1-F"] + 2 * scores["rouge2-F"] + scores["rougeL-F"]

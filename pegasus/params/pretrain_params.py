"""The sets for gap-sentence pre-training, and the params that only they have."""

import dataclasses
import math
from typing import Any

from pegasus.errors import UserError
from pegasus.params import presets, registry
from pegasus.params.fields import param
from pegasus.params.public_params import split_patterns
from pegasus.params.schema import Params

_DEV_SHARE = 0.01  # A corpus of documents is large.
_STRATEGIES = (
    "dynamic_rouge",
    "rouge",
    "greedy_rouge",
    "continuous_rouge",
    "random",
    "lead",
    "hybrid",
    "none",
)


def _share(default: float, meaning: str) -> Any:
    return param("shared", default, meaning, at_least=0, at_most=1)


@dataclasses.dataclass(kw_only=True, eq=False)
class PretrainParams(Params):
    max_total_words: int = param(
        "shared", 0, "Above 0, documents are cut to this many words.", at_least=0
    )
    pretrain_target_filter_min: int = param("shared", 0, "Keep only longer targets.", at_least=0)
    parser_strategy: str = param(
        "shared", "dynamic_rouge", "How gaps are chosen.", choices=_STRATEGIES
    )
    parser_masked_sentence_ratio: float = _share(0.45, "Share of sentences that become gaps.")
    parser_masked_words_ratio: float = _share(0.0, "Share of words that are masked.")
    parser_mask_word_by_msk_token_prob: float = _share(0.8, "A chosen word becomes the mask.")
    parser_mask_word_by_random_token_prob: float = _share(0.1, "It becomes random ids.")
    parser_mask_word_by_intact_prob: float = _share(0.1, "It stays.")
    parser_mask_sentence_by_msk_token_prob: float = _share(0.9, "A gap becomes the mask.")
    parser_mask_sentence_by_random_sentence_prob: float = _share(0.0, "It becomes another one.")
    parser_mask_sentence_by_intact_prob: float = _share(0.1, "It stays.")
    parser_mask_sentence_by_remove_prob: float = _share(0.0, "It is deleted.")
    parser_rouge_ngrams_size: int = param(
        "shared", 1, "N-gram length for sentence scores.", at_least=1
    )
    parser_rouge_metric_type: str = param(
        "shared", "F", "The sentence score.", choices=("F", "precision", "recall")
    )
    parser_rouge_compute_option: str = param(
        "shared",
        "standard",
        "How repeated N-grams count.",
        choices=("standard", "deduplicate", "log"),
    )
    parser_rouge_stopwords_filename: str = param(
        "shared", "english", "A file of words that scores ignore; english, or empty."
    )
    parser_rouge_noise_ratio: float = param(
        "shared", 0.2, "Noise on dynamic_rouge's scores.", at_least=0
    )
    parser_dynamic_mask_min_ratio: float = _share(0.33, "Least factor on the share of gaps.")

    def masking(self) -> dict[str, Any]:
        """Returns the values that decide a document's gaps."""
        inherited = Params.__dataclass_fields__.keys() - {"seed"}
        return {k: getattr(self, k) for k in self.__dataclass_fields__ if k not in inherited}

    def validate(self) -> None:
        super().validate()
        if self.pretrain_target_filter_min >= self.max_target_len:
            raise UserError(
                f"pretrain_target_filter_min={self.pretrain_target_filter_min} would leave no "
                f"example. Set it below max_target_len={self.max_target_len}."
            )
        for prefix in ("parser_mask_word_by_", "parser_mask_sentence_by_"):
            total = sum(value for name, value in self.values().items() if name.startswith(prefix))
            if not math.isclose(total, 1, abs_tol=1e-6):
                raise UserError(f"The {prefix}* params add up to {total:g}. Make them add up to 1.")


registry.register_built_in(
    "pegasus_large",
    PretrainParams(
        **split_patterns("tfds_transformed:common_crawl"),
        max_input_len=512,
        max_target_len=256,
        max_decode_len=256,
        train_steps=1_500_000,
        learning_rate=1e-2,
        batch_size=16,
        label_smoothing=0.0,
        beam_alpha=0.6,
        dev_share=_DEV_SHARE,
    ),
)
# In the shapes of the size presets, which can then start from them.
for _size in ("small", "base"):
    _changes: dict[str, Any] = {
        "max_target_len": 256,
        "max_decode_len": 256,
        "learning_rate": 1e-2,
        "label_smoothing": 0.0,
        "beam_alpha": 0.6,
        "dev_share": _DEV_SHARE,
    }
    registry.register_built_in(
        f"pegasus_{_size}", PretrainParams(**presets.SIZES[_size].values() | _changes)
    )

"""The built-in presets. Importing this module registers them."""

import copy
import dataclasses
from typing import Any

from pegasus.params import extensions, overrides
from pegasus.params.public_params import transformer_params
from pegasus.params.schema import Params, PretrainParams


def _register(name: str, defaults: Params) -> None:
    @extensions.PRESETS.register(name, built_in=True)
    def with_overrides(param_overrides: str | None = None) -> Params:
        return overrides.apply(copy.copy(defaults), param_overrides)


def _split_patterns(source: str) -> dict[str, Any]:
    """Returns the three patterns of a TFDS source."""
    return {
        "train_pattern": f"{source}-train",
        "dev_pattern": f"{source}-validation",
        "test_pattern": f"{source}-test",
    }


def _of_size(hidden_size: int, layers: int, learning_rate: float, num_epochs: int) -> Params:
    return Params(
        hidden_size=hidden_size,
        filter_size=4 * hidden_size,
        num_heads=hidden_size // 64,
        num_encoder_layers=layers,
        num_decoder_layers=layers,
        learning_rate=learning_rate,
        num_epochs=num_epochs,
        warmup_ratio=0.05,
        eval_every_ratio=0.1,
        batch_size=16,
        fit_to_data=True,
        precision="auto",
        rouge_sentence_end="punctuation",
    )


_SIZES = {
    "small": _of_size(256, layers=3, learning_rate=1e-2, num_epochs=5),
    "base": _of_size(768, layers=12, learning_rate=5e-3, num_epochs=5),
    # Lower, because a model of this size normally starts from published weights.
    "large": _of_size(1024, layers=16, learning_rate=1e-3, num_epochs=3),
}
for _name, _params in _SIZES.items():
    _register(_name, _params)
# The checkpoint brings the architecture, so the rate must suit weights of any size.
_register(
    "fine_tune",
    dataclasses.replace(
        _SIZES["large"],
        adafactor_relative_rate=False,
        learning_rate_schedule="linear",
        label_smoothing=0.0,
        attention_dropout=0.0,  # It gains nothing here, and a TPU's fused kernel lacks it.
        beam_size=4,
        unfinished_beams_compete=True,
    ),
)
_register(
    "demo",
    Params(
        train_pattern="synthetic:train",
        dev_pattern="synthetic:validation",
        test_pattern="synthetic:test",
        max_input_len=128,
        max_target_len=16,
        max_decode_len=16,
        vocab_size=400,
        hidden_size=64,
        filter_size=128,
        num_heads=4,
        num_encoder_layers=1,
        num_decoder_layers=1,
        train_steps=1000,
        batch_size=32,
        learning_rate=0.01,
        warmup_ratio=0.05,
        rouge_sentence_end="punctuation",
    ),
)

_DEV_SHARE = 0.01  # A corpus of documents is large.
_C4 = "tfds_transformed:common_crawl"


_register(
    "pegasus_large",
    PretrainParams(
        **_split_patterns(_C4),
        max_input_len=512,
        max_target_len=256,
        max_decode_len=256,
        train_steps=1_500_000,
        learning_rate=1e-2,
        batch_size=16,
        label_smoothing=0.0,
        beam_alpha=0.6,
        rouge_tokenizer="pegasus",
        dev_share=_DEV_SHARE,
    ),
)
# These have the shapes of `small` and `base`, which can therefore start from their weights.
for _size in ("small", "base"):
    _changes: dict[str, Any] = {
        "fit_to_data": False,  # A document is cut to fit, and its gaps follow from that.
        "parser_sentence_end": "unicode",
        "max_target_len": 256,
        "max_decode_len": 256,
        "learning_rate": 1e-2,
        "label_smoothing": 0.0,
        "beam_alpha": 0.6,
        "dev_share": _DEV_SHARE,
    }
    _register(f"pegasus_{_size}", PretrainParams(**_SIZES[_size].values() | _changes))


# The original's fine-tuning presets, one for each public corpus.
_COLUMNS = ("max_input_len", "max_output_len", "train_steps", "learning_rate", "batch_size")
_CORPORA = {
    "aeslc": ("tfds:aeslc", 512, 32, 32_000, 1e-4, 8),
    "arxiv": ("tfds:scientific_papers/arxiv", 1024, 256, 500_000, 1e-4, 8),
    "big_patent": ("tfds:big_patent/all", 1024, 256, 50_000, 1e-4, 8),
    "billsum": ("tfds_transformed:billsum", 1024, 256, 180_000, 1e-4, 8),
    "cnn_dailymail": ("tfds:cnn_dailymail", 1024, 128, 210_000, 1e-3, 8),
    "gigaword": ("tfds:gigaword", 128, 32, 300_000, 1e-4, 16),
    "multi_news": ("tfds:multi_news", 1024, 256, 60_000, 1e-4, 8),
    "newsroom": ("tfds:newsroom", 1024, 128, 190_000, 1e-3, 8),
    "pubmed": ("tfds:scientific_papers/pubmed", 1024, 256, 500_000, 1e-4, 8),
    "reddit_tifu_long": ("tfds_transformed:reddit_tifu/long", 1024, 128, 8000, 1e-4, 8),
    "wikihow_all": ("tfds:wikihow/all", 1024, 256, 180_000, 1e-4, 8),
    "xsum": ("tfds:xsum", 1024, 64, 30_000, 1e-4, 8),
}
PUBLIC_CORPORA = (_C4, *(source for source, *_ in _CORPORA.values()))


for _name, (_source, *_row) in _CORPORA.items():
    _register(
        f"{_name}_transformer",
        transformer_params(_split_patterns(_source) | dict(zip(_COLUMNS, _row, strict=True))),
    )

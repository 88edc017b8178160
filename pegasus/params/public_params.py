"""The fine-tuning sets for public corpora, and the way to make one's own."""

from collections.abc import Mapping
from typing import Any

from pegasus.params import overrides, registry
from pegasus.params.schema import Params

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


def transformer_params(patterns: Mapping[str, Any], param_overrides: str | None = None) -> Params:
    """Returns the full-size model's params, changed by `patterns` and then by the overrides.

    `patterns` maps param names to values. It may also hold `max_output_len`, for both
    `max_target_len` and `max_decode_len`, and `eval_steps`, for `eval_max_predictions`.
    """
    params = Params()
    for key, value in patterns.items():
        for name in overrides.meant_by("eval_max_predictions" if key == "eval_steps" else key):
            setattr(params, name, value)
    params.forget_assignments()
    return overrides.apply(params, param_overrides)


def split_patterns(source: str) -> dict[str, Any]:
    """Returns the three patterns of a TFDS source."""
    return {
        "train_pattern": f"{source}-train",
        "dev_pattern": f"{source}-validation",
        "test_pattern": f"{source}-test",
    }


for _name, (_source, *_row) in _CORPORA.items():
    registry.register_built_in(
        f"{_name}_transformer",
        transformer_params(split_patterns(_source) | dict(zip(_COLUMNS, _row, strict=True))),
    )

"""The built-in presets. Importing this module registers them."""

from typing import Any

from pegasus.params.extensions import PRESETS
from pegasus.params.schema import PRESET, Params


def _register(name: str, values: dict[str, Any], pretrains: bool = False) -> None:
    PRESETS.add(name)(lambda: Params(pretrains).replace(f"{PRESET} {name}", **values))


def _split_patterns(source: str) -> dict[str, Any]:
    """Returns the three patterns of a TFDS source."""
    return {
        "train_pattern": f"{source}-train",
        "dev_pattern": f"{source}-validation",
        "test_pattern": f"{source}-test",
    }


def _of_size(hidden_size: int, layers: int) -> dict[str, Any]:
    widths = {"hidden_size": hidden_size, "filter_size": 4 * hidden_size}
    depths = {"num_encoder_layers": layers, "num_decoder_layers": layers}
    return widths | depths | {"num_heads": hidden_size // 64}


_OUR_OWN = {"warmup_ratio": 0.05, "rouge_sentence_end": "punctuation"}
_FOR_ANY_DATA = {
    "eval_every_ratio": 0.1,
    "batch_size": 16,
    "fit_to_data": True,
    "precision": "auto",
}
_SIZES = {
    "small": _of_size(256, 3) | {"learning_rate": 1e-2, "num_epochs": 5},
    "base": _of_size(768, 12) | {"learning_rate": 5e-3, "num_epochs": 5},
    # A lower rate, because a model of this size normally starts from published weights.
    "large": _of_size(1024, 16) | {"learning_rate": 1e-3, "num_epochs": 3},
}
for _name, _values in _SIZES.items():
    _values |= _OUR_OWN | _FOR_ANY_DATA
    _register(_name, _values)
_FINE_TUNING = {
    # The checkpoint brings the architecture, so the rate must suit weights of any size.
    "adafactor_relative_rate": False,
    "learning_rate_schedule": "linear",
    "label_smoothing": 0.0,
    "attention_dropout": 0.0,  # It gains nothing here, and a TPU's fused kernel lacks it.
    "beam_size": 4,
    "unfinished_beams_compete": True,
}
_register("fine_tune", _SIZES["large"] | _FINE_TUNING)
PRESETS.add("calibrate")(
    lambda: (
        PRESETS.find("fine_tune")
        .function()
        .replace(f"{PRESET} calibrate", rank_by="rouge-combined", num_epochs=1)
    )
)
_DEMO = {f"{split}_pattern": f"synthetic:{split}" for split in ("train", "test")} | {
    "dev_pattern": "synthetic:validation",
    "max_input_len": 128,
    "max_target_len": 16,
    "max_decode_len": 16,
    "vocab_size": 400,
    "filter_size": 128,
    "num_heads": 4,
    "train_steps": 1000,
    "batch_size": 32,
    "learning_rate": 0.01,
}
_register("demo", _of_size(64, 1) | _OUR_OWN | _DEMO)

_C4 = "tfds_transformed:common_crawl"
_PRETRAINING = {
    "max_target_len": 256,
    "max_decode_len": 256,
    "learning_rate": 1e-2,
    "label_smoothing": 0.0,
    "beam_alpha": 0.6,
    "dev_share": 0.01,  # A corpus of documents is large.
}
_ORIGINAL = {"train_steps": 1_500_000, "batch_size": 16, "rouge_tokenizer": "pegasus"}
_register("pegasus_large", _split_patterns(_C4) | _PRETRAINING | _ORIGINAL, pretrains=True)
# These have the shapes of `small` and `base`, which can therefore start from their weights. They
# fit nothing to the data, since a document is cut to fit and its gaps follow from that.
for _name in ("small", "base"):
    _values = (
        _SIZES[_name] | _PRETRAINING | {"fit_to_data": False, "parser_sentence_end": "unicode"}
    )
    _register(f"pegasus_{_name}", _values, pretrains=True)

# The original's fine-tuning presets, one for each public corpus.
_COLUMNS = ("max_input_len", "max_target_len", "train_steps", "learning_rate", "batch_size")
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
    _values = _split_patterns(_source) | dict(zip(_COLUMNS, _row, strict=True))
    _values |= {"max_decode_len": _values["max_target_len"], "rouge_tokenizer": "pegasus"}
    _register(f"{_name}_transformer", _values)

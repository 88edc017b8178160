"""The settings of transformers' `generate`, as params and back."""

from collections.abc import Mapping
from typing import Any

from pegasus.params.fields import Value
from pegasus.params.schema import Params

FILE = "generation_config.json"
IDS = {"pad_token_id": 0, "eos_token_id": 1, "decoder_start_token_id": 0}
PARAMS = (
    *("max_decode_len", "min_decode_len", "no_repeat_ngram_size", "temperature", "top_k", "top_p"),
    *("beam_size", "beam_start", "beam_alpha", "beam_min", "beam_max", "unfinished_beams_compete"),
)
# Those that we have no param for, each with the value at which it does nothing.
_UNSUPPORTED = {
    "repetition_penalty": 1,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "num_beam_groups": 1,
    "typical_p": 1,
    **dict.fromkeys(["bad_words_ids", "suppress_tokens", "begin_suppress_tokens"], None),
    **dict.fromkeys(["forced_bos_token_id", "sequence_bias", "min_p"], None),
}


def ignored(settings: Mapping[str, Any]) -> list[str]:
    return [name for name, idle in _UNSUPPORTED.items() if settings.get(name) not in (None, idle)]


def to_params(settings: Mapping[str, Any]) -> dict[str, Value]:
    given = {name: value for name, value in settings.items() if value is not None}
    values: dict[str, Value] = {
        "beam_size": given.get("num_beams", 1),
        "beam_start": 0,  # Which makes our length penalty theirs.
        "unfinished_beams_compete": True,
        "beam_alpha": given.get("length_penalty", 1.0),
        "no_repeat_ngram_size": given.get("no_repeat_ngram_size", 0),
    }
    # Their lengths count the id that the decoder starts from, and an EOS that is forced.
    most = given.get("max_new_tokens", given.get("max_length", 1) - 1)
    most = max(most - ("forced_eos_token_id" in given), 0) or Params.max_decode_len
    least = given.get("min_new_tokens", max(given.get("min_length", 0) - 1, 0))
    values |= {"max_target_len": most, "max_decode_len": most, "min_decode_len": min(least, most)}
    if given.get("do_sample"):
        top_p = given.get("top_p", 1.0) % 1
        values |= {"temperature": given.get("temperature", 1.0), "top_p": top_p}
        values["top_k"] = 0 if top_p else given.get("top_k", 50)
    return values


def from_params(params: Params) -> dict[str, Any]:
    settings: dict[str, Any] = IDS | {
        "max_new_tokens": params.max_decode_len,
        "min_new_tokens": params.min_decode_len,
        "no_repeat_ngram_size": params.no_repeat_ngram_size,
        "num_beams": params.beam_size,
    }
    if params.beam_size > 1:
        # "never" goes on until no live beam can win, as our search does.
        settings |= {"length_penalty": params.beam_alpha, "early_stopping": "never"}
    if params.temperature:
        settings |= {"do_sample": True, "temperature": params.temperature, "top_k": params.top_k}
        settings["top_p"] = params.top_p or 1.0
    return settings

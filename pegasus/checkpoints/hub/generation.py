"""Converts between the settings of transformers' `generate` and our decoding params."""

from collections.abc import Mapping
from typing import Any

from pegasus.models.interface import Unsupported
from pegasus.params.fields import Value
from pegasus.params.schema import CHECKPOINT, Params
from pegasus.text.vocabulary import SpecialIds

FILE = "generation_config.json"
PARAMS = (
    *("max_decode_len", "min_decode_len", "no_repeat_ngram_size", "temperature", "top_k", "top_p"),
    *("beam_size", "beam_start", "beam_alpha", "beam_min", "beam_max", "unfinished_beams_compete"),
    *("repetition_penalty", "force_eos", "search_rules", "beam_early_stopping"),
)
_IDS = {
    "pad_id": "pad_token_id",
    "eos_id": "eos_token_id",
    "start_id": "decoder_start_token_id",
    "forced_first_id": "forced_bos_token_id",
}
# The search of `generate`, in the params that it has no setting for.
SEARCH: dict[str, Value] = {
    "search_rules": "transformers",
    "beam_start": 0,  # This makes our length penalty equal theirs.
    "unfinished_beams_compete": True,
}
_EARLY_STOPPING: dict[str, object] = {"never": "never", "always": True, "heuristic": False}
# The settings that we have no param for, by the value at which they do nothing.
_IDLE_AT_1 = """
    encoder_repetition_penalty guidance_scale num_beam_groups num_return_sequences typical_p
""".split()  # noqa: SIM905
_IDLE_AT_0 = """
    bad_words_ids begin_suppress_tokens constraints diversity_penalty dola_layers epsilon_cutoff
    encoder_no_repeat_ngram_size eta_cutoff exponential_decay_length_penalty force_words_ids
    forced_decoder_ids max_time min_p penalty_alpha renormalize_logits sequence_bias stop_strings
    suppress_tokens token_healing top_h watermarking_config
""".split()  # noqa: SIM905


def ignored(settings: Mapping[str, Any], eos_id: object) -> list[str]:
    """Names the settings that would change a summary, and that decoding here lacks."""
    names = [name for name in _IDLE_AT_1 if settings.get(name) not in (None, 1)]
    names += filter(settings.get, _IDLE_AT_0)
    forces_another = settings.get("forced_eos_token_id") not in (None, eos_id, [eos_id])
    return names + ["forced_eos_token_id"] * forces_another


def special_ids(settings: Mapping[str, Any]) -> dict[str, Value]:
    values: dict[str, Value] = {"other_eos_ids": ""}
    for ours, theirs in _IDS.items():
        given = settings.get(theirs)
        if isinstance(given, list):
            if not given or (len(set(given)) > 1 and ours != "eos_id"):
                raise Unsupported(f"{theirs}={given!r:.40}")
            given, *others = dict.fromkeys(given)
            values |= {"other_eos_ids": " ".join(map(str, others))} if others else {}
        values[ours] = getattr(Params, ours) if given is None else given
    return values


def special_settings(params: Params) -> dict[str, Any]:
    ids = {theirs: params[ours] for ours, theirs in _IDS.items() if params[ours] >= 0}
    if params.is_decoder_only:
        ids["bos_token_id"] = ids.pop("decoder_start_token_id")
    ends = SpecialIds.from_params(params).ends
    return ids | ({"eos_token_id": list(ends)} if len(ends) > 1 else {})


def to_params(settings: Mapping[str, Any], eos_id: object) -> dict[str, Value]:
    given = {name: value for name, value in settings.items() if value is not None}
    stops = {theirs: ours for ours, theirs in _EARLY_STOPPING.items()}
    values: dict[str, Value] = {
        **SEARCH,
        "beam_size": given.get("num_beams", 1),
        "beam_alpha": given.get("length_penalty", 1.0),
        "beam_early_stopping": stops[given.get("early_stopping", False)],
        "no_repeat_ngram_size": given.get("no_repeat_ngram_size", 0),
        "repetition_penalty": given.get("repetition_penalty", 1.0),
        "force_eos": given.get("forced_eos_token_id") in (eos_id, [eos_id]),
    }
    # Their max_length and min_length count the id that the decoder starts from.
    most = given.get("max_new_tokens", given.get("max_length", 1) - 1) or Params.max_decode_len
    least = given.get("min_new_tokens", max(given.get("min_length", 0) - 1, 0))
    values |= {"max_target_len": most, "max_decode_len": most, "min_decode_len": min(least, most)}
    if given.get("do_sample"):
        values |= {"temperature": given.get("temperature", 1.0), "top_k": given.get("top_k", 50)}
        values["top_p"] = given.get("top_p", 1.0) % 1
    return values


def with_transformers_search(params: Params, published: Mapping[str, Any]) -> Params:
    """Returns the params of a new run whose search `generate` can repeat on its export.

    `published` are the params of the model that the run starts from. What the user set stays.
    """
    if not params.is_unset("search_rules") and params.search_rules != "transformers":
        return params
    search = {
        **SEARCH,
        "beam_early_stopping": "heuristic",  # The default of `generate`.
        # An adapter's generation config cannot turn off the EOS that its base model forces.
        "force_eos": published.get("force_eos", False),
    }
    return params.fill(CHECKPOINT, search)


def to_settings(params: Params, eos_id: int) -> dict[str, Any]:
    """Names idle settings too, since `generate` fills an adapter's gaps from its base model."""
    settings: dict[str, Any] = {
        "max_new_tokens": params.max_decode_len,
        "min_new_tokens": params.min_decode_len,
        "no_repeat_ngram_size": params.no_repeat_ngram_size,
        "num_beams": params.beam_size,
        "repetition_penalty": params.repetition_penalty,
        "do_sample": params.temperature > 0,
    }
    if params.force_eos:
        settings["forced_eos_token_id"] = eos_id
    if params.beam_size > 1:
        settings["length_penalty"] = params.beam_alpha
        settings["early_stopping"] = _EARLY_STOPPING[params.beam_early_stopping]
    if params.temperature:
        settings |= {"temperature": params.temperature, "top_k": params.top_k}
        settings["top_p"] = params.top_p or 1.0
    return settings

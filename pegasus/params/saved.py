"""Params as a run records them."""

import copy
import re
from collections.abc import Iterable, Mapping
from typing import Any

from pegasus import redaction
from pegasus.errors import UserError
from pegasus.params import fields, overrides
from pegasus.params.extensions import DATASETS
from pegasus.params.schema import (
    ARCHITECTURE,
    DEPTHS,
    EXTENDS,
    INPUT_FORM,
    LENGTHS,
    Params,
    PretrainParams,
    reads,
)

# The fine_tune preset's rate ruins a BART in one step, since its norms follow the sums.
_FINE_TUNE_RATE, _BART_RATE = 1e-3, 3e-5
# A value that some presets have, and the values of a saved run that it does not replace.
_FOR_NEW_RUNS = {
    "precision": ("auto", ("", "float32")),
    "attention_dropout": (0.0, (-1.0,)),
    "target_lists": ("auto", ("sentences",)),
    "end_cut_targets": (False, (True,)),
    "parser_sentence_end": ("unicode", ("pegasus",)),
}
_COLUMN_NAMES = ("input_field", "input_template", "target_field", "reference_fields")
# What a run with fit_to_data chooses when it begins.
_FITTED = (
    *(*LENGTHS, "no_repeat_ngram_size", "search_rules", "force_eos"),
    *("beam_start", "beam_early_stopping", "unfinished_beams_compete"),
)


def recorded(params: Params) -> dict[str, Any]:
    """Returns every value but the credentials."""
    values = {}
    for name, value in params.values().items():
        if name.endswith("_pattern"):
            values[name] = without_credentials(value)
        elif "." not in name or not isinstance(value, str):
            values[name] = value
        elif not redaction.is_secret(name, value):
            values[name] = redaction.redacted(value)
    return values


def without_credentials(pattern: str) -> str:
    """Redacts a registered data set's pattern. Other patterns are paths, which must stay exact."""
    kinds = re.findall(r"(?:^|(?<=[:+]))\s*([^:+]+)(?=:)", pattern)
    return redaction.redacted(pattern) if any(map(DATASETS.is_a_users, kinds)) else pattern


def upgraded(values: Mapping[str, Any], format_version: int) -> dict[str, Any]:
    """Returns the params of a stored run in today's terms."""
    values = dict(values)
    if format_version < 3:
        values.setdefault("end_cut_targets", True)
        if any(map(values.get, _COLUMN_NAMES)):
            values["field_fallback"] = True
        if values.get("target_lists", "auto") == "auto":
            values["target_lists"] = "sentences"
        # 1000 was the default rather than a user's limit, and 0 meant all in the trainer too.
        if (limit := values.get("eval_max_predictions")) in (1000, 0):
            values["eval_max_predictions"] = 0 if limit else -1
        # Format 1 lacks this param, and has the original's value.
        is_the_originals = values.get("rouge_sentence_end", "line_feed") == "line_feed"
        if is_the_originals and values.get("rouge_tokenizer") == "auto":
            values["rouge_tokenizer"] = "pegasus"
    return values


def restored(values: Mapping[str, Any]) -> Params:
    params = Params() if "parser_strategy" not in values else PretrainParams()
    for name, value in values.items():
        if "." in name and not params.has(name):
            vars(params)[name] = value  # A run can be used without its schedule's or data's module.
        else:
            vars(params)[name] = fields.checked(params.field(name), value, is_saved=True)
    if "rouge_sentence_end" not in values and params.encoder_type == "sentencepiece":
        params.rouge_sentence_end = "punctuation"  # This model cannot write a line feed.
    params.forget_assignments()
    return params


def differences(params: Params, saved: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Returns the present and the saved value of each param that changes what a run means."""
    found = {}
    for name, value in recorded(params).items():
        field = params.field(name)
        before = saved.get(name, field.default)  # A param that is newer than the run.
        if value != before and not field.metadata["free"]:
            found[name] = value, before
    return found


def with_own_defaults(params: Params, saved: Mapping[str, Any]) -> Params:
    """Returns a copy in which a run keeps what it had, where only a preset asks for other."""
    is_fitted = params.fit_to_data and saved.get("fit_to_data")
    params = _with_saved_tokens(params, saved)
    params = params.with_unset({name: saved[name] for name in _FITTED} if is_fitted else {})
    for name, (of_presets, kept) in _FOR_NEW_RUNS.items():
        is_presets = getattr(params, name, None) == of_presets and name not in params.assigned
        if is_presets and (own := saved.get(name, params.field(name).default)) in kept:
            vars(params)[name] = own
    if saved.get("field_fallback") and "field_fallback" not in params.assigned:
        # A column that is named anew has to be there.
        is_same = all(getattr(params, name) == saved.get(name, "") for name in _COLUMN_NAMES)
        vars(params)["field_fallback"] = is_same
    return params


def _with_saved_tokens(params: Params, saved: Mapping[str, Any]) -> Params:
    """Returns a copy that lists the saved tokens before any others, since their ids are taken."""
    params, spelled = copy.copy(params), saved.get("add_tokens", "")
    if had := restored({"add_tokens": spelled}).added_tokens:
        new = [token.replace("\n", "\\n") for token in params.added_tokens if token not in had]
        vars(params)["add_tokens"] = " ".join([spelled, *new])
    return params


def extended(saved: Mapping[str, Any], params: Params) -> dict[str, Any]:
    """Returns a checkpoint's params with what a warm start may change: tokens, parts or depth."""
    values = dict(saved)
    old, new = saved.get("model_name", Params.model_name), params.model_name
    if EXTENDS.get(new) == old:
        differing = (name for name in ARCHITECTURE if reads(old, name) != reads(new, name))
        values |= {name: getattr(params, name) for name in ("model_name", *differing)}
    if params.shrink:
        values |= {name: getattr(params, name) for name in DEPTHS if name in params.assigned}
    had = restored({"add_tokens": saved.get("add_tokens", "")}).added_tokens
    if params.added_tokens[: len(had)] == had:
        values["add_tokens"] = params.add_tokens
    return values


def with_architecture(params: Params, saved: Mapping[str, Any], names: Iterable[str]) -> Params:
    """Returns a copy with the saved value of each of the `names` that the user has not set."""
    result = _with_saved_tokens(params, saved)
    saved = extended(saved, result)
    for name in set(names) - params.assigned:
        if name in ARCHITECTURE or params.is_unset(name):
            vars(result)[name] = saved.get(name, params.field(name).default)
    if result.model_name != params.model_name:  # A user's model has params of its own.
        own = (name for name in saved if name.startswith(f"{result.model_name}."))
        vars(result).update({name: saved[name] for name in own if name not in params.assigned})
    if params.fit_to_data and (most := result.learned_positions):
        result = result.with_unset({name: min(getattr(result, name), most) for name in LENGTHS})
    return result


def adopted(params: Params, saved: Mapping[str, Any], owner: str) -> Params:
    """Gives the params a published model's architecture and form of input, or refuses them."""
    result = with_architecture(params, saved, (*ARCHITECTURE, *INPUT_FORM))
    saved = extended(saved, result)
    for name in ARCHITECTURE:
        given, theirs = getattr(result, name), saved.get(name, params.field(name).default)
        if given != theirs:
            is_shallower = name in DEPTHS and given < theirs
            more = " To start from some of its layers, set shrink=true." * is_shallower
            raise UserError(
                f"{owner} has {name}={overrides.spell(theirs)}, not {overrides.spell(given)}. "
                f"Remove {name} from the overrides or the config.{more}"
            )
    is_presets = "learning_rate" not in params.assigned and not params.adafactor_relative_rate
    is_ruinous = params.learning_rate == _FINE_TUNE_RATE and not params.lora_rank
    if result.model_name == "bart" and is_presets and is_ruinous:
        result.learning_rate = _BART_RATE
    result.forget_assignments(but=params.assigned)
    result.validate()
    result.for_evaluation().validate()
    return result

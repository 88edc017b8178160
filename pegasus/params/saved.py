"""Params as a run records them."""

import re
from collections.abc import Mapping
from typing import Any

from pegasus import redaction
from pegasus.params import resolver, schema
from pegasus.params.extensions import DATASETS, OBJECTIVES, OPTIMIZERS
from pegasus.params.schema import Params

# What use_float16=true meant, which stored runs and configs may hold.
FLOAT16 = {"precision": "float16", "eval.precision": ""}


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
        if any(map(values.get, resolver.COLUMN_NAMES)):
            values["field_fallback"] = True
        if values.get("target_lists", "auto") == "auto":
            values["target_lists"] = "sentences"
        # 1000 was the default rather than a user's limit, and 0 meant all in the trainer too.
        if (limit := values.get("eval_max_predictions")) in (1000, 0):
            values["eval_max_predictions"] = 0 if limit else -1
        # This was the default rather than a user's choice.
        if values.get("faithfulness_model") == "hf:google/flan-t5-base":
            values["faithfulness_model"] = schema.declaration("faithfulness_model").default
        # Format 1 lacks this param, and has the original's value.
        is_the_originals = values.get("rouge_sentence_end", "line_feed") == "line_feed"
        if is_the_originals and values.get("rouge_tokenizer") == "auto":
            values["rouge_tokenizer"] = "pegasus"
    return values


def restored(values: Mapping[str, Any], origin: str = schema.RUN) -> Params:
    values = dict(values)
    for name in ("bfloat16", "float16"):
        if values.pop(f"use_{name}", False):
            values = FLOAT16 | values | {"precision": name}
    if values.get("encoder_type") == "sentencepiece":  # This model cannot write a line feed.
        values.setdefault("rouge_sentence_end", "punctuation")
    return Params(pretrains="parser_strategy" in values).replace(origin, **values)


def differences(params: Params, saved: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Returns the present and the saved value of each param that changes what a run means."""
    found, unused = {}, set[str]()
    # A run records these too, but their defaults must be free to change.
    for registry in OPTIMIZERS, OBJECTIVES:
        unused.update(*(entry.params for entry in registry.all().values()))
        unused -= registry.find(params.choice(registry)).params.keys()
    for name, value in recorded(params).items():
        param = schema.declaration(name)
        before = saved.get(name, param.default)  # A param that is newer than the run.
        is_free = param.mutable_on_resume or param.use == "evaluation" or name in unused
        if value != before and not is_free:
            found[name] = value, before
    return found

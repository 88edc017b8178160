"""Makes a preset in the way that programs written for the original PEGASUS do."""

from collections.abc import Mapping
from typing import Any

from pegasus.params import overrides, resolver
from pegasus.params.schema import PRESET, Params

_MEANT = {
    "max_output_len": ("max_target_len", "max_decode_len"),
    "eval_steps": ("eval_max_predictions",),
}


def transformer_params(patterns: Mapping[str, Any], param_overrides: str | None = None) -> Params:
    """Returns the full-size model's params, changed by `patterns` and then by the overrides.

    `patterns` maps param names to values. It may also hold `max_output_len`, for both
    `max_target_len` and `max_decode_len`, and `eval_steps`, for `eval_max_predictions`.
    """
    params = Params(rouge_tokenizer="pegasus")
    for key, value in patterns.items():
        params = resolver.assign(params, dict.fromkeys(_MEANT.get(key, [key]), value), PRESET)
    return resolver.AssignableParams(resolver.override(params, overrides.parse(param_overrides)))

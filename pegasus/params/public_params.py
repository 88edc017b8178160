"""Makes a preset in the way that programs written for the original PEGASUS do."""

from collections.abc import Mapping
from typing import Any

from pegasus.params import overrides
from pegasus.params.schema import Params


def transformer_params(patterns: Mapping[str, Any], param_overrides: str | None = None) -> Params:
    """Returns the full-size model's params, changed by `patterns` and then by the overrides.

    `patterns` maps param names to values. It may also hold `max_output_len`, for both
    `max_target_len` and `max_decode_len`, and `eval_steps`, for `eval_max_predictions`.
    """
    params = Params(rouge_tokenizer="pegasus")
    for key, value in patterns.items():
        for name in overrides.meant_by("eval_max_predictions" if key == "eval_steps" else key):
            setattr(params, name, value)
    params.forget_assignments()
    return overrides.apply(params, param_overrides)

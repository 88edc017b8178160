"""Params as a run records them."""

from collections.abc import Mapping
from typing import Any

from pegasus import redaction
from pegasus.params.pretrain_params import PretrainParams
from pegasus.params.schema import Params


def recorded(params: Params) -> dict[str, Any]:
    """Returns every value but the credentials."""
    return {
        name: redaction.redacted(value) if isinstance(value, str) else value
        for name, value in params.values().items()
        if not redaction.is_secret(name, value)
    }


def restored(values: Mapping[str, Any]) -> Params:
    params = Params() if "parser_strategy" not in values else PretrainParams()
    for name, value in values.items():
        if "." in name and not params.has(name):
            vars(params)[name] = value  # A run can be used without its schedule's or data's module.
        else:
            setattr(params, name, value)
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

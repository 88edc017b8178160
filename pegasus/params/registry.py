"""Param sets by name."""

import copy
import importlib
from collections.abc import Callable
from typing import TypeVar

from pegasus.errors import UserError, suggest
from pegasus.params import overrides
from pegasus.params.schema import Params

# Takes an override string or None.
ParamsFunction = Callable[..., Params]
_Function = TypeVar("_Function", bound=ParamsFunction)

_built_in: dict[str, ParamsFunction] = {}
_registered: dict[str, ParamsFunction] = {}


def register(name: str) -> Callable[[_Function], _Function]:
    """Decorates a function from an override string, or None, to a param set."""

    def decorate(function: _Function) -> _Function:
        if name in _registered:
            raise UserError(f'A param set "{name}" is registered already. Choose another name.')
        _registered[name] = function
        return function

    return decorate


def register_built_in(name: str, defaults: Params) -> None:
    """A user's set of the same name wins, so adding a built-in one breaks nobody."""

    def with_overrides(param_overrides: str | None = None) -> Params:
        return overrides.apply(copy.copy(defaults), param_overrides)

    _built_in[name] = with_overrides


def get_params(name: str) -> ParamsFunction:
    """Returns the function registered as `name`."""
    functions = all_sets()
    if name not in functions:
        raise UserError(
            f'There is no param set "{name}". {suggest(name, functions)} '
            "`pegasus params` lists them."
        )
    return functions[name]


def all_sets() -> dict[str, ParamsFunction]:
    importlib.import_module("pegasus.params.all_params")
    return _built_in | _registered

"""Registries of functions by name, and the import of the modules that add to them.

A registered function's keyword-only arguments become params, named NAME.ARGUMENT. A built-in
component is a dataclass, whose fields made by `param` become params under their own names.
"""

import contextlib
import dataclasses
import functools
import importlib
import importlib.util
import inspect
import os
import pkgutil
import re
import sys
import sysconfig
import textwrap
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from pegasus import environment
from pegasus.errors import Failure, UserError, suggest
from pegasus.params.fields import Param, Use, declared

Function = TypeVar("Function", bound=Callable[..., Any])

EVALUATION_PREFIX = "eval."
_NOT_THEIRS = (
    "<",
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    *map(sysconfig.get_path, ("stdlib", "purelib")),
)
_TYPES = {kind.__name__: kind for kind in (bool, int, float, str)}


@dataclasses.dataclass(frozen=True)
class Extension:
    function: Any
    params: dict[str, Param]
    engines: tuple[str, ...] = ("tensorflow", "jax")  # Those that a model runs on.
    direction: str = ""  # Of a user's metric: max or min, whichever is better.

    def given(self, values: Mapping[str, Any]) -> Callable[..., Any]:
        """Returns the function with its own params filled in."""
        own = {n.rpartition(".")[2]: values.get(n, p.default) for n, p in self.params.items()}
        return functools.partial(self.function, **own)


class Registry:
    def __init__(
        self, kind: str, home: str = "", chosen_by: str = "", use: Use = "training"
    ) -> None:
        """The built-in entries are in the module `home`, or in any module of that package."""
        self.kind, self._home, self.chosen_by, self._use = kind, home, chosen_by, use
        self._built_in: dict[str, Extension] = {}
        self._registered: dict[str, Extension] = {}

    def built_in(self) -> dict[str, Extension]:
        if self._home:
            _import_all(f"pegasus.{self._home}")
        return self._built_in

    def all(self) -> dict[str, Extension]:
        """Returns every entry. A user's replaces a built-in one, so new built-ins break nothing."""
        return self.built_in() | self._registered

    def is_a_users(self, name: str) -> bool:
        return name in self._registered

    def add(self, name: str) -> Callable[[Function], Function]:
        """Decorates a built-in function or component."""

        def decorate(function: Function) -> Function:
            is_component = dataclasses.is_dataclass(function)
            params = declared(function, self._use) if is_component else self._own(name, function)
            self._built_in[name] = Extension(function, params)
            return function

        return decorate

    def register(self, name: str, **about: Any) -> Callable[[Function], Function]:
        """Decorates a user's function. It replaces one of that name, so a cell can run again."""
        if not isinstance(name, str):
            raise UserError(f'A {self.kind} needs a name. Pass one to the decorator, as ("mine").')

        def decorate(function: Function) -> Function:
            params = self._own(name, function)
            replaced = self._registered[name].params if name in self._registered else {}
            for taken in params.keys() & own_params().keys() - replaced.keys():
                raise UserError(f"The param {taken} is registered already. Choose another name.")
            self._registered[name] = Extension(function, params, **about)
            return function

        return decorate

    def find(self, name: str) -> Extension:
        if name not in (entries := self.all()):
            is_open = self in (DATASETS, MODELS, SCHEDULES, CALLBACKS, METRICS)
            own = " For one of your own, pass --import_modules." * is_open
            raise UserError(f'There is no {self.kind} "{name}". {suggest(name, entries)}{own}')
        return entries[name]

    def _own(self, name: str, function: Callable[..., Any]) -> dict[str, Param]:
        is_mutable = self in (CALLBACKS, METRICS)
        return {
            own: Param(default, f"Of {name}.", name=own, mutable_on_resume=is_mutable)
            for own, default in _own_defaults(name, function).items()
        }


PRESETS = Registry("preset", "params.all_params")
DATASETS = Registry("data set")
CALLBACKS = Registry("callback")
METRICS = Registry("metric", "evaluation.metrics", use="evaluation")
MODELS = Registry("model", "models", "model_name", "architecture")
SCHEDULES = Registry("schedule", "optim", "learning_rate_schedule")
OPTIMIZERS = Registry("optimizer", "optim", "optimizer_name")
OBJECTIVES = Registry("objective", "objectives", "objective")
CHOSEN = MODELS, SCHEDULES, OPTIMIZERS, OBJECTIVES  # A param chooses one entry of each.


@functools.cache
def _import_all(name: str) -> None:
    for module in pkgutil.iter_modules(getattr(importlib.import_module(name), "__path__", [])):
        importlib.import_module(f"{name}.{module.name}")


def own_params() -> dict[str, Param]:
    """Returns every param that an entry of a registry has declared."""
    registries = *CHOSEN, METRICS, PRESETS, DATASETS, CALLBACKS
    return {n: p for r in registries for entry in r.all().values() for n, p in entry.params.items()}


@contextlib.contextmanager
def blamed(what: str) -> Iterator[None]:
    """Reports a failure of a user's code with its place, and without the trainer's frames."""
    try:
        yield
    except (UserError, Failure, MemoryError):
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [frame for frame in frames if not frame.filename.startswith(_NOT_THEIRS)]
        place = f" at {theirs[-1].filename}, line {theirs[-1].lineno}" if theirs else ""
        cause = textwrap.shorten(f"{type(error).__name__}: {error}", 500)
        raise UserError(
            f"{what} failed{place}: {cause}. Pass --verbosity=1 for the traceback."
        ) from error


def _own_defaults(name: str, function: Callable[..., Any]) -> dict[str, Any]:
    arguments = inspect.signature(function).parameters.values()
    defaults = {}
    for argument in (a for a in arguments if a.kind is a.KEYWORD_ONLY):
        param, default = f"{name}.{argument.name}", argument.default
        if not re.fullmatch(r"[A-Za-z]\w*", name) or param.startswith(EVALUATION_PREFIX):
            raise UserError(
                f"Overrides could not reach {param}. Choose a name of letters, digits and _ other "
                'than "eval".'
            )
        # The annotation is text under `from __future__ import annotations`.
        annotated = getattr(argument.annotation, "__name__", argument.annotation)
        kind = _TYPES.get(str(annotated), type(default))
        is_whole_for_a_float = kind is float and type(default) is int
        if kind not in _TYPES.values() or not (type(default) is kind or is_whole_for_a_float):
            raise UserError(f"Give {param} a default of its type: bool, int, float or str.")
        defaults[param] = kind(default)
    return defaults


def import_modules(entries: Iterable[str]) -> list[str]:
    """Imports modules by name or by the path of a .py file, and returns their names."""
    environment.set_defaults()  # A module may import TensorFlow before we do.
    return [_import(entry.strip()) for entry in entries if entry.strip()]


def _import(entry: str) -> str:
    directory, name = "", entry
    if entry.endswith(".py"):
        directory, name = os.path.split(os.path.expanduser(entry).removesuffix(".py"))
    # It goes last, so that a stray file there cannot take the place of a library.
    if (directory := os.path.abspath(directory)) not in sys.path:
        sys.path.append(directory)
    with blamed(f"Importing {entry}"):
        top = name.partition(".")[0]
        found = importlib.util.find_spec(top) if top else None
        if not found or (entry.endswith(".py") and not os.path.isfile(f"{directory}/{name}.py")):
            raise UserError(
                f'--import_modules: there is no "{entry}". Name a .py file, or a module in the '
                "working directory or on PYTHONPATH."
            )
        own = os.path.join(directory, f"{top}.py")
        if os.path.isfile(own) and os.path.realpath(found.origin or "") != os.path.realpath(own):
            raise UserError(f'Python has a module "{top}" already. Rename {own}.')
        importlib.import_module(name)
    return name

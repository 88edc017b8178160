"""Imports the modules that --import_modules names. Nothing that a run or config says is run."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Iterable

from pegasus import environment
from pegasus.errors import UserError
from pegasus.params import extensions


def import_all(entries: Iterable[str]) -> list[str]:
    """Takes names of modules or paths of .py files. Returns the names."""
    environment.set_defaults()  # A module may import TensorFlow before we do.
    return [_import(entry.strip()) for entry in entries if entry.strip()]


def _import(entry: str) -> str:
    directory, name = "", entry
    if entry.endswith(".py"):
        directory, name = os.path.split(os.path.expanduser(entry).removesuffix(".py"))
    # Last, so that a stray file there cannot take the place of a library.
    if (directory := os.path.abspath(directory)) not in sys.path:
        sys.path.append(directory)
    with extensions.blamed(f"Importing {entry}"):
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

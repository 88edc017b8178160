"""Finds the files that params or a run name, so that no output replaces one."""

import contextlib
import json
import os
from collections.abc import Iterable, Mapping
from typing import Any

from pegasus import files, text_files
from pegasus.checkpoints.hub import PREFIX, is_hub_model
from pegasus.checkpoints.run_directory import RunDirectory
from pegasus.data import sources
from pegasus.errors import Outage, UserError

_FILE_PARAMS = ("vocab_filename", "parser_rouge_stopwords_filename")


def of_params(values: Mapping[str, Any], directory: str = "") -> list[files.Path]:
    """Relative paths start at `directory`. The params of a user's module may be paths too."""
    found = []
    for name, value in values.items():
        if name.endswith("_pattern") and value:
            found += sources.files_of(value, directory)
        elif name in ("teacher", "faithfulness_model") and value:
            found += _own_files(value, directory)
        elif (name in _FILE_PARAMS or "." in name) and isinstance(value, str):
            found += at([value], directory)
    return found


def of_patterns(patterns: Iterable[str | None]) -> list[files.Path]:
    """A pattern may also be the plain name of a file of any kind."""
    named = list(filter(None, patterns))
    return [*at(named), *(file for pattern in named for file in sources.files_of(pattern))]


def of_eval_sets(entries: Iterable[str], directory: str = "") -> list[files.Path]:
    patterns = filter(None, (entry.partition("=")[2] for entry in entries))
    return [file for pattern in patterns for file in sources.files_of(pattern, directory)]


def of_model(location: str, directory: str = "") -> list[files.Path]:
    """Takes a run's directory, a checkpoint's prefix, or hf:DIRECTORY."""
    if not location:
        return []
    (path,) = at([location.removeprefix(PREFIX)], directory)
    if is_hub_model(location) or (path / "export.json").exists():
        return files.named(path, "*")
    if path.is_dir():
        return of_run(RunDirectory(path))
    return [*files.named(path.parent, f"{path.name}*"), *of_run(RunDirectory(path.parent))]


def _own_files(location: str, directory: str) -> list[files.Path]:
    """Leaves out what that model's own params name, since two runs may name each other."""
    found = []
    for path in at([location.removeprefix(PREFIX)], directory):
        # A run is used without its teacher, and no output can be written where nothing is reached.
        with contextlib.suppress(UserError, Outage):
            run = RunDirectory(path if path.is_dir() else path.parent)
            found += files.named(path, "*") if is_hub_model(location) else run.own_files()
    return found


def of_run(run: RunDirectory) -> list[files.Path]:
    """Returns the run's own files, and those that any start of it has named."""
    found = [*run.own_files(), *of_params(run.saved_params() or {})]
    for start in files.named(run.path / "starts", "*"):
        found += files.named(start, "*")
        # The record is only for people to read, so a damaged one stops nothing.
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError, UserError):
            about = json.loads((start / "start.json").read_bytes())
            directory = (
                about["working_directory"] if os.path.isdir(about["working_directory"]) else ""
            )
            found += of_params(about["params"], directory)
            found += of_command(about["command"], directory)
    return found


def of_command(arguments: Iterable[str], directory: str = "") -> list[files.Path]:
    """Returns the flag files, configs, modules and evaluation sets that a command line names."""
    found, rest = list[files.Path](), list(arguments)
    while rest:
        flag, equals, value = rest.pop(0).lstrip("-").partition("=")
        if flag not in ("flagfile", "config", "import_modules", "eval_sets"):
            continue
        value = value if equals or not rest else rest.pop(0)
        if flag == "eval_sets":
            found += of_eval_sets(value.split(","), directory)
        elif flag == "import_modules":
            modules = (entry.strip().removesuffix(".py") for entry in value.split(","))
            found += at([f"{module}.py" for module in modules], directory)
        elif (named := at([value], directory)) and named[0] not in found:
            found += named
            if flag == "flagfile" and os.path.isfile(named[0]):
                text, _ = text_files.text_and_encoding(named[0].read_bytes(), "")
                rest += map(str.strip, text.splitlines())
    return found


def at(locations: Iterable[str], directory: str = "") -> list[files.Path]:
    return [
        files.Path(text if "://" in text else os.path.join(directory, os.path.expanduser(text)))
        for text in locations
        if text and "\0" not in text and (text.startswith("gs://") or "://" not in text)
    ]

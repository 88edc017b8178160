"""Finds a run's data files, whose relative paths start at the folder that it was trained in."""

import contextlib
import glob
import json
import os
import pathlib
import re

from pegasus import files
from pegasus.checkpoints.run_directory import RunDirectory
from pegasus.data import sources
from pegasus.data.sources import patterns
from pegasus.errors import UserError
from pegasus.params.schema import Params

_PATTERNS = ("train_pattern", "dev_pattern", "test_pattern")


def located(params: Params, run: RunDirectory) -> Params:
    """Returns a copy in which the run's own patterns name the same files from any folder.

    A pattern that the user has set for this command starts at the current folder, as usual.
    """
    stored = run.saved_params() or {}
    # The run's encoding is that of its own files, and would garble UTF-8 without an error.
    names_data = params.assigned & {"dev_pattern", "test_pattern"}
    if names_data and _is_inherited(params, "text_encoding", stored.get("text_encoding", "")):
        params = params.replace(text_encoding="")
    own = {
        name: pattern
        for name in _PATTERNS
        if (pattern := stored.get(name)) and _is_inherited(params, name, pattern)
    }
    kept = {name: found for name, pattern in own.items() if (found := run.own_pattern(pattern))}
    params, own = params.replace(**kept), {n: p for n, p in own.items() if n not in kept}
    folders = _folders(run) if own else []
    for name, pattern in own.items() if folders else ():
        # The command may not need this data, so no bucket is asked for it.
        local = [] if files.is_remote(pattern) else list(filter(os.path.isdir, folders))
        folder = next((f for f in local if sources.files_of(pattern, f)), folders[0])
        if folder != os.getcwd():
            params = params.replace(**{name: _starting_at(folder, pattern)})
    return params


def _is_inherited(params: Params, name: str, stored: str) -> bool:
    return name not in params.assigned and getattr(params, name) == stored


def require_files(params: Params, set_name: str) -> None:
    """Says what to set if the files of one of the run's own sets have gone."""
    name = f"{set_name}_pattern"
    if set_name == "dev" and not params.dev_pattern and params.held_out_share:
        name = "train_pattern"
    pattern = getattr(params, name)
    if not pattern or name in params.assigned or files.is_remote(pattern):
        return
    if _paths(pattern) and not sources.files_of(pattern):
        raise UserError(
            f'No file matches "{pattern}", the run\'s {name}. Say where it is now, as in '
            f"--param_overrides={name}=FILE."
        )


def _folders(run: RunDirectory) -> list[str]:
    """Returns the folder of the last start, and where that is now if the run was moved with it."""
    for start in reversed(files.named(run.path / "starts", "[0-9]*")):
        with files.reported(f"read {start}", "Check its permissions."):
            record = start / "start.json"
            content = record.read_bytes() if record.exists() else b""
        with contextlib.suppress(ValueError, LookupError, TypeError):
            about = json.loads(content)
            folder, model_dir = about["working_directory"], about["options"]["model_dir"]
            found = [folder] if os.path.isabs(folder) else []
            inside = pathlib.Path(os.path.relpath(os.path.join(folder, model_dir), folder)).parts
            now = pathlib.Path(os.path.abspath(run.path)).parts
            if not files.is_remote(run.path) and now[len(now) - len(inside) :] == inside:
                found.append(os.path.join(*now[: len(now) - len(inside)]))
            return found
    return []


def _starting_at(folder: str, pattern: str) -> str:
    try:
        with contextlib.chdir(folder if os.path.isdir(folder) else "."):
            paths = _paths(pattern)
    except UserError:
        return pattern  # Opening it gives the error, if this command needs it.
    moved = {
        path: os.path.join(glob.escape(folder) if glob.has_magic(path) else folder, path)
        for path in paths
        if not (files.is_remote(path) or os.path.isabs(os.path.expanduser(path)))
    }
    if not moved:
        return pattern
    names = "|".join(map(re.escape, sorted(moved, key=len, reverse=True)))
    found = re.sub(rf"(?<![^:+\s])({names})(?![^#@+\s])", lambda path: moved[path[0]], pattern)
    with contextlib.suppress(UserError):
        if not os.path.isdir(folder) or _paths(found) == [moved.get(path, path) for path in paths]:
            return found
    raise UserError(
        f'The run\'s data, "{pattern}", is in {folder}, whose name cannot stand in that pattern. '
        "Run the command from there."
    )


def _paths(pattern: str) -> list[str]:
    found = []
    for leaf in patterns.leaves(patterns.parse(pattern)):
        if isinstance(leaf, patterns.FilePattern):
            found += [leaf.glob, leaf.targets]
        elif isinstance(leaf, patterns.RegisteredPattern) and glob.glob(leaf.rest):
            found.append(leaf.rest)
    return list(filter(None, found))

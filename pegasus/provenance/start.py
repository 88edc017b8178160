"""The record of one start of a run, in starts/NUMBER."""

import importlib.metadata
import itertools
import json
import os
import platform
import sys
from typing import Any

from pegasus import files, redaction
from pegasus.backend.device import Device
from pegasus.checkpoints.run_directory import RunDirectory
from pegasus.provenance import checkout
from pegasus.provenance.log_file import LogFile, timestamp


def record(
    run: RunDirectory, step: int, device: Device, options: dict[str, Any], log: LogFile
) -> None:
    """Comes after run.json has been written for this start."""
    git = checkout.describe(str(run.path))
    about = {
        "time": timestamp(),
        "first_step": step,
        "command": _command(),
        "options": options,
        "working_directory": os.getcwd(),
        "git": git.facts if git else None,
        "devices": {
            "names": device.descriptions,
            "engine": device.library,
            "kernels": device.kernels,
            "replicas": device.replicas,
            "hosts": len(device.hosts),
            "cores": os.cpu_count(),
        },
        "platform": platform.platform(),
        "python": platform.python_version(),
    }
    whole = _redacted(about) | run.facts() | {"packages": _packages()}
    with run.writing():
        earlier = [path.name.rstrip("/") for path in files.named(run.path / "starts", "*")]
        number = max((int(name) for name in earlier if name.isdecimal()), default=0) + 1
        directory = run.path / "starts" / f"{number:04}"
        directory.mkdir(parents=True)
        files.write_atomically(directory / "start.json", json.dumps(whole, indent=2).encode())
        if git and git.diff:
            files.write_atomically(directory / "changes.diff", git.diff.encode())
    log.write_to(directory / "log.txt")


def _command() -> list[str]:
    """A caller's own program may take a secret as `--password VALUE`."""
    return [
        redaction.MARK if before.startswith("-") and redaction.is_secret(before, word) else word
        for before, word in itertools.pairwise(["", *sys.orig_argv])
    ]


def _packages() -> dict[str, str]:
    versions: dict[str, str] = {}
    for package in importlib.metadata.distributions():
        metadata = package.metadata
        if metadata and metadata["Name"]:
            versions.setdefault(metadata["Name"].lower(), metadata["Version"])
    return dict(sorted(versions.items()))


def _redacted(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _redacted(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_redacted, value))
    return redaction.redacted(value) if isinstance(value, str) else value

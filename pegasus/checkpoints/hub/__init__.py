"""Models as transformers stores them, in a directory or on the Hugging Face hub.

This module finds and fetches the files. Nothing in the package imports PyTorch or transformers.
"""

import contextlib
import functools
import json
import logging
import os
import pathlib
import re
import tempfile
from collections.abc import Iterator
from typing import Any

from pegasus import environment, files, redaction
from pegasus.errors import Failure, UserError

_log = logging.getLogger(__name__)

PREFIX = "hf:"


def is_hub_model(location: str) -> bool:
    return location.startswith(PREFIX)


CONFIG = "config.json"
# At most one slash, and no part that begins with a dot, as a relative path's does.
_NAME = re.compile(r"(?P<name>\w[\w.-]*(/\w[\w.-]*)?)(@(?P<revision>.+))?", re.ASCII)
_REFUSALS = (401, 403, 404)
_WEIGHTS = (".safetensors", ".bin", ".h5")


class Repository:
    """A model's files in a directory. `fetch` copies a remote one to this machine."""

    revision = ""

    def __init__(self, location: str, path: files.Path) -> None:
        self.location, self._path = location, path

    @functools.cached_property
    def names(self) -> frozenset[str]:
        return frozenset(path.name for path in files.named(self._path, "*"))

    def fetch(self, name: str) -> pathlib.Path:
        if name not in self.names:
            raise UserError(f"{self.location} has no {name}. Name a whole model of transformers'.")
        return self._local_copy(name)

    def read(self, name: str) -> bytes:
        path = self.fetch(name)
        with self.reading(name):
            return path.read_bytes()

    def json(self, name: str) -> dict[str, Any]:
        """Returns an empty record for a file that is not there."""
        with self.reading(name):
            record = json.loads(self.read(name)) if name in self.names else {}
            if not isinstance(record, dict):
                raise ValueError("it holds no JSON object")
        return record

    @contextlib.contextmanager
    def reading(self, name: str) -> Iterator[None]:
        """Turns any error of a format's library into one that names the file."""
        try:
            yield
        except (UserError, Failure, MemoryError):
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"[:300]
            raise UserError(
                f"Cannot read {name} of {self.location} ({cause}). Save or download it again; in "
                "a git clone, run `git lfs pull`."
            ) from error

    def _local_copy(self, name: str) -> pathlib.Path:
        if not files.is_remote(self._path):
            return pathlib.Path(self._path, name)
        copy = pathlib.Path(self._scratch.name, name)
        with files.reported(f"copy {self._path / name}", "Check it, and the room in TMPDIR."):
            (self._path / name).copy(copy, overwrite=True)
        return copy

    @functools.cached_property
    def _scratch(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(prefix="pegasus-")


class _OnTheHub(Repository):
    """A model on the hub. All its files are fetched from one commit."""

    def __init__(self, location: str, name: str, revision: str | None) -> None:
        self.location, self._name = location, name
        self._hub = environment.require_extra("huggingface_hub", "hub", f"Downloading {location}")
        snapshot = self._download(CONFIG, revision).parent
        self._path, self.revision = files.Path(snapshot), snapshot.name

    @functools.cached_property
    def names(self) -> frozenset[str]:
        try:
            return frozenset(self._hub.list_repo_files(self._name, revision=self.revision))
        except Exception as error:
            if not any(name.endswith(_WEIGHTS) for name in super().names):
                raise self._unreachable("the weights", type(error).__name__) from error
            _log.info("Using what is cached of %s (%s).", self.location, type(error).__name__)
            return super().names

    def _local_copy(self, name: str) -> pathlib.Path:
        return self._download(name, self.revision)

    def _download(self, name: str, revision: str | None) -> pathlib.Path:
        try:
            return pathlib.Path(self._hub.hf_hub_download(self._name, name, revision=revision))
        except Exception as error:
            root = error.__cause__ or error
            statuses = (
                getattr(getattr(e, "response", None), "status_code", 0) for e in (error, root)
            )
            cause = redaction.redacted(" ".join(str(root).split()))[:200]
            if isinstance(error, ValueError) or set(statuses) & set(_REFUSALS):
                raise UserError(
                    f"{self.location} is no directory here, and the hub gives no {name} for it "
                    f"({cause}). Check the name; for a private model, set HF_TOKEN."
                ) from error
            raise self._unreachable(name, cause) from error

    def _unreachable(self, what: str, cause: str) -> Failure:
        return Failure(
            f"Cannot download {what} of {self.location} ({cause}). Check the network, "
            f"HF_HUB_OFFLINE and the room in HF_HOME, or name a copy as {PREFIX}DIRECTORY."
        )


def open_repository(location: str) -> Repository:
    """Opens hf:NAME. A directory of that name is preferred to a model on the hub."""
    rest = location.removeprefix(PREFIX)
    if rest and (path := files.user_path(rest)).is_dir():
        return Repository(location, path)
    if (match := _NAME.fullmatch(rest)) and not os.path.exists(rest):
        return _OnTheHub(location, match["name"], match["revision"])
    raise UserError(
        f"{location} names neither a directory nor a model on the hub. Write {PREFIX}DIRECTORY or "
        f"{PREFIX}OWNER/NAME, as in {PREFIX}google-t5/t5-small."
    )

"""Models as transformers stores them, in a directory or on the Hugging Face hub.

This module finds and fetches the files. Nothing in the package imports PyTorch or transformers.
"""

import contextlib
import functools
import importlib
import json
import logging
import os
import pathlib
import re
import tempfile
from collections.abc import Iterator
from typing import Any

from pegasus import environment, files, redaction, terminal
from pegasus.errors import Failure, Outage, UserError

_log = logging.getLogger(__name__)

PREFIX = "hf:"


def is_hub_model(location: str) -> bool:
    return location.startswith(PREFIX)


def name_in(location: str) -> str:
    """Returns the name that transformers takes, with no prefix and no revision."""
    return location.removeprefix(PREFIX).partition("@")[0]


CONFIG, ADAPTER_CONFIG, CARD = "config.json", "adapter_config.json", "README.md"
# At most one slash, and no part that begins with a dot, as a relative path's does.
_NAME = re.compile(r"(?P<name>\w[\w.-]*(/\w[\w.-]*)?)(@(?P<revision>.+))?", re.ASCII)
_INHERITED = {
    "base_model": r"\w[\w.-]*/\w[\w.-]*",
    "license": r"[\w.-]+",
    "license_name": r"[\w.-]+",
    "license_link": r"https://[\w./-]+",
}
_REFUSALS = (401, 403, 404)
_SECONDS, _SECONDS_IF_CACHED = 60, 3  # How long the hub may take to answer.


class Repository:
    """A model's files in a directory. `fetch` copies a remote one to this machine."""

    revision = ""

    def __init__(self, location: str, path: files.Path) -> None:
        self.location, self._path = location, path

    @functools.cached_property
    def names(self) -> frozenset[str]:
        return frozenset(path.name for path in files.named(self._path, "*"))

    @property
    def card(self) -> dict[str, str]:
        """Returns what the card of a model that is made from this one must say of it."""
        import yaml  # Late, because the toolchain of `preflight` imports this module and lacks it.

        text = self.read(CARD).decode("utf-8-sig", "replace") if CARD in self.names else ""
        with contextlib.suppress(yaml.YAMLError, ValueError, RecursionError):
            if front := re.match(r"(?s)\s*---\s*\n(.*?)\n---", text):
                return _inherited(yaml.safe_load(front[1]))
        return {}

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


def _inherited(metadata: object) -> dict[str, str]:
    """Keeps only names in the hub's forms, since a local model's card may hold a path."""
    given = metadata if isinstance(metadata, dict) else {}
    found = {key: str(given.get(key) or "") for key in _INHERITED}
    found["base_model"] *= not os.path.exists(found["base_model"])
    return {key: text for key, text in found.items() if re.fullmatch(_INHERITED[key], text)}


class _OnTheHub(Repository):
    """A model on the hub. All its files are fetched from one commit, each when it is needed.

    Only the hub's list says which files there are, since the cache may hold just some of them.
    """

    def __init__(self, location: str, name: str, revision: str | None) -> None:
        self.location, self._name = location, name
        self._hub = environment.require_extra("huggingface_hub", "hub", f"Downloading {location}")
        self._errors = importlib.import_module("huggingface_hub.errors")
        self._bar = importlib.import_module("huggingface_hub.utils").tqdm
        with self._downloading("the list of files") as bar:
            info = self._model_info(revision)
            # Besides the configs, this caches the list of files for a later use without the hub.
            snapshot = self._hub.snapshot_download(
                name,
                revision=revision,
                allow_patterns=[CONFIG, ADAPTER_CONFIG],
                local_files_only=not info,
                tqdm_class=bar,
            )
        self.revision = info.sha if info else pathlib.Path(snapshot).name
        listed = [file.rfilename for file in info.siblings] if info else self._cached_list(revision)
        self.names = frozenset(listed)
        self._card = info.card_data.to_dict() if info and info.card_data else {}

    @property
    def card(self) -> dict[str, str]:
        return _inherited(self._card) | {"base_model": self._name}

    def _model_info(self, revision: str | None) -> Any:
        """Returns None if the hub fails, and the cache can take its place."""
        is_cached = bool(self._cached_list(revision))
        try:
            seconds = _SECONDS_IF_CACHED if is_cached else _SECONDS
            return self._hub.model_info(self._name, revision=revision, timeout=seconds)
        except Exception as error:
            if not is_cached:
                raise
            _log.info("Using what is cached of %s (%s).", self.location, type(error).__name__)
            return None

    def _cached_list(self, revision: str | None) -> list[str]:
        with contextlib.suppress(self._errors.CachedRepoTreeNotFoundError):
            tree = self._hub.get_cached_repo_tree(self._name, revision=revision)
            return [file.path for file in tree]
        return []

    def _local_copy(self, name: str) -> pathlib.Path:
        with self._downloading(name) as bar:
            options = {"revision": self.revision, "tqdm_class": bar}
            return pathlib.Path(self._hub.hf_hub_download(self._name, name, **options))

    @contextlib.contextmanager
    def _downloading(self, what: str) -> Iterator[type]:
        """Yields a class of progress bar, and tells the hub's refusals from its failures."""
        try:
            with _download_shown(f"{what} of {self.location}", self._bar) as bar:
                yield bar
        except Exception as error:
            # This error says only that the cache lacks the file. Its cause says why.
            is_wrapped = isinstance(error, self._errors.LocalEntryNotFoundError)
            root = (is_wrapped and error.__cause__) or error
            cause = redaction.redacted(" ".join(str(root).split()))[:800]
            status = getattr(getattr(root, "response", None), "status_code", 0)
            if status in _REFUSALS or isinstance(root, self._errors.HFValidationError):
                raise UserError(
                    f"{self.location} is no directory here, and the hub does not give {what} "
                    f"({cause}). Check the name; for a private or gated model, set HF_TOKEN."
                ) from error
            is_local = getattr(root, "errno", None)  # Such as a full disk.
            raise (Failure if is_local else Outage)(
                f"Cannot download {what} of {self.location} ({cause}). Check the network, "
                f"HF_HUB_OFFLINE and the room in HF_HOME, or name a copy as {PREFIX}DIRECTORY."
            ) from error


@contextlib.contextmanager
def _download_shown(what: str, hubs_bar: Any) -> Iterator[type]:
    """Yields a class of progress bar, which feeds the status where there is no terminal."""
    counts = {"done": 0, "total": 0}

    class Bar(hubs_bar):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            counts.update(done=options.get("initial") or 0, total=options.get("total") or 0)
            options.update(disable=None, leave=False, delay=2)
            super().__init__(*arguments, **options)

        def update(self, n: Any = 1) -> Any:
            counts["done"] += n
            return super().update(n)

        def update_transfer(self, *_: Any, **__: Any) -> None:
            """Without this, Xet opens a second bar that counts the same bytes as they arrive."""

        set_transfer_postfix_str = update_transfer

    def status() -> str:
        return f"Downloading {what}: {counts['done'] / 1e6:.0f} of {counts['total'] / 1e6:.0f} MB."

    with terminal.activity(status):
        yield Bar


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

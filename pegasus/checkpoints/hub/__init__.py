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

from tqdm import tqdm

from pegasus import environment, files, redaction, terminal
from pegasus.errors import Failure, UserError

_log = logging.getLogger(__name__)

PREFIX = "hf:"


def is_hub_model(location: str) -> bool:
    return location.startswith(PREFIX)


CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
# At most one slash, and no part that begins with a dot, as a relative path's does.
_NAME = re.compile(r"(?P<name>\w[\w.-]*(/\w[\w.-]*)?)(@(?P<revision>.+))?", re.ASCII)
_REFUSALS = (401, 403, 404)
_ANSWER_SECONDS = 3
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
        self._is_offline = self._is_cached_and_unreachable(revision)
        snapshot = self._download_config(revision).parent
        self._path, self.revision = files.Path(snapshot), snapshot.name

    @functools.cached_property
    def names(self) -> frozenset[str]:
        cause = "no answer"
        try:
            if not self._is_offline:
                return frozenset(self._hub.list_repo_files(self._name, revision=self.revision))
        except Exception as error:
            cause, self._is_offline = type(error).__name__, True
        if not any(name.endswith(_WEIGHTS) for name in super().names):
            raise self._unreachable("the weights", cause)
        _log.info("Using what is cached of %s (%s).", self.location, cause)
        return super().names

    def _download_config(self, revision: str | None) -> pathlib.Path:
        if cached := self._is_offline and self._cached_config(revision):
            return cached
        try:
            return self._download(CONFIG, revision)
        except UserError:
            with contextlib.suppress(UserError):
                return self._download(ADAPTER_CONFIG, revision)
            raise

    def _cached_config(self, revision: str | None) -> pathlib.Path | None:
        with contextlib.suppress(ValueError):  # The download explains what is wrong with the name.
            for name in (CONFIG, ADAPTER_CONFIG):
                cached = self._hub.try_to_load_from_cache(self._name, name, revision=revision)
                if isinstance(cached, str):
                    return pathlib.Path(cached)
        return None

    def _is_cached_and_unreachable(self, revision: str | None) -> bool:
        """Asks once and briefly. The library's own retries take half a minute."""
        cached = self._cached_config(revision)
        if not cached or not any(name.endswith(_WEIGHTS) for name in os.listdir(cached.parent)):
            return False
        try:
            url = self._hub.hf_hub_url(self._name, cached.name, revision=revision)
            self._hub.get_hf_file_metadata(url, timeout=_ANSWER_SECONDS)
        except Exception:
            return True
        return False

    def _local_copy(self, name: str) -> pathlib.Path:
        return self._download(name, self.revision)

    def _download(self, name: str, revision: str | None) -> pathlib.Path:
        try:
            with _download_shown(f"{name} of {self.location}") as bar:
                options = {"local_files_only": self._is_offline, "tqdm_class": bar}
                path = self._hub.hf_hub_download(self._name, name, revision=revision, **options)
            return pathlib.Path(path)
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


@contextlib.contextmanager
def _download_shown(what: str) -> Iterator[type]:
    """Yields a class of progress bar, which feeds the status where there is no terminal."""
    counts = {"done": 0, "total": 0}

    class Bar(tqdm):  # type: ignore[type-arg]
        def __init__(self, **options: Any) -> None:
            counts.update(done=options.get("initial") or 0, total=options.get("total") or 0)
            options.update(disable=None, leave=False, delay=2)
            super().__init__(**options)

        def update(self, n: Any = 1) -> Any:
            counts["done"] += n
            return super().update(n)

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

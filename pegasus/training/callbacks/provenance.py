"""The callback that records each start of a run: its command, code, machine and log."""

import contextlib
import dataclasses
import importlib.metadata
import itertools
import json
import logging
import os
import platform
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from typing import Any, NamedTuple

from pegasus import files, redaction
from pegasus.checkpoints import in_use
from pegasus.checkpoints.run_directory import RunDirectory
from pegasus.data.sources.blocks import Source, write_index_cache
from pegasus.errors import Failure, UserError
from pegasus.training.callbacks import Callback, RunContext
from pegasus.training.callbacks.export import RunExports

_log = logging.getLogger(__name__)

_GIT_SECONDS = 30
_MOST_BYTES = 2**20
# Without the helpers that a checkout's settings may name.
_PLAIN = ("--no-ext-diff", "--no-textconv", "--no-color", "--no-relative")
_SECRET_FILES = (
    *(".env", ".env.*", "*.env", ".envrc", ".netrc", ".pypirc", ".npmrc", "id_rsa*", "id_e[cd]*"),
    *("*.pem", "*.key", "*.p12", "*credential*", "*secret*"),
)


class Recording(Callback):
    """Readies the run's directory for the first step, and records this start in starts/NUMBER."""

    def __init__(self, source: Source, log: "LogFile") -> None:
        self._source, self._log, self._is_done = source, log, False

    @contextlib.contextmanager
    def around_loop(self, context: RunContext) -> Iterator[None]:
        if context.is_chief and not self._is_done:
            run, exports, vocabulary = (
                context.run,
                RunExports(context.run),
                context.get_vocabulary(),
            )
            if context.options.overwrite_output and run.facts():
                exports.clear()
                used = in_use.of_params(context.params.values())
                run.clear(
                    vocabulary, used + in_use.of_eval_sets(context.options.validation.eval_sets)
                )
                _log.info("Cleared the earlier run from %s.", run.path)
            if context.resume:
                context.resume.set_newer_aside(run)
            run.record(context.params, vocabulary, **context.plan.facts())
            run.forget_after(context.step)
            exports.forget_after(context.step)
            with run.writing():
                write_index_cache(run.data_index_file, self._source)
            _record_start(context, self._log)
            self._is_done = True
        yield


def _record_start(context: RunContext, log: "LogFile") -> None:
    run, device = context.run, context.device
    git = describe_checkout(str(run.path), context.options.store_diff)
    about = {
        "time": timestamp(),
        "first_step": context.step,
        "command": _command(),
        "options": dataclasses.asdict(context.options),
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
            files.write_atomically(directory / "changes.diff", git.diff.encode(), private=True)
    log.write_to(directory / "log.txt")


class Checkout(NamedTuple):
    facts: dict[str, Any]
    diff: str


def describe_checkout(model_dir: str, with_diff: bool) -> Checkout | None:
    """Returns None outside a checkout, before its first commit, and without git."""
    commit, root = _git("rev-parse", "--verify", "HEAD"), _git("rev-parse", "--show-toplevel")
    if not (commit and root):
        return None
    paths = [":/"]
    inside = os.path.relpath(os.path.realpath(model_dir), root.removesuffix("\n"))
    if inside.split("/")[0] not in (".", ".."):
        paths.append(f":(top,exclude,literal){inside}")
    changed = _git("diff", "--name-only", *_PLAIN, "HEAD", "--", *paths)
    facts = {
        "commit": commit.strip(),
        "branch": (_git("branch", "--show-current") or "").strip(),
        "dirty": None if changed is None else bool(changed),
    }
    return _with_diff(facts, paths) if with_diff else Checkout(facts, "")


def _with_diff(facts: dict[str, Any], paths: list[str]) -> Checkout:
    paths = [*paths, *(f":(top,exclude,glob,icase)**/{name}" for name in _SECRET_FILES)]
    diff = _git("diff", *_PLAIN, "--src-prefix=a/", "--dst-prefix=b/", "HEAD", "--", *paths)
    secret = [f":(top,glob,icase)**/{name}" for name in _SECRET_FILES]
    secret_names = _git("diff", "-z", "--name-only", *_PLAIN, "HEAD", "--", *secret) or ""
    left_out = secret_names.split("\0")[:-1]
    shown = redaction.redacted(diff or "")
    listing = ["--others", "--exclude-standard", "--directory", "--no-empty-directory"]
    untracked = _git("ls-files", "-z", *listing, "--full-name", "--", *paths) or ""
    about_the_diff = {
        "diff_is_whole": shown == diff and len(shown.encode()) < _MOST_BYTES and not left_out,
        "left_out": left_out,
        "untracked": untracked.split("\0")[:-1][:100],
    }
    return Checkout(facts | about_the_diff, shown)


def _git(*arguments: str) -> str | None:
    try:
        with tempfile.TemporaryFile() as output:  # A diff can be of any size.
            subprocess.run(
                ["git", "--no-optional-locks", "-c", "core.fsmonitor=false", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.DEVNULL,
                timeout=_GIT_SECONDS,
                check=True,
            )
            output.seek(0)
            return output.read(_MOST_BYTES).decode(errors="replace")
    except (OSError, subprocess.SubprocessError):
        return None


# Appending to a file in a bucket uploads all of it again.
_REMOTE_SECONDS = 60


class LogFile(logging.Handler):
    """Copies the log into a file, whatever the caller shows. Lines wait until it has a path.

    The file is private, since a message may still name a column or repeat a library's words.
    """

    def __init__(self, run: RunDirectory, store_samples: bool) -> None:
        super().__init__()
        self._run, self._store_samples = run, store_samples
        self._path: files.Path | None = None
        self._lines: list[str] = []
        self._written = 0.0

    def write_to(self, path: files.Path) -> None:
        self._path = path
        self.flush()

    def emit(self, record: logging.LogRecord) -> None:
        if redaction.quotes_data(record) and not self._store_samples:
            return
        self._add(record.levelname, record.getMessage())
        is_remote = self._path and files.is_remote(self._path)
        if not is_remote or time.monotonic() > self._written + _REMOTE_SECONDS:
            self.flush()

    def flush(self) -> None:
        assert self.lock
        # A run does not stop for its log. The lines wait, and a full disk is reported by a save.
        with self.lock, contextlib.suppress(UserError, Failure), files.reported("log", ""):
            if self._path and self._lines:
                self._written = time.monotonic()
                self._run.check_lock()
                text = "".join(self._lines).encode(errors="backslashreplace")
                files.append(self._path, text, private=True)
                self._lines.clear()

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        logger = logging.getLogger("pegasus")
        level, propagates = logger.level, logger.propagate
        handlers: list[logging.Handler] = [self]
        if not logger.isEnabledFor(logging.INFO):
            handlers += [_Forwarder(logger.getEffectiveLevel())] * propagates
            logger.propagate = False
            logger.setLevel(logging.INFO)
        for handler in handlers:
            logger.addHandler(handler)
        try:
            yield
        except (UserError, Failure) as error:
            self._add("ERROR", str(error))
            raise
        except KeyboardInterrupt:
            self._add("INFO", "Interrupted.")
            raise
        except Exception as error:
            # The message of an unforeseen error may quote the text that caused it.
            frames = [f"{type(error).__name__}\n", *traceback.format_tb(error.__traceback__)]
            self._add("ERROR", traceback.format_exc() if self._store_samples else "".join(frames))
            raise
        finally:
            self.flush()
            for handler in handlers:
                logger.removeHandler(handler)
            logger.propagate = propagates
            logger.setLevel(level)

    def _add(self, level: str, message: str) -> None:
        self._lines.append(f"{timestamp()} {level} {redaction.redacted(message)}\n")


class _Forwarder(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        logging.getLogger().callHandlers(record)


def timestamp() -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())


def _command() -> list[str]:
    """Returns the command line, without the value after a flag such as --password."""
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

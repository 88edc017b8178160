"""The state of the git checkout that the trainer was started from."""

import os
import subprocess
import tempfile
from typing import Any, NamedTuple

from pegasus import redaction

_SECONDS = 30
_MOST_BYTES = 2**20
_SECRET_FILES = (
    *(".env", ".env.*", "*.env", ".envrc", ".netrc", ".pypirc", ".npmrc", "id_rsa*", "id_e[cd]*"),
    *("*.pem", "*.key", "*.p12", "*credential*", "*secret*"),
)


class Checkout(NamedTuple):
    facts: dict[str, Any]
    diff: str


def describe(model_dir: str) -> Checkout | None:
    """Returns None outside a checkout, before its first commit, and without git."""
    commit, root = _git("rev-parse", "--verify", "HEAD"), _git("rev-parse", "--show-toplevel")
    if not (commit and root):
        return None
    paths = [":/", *(f":(top,exclude,glob,icase)**/{name}" for name in _SECRET_FILES)]
    inside = os.path.relpath(os.path.realpath(model_dir), root.removesuffix("\n"))
    if inside.split("/")[0] not in (".", ".."):
        paths.append(f":(top,exclude,literal){inside}")
    # Without the helpers that a checkout's settings may name.
    plain = ["--no-ext-diff", "--no-textconv", "--no-color", "--no-relative"]
    diff = _git("diff", *plain, "--src-prefix=a/", "--dst-prefix=b/", "HEAD", "--", *paths)
    secret = [f":(top,glob,icase)**/{name}" for name in _SECRET_FILES]
    secret_names = _git("diff", "-z", "--name-only", *plain, "HEAD", "--", *secret) or ""
    left_out = secret_names.split("\0")[:-1]
    shown = redaction.redacted(diff or "")
    listing = ["--others", "--exclude-standard", "--directory", "--no-empty-directory"]
    untracked = _git("ls-files", "-z", *listing, "--full-name", "--", *paths) or ""
    facts = {
        "commit": commit.strip(),
        "branch": (_git("branch", "--show-current") or "").strip(),
        "diff_is_whole": shown == diff and len(shown.encode()) < _MOST_BYTES and not left_out,
        "left_out": left_out,
        "untracked": untracked.split("\0")[:-1][:100],
    }
    return Checkout(facts, shown)


def _git(*arguments: str) -> str | None:
    try:
        with tempfile.TemporaryFile() as output:  # A diff can be of any size.
            subprocess.run(
                ["git", "--no-optional-locks", "-c", "core.fsmonitor=false", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.DEVNULL,
                timeout=_SECONDS,
                check=True,
            )
            output.seek(0)
            return output.read(_MOST_BYTES).decode(errors="replace")
    except (OSError, subprocess.SubprocessError):
        return None

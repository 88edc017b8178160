"""A case's process, as the benchmark sees it."""

import contextlib
import json
import os
import pathlib
import signal
import subprocess
import tempfile
import time

from benchmarks.accelerator.cases import Case
from benchmarks.accelerator.job import FIGURES, READY, Figures

_ROOT = pathlib.Path(__file__).parents[2]
_ENVIRONMENT = {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # Or the first case would take most of the memory.
    "HF_HUB_OFFLINE": "1",
    "PYTHONFAULTHANDLER": "1",
    "PYTHONUNBUFFERED": "1",
}
_LOG_LINES, _LINE_LENGTH = 6, 300
_SECONDS_TO_DIE = 2


class Process:
    def __init__(self, case: Case, logs: pathlib.Path) -> None:
        self.case, self._log = case, logs / f"{case.name}.log"
        self._began, self._scratch = time.time(), tempfile.TemporaryDirectory()
        self._mailbox = pathlib.Path(self._scratch.name)
        python = os.path.abspath(case.python) if os.sep in case.python else case.python
        with self._log.open("w") as log:
            self._child = subprocess.Popen(
                [python, "-m", case.module, json.dumps(case.job), self._mailbox],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                cwd=_ROOT,
                env=os.environ | _ENVIRONMENT,
            )

    @property
    def is_ready(self) -> bool:
        return (self._mailbox / READY).exists()

    @property
    def has_ended(self) -> bool:
        return self._child.poll() is not None

    def pause(self) -> None:
        self._child.send_signal(signal.SIGSTOP)

    def resume(self) -> None:
        self._child.send_signal(signal.SIGCONT)

    def take_turn(self, seconds: float) -> None:
        assert self._child.stdin
        with contextlib.suppress(BrokenPipeError, subprocess.TimeoutExpired):
            self._child.stdin.write(b"\n")
            self._child.wait(seconds)

    def outcome(self) -> Figures:
        """Holds "error" unless the process has ended well."""
        status, figures = self._child.poll(), {}
        if self.is_ready:
            figures["seconds_to_prepare"] = (self._mailbox / READY).stat().st_mtime - self._began
        if status == 0 and (self._mailbox / FIGURES).exists():
            return figures | dict(json.loads((self._mailbox / FIGURES).read_text()))
        stage = "after preparing" if self.is_ready else "while preparing"
        error = "ran out of time" if status is None else f"exited with {status}"
        lines = self._log.read_text(errors="replace").splitlines()[-_LOG_LINES:]
        return {**figures, "error": f"{error} {stage}", "log": [x[:_LINE_LENGTH] for x in lines]}

    def kill(self) -> None:
        self._child.kill()

    def close(self) -> None:
        self.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(_SECONDS_TO_DIE)
        assert self._child.stdin
        self._child.stdin.close()
        self._scratch.cleanup()

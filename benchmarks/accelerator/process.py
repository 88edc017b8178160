"""Runs each case in a process of its own, with the device and the cores to itself."""

import json
import os
import pathlib
import re
import subprocess
import tempfile

from benchmarks.accelerator.cases import Case
from benchmarks.accelerator.job import Figures

_ROOT = pathlib.Path(__file__).parents[2]
_ENVIRONMENT = {
    "TF_CPP_MIN_LOG_LEVEL": "1",  # Shows XLA's warnings, as of a slow kernel or a fallback.
    "HF_HUB_OFFLINE": "1",
    "PYTHONFAULTHANDLER": "1",
    "PYTHONUNBUFFERED": "1",
}
# XLA's lines begin with a letter for the level, and then the date.
_WARNING = re.compile(r"(?m)^(?:[WEF]\d{4} [^\]]*\] |WARNING:(?! All log messages))(.*)")
_MOST_LINES, _LINE_LENGTH = 6, 300


def run(case: Case, seconds: float, logs: pathlib.Path) -> Figures:
    """Returns the case's figures, or "error" with the end of its log."""
    log = logs / f"{case.name}.log"
    python = os.path.abspath(case.python) if os.sep in case.python else case.python
    with log.open("w") as output, tempfile.NamedTemporaryFile() as answer:
        try:
            status = subprocess.run(
                [python, "-m", case.module, json.dumps(case.job), answer.name],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=_ROOT,
                env=os.environ | _ENVIRONMENT,
                timeout=seconds,
            ).returncode
            figures = {"error": f"exited with {status}"} if status else json.load(answer)
        except subprocess.TimeoutExpired:
            figures = {"error": f"did not end in {seconds:.0f} s"}
        except OSError as error:
            figures = {"error": f"did not start: {error}"}
    text = log.read_text(errors="replace")
    lines = {"warnings": list(dict.fromkeys(_WARNING.findall(text)))[:_MOST_LINES]}
    if "error" in figures:
        lines["log"] = text.splitlines()[-_MOST_LINES:]
    return figures | {name: [line[:_LINE_LENGTH] for line in each] for name, each in lines.items()}

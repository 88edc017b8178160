"""Runs a command and watches its memory. Linux only."""

import contextlib
import pathlib
import re
import subprocess
import sys
import tempfile
import time

import psutil


def run_module(python: str, module: str, **options: object) -> tuple[float, float]:
    """Runs a module of this package whose last line is one figure. Returns it and the peak GB."""
    flags = (f"--{name}={value}" for name, value in options.items())
    output, peak = run_watched([python, "-m", f"benchmarks.{module}", *flags])
    return float(output.splitlines()[-1]), peak


def run_watched(command: list[str]) -> tuple[str, float]:
    """Returns the command's output, and the sum of its processes' peak resident sizes in GB."""
    peaks = {}
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        process = psutil.Popen(command, stdout=stdout, stderr=stderr)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error, OSError):  # One may end while it is read.
                for member in [process, *process.children(recursive=True)]:
                    status = pathlib.Path(f"/proc/{member.pid}/status").read_text()
                    if peak := re.search(r"VmHWM:\s*(\d+) kB", status):
                        peaks[member.pid] = 1024 * int(peak[1])
            time.sleep(0.5)
        stdout.seek(0)
        stderr.seek(0)
        if process.returncode:
            sys.exit(f"{subprocess.list2cmdline(command)} failed:\n{stderr.read()}")
        return stdout.read(), sum(peaks.values()) / 1e9

"""Runs systems in turn, each in its own process, and prints their speed and memory. Linux only."""

import argparse
import contextlib
import pathlib
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import psutil


class Result(NamedTuple):
    examples_per_sec: float
    peak_bytes: int


Systems = Mapping[str, Callable[[argparse.Namespace], Result]]


def add_arguments(parser: argparse.ArgumentParser, systems: Systems) -> None:
    parser.add_argument("--data", required=True, help="JSON lines with inputs and targets")
    parser.add_argument("--peer_python", default=sys.executable, help="one that has transformers")
    parser.add_argument("--systems", nargs="+", choices=systems, default=list(systems))
    parser.add_argument("--rounds", type=int, default=3)


def compare(systems: Systems, args: argparse.Namespace, baseline: str) -> None:
    results: dict[str, list[Result]] = {name: [] for name in args.systems}
    for number in range(1, args.rounds + 1):
        for name, rounds in results.items():
            rounds.append(systems[name](args))
            print(f"round {number}, {name}: {rounds[-1][0]:.1f} examples/s", flush=True)
    _print_table(results, baseline)


def run_module(python: str, module: str, **options: object) -> Result:
    """Runs a module of this package that prints its examples a second as its last line."""
    flags = (f"--{name}={value}" for name, value in options.items())
    output, peak = run_watched([python, "-m", f"benchmarks.{module}", *flags])
    return Result(float(output.splitlines()[-1]), peak)


def run_watched(command: list[str]) -> tuple[str, int]:
    """Returns the command's output, and the peak resident sizes of all its processes added up."""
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
        return stdout.read(), sum(peaks.values())


def _print_table(results: dict[str, list[Result]], baseline: str) -> None:
    medians = {
        name: statistics.median(result.examples_per_sec for result in rounds)
        for name, rounds in results.items()
    }
    print(f"\n{'system':16} {'examples/s':>10} {'range':>12} {'x ' + baseline:>10} {'peak GB':>8}")
    for name, rounds in results.items():
        speeds, peaks = zip(*rounds, strict=True)
        spread = f"{min(speeds):.1f}-{max(speeds):.1f}"
        ratio = f"{medians[name] / medians[baseline]:.2f}" if baseline in medians else "-"
        print(f"{name:16} {medians[name]:10.1f} {spread:>12} {ratio:>10} {max(peaks) / 1e9:8.2f}")

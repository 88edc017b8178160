"""Times the training workload beside transformers' Seq2SeqTrainer, in turn, on Linux.

Usage: python -m benchmarks.training --data=train.jsonl.gz --vocab=vocab.model --peer_python=PYTHON
"""

import argparse
import contextlib
import itertools
import json
import pathlib
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import NamedTuple

import psutil

from benchmarks import workloads

_UNTIMED_STEPS = 10
_BASELINE = "seq2seq"


class Result(NamedTuple):
    examples_per_sec: float
    peak_bytes: int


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


def time_pegasus(args: argparse.Namespace, *flags: str) -> Result:
    values = workloads.TRAINING | {
        "train_pattern": f"jsonl:{args.data}",
        "vocab_filename": args.vocab,
        "train_steps": _UNTIMED_STEPS + args.steps,
    }
    with tempfile.TemporaryDirectory() as model_dir:
        command = [*workloads.TRAIN, *workloads.train_flags(values, model_dir), *flags]
        _, peak = run_watched([*command, f"--save_summary_steps={_UNTIMED_STEPS}"])
        lines = pathlib.Path(model_dir, "metrics.jsonl").read_text().splitlines()
    intervals = [json.loads(line) for line in lines]
    steps = [now["step"] - before["step"] for before, now in itertools.pairwise(intervals)]
    speeds = [interval["examples_per_sec"] for interval in intervals[1:]]
    return Result(statistics.harmonic_mean(speeds, steps), peak)


def time_peer(args: argparse.Namespace, sampling: str) -> Result:
    options = {
        "data": args.data,
        "vocab": args.vocab,
        "workload": json.dumps(workloads.TRAINING),
        "untimed_steps": _UNTIMED_STEPS,
        "steps": args.steps,
        "sampling": sampling,
    }
    script = pathlib.Path(__file__).with_name("seq2seq_trainer.py")
    flags = (f"--{name}={value}" for name, value in options.items())
    output, peak = run_watched([args.peer_python, str(script), *flags])
    return Result(float(output.splitlines()[-1]), peak)


SYSTEMS: dict[str, Callable[[argparse.Namespace], Result]] = {
    "pegasus": time_pegasus,
    _BASELINE: lambda args: time_peer(args, "random"),
    "seq2seq_grouped": lambda args: time_peer(args, "group_by_length"),
    "pegasus_xla": lambda args: time_pegasus(args, "--xla"),
}


def print_table(results: dict[str, list[Result]]) -> None:
    medians = {
        name: statistics.median(result.examples_per_sec for result in rounds)
        for name, rounds in results.items()
    }
    print(f"\n{'system':16} {'examples/s':>10} {'range':>12} {'x ' + _BASELINE:>10} {'peak GB':>8}")
    for name, rounds in results.items():
        speeds, peaks = zip(*rounds, strict=True)
        spread = f"{min(speeds):.1f}-{max(speeds):.1f}"
        ratio = f"{medians[name] / medians[_BASELINE]:.2f}" if _BASELINE in medians else "-"
        print(f"{name:16} {medians[name]:10.1f} {spread:>12} {ratio:>10} {max(peaks) / 1e9:8.2f}")


def main() -> None:
    parser = workloads.argument_parser(__doc__)
    parser.add_argument("--data", required=True, help="JSON lines with inputs and targets")
    parser.add_argument("--peer_python", default=sys.executable, help="one that has transformers")
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=list(SYSTEMS))
    # Length grouping sorts 50 steps at a time, so only a multiple of 50 meets every length.
    parser.add_argument("--steps", type=int, default=50, help="timed steps in each round")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    results: dict[str, list[Result]] = {name: [] for name in args.systems}
    for number in range(1, args.rounds + 1):
        for name, rounds in results.items():
            rounds.append(SYSTEMS[name](args))
            print(f"round {number}, {name}: {rounds[-1][0]:.1f} examples/s", flush=True)
    print_table(results)


if __name__ == "__main__":
    main()

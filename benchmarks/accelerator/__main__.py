"""Times training and beam search on one GPU, beside Seq2SeqTrainer and `generate`.

Usage: python -m benchmarks.accelerator --output=DIRECTORY
It needs no data and no network. Run again, it skips the cases that DIRECTORY has figures of.
It exits with 1 if a case fails, but not if a target is missed.
"""

import argparse
import contextlib
import pathlib
import signal
import sys
import tempfile
import time

from benchmarks.accelerator import cases, process
from benchmarks.accelerator.report import Report
from pegasus.errors import UserError

# Shares of the time limit: the most for one case, and the least with which one starts.
_CASE_SHARE, _LEAST_SHARE = 0.52, 0.15


def argument_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.accelerator", description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="rehearse with small models")
    parser.add_argument("--device", choices=["gpu", "cpu"], help="gpu, or cpu with --tiny")
    parser.add_argument("--rows", nargs="*", choices=cases.ROWS, default=list(cases.ROWS))
    parser.add_argument("--sides", nargs="+", choices=cases.SIDES, default=cases.SIDES)
    parser.add_argument("--param_overrides", default="", help="for every row, as batch_size=32")
    parser.add_argument("--peer_python", default=sys.executable, help="one that has transformers")
    parser.add_argument("--seconds", type=float, default=570, help="the limit of the whole run")
    parser.add_argument("--output", help="a directory for results.jsonl and each case's log")
    return parser


def run(wanted: list[cases.Case], seconds: float, logs: pathlib.Path, report: Report) -> None:
    """Runs one case at a time, so that none tunes its kernels or is timed beside another."""
    end = time.monotonic() + seconds
    for case in wanted:
        if report.has(case):
            continue
        if (left := end - time.monotonic()) < _LEAST_SHARE * seconds:
            print("Time is up. With the same --output, the command goes on from here.", flush=True)
            return
        report.add(case, process.run(case, min(left, _CASE_SHARE * seconds), logs))


def main() -> None:
    parser = argument_parser()
    args = parser.parse_args()
    args.device = args.device or ("cpu" if args.tiny else "gpu")
    try:
        wanted = cases.in_order(args)
    except UserError as error:
        parser.error(str(error))
    # So that the cases are ended too.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with contextlib.ExitStack() as stack:
        output = args.output or stack.enter_context(tempfile.TemporaryDirectory())
        directory = pathlib.Path(output).absolute()
        directory.mkdir(parents=True, exist_ok=True)
        report = Report(directory / "results.jsonl", judges=not args.tiny)
        stack.callback(report.summarize)
        run(wanted, args.seconds, directory, report)
    sys.exit(0 if report.all_ran else 1)


if __name__ == "__main__":
    main()

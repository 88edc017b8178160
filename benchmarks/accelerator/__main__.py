"""Times training and beam search on one GPU, beside Seq2SeqTrainer and `generate`.

Usage: python -m benchmarks.accelerator --output=DIRECTORY
It needs no data and no network. It exits with 1 if a case fails, but not if a target is missed.
"""

import argparse
import contextlib
import pathlib
import signal
import sys
import tempfile

from benchmarks.accelerator import cases, turns
from benchmarks.accelerator.report import Report
from pegasus.errors import UserError


def argument_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.accelerator", description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="rehearse with small models")
    parser.add_argument("--device", choices=["gpu", "cpu"], help="gpu, or cpu with --tiny")
    parser.add_argument("--rows", nargs="*", choices=cases.ROWS, default=list(cases.ROWS))
    parser.add_argument("--sides", nargs="+", choices=cases.SIDES, default=cases.SIDES)
    parser.add_argument("--param_overrides", default="", help="for every row, as batch_size=32")
    parser.add_argument("--peer_python", default=sys.executable, help="one that has transformers")
    parser.add_argument("--seconds", type=float, default=465, help="the limit of the whole run")
    parser.add_argument("--output", help="a directory for results.jsonl and each case's log")
    return parser


def main() -> None:
    parser = argument_parser()
    args = parser.parse_args()
    args.device = args.device or ("cpu" if args.tiny else "gpu")
    try:
        check, timed = cases.attention_check(args), cases.in_order(args)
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
        turns.run(check, timed, args.seconds, directory, report.add)
    sys.exit(0 if report.all_ran else 1)


if __name__ == "__main__":
    main()

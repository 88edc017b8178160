"""Runs systems in turn, round after round, and prints their medians, ranges and ratios."""

import argparse
import statistics
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple


class Result(NamedTuple):
    examples_per_sec: float
    peak_gb: float
    others: Mapping[str, float] = {}


Systems = Mapping[str, Callable[[argparse.Namespace], Result]]


def add_arguments(parser: argparse.ArgumentParser, systems: Systems, usual: Sequence[str]) -> None:
    parser.add_argument("--peer_python", default=sys.executable, help="one that has transformers")
    parser.add_argument("--systems", nargs="+", choices=systems, default=usual)
    parser.add_argument("--rounds", type=int, default=3)


def compare(systems: Systems, args: argparse.Namespace, baseline: str) -> None:
    """Ratios are to `baseline`, or to the first system if that one is not run."""
    baseline = baseline if baseline in args.systems else args.systems[0]
    results: dict[str, list[Result]] = {name: [] for name in args.systems}
    for number in range(1, args.rounds + 1):
        for name, rounds in results.items():
            rounds.append(systems[name](args))
            print(f"round {number}, {name}: {rounds[-1][0]:.1f} examples/s", flush=True)
    print(f"\n{'system':18} {'examples/s':>24} {'x ' + baseline:>24} {'peak GB':>8}")
    for name, rounds in results.items():
        speeds = [result.examples_per_sec for result in rounds]
        # Round by round, since the machine's speed drifts.
        ratios = [a / b[0] for a, b in zip(speeds, results[baseline], strict=True)]
        peak = max(result.peak_gb for result in rounds)
        print(f"{name:18} {_spread(speeds):>24} {_spread(ratios):>24} {peak:8.2f}")
    for name, rounds in results.items():
        for figure in rounds[0].others:
            print(f"{name}, {figure}: {_spread([result.others[figure] for result in rounds])}")


def _spread(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.3g} ({min(values):.3g}-{max(values):.3g})"

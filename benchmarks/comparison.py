"""Runs systems in turn, round after round, and prints their medians, ranges and ratios."""

import argparse
import statistics
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from pegasus.environment import onednn_has_bfloat16


class Result(NamedTuple):
    examples_per_sec: float
    peak_gb: float
    others: Mapping[str, float] = {}


Systems = Mapping[str, Callable[[argparse.Namespace], Result]]


def add_arguments(parser: argparse.ArgumentParser, systems: Systems, usual: Sequence[str]) -> None:
    """The `usual` systems in bfloat16 are left out on a CPU that would only emulate it."""
    if not onednn_has_bfloat16():
        usual = [name for name in usual if "bfloat16" not in name]
    parser.add_argument("--peer_python", default=sys.executable, help="one that has transformers")
    parser.add_argument("--systems", nargs="+", choices=systems, default=usual)
    parser.add_argument("--rounds", type=int, default=3)


def compare(
    systems: Systems, args: argparse.Namespace, baseline: str, pairs: Sequence[Sequence[str]] = ()
) -> None:
    """Prints ratios to `baseline`, or else to the first system, and those of the `pairs`."""
    baseline = baseline if baseline in args.systems else args.systems[0]
    results: dict[str, list[Result]] = {name: [] for name in args.systems}
    for number in range(1, args.rounds + 1):
        for name, rounds in results.items():
            rounds.append(systems[name](args))
            print(f"round {number}, {name}: {rounds[-1][0]:.3g} examples/s", flush=True)
    print(f"\n{'system':18} {'examples/s':>24} {'x ' + baseline:>24} {'peak GB':>8}")

    def ratio(name: str, other: str) -> str:
        # Round by round, since the machine's speed drifts.
        return _spread([a[0] / b[0] for a, b in zip(results[name], results[other], strict=True)])

    for name, rounds in results.items():
        speeds = [result.examples_per_sec for result in rounds]
        peak = max(result.peak_gb for result in rounds)
        print(f"{name:18} {_spread(speeds):>24} {ratio(name, baseline):>24} {peak:8.2f}")
    for name, other in pairs:
        was_run = name in results and other in results
        print(f"{name} over {other}: {ratio(name, other) if was_run else 'not run'}")
    if not onednn_has_bfloat16():
        print("This CPU has no bfloat16 instructions.")
    for name, rounds in results.items():
        for figure in rounds[0].others:
            print(f"{name}, {figure}: {_spread([result.others[figure] for result in rounds])}")


def _spread(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.3g} ({min(values):.3g}-{max(values):.3g})"

"""Counts unsupported summaries, by a judge that has no part in training or reranking.

Usage: python -m benchmarks.unsupported --data=FILE --peer_python=PYTHON SUMMARIES.jsonl ...
"""

import argparse
import itertools
import json
import math
import sys
import tempfile

from benchmarks import processes
from pegasus.data import sources


def _sign_test(wins: int, losses: int) -> float:
    """Returns the chance of so uneven a split between two systems that are equally good."""
    ways = sum(math.comb(wins + losses, count) for count in range(min(wins, losses) + 1))
    return min(2 * ways / 2.0 ** (wins + losses), 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("summaries", nargs="+", help="outputs of `pegasus summarize`")
    parser.add_argument("--data", required=True, help="the articles that they summarize")
    parser.add_argument("--peer_python", default=sys.executable, help="one that has transformers")
    args = parser.parse_args()
    articles = [row.inputs for row in sources.open_inputs(args.data).texts()]
    each = {}
    for name in args.summaries:
        summaries = (row.inputs for row in sources.open_column(name, "summary", "").texts())
        each[name] = list(zip(articles, summaries, strict=True))
    distinct = list(dict.fromkeys(itertools.chain(*each.values())))
    with tempfile.NamedTemporaryFile("w") as file:
        print(json.dumps(distinct), file=file, flush=True)
        output, _ = processes.run_watched(
            [args.peer_python, "-m", "benchmarks.peers.mnli", file.name]
        )
    is_supported = dict(zip(distinct, json.loads(output), strict=True))
    first = each[args.summaries[0]]
    for name, pairs in each.items():
        gains = [
            is_supported[new] - is_supported[old] for old, new in zip(first, pairs, strict=True)
        ]
        wins, losses = gains.count(1), gains.count(-1)
        print(
            f"{name}: {sum(not is_supported[pair] for pair in pairs)} of {len(pairs)} unsupported. "
            f"Against the first, {wins} are better and {losses} worse "
            f"(p = {_sign_test(wins, losses):.2g})."
        )


if __name__ == "__main__":
    main()

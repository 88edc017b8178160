"""Times beam search beside transformers' `generate`.

Usage: python -m benchmarks.decoding --data=train.jsonl.gz --vocab=vocab.model --peer_python=PYTHON
"""

import argparse
import json
import sys
import tempfile

from benchmarks import comparison, workloads
from benchmarks.comparison import Result


def time_pegasus(args: argparse.Namespace) -> Result:
    # One step at a rate of 0 leaves a run with random weights.
    values = workloads.DECODING | {
        "train_pattern": f"jsonl:{args.data}",
        "vocab_filename": args.vocab,
        "train_steps": 1,
        "learning_rate": 0.0,
    }
    with tempfile.TemporaryDirectory() as model_dir:
        comparison.run_watched([*workloads.TRAIN, *workloads.train_flags(values, model_dir)])
        return comparison.run_module(
            sys.executable, "summarize", model_dir=model_dir, data=args.data, inputs=args.inputs
        )


def time_peer(args: argparse.Namespace) -> Result:
    return comparison.run_module(
        args.peer_python,
        "peers.generate",
        data=args.data,
        vocab=args.vocab,
        workload=json.dumps(workloads.DECODING),
        inputs=args.inputs,
    )


SYSTEMS: comparison.Systems = {"pegasus": time_pegasus, "generate": time_peer}


def main() -> None:
    parser = workloads.argument_parser(__doc__)
    comparison.add_arguments(parser, SYSTEMS)
    parser.add_argument("--inputs", type=int, default=64, help="the data's first so many")
    comparison.compare(SYSTEMS, parser.parse_args(), baseline="generate")


if __name__ == "__main__":
    main()

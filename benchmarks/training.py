"""Times the training workload beside transformers' Seq2SeqTrainer.

Usage: python -m benchmarks.training --data=train.jsonl.gz --vocab=vocab.model --peer_python=PYTHON
"""

import argparse
import itertools
import json
import pathlib
import statistics
import tempfile

from benchmarks import comparison, workloads
from benchmarks.comparison import Result, run_watched
from pegasus.params.fields import Value

_UNTIMED_STEPS = 10


def time_pegasus(args: argparse.Namespace, *flags: str) -> Result:
    values: dict[str, Value] = workloads.TRAINING | {
        "train_pattern": f"jsonl:{args.data}",
        "dev_share": 0,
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
    return comparison.run_module(
        args.peer_python,
        "peers.seq2seq_trainer",
        data=args.data,
        vocab=args.vocab,
        workload=json.dumps(workloads.TRAINING),
        untimed_steps=_UNTIMED_STEPS,
        steps=args.steps,
        sampling=sampling,
    )


SYSTEMS: comparison.Systems = {
    "pegasus": time_pegasus,
    "seq2seq": lambda args: time_peer(args, "random"),
    "seq2seq_grouped": lambda args: time_peer(args, "group_by_length"),
    "pegasus_xla": lambda args: time_pegasus(args, "--xla"),
}


def main() -> None:
    parser = workloads.argument_parser(__doc__)
    comparison.add_arguments(parser, SYSTEMS)
    # Length grouping sorts 50 steps at a time, so only a multiple of 50 meets every length.
    parser.add_argument("--steps", type=int, default=50, help="timed steps in each round")
    comparison.compare(SYSTEMS, parser.parse_args(), baseline="seq2seq")


if __name__ == "__main__":
    main()

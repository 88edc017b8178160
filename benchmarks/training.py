"""Times training beside transformers' Seq2SeqTrainer.

Usage: python -m benchmarks.training --data=train.jsonl.gz --vocab=vocab.model --peer_python=PYTHON
With --model=google-t5/t5-small in place of --vocab, it times fine-tuning.
"""

import argparse
import json
import pathlib
import statistics
import sys
import tempfile
import time

from benchmarks import comparison, processes, workloads
from benchmarks.comparison import Result
from pegasus.params.fields import Value

_UNTIMED_STEPS = 5


def time_pegasus(args: argparse.Namespace, *flags: str, precision: str = "float32") -> Result:
    values: dict[str, Value] = _workload(args) | {
        "train_pattern": f"jsonl:{args.data}",
        "dev_share": 0,
        "fit_to_data": False,  # The peer's vocabulary does not grow.
        "precision": precision,
    }
    if args.model:
        flags += ("--params=fine_tune", f"--train_init_checkpoint=hf:{args.model}")
    else:
        values["vocab_filename"] = args.vocab

    def train(steps: int) -> tuple[list[dict[str, float]], float, float]:
        with tempfile.TemporaryDirectory() as model_dir:
            own = workloads.train_flags(values | {"train_steps": steps}, model_dir)
            command = [*workloads.TRAIN, *own, *flags, f"--save_summary_steps={_UNTIMED_STEPS}"]
            began, file = time.time(), pathlib.Path(model_dir, "metrics.jsonl")
            _, peak_gb = processes.run_watched(command)
            intervals = list(map(json.loads, file.read_text().splitlines()))
            return intervals, peak_gb, file.stat().st_mtime - began

    peak_flops, _ = processes.run_module(sys.executable, "peak", dtype=precision)
    (_, *timed), peak_gb, _ = train(_UNTIMED_STEPS + args.steps)
    seconds = [1 / interval["examples_per_sec"] for interval in timed]

    def mean(name: str) -> float:
        return statistics.fmean((interval[name] for interval in timed), seconds)

    others = {
        "useful GFLOP/s": mean("flops_per_sec") / 1e9,
        "matrix-product peak, GFLOP/s": peak_flops / 1e9,
        "% of that peak": 100 * mean("flops_per_sec") / peak_flops,
        "% waiting for input": 100 * mean("input_wait_share"),
        "% padding": 100 * mean("padding_share"),
        "seconds to the first finished step": train(1)[2],
    }
    return Result(mean("examples_per_sec"), peak_gb, others)


def time_peer(
    args: argparse.Namespace, sampling: str, compiled: bool = False, bf16: bool = False
) -> Result:
    source = {"model": args.model} if args.model else {"vocab": args.vocab}
    speed, peak_gb = processes.run_module(
        args.peer_python,
        "peers.seq2seq_trainer",
        **source,
        data=args.data,
        workload=json.dumps(_workload(args)),
        untimed_steps=_UNTIMED_STEPS,
        steps=args.steps,
        sampling=sampling,
        compiled=int(compiled),
        bf16=int(bf16),
    )
    return Result(speed, peak_gb)


def _workload(args: argparse.Namespace) -> dict[str, Value]:
    return workloads.FINE_TUNING if args.model else workloads.TRAINING


SYSTEMS: comparison.Systems = {
    "pegasus": time_pegasus,
    "pegasus_bfloat16": lambda args: time_pegasus(args, precision="bfloat16"),
    "pegasus_jax": lambda args: time_pegasus(args, "--engine=jax"),
    "pegasus_xla": lambda args: time_pegasus(args, "--xla"),
    "seq2seq": lambda args: time_peer(args, "random"),
    "seq2seq_grouped": lambda args: time_peer(args, "group_by_length"),
    "seq2seq_bfloat16": lambda args: time_peer(args, "group_by_length", bf16=True),
    "seq2seq_compiled": lambda args: time_peer(args, "group_by_length", compiled=True),
}


def main() -> None:
    parser = workloads.argument_parser(__doc__, or_model=True)
    usual = ["pegasus", "seq2seq_grouped", "pegasus_bfloat16", "seq2seq_bfloat16"]
    comparison.add_arguments(parser, SYSTEMS, usual)
    # Length grouping sorts 50 steps at a time, so only a multiple of 50 meets every length.
    parser.add_argument("--steps", type=int, default=50, help="timed steps: a multiple of 5")
    pairs = [("pegasus_bfloat16", other) for other in ("pegasus", "seq2seq_bfloat16")]
    comparison.compare(SYSTEMS, parser.parse_args(), "seq2seq_grouped", pairs)


if __name__ == "__main__":
    main()

"""Times beam search beside transformers' `generate` and CTranslate2.

Usage: python -m benchmarks.decoding --data=train.jsonl.gz --vocab=vocab.model --peer_python=PYTHON
"""

import argparse
import functools
import json
import sys
import tempfile

from benchmarks import comparison, processes, workloads
from benchmarks.comparison import Result


def time_pegasus(args: argparse.Namespace, **options: object) -> Result:
    usual = {
        "model_dir": args.model_dir,
        "data": args.data,
        "inputs": args.inputs,
        "engine": "auto",
    }
    return Result(*processes.run_module(sys.executable, "summarize", **usual | options))


def time_pegasus_on_int8(args: argparse.Namespace) -> Result:
    export = f"{args.model_dir}/export/ctranslate2_int8/1"
    size = workloads.DECODING["batch_size"]
    return time_pegasus(args, model_dir=export, param_overrides=f"batch_size={size}")


def time_peer(args: argparse.Namespace, module: str, **options: object) -> Result:
    options |= {"data": args.data, "vocab": args.vocab, "inputs": args.inputs}
    options["workload"] = json.dumps(workloads.DECODING)
    return Result(*processes.run_module(args.peer_python, f"peers.{module}", **options))


def time_ctranslate2(args: argparse.Namespace, format_: str) -> Result:
    return time_peer(args, "translate", export=f"{args.model_dir}/export/{format_}/1")


_OURS = ("pegasus", "pegasus_bfloat16", "pegasus_int8")
_EXPORTS = ("ctranslate2", "ctranslate2_int8")
SYSTEMS: comparison.Systems = {
    "pegasus": time_pegasus,
    "pegasus_jax": functools.partial(time_pegasus, engine="jax"),
    "pegasus_bfloat16": functools.partial(time_pegasus, param_overrides="precision=bfloat16"),
    "pegasus_int8": time_pegasus_on_int8,
    "generate": functools.partial(time_peer, module="generate"),
    **{name: functools.partial(time_ctranslate2, format_=name) for name in _EXPORTS},
}


def main() -> None:
    parser = workloads.argument_parser(__doc__)
    comparison.add_arguments(parser, SYSTEMS, usual=[*_OURS, "generate", *_EXPORTS])
    parser.add_argument("--inputs", type=int, default=64, help="the data's first so many")
    args = parser.parse_args()
    # One step at a rate of 0 leaves a run with random weights.
    values = workloads.DECODING | {"train_steps": 1, "learning_rate": 0.0}
    values |= {"train_pattern": f"jsonl:{args.data}", "vocab_filename": args.vocab}
    with tempfile.TemporaryDirectory() as args.model_dir:
        flags = workloads.train_flags(values, args.model_dir)
        processes.run_watched([*workloads.TRAIN, *flags, f"--export_format={','.join(_EXPORTS)}"])
        comparison.compare(SYSTEMS, args, "generate", [(name, "ctranslate2") for name in _OURS])


if __name__ == "__main__":
    main()

"""Trains the quality workload on TFDS aeslc and scores it on the whole validation split.

Usage: python -m benchmarks.quality --vocab=vocab.model --model_dir=DIR
"""

import shlex
import subprocess

from benchmarks import workloads


def main() -> None:
    parser = workloads.argument_parser(__doc__, has_data=False)
    parser.add_argument("--model_dir", required=True)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--train_command",
        type=shlex.split,
        default=workloads.TRAIN,
        help='such as "bazel run //pegasus/bin:train --"',
    )
    args = parser.parse_args()

    values = workloads.QUALITY | {"vocab_filename": args.vocab, "seed": args.seed}
    subprocess.run(
        [*args.train_command, *workloads.train_flags(values, args.model_dir)], check=True
    )
    evaluate = [*workloads.PEGASUS, "evaluate", f"--model_dir={args.model_dir}", "--full"]
    subprocess.run(evaluate, check=True)


if __name__ == "__main__":
    main()

"""Trains the quality workload on TFDS aeslc and prints its loss on the whole validation split.

Usage: python -m benchmarks.quality --vocab=vocab.model --dev=validation.jsonl --model_dir=DIR
"""

import shlex
import subprocess

from benchmarks import workloads


def main() -> None:
    parser = workloads.argument_parser(__doc__)
    parser.add_argument("--model_dir", required=True)
    # Not TFDS's own split: its subjects end in a line feed that no training subject has.
    parser.add_argument("--dev", required=True, help="the validation split as JSON lines, stripped")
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

    # Late, so that TensorFlow is not in memory twice during the run.
    from pegasus.evaluation.trained_model import TrainedModel

    model = TrainedModel(args.model_dir)
    print(f"validation loss {model.loss(f'jsonl:{args.dev}'):.4f}")


if __name__ == "__main__":
    main()

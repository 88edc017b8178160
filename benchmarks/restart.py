"""Times a run of one step on a large CSV file, with and without the cache, and on a small one.

Usage: python -m benchmarks.restart --data=train.jsonl.gz --vocab=vocab.model
"""

import os
import pathlib
import tempfile
import time

from benchmarks import processes, reading, workloads
from pegasus.params.fields import Value


def seconds_to_train(path: pathlib.Path, vocab: str) -> float:
    values: dict[str, Value] = {
        "train_pattern": str(path),
        "vocab_filename": vocab,
        "train_steps": 1,
    }
    with tempfile.TemporaryDirectory() as run:
        flags = workloads.train_flags(workloads.TRAINING | values, run)
        began = time.monotonic()
        processes.run_watched([*workloads.TRAIN, *flags])
        return time.monotonic() - began


def main() -> None:
    parser = workloads.argument_parser(__doc__)
    parser.add_argument("--copies", type=int, default=100, help="of the data, in the large file")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        os.environ["PEGASUS_DATA_CACHE"] = directory
        small, large = pathlib.Path(directory, "small.csv"), pathlib.Path(directory, "large.csv")
        reading.write(small, args.data, 1)
        reading.write(large, args.data, args.copies)
        for path in (small, large) * (1 + args.rounds):
            seconds = seconds_to_train(path, args.vocab)
            print(f"{path.stat().st_size / 1e6:6.0f} MB {seconds:6.1f} s", flush=True)


if __name__ == "__main__":
    main()

"""Times one epoch from a file to batches, for a corpus and for multiples of it.

Usage: python -m benchmarks.reading --data=train.jsonl.gz --vocab=vocab.model
"""

import argparse
import csv
import itertools
import json
import os
import pathlib
import sys
import tempfile
import time
from collections.abc import Iterator

from benchmarks import processes, workloads
from pegasus import files
from pegasus.data import packing, sources
from pegasus.data.infeed import DEFAULT_PARALLELISM
from pegasus.data.tokenizing import ExampleEncoder, ExampleReader, HostShare
from pegasus.params import public_params
from pegasus.text.vocabulary import load_vocabulary

_KINDS = ("jsonl", "csv", "parquet")


def one_epoch(path: str, vocab: str, hosts: int) -> float:
    """Returns the examples a second, the first pass over the file included.

    As one of several `hosts`, it counts the examples of them all.
    """
    began = time.perf_counter()
    params = public_params.transformer_params(workloads.TRAINING | {"train_pattern": path})
    source = sources.open_source(path, params)
    layout = packing.FittedLayout(packing.cpu_slots(params.hidden_size), in_pairs=True)
    vocabulary = load_vocabulary(files.Path(vocab), params)
    encoder = ExampleEncoder.from_params(params, vocabulary)
    steps = len(source) // (params.batch_size * hosts)
    with ExampleReader(source, encoder, DEFAULT_PARALLELISM) as reader:
        examples = reader.shuffled(params.seed, 0, HostShare(0, hosts))
        for _ in range(steps):
            layout.pack(list(itertools.islice(examples, params.batch_size)))
    return steps * params.batch_size * hosts / (time.perf_counter() - began)


def write(path: pathlib.Path, data: str, copies: int) -> None:
    pairs = list(sources.open_source(f"jsonl:{data}").texts())

    def corpora() -> Iterator[list[dict[str, str]]]:
        for copy in range(copies):
            yield [{"inputs": f"{copy} {inputs}", "targets": targets} for inputs, targets in pairs]

    if path.suffix == ".parquet":
        import pyarrow.parquet

        schema = pyarrow.schema([("inputs", "string"), ("targets", "string")])
        with pyarrow.parquet.ParquetWriter(path, schema) as writer:
            for corpus in corpora():
                writer.write_table(pyarrow.Table.from_pylist(corpus))
        return
    rows = itertools.chain.from_iterable(corpora())
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            table = csv.DictWriter(file, ["inputs", "targets"])
            table.writeheader()
            table.writerows(rows)
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)


def compare(args: argparse.Namespace) -> None:
    print(f"{'kind':8} {'copies':>6} {'MB':>6} {'examples/s':>10} {'peak MB':>8}")
    for kind, copies in itertools.product(args.kinds, args.copies):
        with tempfile.TemporaryDirectory() as directory:
            write(path := pathlib.Path(directory, f"corpus.{kind}"), args.data, copies)
            speed, peak = processes.run_module(
                sys.executable, "reading", one=path, vocab=args.vocab, hosts=args.hosts
            )
            size = path.stat().st_size / 1e6
        print(f"{kind:8} {copies:6} {size:6.0f} {speed:10.0f} {peak * 1000:8.0f}", flush=True)


def main() -> None:
    parser = workloads.argument_parser(__doc__, has_data=False)
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("--data", help="JSON lines with inputs and targets")
    what.add_argument("--one", help="time this file alone, in this process")
    parser.add_argument("--kinds", nargs="+", choices=_KINDS, default=_KINDS)
    parser.add_argument("--copies", nargs="+", type=int, default=[1, 10, 100])
    parser.add_argument("--hosts", type=int, default=1, help="read as one of this many hosts")
    args = parser.parse_args()
    os.environ["PEGASUS_DATA_CACHE"] = "off"  # No corpus here is read twice.
    if args.one:
        print(one_epoch(args.one, args.vocab, args.hosts))
    else:
        compare(args)


if __name__ == "__main__":
    main()

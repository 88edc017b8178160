"""Compares a published model's summaries and speed with `generate`'s, by the model's own settings.

Usage: python -m benchmarks.published --model=NAME --data=FILE --peer_python=PYTHON
"""

import argparse
import itertools
import json
import tempfile
import time

import pegasus
from benchmarks import processes
from pegasus.data import sources
from pegasus.params.schema import Params


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="one on the Hugging Face hub")
    parser.add_argument("--data", required=True, help="a file of documents")
    parser.add_argument("--peer_python", required=True, help="one that has transformers")
    parser.add_argument("--inputs", type=int, default=16, help="the data's first so many")
    parser.add_argument("--engines", nargs="+", default=["tensorflow"])
    args = parser.parse_args()
    rows = itertools.islice(sources.open_inputs(args.data).texts(), args.inputs)
    texts = [row.inputs for row in rows]

    with tempfile.NamedTemporaryFile("w") as job:
        print(json.dumps([args.model, texts, Params.batch_size]), file=job, flush=True)
        command = [args.peer_python, "-m", "benchmarks.peers.published", job.name]
        their_seconds, theirs = json.loads(processes.run_watched(command)[0].splitlines()[-1])
    print(f"generate: {their_seconds:.1f} s", flush=True)
    for engine in args.engines:
        summarizer = pegasus.load(f"hf:{args.model}", engine=engine)
        start = time.perf_counter()
        ours = summarizer.summarize(texts)
        seconds = time.perf_counter() - start
        same = sum(a == b for a, b in zip(ours, theirs, strict=True))
        print(
            f"{engine}: {seconds:.1f} s, {their_seconds / seconds:.2f} times as fast, and {same} "
            f"of {len(texts)} summaries are the same",
            flush=True,
        )


if __name__ == "__main__":
    main()

"""Counts unsupported summaries with and without rerank, by a judge that took no part in choosing.

Usage: python -m benchmarks.reranking --data=FILE --peer_python=PYTHON
"""

import argparse
import itertools
import json
import statistics
import sys
import tempfile

import pegasus
from benchmarks import processes
from pegasus.data import sources


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="a file of articles")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--model", default="hf:google/flan-t5-small")
    parser.add_argument(
        "--param_overrides",
        default="input_prefix=summarize:,beam_size=4,max_decode_len=64,precision=auto",
    )
    parser.add_argument("--peer_python", default=sys.executable, help="one that has transformers")
    args = parser.parse_args()
    rows = itertools.islice(sources.open_inputs(args.data).texts(), args.count)
    articles = [row.inputs for row in rows]
    summarizer = pegasus.load(args.model, param_overrides=args.param_overrides)
    each = {
        rerank: list(zip(articles, summarizer.summarize(articles, rerank=rerank), strict=True))
        for rerank in ("", "faithfulness")
    }
    distinct = list(dict.fromkeys(itertools.chain(*each.values())))
    with tempfile.NamedTemporaryFile("w") as file:
        print(json.dumps(distinct), file=file, flush=True)
        output, _ = processes.run_watched(
            [args.peer_python, "-m", "benchmarks.peers.mnli", file.name]
        )
    is_supported = dict(zip(distinct, json.loads(output), strict=True))
    for rerank, pairs in each.items():
        unsupported = sum(not is_supported[pair] for pair in pairs)
        words = statistics.mean(len(summary.split()) for _, summary in pairs)
        print(f"rerank={rerank}: {unsupported} of {len(pairs)} unsupported, {words:.1f} words")


if __name__ == "__main__":
    main()

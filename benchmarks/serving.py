"""Compares `pegasus serve` with `.summarize` on the same inputs: many clients, and then one.

Usage: python -m benchmarks.serving --model_dir=RUN --data=FILE
"""

import argparse
import contextlib
import functools
import http.client
import itertools
import json
import re
import statistics
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pegasus
from benchmarks import workloads
from pegasus.data import sources

_ROUNDS, _LONE_REQUESTS = 3, 60


@contextlib.contextmanager
def _served(model_dir: str, param_overrides: str) -> Iterator[Callable[[str], str]]:
    """Yields a function from a text to its summary. Each thread keeps its connection."""
    flags = f"--model_dir={model_dir}", f"--param_overrides={param_overrides}", "--port=0"
    command, own = [*workloads.PEGASUS, "serve", *flags], threading.local()
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        lines = (re.search(r"Serving at http://(.*)", line) for line in server.stderr or ())
        address = next(filter(None, lines))[1]

        def ask(text: str) -> str:
            if not hasattr(own, "connection"):
                own.connection = http.client.HTTPConnection(address)
            own.connection.request("POST", "/", json.dumps({"inputs": text}).encode())
            return str(json.load(own.connection.getresponse())[0]["summary_text"])

        try:
            yield ask
        finally:
            server.terminate()


def _timed(work: Callable[[], Any]) -> tuple[float, Any]:
    began, result = time.perf_counter(), work()
    return time.perf_counter() - began, result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model_dir", required=True)
    parser.add_argument("--data", required=True, help="a file of documents")
    parser.add_argument("--param_overrides", default="")
    parser.add_argument("--inputs", type=int, default=256, help="the data's first so many")
    parser.add_argument("--clients", type=int, default=16)
    args = parser.parse_args()
    rows = itertools.islice(sources.open_inputs(args.data).texts(), args.inputs)
    texts = [row.inputs for row in rows]
    model = pegasus.load(args.model_dir, param_overrides=args.param_overrides)

    with _served(args.model_dir, args.param_overrides) as ask:

        def by_clients() -> list[str]:
            with ThreadPoolExecutor(args.clients) as clients:
                return list(clients.map(ask, texts))

        for number in range(_ROUNDS + 1):
            seconds, expected = _timed(lambda: model.summarize(texts))
            served_seconds, found = _timed(by_clients)
            same = sum(a == b for a, b in zip(expected, found, strict=True))
            print(
                f"{f'Round {number}' if number else 'Warm-up'}: {len(texts) / served_seconds:.1f} "
                f"a second, {seconds / served_seconds:.0%} of summarize's speed, {same} the same",
                flush=True,
            )
        waits = [
            [1000 * _timed(functools.partial(way, text))[0] for way in (model.summarize, ask)]
            for text in texts[:_LONE_REQUESTS]
        ]
    direct = statistics.median(own for own, _ in waits)
    added = statistics.median(served - own for own, served in waits)
    print(f"One client waits {added:.1f} ms longer than summarize's {direct:.0f} ms, as medians.")


if __name__ == "__main__":
    main()

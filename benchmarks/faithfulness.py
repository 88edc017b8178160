"""Measures how well --faithfulness finds the summaries that people found unsupported.

Usage: python -m benchmarks.faithfulness --data FILE... [--model=hf:NAME] [--half=validation]

A line has an `article` or a `text`, a `summary`, and whether that or each sentence is `supported`.
Documents go to the validation and the test half in turn, with all their summaries.
"""

import argparse
import gzip
import json
import pathlib
import tempfile
import time
from typing import Any

import numpy as np

from benchmarks import workloads
from pegasus.evaluation.table import RESAMPLES
from pegasus.inference.faithfulness import DOUBTFUL
from pegasus.params.schema import Params

# With the article as the reference, ROUGE's precision is the overlap with the input.
_SCORES = ("faithfulness", "rouge1-P", "rouge2-P")
_HALVES = ("validation", "test")


def area_under_the_curve(scores: np.ndarray, is_supported: np.ndarray) -> float:
    """Returns the chance that a supported summary scores above an unsupported one."""
    signs = np.sign(scores[is_supported, None] - scores[~is_supported])
    return float(signs.mean() + 1) / 2


def read(path: pathlib.Path) -> list[dict[str, Any]]:
    with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as lines:
        return list(map(json.loads, lines))


def half_of(data: pathlib.Path, half: str) -> list[dict[str, Any]]:
    rows = [{"text": row.pop("article", "")} | row for row in read(data)]
    documents = list(dict.fromkeys(row["text"] for row in rows))[_HALVES.index(half) :: 2]
    return [row for row in rows if row["text"] in documents]


def measure(data: pathlib.Path, model: str, half: str) -> None:
    judged = half_of(data, half)
    with tempfile.TemporaryDirectory() as directory:
        pairs, output = (pathlib.Path(directory, name) for name in ("in.jsonl", "out.jsonl"))
        pairs.write_text("".join(json.dumps(row) + "\n" for row in judged))
        began = time.monotonic()
        workloads.pegasus(
            "score",
            {"faithfulness_model": model, "input_field": "text", "reference_fields": "text"},
            predictions=f"{pairs}#summary",
            references=pairs,
            faithfulness=True,
            per_example=output,
        )
        rows, seconds = read(output), time.monotonic() - began
    labels = np.array([np.all(row["supported"]) for row in judged])
    print(f"{data.name}: {len(rows)} summaries, {seconds / len(rows):.2f} s each")
    samples = np.random.default_rng(0).integers(len(rows), size=(RESAMPLES, len(rows)))
    for name in _SCORES:
        scores = np.array([row[name] for row in rows])
        areas = [area_under_the_curve(scores[at], labels[at]) for at in samples]
        low, high = np.percentile(areas, [2.5, 97.5])
        print(f"  {name:13} {area_under_the_curve(scores, labels):.3f} ({low:.2f}-{high:.2f})")
    is_doubtful = np.array([row["faithfulness"] for row in rows]) < DOUBTFUL
    print(
        f"  Doubtful: {is_doubtful[~labels].mean():.0%} of the unsupported, and "
        f"{is_doubtful[labels].mean():.0%} of the supported",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, nargs="+", type=pathlib.Path)
    parser.add_argument("--model", default=Params()["faithfulness_model"])
    parser.add_argument("--half", choices=_HALVES, default="test")
    args = parser.parse_args()
    for data in args.data:
        measure(data, args.model, args.half)


if __name__ == "__main__":
    main()

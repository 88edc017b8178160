"""Measures how well --faithfulness finds the summaries that QAGS's crowd workers found unsupported.

Usage: python -m benchmarks.faithfulness --data cnndm.jsonl xsum.jsonl [--model=hf:NAME]

Each line has an `article`, a `summary`, and whether each of its sentences is `supported`.
"""

import argparse
import json
import pathlib
import tempfile
import time

import numpy as np

from benchmarks import workloads
from pegasus.evaluation.table import (
    RESAMPLES,
)
from pegasus.inference.faithfulness import DOUBTFUL
from pegasus.params.schema import Params

# With the article as the reference, ROUGE's precision is the overlap with the input.
_SCORES = ("faithfulness", "rouge1-P", "rouge2-P")


def area_under_the_curve(scores: np.ndarray, is_supported: np.ndarray) -> float:
    """Returns the chance that a supported summary scores above an unsupported one."""
    signs = np.sign(scores[is_supported, None] - scores[~is_supported])
    return float(signs.mean() + 1) / 2


def read(path: pathlib.Path) -> list[dict[str, list[float]]]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def measure(data: pathlib.Path, model: str) -> None:
    with tempfile.TemporaryDirectory() as directory:
        output, began = pathlib.Path(directory, "scores.jsonl"), time.monotonic()
        workloads.pegasus(
            "score",
            {"faithfulness_model": model, "input_field": "article", "reference_fields": "article"},
            predictions=data,
            references=data,
            faithfulness=True,
            per_example=output,
        )
        rows, seconds = read(output), time.monotonic() - began
    labels = np.array([all(row["supported"]) for row in read(data)])
    print(f"{data.name}: {len(rows)} summaries, {seconds / len(rows):.1f} s each")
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
    args = parser.parse_args()
    for data in args.data:
        measure(data, args.model)


if __name__ == "__main__":
    main()

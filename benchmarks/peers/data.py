"""The workloads' examples as ids. Peers get them before their clock starts."""

import argparse
import gzip
import json
from collections.abc import Callable
from typing import Any

import sentencepiece

Example = dict[str, list[int]]

ID_OFFSET = 103
_EOS = 1


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", required=True)
    parser.add_argument("--vocab", type=sentencepiece.SentencePieceProcessor)
    parser.add_argument("--workload", type=json.loads, required=True)
    return parser


def read_examples(
    args: argparse.Namespace, encode: Callable[[str, int], list[int]] | None = None
) -> list[Example]:
    def as_pegasus_does(text: str, limit: int) -> list[int]:
        pieces = args.vocab.encode(text.replace("\n", "<n>"))
        return [*(piece + ID_OFFSET for piece in pieces), _EOS][:limit]

    encode = encode or as_pegasus_does
    workload: dict[str, Any] = args.workload
    prefix = f"{workload['input_prefix']} " if "input_prefix" in workload else ""
    inputs, targets = workload.get("input_field", "inputs"), workload.get("target_field", "targets")
    with (gzip.open if args.data.endswith(".gz") else open)(args.data, "rb") as lines:
        return [
            {
                "input_ids": encode(prefix + row[inputs], workload["max_input_len"]),
                "labels": encode(row[targets], workload["max_target_len"]),
            }
            for row in map(json.loads, lines)
        ]

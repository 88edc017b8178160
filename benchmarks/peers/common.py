"""The workloads' data and model in transformers' terms."""

import argparse
import gzip
import json
from typing import Any

import sentencepiece
import torch
import transformers

ID_OFFSET = 103
EOS = 1


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", required=True)
    parser.add_argument("--vocab", type=sentencepiece.SentencePieceProcessor, required=True)
    parser.add_argument("--workload", type=json.loads, required=True)
    return parser


def read_examples(
    path: str, vocab: sentencepiece.SentencePieceProcessor, workload: dict[str, Any]
) -> list[dict[str, list[int]]]:
    def encode(text: str, limit: int) -> list[int]:
        pieces = vocab.encode(text.replace("\n", "<n>"))
        return [*(piece + ID_OFFSET for piece in pieces), EOS][:limit]

    with (gzip.open if path.endswith(".gz") else open)(path, "rb") as lines:
        return [
            {
                "input_ids": encode(row["inputs"], workload["max_input_len"]),
                "labels": encode(row["targets"], workload["max_target_len"]),
            }
            for row in map(json.loads, lines)
        ]


def pad_to_longest(examples: list[dict[str, list[int]]]) -> dict[str, torch.Tensor]:
    def pad(name: str, value: int) -> torch.Tensor:
        rows = [torch.tensor(example[name]) for example in examples]
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=value)

    input_ids, labels = pad("input_ids", 0), pad("labels", -100)
    return {
        "input_ids": input_ids,
        "attention_mask": (input_ids != 0).long(),
        "decoder_input_ids": torch.nn.functional.pad(labels.clamp(min=0)[:, :-1], (1, 0)),
        "labels": labels,
    }


def build_model(vocab: sentencepiece.SentencePieceProcessor, workload: dict[str, Any]) -> Any:
    config = transformers.PegasusConfig(
        vocab_size=len(vocab) + ID_OFFSET,
        d_model=workload["hidden_size"],
        encoder_ffn_dim=workload["filter_size"],
        decoder_ffn_dim=workload["filter_size"],
        encoder_attention_heads=workload["num_heads"],
        decoder_attention_heads=workload["num_heads"],
        encoder_layers=workload["num_encoder_layers"],
        decoder_layers=workload["num_decoder_layers"],
        max_position_embeddings=workload["max_input_len"],
        activation_function="relu",
        scale_embedding=True,
        dropout=workload["dropout"],
        attention_dropout=workload["dropout"],
        activation_dropout=workload["dropout"],
    )
    return transformers.PegasusForConditionalGeneration(config)

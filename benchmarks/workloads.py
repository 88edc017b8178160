"""The settings that the benchmarks train with."""

import argparse
import subprocess
import sys
from collections.abc import Mapping

from pegasus.params import overrides
from pegasus.params.fields import Value

TRAINING: dict[str, Value] = {
    "hidden_size": 256,
    "filter_size": 1024,
    "num_heads": 4,
    "num_encoder_layers": 3,
    "num_decoder_layers": 3,
    "max_input_len": 512,
    "max_target_len": 32,
    "batch_size": 16,
    "dropout": 0.1,
    "label_smoothing": 0.1,
}

# Random weights would end anywhere, so every output is forced to the full length.
DECODING: dict[str, Value] = TRAINING | {"beam_size": 4, "min_decode_len": 32, "max_decode_len": 32}

FINE_TUNING: dict[str, Value] = {
    "input_prefix": "summarize:",
    "max_input_len": 256,
    "max_target_len": 32,
    "batch_size": 16,
    "dropout": 0.1,
    "attention_dropout": 0.1,  # As the peer has.
    "label_smoothing": 0.0,
}

QUALITY: dict[str, Value] = TRAINING | {
    "hidden_size": 128,
    "filter_size": 512,
    "num_encoder_layers": 2,
    "num_decoder_layers": 2,
    "max_input_len": 128,
    "max_target_len": 16,
    "batch_size": 32,
    "learning_rate": 0.01,
    "train_steps": 3000,
    "beam_size": 4,
}


def argument_parser(
    description: str | None, has_data: bool = True, or_model: bool = False
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--vocab", help="a SentencePiece model")
    if or_model:
        source.add_argument("--model", help="a T5 on the Hugging Face hub")
    if has_data:
        parser.add_argument("--data", required=True, help="JSON lines with inputs and targets")
    return parser


def train_flags(values: Mapping[str, Value], model_dir: str) -> list[str]:
    return [
        "--params=aeslc_transformer",
        f"--param_overrides={overrides.join(values)}",
        f"--model_dir={model_dir}",
    ]


def pegasus(verb: str, values: dict[str, Value] | None = None, **flags: object) -> None:
    if values:
        flags["param_overrides"] = overrides.join(values)
    command = [*PEGASUS, verb, *(f"--{name}={value}" for name, value in flags.items())]
    subprocess.run(command, check=True, stdout=2)


PEGASUS = [sys.executable, "-m", "pegasus"]
TRAIN = [*PEGASUS, "train"]

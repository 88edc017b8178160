"""What is measured. A row is a workload, and a case is one side of it, in a process of its own."""

import argparse
import sys
from typing import NamedTuple

from benchmarks.accelerator.job import Job
from pegasus.params import overrides, registry, resolver
from pegasus.params.fields import Value

OURS, PEER = SIDES = ("ours", "peer")

Values = dict[str, Value]

_PEGASUS_LARGE: Values = {
    "vocab_rows": 96_103,
    "hidden_size": 1024,
    "filter_size": 4096,
    "num_heads": 16,
    "num_encoder_layers": 16,
    "num_decoder_layers": 16,
    "extra_biases": True,  # The port in transformers has them.
    "label_smoothing": 0.1,
}
_T5_BASE: Values = {
    "model_name": "t5",
    "vocab_rows": 32_128,
    "hidden_size": 768,
    "filter_size": 3072,
    "num_heads": 12,
    "num_encoder_layers": 12,
    "num_decoder_layers": 12,
    "layer_norm_epsilon": 1e-6,
    "label_smoothing": 0.0,
}
_TINY: Values = {
    "vocab_rows": 256,
    "hidden_size": 32,
    "filter_size": 64,
    "num_heads": 2,
    "num_encoder_layers": 1,
    "num_decoder_layers": 1,
    "max_input_len": 64,
    "max_target_len": 8,
    "batch_size": 4,
}
_COMMON: Values = {"beam_size": 4}
_AESLC: Values = {"max_input_len": 512, "max_target_len": 32}
_LONG: Values = {"max_input_len": 1024, "max_target_len": 128, "batch_size": 16}


class Target(NamedTuple):
    figure: str  # "ratio", to the peer's examples a second, or "utilisation".
    least: float
    aim: float


class Row(NamedTuple):
    task: str
    lengths: str  # "aeslc", or "full" for every example at its limits.
    batches: int
    values: Values
    targets: tuple[Target, ...] = ()


def _training(model: Values, lengths: str, *targets: Target) -> Row:
    if lengths == "full":
        return Row("training", lengths, 20, model | _LONG, targets)
    # Length grouping sorts 50 batches at a time, so fewer would not meet every length.
    return Row("training", lengths, 50, model | _AESLC | {"batch_size": 64}, targets)


def _decoding(model: Values, lengths: str, *targets: Target) -> Row:
    if lengths == "full":
        return Row("decoding", lengths, 1, model | _LONG, targets)
    # Each batch has another width, and so is another program to compile.
    return Row("decoding", lengths, 4, model | _AESLC | {"batch_size": 32}, targets)


_TRAINING, _DECODING = Target("ratio", 1.5, 2.5), Target("ratio", 3, 6)
# The most important first, since time may run out.
ROWS = {
    "train_pegasus_1024": _training(
        _PEGASUS_LARGE, "full", _TRAINING, Target("utilisation", 0.4, 0.5)
    ),
    "decode_pegasus_aeslc": _decoding(_PEGASUS_LARGE, "aeslc", _DECODING),
    "train_t5_aeslc": _training(_T5_BASE, "aeslc", _TRAINING),
    "train_pegasus_aeslc": _training(_PEGASUS_LARGE, "aeslc", _TRAINING),
    "decode_t5_aeslc": _decoding(_T5_BASE, "aeslc", _DECODING),
    # What the original's presets come to on a GPU.
    "decode_pegasus_aeslc_tf32": _decoding(
        _PEGASUS_LARGE | {"precision": "tensorfloat32"}, "aeslc", _DECODING
    ),
    "train_t5_1024": _training(_T5_BASE, "full"),
    "decode_pegasus_1024": _decoding(_PEGASUS_LARGE, "full"),
    "decode_t5_1024": _decoding(_T5_BASE, "full"),
}


class Case(NamedTuple):
    row: str
    side: str
    python: str
    module: str
    job: Job

    @property
    def name(self) -> str:
        return f"{self.row}.{self.side}"


def in_order(args: argparse.Namespace) -> list[Case]:
    cases = []
    for name, row in ROWS.items():
        ways = {
            OURS: (sys.executable, f"benchmarks.accelerator.{row.task}"),
            PEER: (args.peer_python, "benchmarks.peers.accelerator"),
        }
        if name in args.rows:
            cases += [Case(name, s, *ways[s], _job(row, args)) for s in SIDES if s in args.sides]
    return cases


def _job(row: Row, args: argparse.Namespace) -> Job:
    values = _COMMON | row.values | (_TINY if args.tiny else {})
    # All that a row does not set is as a user of the preset has it.
    params = resolver.override(
        registry.get_params("large")(values), overrides.parse(args.param_overrides)
    )
    # Random weights would end anywhere, so every output is forced to the full length.
    params = params.replace(min_decode_len=params.max_decode_len)
    params = resolver.on_device(params, "GPU", True)  # The peer reads the precision.
    params.validate()
    batches = min(row.batches, 2) if args.tiny else row.batches
    return Job(row.task, row.lengths, batches, args.device, args.tiny, params.values())

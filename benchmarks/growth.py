"""Shows how a training step's time and memory grow with the input's length and the model's size.

Usage: python -m benchmarks.growth --data=train.jsonl.gz --vocab=vocab.model
"""

import itertools
import json
import os
import tempfile
from collections.abc import Mapping

from benchmarks import processes, workloads
from pegasus.data import sources
from pegasus.params.fields import Value

_MAILS_JOINED = 200  # Enough to fill the longest input.
_TOKENS_A_STEP = 8192
_BASE = {"hidden_size": 768, "filter_size": 3072, "num_heads": 12}
_BASE |= {"num_encoder_layers": 12, "num_decoder_layers": 12}


def measure(name: str, values: Mapping[str, Value]) -> None:
    flags = [*workloads.train_flags(values, os.devnull), "--bench_start=1", "--bench_steps=2"]
    output, peak_gb = processes.run_watched([*workloads.TRAIN, *flags, "--benchmark"])
    figures = json.loads(output)
    print(
        f"{name:32} {figures['seconds_per_step']:8.2f} {figures['tokens_per_sec']:9.0f} "
        f"{figures['flops_per_sec'] / 1e9:8.0f} {peak_gb:8.2f}",
        flush=True,
    )


def main() -> None:
    args = workloads.argument_parser(__doc__).parse_args()
    values = workloads.TRAINING | {"vocab_filename": args.vocab, "dev_share": 0}
    pairs = iter(sources.open_source(f"jsonl:{args.data}").texts())
    print(f"{'':32} {'s/step':>8} {'tokens/s':>9} {'GFLOP/s':>8} {'peak GB':>8}")
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as long_ones:
        while len(some := list(itertools.islice(pairs, _MAILS_JOINED))) == _MAILS_JOINED:
            joined = " ".join(str(pair.inputs) for pair in some)
            row = {"inputs": joined, "targets": some[0].targets}
            print(json.dumps(row), file=long_ones, flush=True)
        for length in (512, 1024, 4096):
            size = _TOKENS_A_STEP // length
            own = values | {"train_pattern": long_ones.name, "max_input_len": length}
            measure(f"{size} inputs of {length}", own | {"batch_size": size})
            if length == 4096:
                measure("the same with remat", own | {"batch_size": size, "remat": True})
        for name, length in itertools.product(("transformer", "pegasus_x"), (4096, 16_384)):
            own |= {"model_name": name, "max_input_len": length, "batch_size": 1}
            measure(f"{name}, 1 input of {length}", own)
    measure("base size, the data as it is", values | _BASE | {"train_pattern": args.data})


if __name__ == "__main__":
    main()

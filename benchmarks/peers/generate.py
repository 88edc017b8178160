"""The peer of `benchmarks/decoding.py`: the same job with transformers' `generate`.

Prints its examples a second as the last line. Tokenising happens before the clock starts.
"""

from typing import Any

import torch

from benchmarks import timing
from benchmarks.peers import data
from benchmarks.peers.model import build_model, pad_to_longest


def examples_per_sec(
    model: Any, examples: list[data.Example], workload: dict[str, Any], multiple: int = 1
) -> float:
    """Inputs are padded to a `multiple` of ids."""
    examples = sorted(examples, key=lambda example: len(example["input_ids"]))
    size = workload["batch_size"]
    starts = range(0, len(examples), size)
    batches = [pad_to_longest(examples[at : at + size], multiple) for at in starts]
    model.eval()

    def decode() -> None:
        for batch in batches:
            outputs = model.generate(
                input_ids=batch["input_ids"].to(model.device),
                attention_mask=batch["attention_mask"].to(model.device),
                num_beams=workload["beam_size"],
                min_new_tokens=workload["min_decode_len"],
                max_new_tokens=workload["max_decode_len"],
            ).cpu()  # Which waits for a GPU.
            assert outputs.shape[1] == 1 + workload["max_decode_len"]

    with torch.inference_mode():
        return len(examples) / timing.seconds_when_warm(decode)


def main() -> None:
    parser = data.argument_parser(__doc__)
    parser.add_argument("--inputs", type=int, required=True)
    args = parser.parse_args()

    examples = data.read_examples(args)[: args.inputs]
    print(examples_per_sec(build_model(args.vocab, args.workload), examples, args.workload))


if __name__ == "__main__":
    main()

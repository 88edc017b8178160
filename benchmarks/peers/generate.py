"""The peer of `benchmarks/decoding.py`: the same job with transformers' `generate`.

Prints its examples a second as the last line. Tokenising happens before the clock starts.
"""

import torch

from benchmarks import timing
from benchmarks.peers import data
from benchmarks.peers.model import build_model, pad_to_longest


def main() -> None:
    parser = data.argument_parser(__doc__)
    parser.add_argument("--inputs", type=int, required=True)
    args = parser.parse_args()

    workload, size = args.workload, args.workload["batch_size"]
    examples = data.read_examples(args)[: args.inputs]
    examples.sort(key=lambda example: len(example["input_ids"]))
    batches = [pad_to_longest(examples[at : at + size]) for at in range(0, len(examples), size)]
    model = build_model(args.vocab, workload).eval()

    def decode() -> None:
        for batch in batches:
            outputs = model.generate(
                input_ids=batch["input_ids"],
                attention_mask=batch["attention_mask"],
                num_beams=workload["beam_size"],
                min_new_tokens=workload["min_decode_len"],
                max_new_tokens=workload["max_decode_len"],
            )
            assert outputs.shape[1] == 1 + workload["max_decode_len"]

    with torch.inference_mode():
        print(len(examples) / timing.seconds_when_warm(decode))


if __name__ == "__main__":
    main()

"""Counts the real tokens in the static batches that a TPU would get. It needs no TPU.

Usage: python -m benchmarks.packing --data=train.jsonl.gz --vocab=vocab.model
"""

import itertools

import numpy as np

from benchmarks import workloads
from pegasus import files
from pegasus.data import packing, sources
from pegasus.data.infeed import DEFAULT_PARALLELISM
from pegasus.data.tokenizing import ExampleEncoder, ExampleReader
from pegasus.params import public_params
from pegasus.text.vocabulary import load_vocabulary

_REPLICAS, _EXAMPLES, _STEPS = 8, 256, 200


def main() -> None:
    args = workloads.argument_parser(__doc__).parse_args()
    params = public_params.transformer_params(workloads.TRAINING | {"train_pattern": args.data})
    encoder = ExampleEncoder.from_params(params, load_vocabulary(files.Path(args.vocab), params))
    with ExampleReader(sources.open_source(args.data), encoder, DEFAULT_PARALLELISM) as reader:
        examples = reader.shuffled(params.seed, position=0)
        steps = [list(itertools.islice(examples, _EXAMPLES)) for _ in range(_STEPS)]
    real = np.sum([list(map(len, example)) for step in steps for example in step], axis=0)
    lengths = params.max_input_len, params.max_target_len
    for hidden_size, most_rows in itertools.product((256, 1024), (_EXAMPLES // _REPLICAS, 2)):
        sample = packing.sample_steps(itertools.chain(*steps), _EXAMPLES)
        layout = packing.FixedLayout.for_steps(sample, lengths, most_rows, _REPLICAS, hidden_size)
        counts = np.array([list(map(len, layout.deal(step, _REPLICAS))) for step in steps])
        filled = real / (layout.rows * np.array([layout.input_width, layout.target_width]))
        inputs, targets = filled / counts.sum()
        print(
            f"{hidden_size} wide, at most {most_rows} rows, {layout}: {inputs:.1%} of input slots "
            f"and {targets:.1%} of target slots are real; "
            f"{filled[0] / (_REPLICAS * counts.max(1).sum()):.1%} of input slots if a replica that "
            "waits counts as padding."
        )


if __name__ == "__main__":
    main()

"""Counts the real tokens in the static batches that a TPU would get. It needs no TPU.

Usage: python -m benchmarks.packing --data=train.jsonl.gz --vocab=vocab.model
"""

import itertools
import time

import numpy as np

from benchmarks import workloads
from pegasus import files
from pegasus.backend.device import MOST_SHAPES
from pegasus.data import packing, sources
from pegasus.data.infeed import DEFAULT_PARALLELISM
from pegasus.data.tokenizing import ExampleEncoder, ExampleReader
from pegasus.params import public_params
from pegasus.text.vocabulary import load_vocabulary
from pegasus.training.batches import make_batches

_REPLICAS, _EXAMPLES, _STEPS, _HIDDEN_SIZE = 8, 256, 200, 1024


def main() -> None:
    args = workloads.argument_parser(__doc__).parse_args()
    params = public_params.transformer_params(workloads.TRAINING | {"train_pattern": args.data})
    encoder = ExampleEncoder.from_params(params, load_vocabulary(files.Path(args.vocab), params))
    with ExampleReader(sources.open_source(args.data), encoder, DEFAULT_PARALLELISM) as reader:
        examples = reader.shuffled(params.seed, position=0)
        steps = [list(itertools.islice(examples, _EXAMPLES)) for _ in range(_STEPS)]
    real = np.sum([list(map(len, example)) for step in steps for example in step], axis=0)
    lengths = params.max_input_len, params.max_target_len
    sample = packing.sample_steps(itertools.chain(*steps), _EXAMPLES)
    for most_rows, shapes in itertools.product((_EXAMPLES // _REPLICAS, 2), (1, MOST_SHAPES)):
        layout = packing.FixedLayout.for_steps(
            sample, lengths, most_rows, _REPLICAS, _HIDDEN_SIZE, most_shapes=shapes
        )
        began = time.perf_counter()
        dealt = [layout.deal(step, _REPLICAS) for step in steps]
        milliseconds = 1000 * (time.perf_counter() - began) / _STEPS
        # A replica that waits counts as padding.
        rows = _REPLICAS * make_batches(dealt, [0] * _STEPS).most_rows.sum()
        inputs, targets = real / (rows * np.array([layout.input_width, layout.target_width]))
        print(
            f"At most {most_rows} rows, {layout}: {inputs:.1%} of input slots and {targets:.1%} "
            f"of target slots are real. Packing a step takes {milliseconds:.0f} ms."
        )


if __name__ == "__main__":
    main()

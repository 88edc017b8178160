"""Our side of `benchmarks/decoding.py`, from text to text. Prints its examples a second."""

import argparse
import itertools

import pegasus
from benchmarks import timing
from pegasus.data import sources
from pegasus.params.schema import Params


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model_dir", required=True)
    parser.add_argument("--data", required=True)
    parser.add_argument("--inputs", type=int, required=True)
    parser.add_argument("--engine", required=True)
    parser.add_argument("--input_field", default="")
    parser.add_argument("--param_overrides")
    args = parser.parse_args()

    source = sources.open_inputs(f"jsonl:{args.data}", Params(input_field=args.input_field))
    texts = [pair.inputs for pair in itertools.islice(source.texts(), args.inputs)]
    summarizer = pegasus.load(
        args.model_dir, param_overrides=args.param_overrides, engine=args.engine
    )
    print(len(texts) / timing.seconds_when_warm(lambda: summarizer.summarize(texts)))


if __name__ == "__main__":
    main()

"""Prints a run's summaries of a few examples from its test_pattern, beside the references.

Usage: python -m tools.show_summaries MODEL_DIR
"""

import itertools
import textwrap

from pegasus.bin import _program
from pegasus.data import sources
from pegasus.errors import UserError
from pegasus.evaluation.trained_model import TrainedModel

_SHOWN = 6


def main(arguments: list[str]) -> None:
    if not arguments:
        raise UserError("Name the run's directory.")
    model = TrainedModel(arguments[0])
    pattern = model.params.test_pattern
    block = next(itertools.chain(*(part.blocks() for part in sources.open_source(pattern).parts)))
    pairs = block.read().texts()
    summaries = model.greedy_summaries([pair.inputs for pair in pairs])
    for pair, summary in zip(pairs[:_SHOWN], summaries, strict=False):
        print(textwrap.fill(f"Input:     {pair.inputs}", 100, subsequent_indent=" " * 11))
        print(f"Summary:   {summary}\nReference: {pair.targets}\n")
    right = sum(summary == pair.targets for pair, summary in zip(pairs, summaries, strict=True))
    print(f"{right} of {len(pairs)} summaries of unseen inputs ({pattern}) equal their reference.")


if __name__ == "__main__":
    _program.run(main, max_arguments=1)

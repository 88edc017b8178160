"""Trains a SentencePiece vocabulary on a sample of some data.

Usage: pegasus vocab --input=PATTERN --output=FILE.model [--vocab_size=N]
"""

import os
import sys

if not __package__:  # Run as a file: the checkout need not be installed.
    sys.path.insert(0, os.path.abspath(f"{__file__}/../../.."))

import logging

from absl import flags

from pegasus import files
from pegasus.bin import _flags, _program
from pegasus.data import sources, writing
from pegasus.data.overlap import TrainingData
from pegasus.data.tokenizing import new_vocabulary
from pegasus.errors import UserError
from pegasus.params import resolver
from pegasus.params.schema import FLAG

FLAGS = flags.FLAGS
_log = logging.getLogger("pegasus.vocab")


def define_flags() -> None:
    _flags.define_param_flags("A preset. If not given: the config's base, or pegasus_small.")
    flags.DEFINE_string(
        "input", None, "Documents or examples. If not given: the preset's train_pattern."
    )
    flags.DEFINE_string("output", None, "The file to make. It must not exist yet.", required=True)
    flags.DEFINE_integer("vocab_size", None, "Most pieces. If not given: the preset's vocab_size.")


def run(_: list[str]) -> None:
    params = _flags.request().chosen_params(default="pegasus_small")
    if FLAGS.input is not None:
        params = resolver.assign(params, {"train_pattern": FLAGS.input, "dev_share": 0}, FLAG)
    if FLAGS.vocab_size is not None:
        params = params.replace(FLAG, vocab_size=FLAGS.vocab_size)
    params.validate()
    if not params.train_pattern:
        raise UserError("No data is named. Pass --input, as in --input=corpus.txt.")
    output = files.Output(FLAGS.output, "--output")
    writing.check_ending(output, "a SentencePiece model", ".model", ".spm")
    # A model is useless without the very vocabulary that it was trained with.
    if not output.is_stream and output.path.exists():
        raise UserError(
            f"{output.path} exists, and a model may depend on it. Name another --output."
        )
    source = sources.open_source(params.train_pattern, params)
    if FLAGS.input is None:
        source = TrainingData.of_new_run(source, params.train_pattern, params).source
    vocabulary = new_vocabulary(source, params)
    with output.open() as file:
        file.write(vocabulary.model)
    pieces = len(vocabulary.text_ids) + 2  # With pad and EOS.
    _log.info(f"Wrote {pieces:,} pieces. Use them with vocab_filename=%s.", FLAGS.output)
    if params.add_tokens:
        _log.warning("The file does not hold add_tokens. Set them for the run too.")
    if pieces < params.vocab_size:
        _log.warning(f"The data is too small for {params.vocab_size:,} pieces.")


main = _program.Program(define_flags, run)
if __name__ == "__main__":
    main.run_as_process()

"""Writes a model for transformers, PEFT, TensorFlow Serving or CTranslate2.

Usage: pegasus export --model_dir=DIR --format=FORMAT --output=DIR [--best]
"""

import os
import sys

if not __package__:  # Run as a file: the checkout need not be installed.
    sys.path.insert(0, os.path.abspath(f"{__file__}/../../.."))


from absl import flags

from pegasus.api.model import export
from pegasus.api.request import Selection
from pegasus.bin import _flags, _program
from pegasus.export import FORMATS

FLAGS = flags.FLAGS


def define_flags() -> None:
    _flags.define_checkpoint_flags(takes_exports=False)
    flags.DEFINE_enum("format", None, FORMATS, "What to write.", required=True)
    flags.DEFINE_string("output", None, "A new directory, or an export to replace.", required=True)


def run(_: list[str]) -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # A trainer may be using them, and none is needed.
    selector = _flags.checkpoint_selector(best=FLAGS.best)
    export(Selection(_flags.request(), selector, None), FLAGS.format, FLAGS.output)


main = _program.Program(define_flags, run)
if __name__ == "__main__":
    main.run_as_process()

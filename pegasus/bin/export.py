"""Writes a model for transformers, PEFT, TensorFlow Serving or CTranslate2.

Usage: pegasus export --model_dir=DIR --format=FORMAT --output=DIR [--best]
"""

import os
import sys

if not __package__:  # Run as a file: the checkout need not be installed.
    sys.path.insert(0, os.path.abspath(f"{__file__}/../../.."))


from absl import flags

from pegasus import files
from pegasus.bin import _flags, _program
from pegasus.errors import UserError
from pegasus.export import FORMATS, load_writer
from pegasus.export.destination import Destination, export

FLAGS = flags.FLAGS


def define_flags() -> None:
    _flags.define_checkpoint_flags(takes_exports=False)
    flags.DEFINE_enum("format", None, FORMATS, "What to write.", required=True)
    flags.DEFINE_string("output", None, "A new directory, or an export to replace.", required=True)


def run(_: list[str]) -> None:
    if not FLAGS.output:
        raise UserError("--output is empty. Name a directory.")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # A trainer may be using them, and none is needed.
    selector = _flags.checkpoint_selector(best=FLAGS.best)
    path = files.user_path(FLAGS.output)
    Destination(path, "--output").check()
    load_writer(FLAGS.format)
    trained = selector.open(selector.find())
    selector.say_if_another_is_best(trained.place)
    export(
        trained, FLAGS.format, Destination(path, "--output", _flags.files_in_use(trained.params))
    )


main = _program.Program(define_flags, run)
if __name__ == "__main__":
    main.run_as_process()

"""Lists the presets, or shows one with the origin and the meaning of each param.

Usage: pegasus params [NAME] [--config=FILE.yaml] [--param_overrides=name=value,...]
"""

import os
import sys

if not __package__:  # Run as a file: the checkout need not be installed.
    sys.path.insert(0, os.path.abspath(f"{__file__}/../../.."))

import dataclasses

from absl import flags

from pegasus import terminal
from pegasus.bin import _flags, _program, _streams
from pegasus.checkpoints.initial import InitialCheckpoint
from pegasus.errors import UserError
from pegasus.params import extensions, overrides, registry, schema
from pegasus.params.schema import Params
from pegasus.training.options import RunOptions

FLAGS = flags.FLAGS

_WIDEST = 64


def define_flags() -> None:
    _flags.define_param_flags("The preset, in place of NAME.")
    _flags.define_options(RunOptions, "train_init_checkpoint")


def run(names: list[str]) -> None:
    if names and FLAGS.params:
        raise UserError(f"Two presets are named. Remove {names[0]} or --params.")
    if names or FLAGS.params or FLAGS.config:
        request = dataclasses.replace(_flags.request(), params=names[0] if names else FLAGS.params)
        params = request.chosen_params()
        if FLAGS.train_init_checkpoint:
            params = InitialCheckpoint.open(FLAGS.train_init_checkpoint).adopt_architecture(params)
        params.validate()
        rows = [
            [
                f"{name}={overrides.spell(value)}",
                f"# {params.origins.get(name, schema.DEFAULT)}",
                schema.declaration(name).meaning,
            ]
            for name, value in params.values().items()
        ]
    elif FLAGS.param_overrides or FLAGS.train_init_checkpoint:
        raise UserError("No preset is named. Name the one to change, as in `pegasus params small`.")
    else:
        rows = [["PRESET", "WIDTH", "LAYERS", "IN/OUT", "LENGTH", "TRAIN_PATTERN"]]
        extensions.import_modules(FLAGS.import_modules)
        rows += [
            _overview(name, registry.get_params(name)(None))
            for name in sorted(extensions.PRESETS.all())
        ]
    # One long value, such as a chat template, must not push all the others' columns away.
    widths = [min(max(map(len, column)), _WIDEST) for column in zip(*rows, strict=True)]
    for row in rows:
        _streams.answer(terminal.printable("  ".join(map(str.ljust, row, widths)).rstrip()))


def _overview(name: str, params: Params) -> list[str]:
    return [
        name,
        str(params.hidden_size),
        f"{params.num_encoder_layers}+{params.num_decoder_layers}",
        f"{params.max_input_len}/{params.max_target_len}",
        f"{params.train_steps} steps" if params.train_steps else f"{params.num_epochs:g} epochs",
        params.train_pattern or "(your own)",
    ]


main = _program.Program(define_flags, run, max_arguments=1)
if __name__ == "__main__":
    main.run_as_process()

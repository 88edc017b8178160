"""Compiles the training step for a TPU, on a machine without one, and says whether it fits.

Usage: pegasus preflight --params=NAME --tpu_type=v5e-8 [--param_overrides=name=value,...]
       pegasus preflight --setup
"""

import os
import sys

if not __package__:  # Run as a file: the checkout need not be installed.
    sys.path.insert(0, os.path.abspath(f"{__file__}/../../.."))

import logging

from absl import flags

from pegasus import files, terminal
from pegasus.backend.engines import check_tpu_params
from pegasus.bin import _flags, _program, _streams
from pegasus.errors import UserError, require_at_least
from pegasus.params import extensions, overrides
from pegasus.preflight import (
    Check,
    Verdict,
    has_toolchain,
    install_toolchain,
    most_ids,
    parse_tpu_type,
)
from pegasus.training.options import RunOptions

FLAGS = flags.FLAGS
_log = logging.getLogger("pegasus.preflight")

DOES_NOT_FIT = 3

_flags.define_param_flags()
_flags.define_options(RunOptions, "train_init_checkpoint")
flags.DEFINE_string("tpu_type", None, "An accelerator type, such as v4-8 or v5e-8.")
flags.DEFINE_integer("num_shards", None, "As for train. If not given: the TPU's number of devices.")
flags.DEFINE_enum("step", "training", ["training", "decoding"], "What to compile.")
flags.DEFINE_bool("suggest", True, "If it does not fit, compile smaller settings until one does.")
flags.DEFINE_string("results", None, "A JSON file for fits, peak_bytes and flops.")
flags.DEFINE_bool("setup", False, "Install the compiler, in the user's cache directory.")


def main(_: list[str]) -> None:
    if FLAGS.setup:
        install_toolchain()
        if not (FLAGS.params or FLAGS.config or FLAGS.tpu_type):
            return
    if not ((FLAGS.params or FLAGS.config) and FLAGS.tpu_type):
        raise UserError("Pass --params and --tpu_type, as in --params=base --tpu_type=v5e-8.")
    require_at_least(FLAGS, num_shards=1)
    tpu = parse_tpu_type(FLAGS.tpu_type)
    params, vocabulary = _flags.params_at_start()
    if FLAGS.step == "decoding":
        params = params.for_evaluation()
    params.validate()
    check_tpu_params(params)
    output = _flags.output("results", params)
    if not has_toolchain():
        raise UserError("The TPU compiler is not installed. Run `pegasus preflight --setup` once.")

    num_ids = vocabulary.num_ids if vocabulary else most_ids(params)
    own = extensions.import_modules(FLAGS.import_modules)
    teacher = None
    if params.teacher and FLAGS.step == "training":
        from pegasus.training.teacher import teacher_params

        teacher = teacher_params(params)
    job = Check(tpu, FLAGS.num_shards or tpu.devices, FLAGS.step, num_ids, own, teacher)
    _log.info(
        f"Compiling the {job.step} step for {tpu.name} with {num_ids:,} ids, "
        f"{params.examples_at_once} examples at a time. A large model takes minutes."
    )
    with terminal.busy("compiling"):
        verdict = job.verdict(params)
    _streams.say(f"{'Fits' if verdict.fits else 'Does not fit'}: {_described(verdict, job)}")
    results = {**verdict._asdict(), "available_bytes": tpu.room_bytes, "devices": tpu.devices}
    if not verdict.fits and FLAGS.suggest:
        if remedy := job.remedy(params, verdict):
            results["suggested_overrides"] = changes = overrides.join(remedy[0])
            _streams.say(f"With {changes} it fits: {_described(remedy[1], job)}")
        else:
            _streams.say(
                "No setting helps. Lower max_input_len or the model's size, or take a TPU with "
                "more memory."
            )
    if output:
        output.write(files.json_text(results))
    if not verdict.fits:
        sys.exit(DOES_NOT_FIT)


def _described(verdict: Verdict, job: Check) -> str:
    work = "a step" if job.step == "training" else "to encode a batch and choose one id"
    return (
        f"{verdict.peak_bytes / 2**30:.2f} of {job.tpu.room_bytes / 2**30:.2f} GiB on each of "
        f"{job.tpu.devices} devices, and {verdict.flops / 1e12:.4g} TFLOP {work}."
    )


if __name__ == "__main__":
    _program.run(main)

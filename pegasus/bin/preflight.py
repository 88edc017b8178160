"""Says whether a run fits on a TPU or on GPUs, on a machine without them.

Usage: pegasus preflight --params=NAME --tpu_type=v5e-8 [--param_overrides=name=value,...]
       pegasus preflight --params=NAME --gpus=8 --gpu_memory_gib=80 [--sharding=fsdp]
       pegasus preflight --setup
"""

import os
import sys

if not __package__:  # Run as a file: the checkout need not be installed.
    sys.path.insert(0, os.path.abspath(f"{__file__}/../../.."))

import dataclasses
import logging
from typing import Any

from absl import flags

from pegasus import environment, files, terminal
from pegasus.backend.engines import check_tpu_params
from pegasus.backend.options import DeviceOptions
from pegasus.bin import _flags, _program, _streams
from pegasus.errors import UserError, require_at_least
from pegasus.models.architectures import failures_blamed
from pegasus.params import extensions, overrides
from pegasus.params.schema import Params
from pegasus.preflight import (
    Check,
    TpuType,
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
flags.DEFINE_integer("gpus", None, "In place of --tpu_type: how many GPUs, on all hosts together.")
flags.DEFINE_float("gpu_memory_gib", None, "The memory of each of them that JAX may use.")
flags.DEFINE_enum(
    "engine",
    "auto",
    ["auto", "tensorflow", "jax"],
    "TensorFlow's step is compiled, and JAX's is estimated. `auto` takes JAX for GPUs or sharding.",
)
_flags.define_options(DeviceOptions, "sharding", "model_shards")
flags.DEFINE_integer("num_shards", None, "As for train. If not given: the number of replicas.")
flags.DEFINE_enum("step", "training", ["training", "decoding"], "What to check.")
flags.DEFINE_bool("suggest", True, "If it does not fit, try smaller settings until one does.")
flags.DEFINE_string("results", None, "A JSON file for fits, peak_bytes and flops.")
flags.DEFINE_bool("setup", False, "Install the compiler, in the user's cache directory.")


def main(_: list[str]) -> None:
    if FLAGS.setup:
        install_toolchain()
        if not (FLAGS.params or FLAGS.config or FLAGS.tpu_type):
            return
    require_at_least(FLAGS, num_shards=1, gpus=1, gpu_memory_gib=1)
    target, options = _target()
    params, vocabulary = _flags.params_at_start()
    if FLAGS.step == "decoding":
        params = params.for_evaluation()
    params = params.on_device(has_bfloat16=True)  # Every TPU has it, and GPUs since 2020.
    params.validate()
    if FLAGS.tpu_type:
        check_tpu_params(params)
    output = _flags.output("results", params)
    num_ids = vocabulary.num_ids if vocabulary else most_ids(params)
    teacher = None
    if params.teacher and FLAGS.step == "training":
        from pegasus.training.teacher import teacher_params

        teacher = teacher_params(params)
    check = _estimated if options.engine == "jax" else _compiled
    results = check(params, target, options, num_ids, teacher)
    if not results["fits"] and FLAGS.suggest and "suggested_overrides" not in results:
        _streams.say(
            "No setting helps. Lower max_input_len or the model's size, or take "
            + ("more devices." if options.engine == "jax" else "more memory or --sharding=fsdp.")
        )
    if output:
        sizes = {"available_bytes": target.room_bytes, "devices": target.devices}
        output.write(files.json_text(results | sizes))
    if not results["fits"]:
        sys.exit(DOES_NOT_FIT)


def _target() -> tuple[TpuType, DeviceOptions]:
    """GPUs are described as a TPU is, but for the compiler's topology."""
    given = [bool(each) for each in (FLAGS.tpu_type, FLAGS.gpus, FLAGS.gpu_memory_gib)]
    if not (FLAGS.params or FLAGS.config) or given not in ([1, 0, 0], [0, 1, 1]):
        raise UserError(
            "Pass --params and --tpu_type, as in --params=base --tpu_type=v5e-8. For GPUs, pass "
            "--gpus and --gpu_memory_gib in place of --tpu_type."
        )
    if FLAGS.gpus and FLAGS.engine == "tensorflow":
        raise UserError("The estimate for GPUs is of JAX's step. Pass --engine=jax.")
    if FLAGS.tpu_type:
        target = parse_tpu_type(FLAGS.tpu_type)
    else:
        room = round(min(FLAGS.gpu_memory_gib, 2**20) * 2**30)
        target = TpuType(f"{FLAGS.gpus} GPUs", FLAGS.gpus, room, "", 0)
    options = DeviceOptions(
        engine=FLAGS.engine, sharding=FLAGS.sharding, model_shards=FLAGS.model_shards
    )
    engine = "jax" if FLAGS.gpus or options.is_sharded else FLAGS.engine
    shards = FLAGS.num_shards or max(target.devices // options.model_shards, 1)
    return target, dataclasses.replace(options, engine=engine, num_shards=shards)


def _compiled(
    params: Params, tpu: TpuType, options: DeviceOptions, num_ids: int, teacher: Params | None
) -> dict[str, Any]:
    if params.attention == "fused":
        raise UserError("Only JAX fuses attention. Pass --engine=jax, or remove attention=fused.")
    if not has_toolchain():
        raise UserError(
            "The TPU compiler is not installed. Run `pegasus preflight --setup` once, or pass "
            "--engine=jax for an estimate."
        )
    own = extensions.import_modules(FLAGS.import_modules)
    job = Check(tpu, options.num_shards, FLAGS.step, num_ids, own, teacher)
    _log.info(
        f"Compiling the {job.step} step for {tpu.name} with {num_ids:,} ids, "
        f"{params.examples_at_once} examples at a time. A large model takes minutes."
    )
    with terminal.busy("compiling"):
        verdict = job.verdict(params)
    work = "a step" if job.step == "training" else "to encode a batch and choose one id"
    _streams.say(f"{'Fits' if verdict.fits else 'Does not fit'}: {_described(verdict, tpu, work)}")
    results = verdict._asdict()
    if not verdict.fits and FLAGS.suggest and (remedy := job.remedy(params, verdict)):
        results["suggested_overrides"] = changes = overrides.join(remedy[0])
        _streams.say(f"With {changes} it fits: {_described(remedy[1], tpu, work)}")
    return results


def _estimated(
    params: Params, target: TpuType, options: DeviceOptions, num_ids: int, teacher: Params | None
) -> dict[str, Any]:
    environment.require_jax("An estimate")
    from pegasus.preflight.estimate import Estimate

    kind = "TPU" if FLAGS.tpu_type else "GPU"
    job = Estimate(kind, target.devices, target.room_bytes, options, FLAGS.step, num_ids, teacher)
    if job.step == "training":
        with failures_blamed(params), terminal.busy("lowering the step"):
            job.lower(params)
        _log.info("The step lowers for %s, with %s ids.", target.name, f"{num_ids:,}")
    verdict, memory = job.verdict(params), job.memory(params)._asdict()
    work = "a step" if job.step == "training" else "a batch with one beam"
    outcome = "Should fit" if verdict.fits else "Does not fit"
    _streams.say(f"{outcome}, by an estimate: {_described(verdict, target, work)}")
    for part, size in memory.items():
        _streams.say(f"{size / 2**30:10.2f} GiB of {part.replace('_', ' ')}")
    results = verdict._asdict() | {"estimated_bytes": memory}
    if not verdict.fits and FLAGS.suggest and (remedy := job.remedy(params)):
        other, changes, tried = remedy
        results["suggested_overrides"] = overrides.join(changes)
        results["suggested_flags"] = flag = "--sharding=fsdp" if other.options != options else ""
        fix = " and ".join(filter(None, (flag, overrides.join(changes))))
        _streams.say(f"With {fix} it should fit: {_described(tried, target, work)}")
    return results


def _described(verdict: Verdict, target: TpuType, work: str) -> str:
    return (
        f"{verdict.peak_bytes / 2**30:.2f} of {target.room_bytes / 2**30:.2f} GiB on each of "
        f"{target.devices} devices, and {verdict.flops / 1e12:.5g} TFLOP {work}."
    )


if __name__ == "__main__":
    _program.run(main)

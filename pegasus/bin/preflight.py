"""Says whether a run fits on a TPU or on GPUs, on a machine without them.

Usage: pegasus preflight --params=NAME --tpu_type=v5e-8 [--param_overrides=name=value,...]
       pegasus preflight --params=NAME --gpu_type=h100 [--gpus=8] [--sharding=fsdp]
       pegasus preflight --setup
"""

import os
import sys

if not __package__:  # Run as a file: the checkout need not be installed.
    sys.path.insert(0, os.path.abspath(f"{__file__}/../../.."))

import dataclasses
import logging
from typing import TYPE_CHECKING, Any

from absl import flags

from pegasus import environment, files, terminal
from pegasus.backend.engines import check_tpu_params
from pegasus.backend.options import DeviceOptions
from pegasus.bin import _flags, _program, _streams
from pegasus.data import sources
from pegasus.data.overlap import TrainingData
from pegasus.errors import UserError, require_at_least
from pegasus.models.architectures import failures_blamed
from pegasus.params import extensions, overrides, resolver
from pegasus.params.fields import Value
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
from pegasus.preflight.gpu_types import GPU_TYPES, JAX_SHARE
from pegasus.training.options import RunOptions
from pegasus.training.start import Start
from pegasus.training.teacher import teacher_params

if TYPE_CHECKING:
    from pegasus.preflight.estimate import Estimate

FLAGS = flags.FLAGS
_log = logging.getLogger("pegasus.preflight")

DOES_NOT_FIT = 3


def define_flags() -> None:
    _flags.define_param_flags()
    _flags.define_options(RunOptions, "train_init_checkpoint")
    flags.DEFINE_string("tpu_type", None, "An accelerator type, such as v4-8 or v5e-8.")
    flags.DEFINE_enum(
        "gpu_type",
        None,
        list(GPU_TYPES),
        "In place of --tpu_type: the GPU to compile the step for.",
        case_sensitive=False,
    )
    flags.DEFINE_integer("gpus", None, "How many GPUs, on all hosts together. If not given: 1.")
    flags.DEFINE_float(
        "gpu_memory_gib",
        None,
        "The memory that JAX may use on each GPU. If not given: 75% of --gpu_type's. Without "
        "--gpu_type, a formula takes the compiler's place.",
    )
    flags.DEFINE_enum(
        "engine",
        "auto",
        ["auto", "tensorflow", "jax"],
        "For a TPU, TensorFlow's step is compiled and JAX's is estimated.",
    )
    _flags.define_options(DeviceOptions, "sharding", "model_shards")
    flags.DEFINE_integer("num_shards", None, "As for train. If not given: the number of replicas.")
    flags.DEFINE_enum("step", "training", ["training", "decoding"], "What to check.")
    flags.DEFINE_bool("suggest", True, "If it does not fit, try smaller settings until one does.")
    flags.DEFINE_string("results", None, "A JSON file for fits, peak_bytes and flops.")
    flags.DEFINE_string("hlo", None, "With --gpu_type: a file for the compiled program, as text.")
    flags.DEFINE_bool("setup", False, "Install the TPU's compiler, in the user's cache directory.")


def run(_argv: list[str]) -> None:
    if FLAGS.setup:
        install_toolchain()
        if not (FLAGS.params or FLAGS.config or FLAGS.tpu_type):
            return
    require_at_least(FLAGS, num_shards=1, gpus=1, gpu_memory_gib=1)
    target, options = _target()
    start = _with_its_lengths(_flags.new_run())
    params, vocabulary = start.params, start.vocabulary
    if FLAGS.step == "decoding":
        params = params.for_evaluation()
    params = resolver.on_device(params, "TPU" if FLAGS.tpu_type else "GPU", has_bfloat16=True)
    params.validate()
    if FLAGS.tpu_type:
        check_tpu_params(params)
    output = _flags.output("results", params)
    num_ids = vocabulary.num_ids if vocabulary else most_ids(params)
    teacher = None
    if params.teacher and FLAGS.step == "training":
        teacher = teacher_params(params)
    check = _on_gpus if FLAGS.gpu_type else _estimated if options.engine == "jax" else _compiled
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


def _with_its_lengths(run: Start) -> Start:
    """Memory depends on the lengths, which a run may choose from its data."""
    params, names = run.params, ("max_input_len", "max_target_len")
    if not (params.fit_to_data and any(map(params.is_unset, names))):
        return run
    if not params.train_pattern:
        lengths = overrides.join({name: getattr(params, name) for name in names})
        _log.info("Checking %s. Set train_pattern for the lengths that your data needs.", lengths)
        return run
    try:
        whole = sources.open_source(params.train_pattern, params)
        source = TrainingData.of_new_run(whole, params.train_pattern, params).source
    except UserError as error:
        raise UserError(f"{error} Or set {' and '.join(names)}, to do without the data.") from None
    return run.fitted(source)


def _target() -> tuple[TpuType, DeviceOptions]:
    """GPUs are described as a TPU is, but for the compiler's topology."""
    names_gpus = FLAGS.gpu_type or FLAGS.gpu_memory_gib
    is_one_kind = not (names_gpus or FLAGS.gpus) if FLAGS.tpu_type else names_gpus
    if not ((FLAGS.params or FLAGS.config) and is_one_kind):
        raise UserError(
            "Pass --params and --tpu_type, as in --params=base --tpu_type=v5e-8. For GPUs, pass "
            "--gpu_type or --gpu_memory_gib in place of --tpu_type."
        )
    if names_gpus and FLAGS.engine == "tensorflow":
        raise UserError("For GPUs, only JAX's step can be checked. Pass --engine=jax.")
    if FLAGS.hlo and not FLAGS.gpu_type:
        raise UserError("--hlo is for the program that --gpu_type compiles. Pass both, or neither.")
    if FLAGS.tpu_type:
        target = parse_tpu_type(FLAGS.tpu_type)
    else:
        gpus, gib = FLAGS.gpus or 1, FLAGS.gpu_memory_gib
        room = (
            min(gib, 2**20) * 2**30 if gib else JAX_SHARE * GPU_TYPES[FLAGS.gpu_type].memory_bytes
        )
        target = TpuType(f"{gpus} GPUs", gpus, round(room), "", 0)
    options = DeviceOptions(
        engine=FLAGS.engine, sharding=FLAGS.sharding, model_shards=FLAGS.model_shards
    )
    engine = "jax" if names_gpus or options.is_sharded else FLAGS.engine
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
    work = "a step" if job.step == "training" else "a batch"
    outcome = "Should fit" if verdict.fits else "Does not fit"
    _streams.say(f"{outcome}, by an estimate: {_described(verdict, target, work)}")
    for part, size in memory.items():
        _streams.say(f"{size / 2**30:10.2f} GiB of {part.replace('_', ' ')}")
    results = verdict._asdict() | {"estimated_bytes": memory}
    if not verdict.fits and FLAGS.suggest and (remedy := job.remedy(params)):
        results |= _suggested(job, *remedy, "should fit", target, work)
    return results


def _on_gpus(
    params: Params, target: TpuType, options: DeviceOptions, num_ids: int, teacher: Params | None
) -> dict[str, Any]:
    environment.require_jax("--gpu_type")
    from pegasus.preflight.gpu import GpuCheck

    gpu, hlo = GPU_TYPES[FLAGS.gpu_type], _flags.output("hlo", params)
    sizes = target.devices, target.room_bytes
    job = GpuCheck("GPU", *sizes, options, FLAGS.step, num_ids, teacher, gpu=gpu)
    job.device()  # A compiler that is missing is reported first.
    _log.info(
        f"Compiling the {job.step} step for {target.devices} x {gpu.name} with {num_ids:,} ids, "
        f"{params.examples_at_once} examples at a time. A large model takes minutes."
    )
    with failures_blamed(params), terminal.busy("compiling"):
        compiled = job.compile(params)
    if hlo:
        hlo.write(compiled.hlo)
    verdict, traffic = compiled.verdict, compiled.traffic
    work = "a step" if job.step == "training" else "a batch"
    _streams.say(
        f"{'Fits' if verdict.fits else 'Does not fit'}: {_described(verdict, target, work)}"
    )
    if compiled.overflow_bytes:
        more = compiled.overflow_bytes / 2**30
        _streams.say(f"A step that overflows one micro-batch needs up to {more:.2f} GiB more.")
    _streams.say(
        f"On each device, {traffic.kernels:,} kernels move {traffic.bytes_moved / 1e9:,.1f} GB. "
        f"Attention is {compiled.attention}."
    )
    if sent := traffic.collective_bytes:
        share = traffic.overlapped_bytes / sent
        _streams.say(
            f"The devices exchange {sent / 1e9:,.2f} GB, {share:.0%} of it during products."
        )
    _streams.say(
        f"By an estimate from those figures, {work} takes {compiled.estimated_seconds * 1e3:,.1f} "
        "ms. Nothing has been run."
    )
    results = verdict._asdict() | traffic._asdict() | {"bytes_moved": traffic.bytes_moved}
    results |= {
        n: getattr(compiled, n) for n in ("attention", "estimated_seconds", "overflow_bytes")
    }
    results["estimated_bytes"] = job.memory(params)._asdict()
    if not verdict.fits and FLAGS.suggest:
        with terminal.busy("compiling"):
            remedy = job.compiled_remedy(params, compiled)
        results |= _suggested(job, *remedy, "fits", target, work) if remedy else {}
    return results


def _suggested(
    job: "Estimate",
    other: "Estimate",
    changes: dict[str, Value],
    verdict: Verdict,
    outcome: str,
    target: TpuType,
    work: str,
) -> dict[str, str]:
    _streams.say(
        f"With {job.fix(other, changes)} it {outcome}: {_described(verdict, target, work)}"
    )
    return {"suggested_overrides": overrides.join(changes), "suggested_flags": job.flag_for(other)}


def _described(verdict: Verdict, target: TpuType, work: str) -> str:
    return (
        f"{verdict.peak_bytes / 2**30:.2f} of {target.room_bytes / 2**30:.2f} GiB on each of "
        f"{target.devices} devices, and {verdict.flops / 1e12:.5g} TFLOP {work}."
    )


main = _program.Program(define_flags, run)
if __name__ == "__main__":
    main.run_as_process()

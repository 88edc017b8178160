"""The flags that several verbs share, so that each has one name and one meaning."""

import dataclasses
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from absl import flags

from pegasus import files
from pegasus.backend import selection
from pegasus.backend.options import DEVICES, ENGINES, DeviceOptions
from pegasus.errors import UserError
from pegasus.hub.location import is_published
from pegasus.params import modules, overrides, registry
from pegasus.params.config import Config
from pegasus.params.schema import Params
from pegasus.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from pegasus.evaluation.choice import ModelChoice

FLAGS = flags.FLAGS

flags.disclaim_key_flags()  # So that --help lists them as the caller's own.


def define_device_flags() -> None:
    flags.DEFINE_enum(
        "engine",
        DeviceOptions.engine,
        ENGINES,
        "`auto` takes JAX if it has the GPU or TPU that is asked for, and otherwise TensorFlow.",
    )
    flags.DEFINE_string(
        "master", "", "The TPU: empty or `local` on a TPU VM, grpc://HOST:PORT, or its name."
    )
    flags.DEFINE_bool("use_tpu", False, "Use a TPU.")
    flags.DEFINE_string("tpu_zone", "", "The zone of a named TPU. If not given: this VM's.")
    flags.DEFINE_string("gcp_project", "", "The project of a named TPU. If not given: this VM's.")
    flags.DEFINE_float(
        "connect_timeout_secs",
        DeviceOptions.connect_timeout_secs,
        "How long to wait for a named TPU to be healthy, or for the other hosts to start.",
    )
    flags.DEFINE_enum(
        "device", DeviceOptions.device, DEVICES, "`auto` takes GPUs if there are any."
    )
    flags.DEFINE_integer(
        "cpu_replicas", DeviceOptions.cpu_replicas, "Split the CPU, to rehearse a distributed run."
    )
    flags.DEFINE_integer(
        "num_shards",
        DeviceOptions.num_shards,
        "Shards of batch_size examples in a step, and most GPUs to use.",
    )
    flags.DEFINE_integer(
        "iterations_per_loop",
        DeviceOptions.iterations_per_loop,
        "Most steps, of training or of decoding, in one call to the device.",
    )
    flags.DEFINE_bool("xla", None, "Compile with XLA. If not given: everywhere but on a CPU.")


def values_of(names: Iterable[str]) -> dict[str, Any]:
    return {name: FLAGS[name].value for name in names}


def device_options() -> DeviceOptions:
    """Comes before anything that imports an engine."""
    options = DeviceOptions(**values_of(f.name for f in dataclasses.fields(DeviceOptions)))
    # The user's modules may import TensorFlow, which must know of a TPU first. Otherwise they
    # come first, since `auto` depends on their models.
    if options.use_tpu:
        options = selection.prepared(options)
    modules.import_all(FLAGS.import_modules)
    return selection.prepared(options)


def define_param_flags(params: str = "A param set; `pegasus params` lists them.") -> None:
    flags.DEFINE_string("params", None, params)
    flags.DEFINE_string("config", None, "A YAML file with a base set and changes to it.")
    flags.DEFINE_string("param_overrides", None, "Changes on top, as name=value,name=value.")
    flags.DEFINE_list(
        "import_modules", [], "Modules or .py files that register sets, data, models or schedules."
    )


def load_config() -> Config:
    """Imports the modules first, since the config may set their params."""
    modules.import_all(FLAGS.import_modules)
    return Config.load(FLAGS.config)


def chosen_params(name: str | None, default: str = "") -> Params:
    config = load_config()
    if not (name := name or config.base or default):
        raise UserError(
            "No param set is named. Pass --params=NAME, or a --config with a base. "
            "`pegasus params` lists the sets."
        )
    return config.resolve(registry.get_params(name), FLAGS.param_overrides)


def define_init_checkpoint_flag() -> None:
    flags.DEFINE_string(
        "train_init_checkpoint",
        None,
        "Weights to start from: a checkpoint's prefix, a run's directory, or hf:NAME_OR_DIRECTORY.",
    )


def params_at_start() -> tuple[Params, Vocabulary | None]:
    """Returns what a new run would have. Without a vocabulary, it would train one."""
    params = chosen_params(FLAGS.params)
    if not FLAGS.train_init_checkpoint:
        params.validate()
        path = params.vocab_filename and files.user_path(params.vocab_filename)
        return params, Vocabulary.load(path, params) if path else None
    from pegasus.checkpoints.origin import Origin
    from pegasus.checkpoints.run_directory import RunDirectory

    origin = Origin.afresh(RunDirectory.nowhere(), FLAGS.train_init_checkpoint)
    params = origin.settle(params)
    params.validate()
    return params, origin.vocabulary(params)


def define_model_flags(model_dir: str) -> None:
    flags.DEFINE_string("model_dir", None, model_dir, required=True)
    define_param_flags("A param set. If not given: the config's base, or the params of the run.")
    flags.DEFINE_bool(
        "averaged", None, "Use the averaged weights. If not given: if the checkpoint has them."
    )


def define_checkpoint_flags() -> None:
    define_model_flags("A run's directory, a checkpoint's prefix, or hf:NAME_OR_DIRECTORY.")
    flags.DEFINE_bool("best", False, "Take the run's best checkpoint instead of its newest.")


def model_choice(**others: Any) -> "ModelChoice":
    """Reports first the mistakes that can be found without a checkpoint."""
    if not FLAGS.model_dir:
        raise UserError("--model_dir is empty. Name the directory of the run.")
    config = load_config()
    if name := FLAGS.params or config.base:
        params = config.resolve(registry.get_params(name), FLAGS.param_overrides)
        if not is_published(FLAGS.model_dir):  # Or they are not whole yet.
            params.for_evaluation().validate()
    overrides.parse(FLAGS.param_overrides or "")
    from pegasus.evaluation.choice import ModelChoice

    return ModelChoice(
        FLAGS.model_dir,
        FLAGS.params,
        FLAGS.param_overrides,
        averaged=FLAGS.averaged,
        config=config,
        **others,
    )


def define_eval_sets_flag() -> None:
    flags.DEFINE_list(
        "eval_sets", [], "Sets to score: train, dev, test or NAME=PATTERN. If not given: dev."
    )


def define_score_file_flags() -> None:
    define_eval_sets_flag()
    flags.DEFINE_string("eval_dir", None, "Where scores go. If not given: beside the checkpoint.")
    flags.DEFINE_bool(
        "enable_logging", True, "Write the inputs, references and summaries, and the report."
    )

"""The flags that several verbs share, so that each has one name and one meaning."""

from collections.abc import Callable, Sequence
from typing import Any, get_args

from absl import flags

from pegasus import files
from pegasus.api.request import Request
from pegasus.backend.options import DeviceOptions
from pegasus.checkpoints.initial import InitialCheckpoint
from pegasus.evaluation.selector import CheckpointSelector
from pegasus.params.fields import Options
from pegasus.params.schema import Params
from pegasus.training.options import ValidationOptions
from pegasus.training.start import Start, with_data_of_run

FLAGS = flags.FLAGS
command: list[str] = []  # The arguments, before any flag file is expanded.

flags.disclaim_key_flags()  # So that --help lists them as the caller's own.

_DEFINERS: dict[object, Callable[..., object]] = {
    bool: flags.DEFINE_bool,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    str: flags.DEFINE_string,
}


def define_options(group: type[Options], *only: str) -> None:
    """Defines a flag for each option of the group, or for those named."""
    for field in group.declared():
        name, default, meaning = field.name, field.default, field.metadata["help"]
        if only and name not in only:
            continue
        if choices := field.metadata["choices"]:
            flags.DEFINE_enum(name, str(default) or None, choices, meaning)
        elif field.type == Sequence[str]:
            flags.DEFINE_list(name, [], meaning)
        else:
            kind, *_ = get_args(field.type) or [field.type]  # `int | None` is an integer flag.
            _DEFINERS[kind](name, default, meaning)


def values(*names: str) -> dict[str, Any]:
    return {name: FLAGS[name].value for name in names}


def option_values(*groups: type[Options]) -> dict[str, Any]:
    return values(*(field.name for group in groups for field in group.declared()))


def request() -> Request:
    named = FLAGS.flag_values_dict()
    return Request(
        **values("params", "config", "param_overrides", "import_modules"),
        command=command,
        patterns=[named.get("input")],
        models=[named.get("model_dir"), named.get("train_init_checkpoint")],
    )


def device_options() -> DeviceOptions:
    """Reads the device flags and imports the user's modules. Call it before anything else."""
    options = DeviceOptions(**option_values(DeviceOptions))
    return request().device_options(options, FLAGS.flag_values_dict())


def output(flag: str, params: Params, *others: files.Output | None) -> files.Output | None:
    return request().output(flag, FLAGS[flag].value, params, *others)


def define_param_flags(params: str = "A preset; `pegasus params` lists them.") -> None:
    flags.DEFINE_string("params", None, params)
    flags.DEFINE_string("config", None, "A YAML file with a base preset and changes to it.")
    flags.DEFINE_string("param_overrides", None, "Changes on top, as name=value,name=value.")
    flags.DEFINE_list(
        "import_modules",
        [],
        "Modules or .py files that register presets, data, models and the like.",
    )


def new_run() -> Start:
    """Returns what a new run with these flags would have before it reads its data."""
    params, location = request().chosen_params(), FLAGS.train_init_checkpoint
    params = with_data_of_run(params, location) if location else params
    return Start.of(params, InitialCheckpoint.open(location) if location else None)


def define_model_flags(model_dir: str) -> None:
    flags.DEFINE_string("model_dir", None, model_dir, required=True)
    define_param_flags("A preset. If not given: the config's base, or the params of the run.")
    flags.DEFINE_bool(
        "averaged", None, "Use the averaged weights. If not given: if the checkpoint has them."
    )


def define_checkpoint_flags(takes_exports: bool = True) -> None:
    export = " It may also be an export." * takes_exports
    define_model_flags(f"A run's directory, a checkpoint's prefix or hf:NAME_OR_DIRECTORY.{export}")
    flags.DEFINE_bool("best", False, "Take the run's best checkpoint instead of its newest.")


def checkpoint_selector(**others: Any) -> CheckpointSelector:
    return request().selector(FLAGS.model_dir, averaged=FLAGS.averaged, **others)


def define_score_file_flags() -> None:
    define_options(ValidationOptions, "eval_sets")
    flags.DEFINE_string("eval_dir", None, "Where scores go. If not given: beside the checkpoint.")
    flags.DEFINE_bool(
        "enable_logging", True, "Write the inputs, references and summaries, and the report."
    )
    flags.DEFINE_bool(
        "store_samples", False, "Put a few inputs, references and summaries into TensorBoard."
    )


def define_metric_flags() -> None:
    define_options(ValidationOptions, "metrics")
    flags.DEFINE_bool("faithfulness", False, "Short for --metrics=faithfulness.")
    flags.DEFINE_string("group_by", "", "A column, each of whose values gets scores of its own.")


def metric_names() -> list[str]:
    return [*FLAGS.metrics, *["faithfulness"] * FLAGS.faithfulness]


def define_result_flags(report: str) -> None:
    flags.DEFINE_string("results", None, "A JSON file for the scores.")
    flags.DEFINE_string("report", None, report)


def define_per_example_flag() -> None:
    flags.DEFINE_string(
        "per_example", None, "A file with each example's scores, in a format as for summarize."
    )

"""The flags that several verbs share, so that each has one name and one meaning."""

import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any, get_args

from absl import flags

from pegasus import files
from pegasus.backend import engines
from pegasus.backend.options import DeviceOptions, HostOptions
from pegasus.checkpoints import in_use
from pegasus.checkpoints.hub import is_hub_model
from pegasus.checkpoints.initial import InitialCheckpoint
from pegasus.data import sources, writing
from pegasus.errors import UserError
from pegasus.evaluation.selector import CheckpointSelector
from pegasus.params import config, extensions, overrides, resolver
from pegasus.params.fields import Options
from pegasus.params.resolver import Config
from pegasus.params.schema import Params
from pegasus.training.options import ValidationOptions
from pegasus.training.start import Start, with_data_of_run

FLAGS = flags.FLAGS
command: list[str] = []  # The arguments, before any flag file is expanded.

flags.disclaim_key_flags()  # So that --help lists them as the caller's own.


# What the file of each flag holds, and the endings that say so.
_CONTENTS = {"results": ("JSON", ".json"), "report": ("a web page", ".html", ".htm")}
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


def option_values(*groups: type[Options]) -> dict[str, Any]:
    return {field.name: FLAGS[field.name].value for group in groups for field in group.declared()}


def device_options(join: HostOptions | None = None) -> DeviceOptions:
    """Reads the device flags and imports the user's modules. Call it before anything else."""
    options = DeviceOptions(**option_values(DeviceOptions))
    # The user's modules may import TensorFlow, which must know of a TPU first.
    if options.use_tpu:
        options = engines.choose_engine(options, join)
    # The engine decides which client reaches a bucket. Otherwise the choice waits for the model.
    if "gs://" in repr((load_config(), FLAGS.flag_values_dict())):
        engines.choose_engine(options, join)
    return options


def check_fields(
    patterns: Iterable[str], params: Params, labelled: bool = True, kept: Sequence[str] = ()
) -> None:
    """Reports a mistyped file or column before the seconds that an engine takes to start."""
    logging.disable(logging.WARNING)  # The files' warnings come when they are read in full.
    try:
        for pattern in filter(None, patterns):
            sources.check_fields(pattern, params, labelled, kept)
    finally:
        logging.disable(logging.NOTSET)


def files_in_use(params: Params) -> list[files.Path]:
    """Returns every file that this command, its params or its run names."""
    named = FLAGS.flag_values_dict()
    return [
        *in_use.of_command(command),
        *in_use.of_params(params.values()),
        *in_use.of_patterns(named.get(flag) for flag in ("input", "predictions", "references")),
        *in_use.of_model(named.get("model_dir") or ""),
        *in_use.of_model(named.get("train_init_checkpoint") or ""),
        *in_use.at(["/dev/stdin"]),
    ]


def output(
    flag: str, params: Params, *others: files.Output | None, read: Sequence[files.Path] = ()
) -> files.Output | None:
    """Checks the file that a flag names, if it was given. `read` are further files in use."""
    if FLAGS[flag].value is None:
        return None
    taken = [*files_in_use(params), *read, *(other.path for other in others if other)]
    file = files.Output(str(FLAGS[flag].value), f"--{flag}", taken)
    if flag in _CONTENTS:
        writing.check_ending(file, *_CONTENTS[flag])
    elif flag == "per_example":
        writing.check_columns(file, ("set", "example"))
    elif flag == "output":
        writing.format_of(file)
    return file


def define_param_flags(params: str = "A preset; `pegasus params` lists them.") -> None:
    flags.DEFINE_string("params", None, params)
    flags.DEFINE_string("config", None, "A YAML file with a base preset and changes to it.")
    flags.DEFINE_string("param_overrides", None, "Changes on top, as name=value,name=value.")
    flags.DEFINE_list(
        "import_modules",
        [],
        "Modules or .py files that register presets, data, models and the like.",
    )


def load_config() -> Config:
    """Imports the modules first, since the config may set their params."""
    extensions.import_modules(FLAGS.import_modules)
    return config.load(FLAGS.config)


def chosen_params(name: str | None, default: str = "") -> Params:
    loaded = load_config()
    if not (name := name or loaded.base or default):
        raise UserError(
            "No preset is named. Pass --params=NAME, or a --config with a base. "
            "`pegasus params` lists the presets."
        )
    return resolver.requested(name, overrides.parse(FLAGS.param_overrides), loaded)


def new_run() -> Start:
    """Returns what a new run with these flags would have before it reads its data."""
    params, location = chosen_params(FLAGS.params), FLAGS.train_init_checkpoint
    params = with_data_of_run(params, location) if location else params
    return Start.of(params, InitialCheckpoint.open(location) if location else None)


def define_model_flags(model_dir: str) -> None:
    flags.DEFINE_string("model_dir", None, model_dir, required=True)
    define_param_flags("A preset. If not given: the config's base, or the params of the run.")
    flags.DEFINE_bool(
        "averaged", None, "Use the averaged weights. If not given: if the checkpoint has them."
    )


def define_checkpoint_flags(takes_exports: bool = True) -> None:
    export = " It may also be a CTranslate2 export." * takes_exports
    define_model_flags(f"A run's directory, a checkpoint's prefix or hf:NAME_OR_DIRECTORY.{export}")
    flags.DEFINE_bool("best", False, "Take the run's best checkpoint instead of its newest.")


def checkpoint_selector(**others: Any) -> CheckpointSelector:
    """Reads the flags that choose a model, and reports the mistakes that need no checkpoint."""
    if not FLAGS.model_dir:
        raise UserError("--model_dir is empty. Name the directory of the run.")
    loaded = load_config()
    if name := FLAGS.params or loaded.base:
        params = chosen_params(name)
        if not is_hub_model(FLAGS.model_dir):  # A hub model completes the params later.
            params.for_evaluation().validate()
    overrides.parse(FLAGS.param_overrides or "")
    return CheckpointSelector(
        FLAGS.model_dir,
        FLAGS.params,
        FLAGS.param_overrides,
        averaged=FLAGS.averaged,
        config=loaded,
        **others,
    )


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

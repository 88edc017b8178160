"""The options of training. Each is a flag of `train`, and a keyword of `create_estimator`."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

from pegasus.backend.options import DeviceOptions, HostOptions
from pegasus.errors import UserError
from pegasus.evaluation import metrics, sets
from pegasus.export import FORMATS, check_format
from pegasus.params.extensions import METRICS
from pegasus.params.fields import Options, option
from pegasus.params.schema import Params


@dataclasses.dataclass(frozen=True)
class ValidationOptions(Options):
    eval_every_steps: int | None = option(
        None,
        "Steps between evaluations; 0 for none. If not given: eval_every_ratio of the run, and at "
        "least 50.",
        at_least=0,
    )
    eval_sets: Sequence[str] = option(
        (), "Sets to score: train, dev, test or NAME=PATTERN. If not given: dev."
    )
    metrics: Sequence[str] = option(
        (),
        "Any of faithfulness, bertscore, chrf, entity_precision, novel_ngrams and your own.",
    )
    best_set: str = option(
        "", "The set that decides which checkpoint is best. If not given: the first."
    )
    best_metric: str = option(
        "", "The score that decides which checkpoint is best. If not given: rouge-combined."
    )
    best_direction: str = option(
        "",
        "Whether a higher or a lower score is better. If not given: what suits the score.",
        choices=("max", "min"),
    )
    early_stopping_patience: int = option(
        0, "Above 0, stop after this many evaluations without a new best.", at_least=0
    )
    results: str = option("", "A JSON file for the scores of the last step.")

    def __post_init__(self) -> None:
        super().__post_init__()
        set_name, metric, direction = self.criterion
        if set_name not in sets.parse(self.entries):
            raise UserError(f"--best_set={set_name} is not evaluated. Add it to --eval_sets.")
        for name in self.metrics:
            METRICS.find(name)
        if not direction:
            raise UserError(
                f"Set --best_direction to max or min, whichever is better for {metric}."
            )

    @property
    def entries(self) -> Sequence[str]:
        return self.eval_sets or ["dev"]

    @property
    def metric_names(self) -> list[str]:
        owner = metrics.owners().get(self.criterion[1])
        return [*self.metrics, *filter(None, [owner])]

    def is_turned_off(self, params: Params) -> bool:
        """Tells whether the user has asked for no evaluations, by the flag or else by the param."""
        if self.eval_every_steps is not None:
            return self.eval_every_steps == 0
        return not params.eval_every_ratio and "eval_every_ratio" in params.assigned

    @property
    def criterion(self) -> tuple[str, str, str]:
        """The set, metric and direction that make a checkpoint the best."""
        metric = metrics.score_named(self.best_metric or metrics.COMBINED_ROUGE)
        usual = metrics.directions().get(metric, "")
        first_set = next(iter(sets.parse(self.entries)))
        return self.best_set or first_set, metric, self.best_direction or usual


@dataclasses.dataclass(frozen=True)
class ExportOptions(Options):
    export_format: Sequence[str] = option((), f"Formats to export: {', '.join(FORMATS)}.")
    export_when: str = option(
        "end", "Export at the end of the run, or at each new best.", choices=("end", "best")
    )
    keep_export_max: int = option(3, "Exports to keep of each format; 0 keeps all.", at_least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in self.export_format:
            check_format(name)
        for name in () if self.export_format else ("export_when", "keep_export_max"):
            if getattr(self, name) != getattr(ExportOptions, name):
                raise UserError(f"--{name} is for exports. Add --export_format, or remove it.")


@dataclasses.dataclass(frozen=True)
class RunOptions(Options):
    model_dir: str = option("", "The run's directory, local or on gs://.")
    device: DeviceOptions = dataclasses.field(default_factory=DeviceOptions)
    hosts: HostOptions = dataclasses.field(default_factory=HostOptions)
    validation: ValidationOptions = dataclasses.field(default_factory=ValidationOptions)
    exports: ExportOptions = dataclasses.field(default_factory=ExportOptions)
    train_init_checkpoint: str = option(
        "",
        "Weights to start from: a checkpoint's prefix, a run's directory, or hf:NAME_OR_DIRECTORY.",
    )
    train_warmup_steps: int | None = option(
        None,
        "Steps of linear warm-up. If not given: warmup_ratio of the run if that is set, or else "
        "none without --train_init_checkpoint, and with it a third of the run, at most 10000.",
        at_least=0,
    )
    save_checkpoints_steps: int = option(1000, "Steps between checkpoints.", at_least=1)
    keep_checkpoint_max: int = option(
        5,
        "Checkpoints to keep, besides the best and the ends of segments; 0 keeps all.",
        at_least=0,
    )
    save_summary_steps: int | None = option(
        None,
        "Steps between logged metrics. If not given: a twentieth of the run, and at most 100.",
        at_least=1,
    )
    store_samples: bool = option(
        False, "Put a few inputs, references and summaries into log.txt and TensorBoard."
    )
    store_diff: bool = option(False, "Keep the uncommitted changes of the checkout with the run.")
    save_profiling_steps: int = option(
        0, "Above 0, profile one step in this many, for TensorBoard.", at_least=0
    )
    eager: bool = option(False, "Run the steps without compiling them, for a debugger.")
    continue_learning: bool | None = option(
        None, "Fail unless --model_dir has a checkpoint; or, if negated, fail if it has one."
    )
    overwrite_params: bool = option(False, "Resume even with params that differ from the run's.")
    overwrite_output: bool = option(False, "Clear the run in --model_dir, and start again.")
    callbacks: Sequence[str] = option(
        (), "Callbacks to add: mlflow, or your own from --import_modules."
    )

    @classmethod
    def from_keywords(cls, **keywords: Any) -> Self:
        """Takes the options of all the groups, by their names alone."""
        is_uncompiled = keywords.get("eager") and not keywords.get("use_tpu")
        if is_uncompiled and keywords.get("xla") is None and keywords.get("engine") != "jax":
            keywords["xla"] = False
        if keywords.get("keep_checkpoint_max", 0) is None:  # TPUEstimator's way to keep all.
            keywords["keep_checkpoint_max"] = 0
        groups: dict[str, Any] = {name: group.among(keywords) for name, group in GROUPS.items()}
        taken = {field.name for group in GROUPS.values() for field in group.declared()}
        return cls(**groups, **{key: keywords[key] for key in keywords.keys() - taken})

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.model_dir:
            raise UserError("--model_dir is missing or empty. Name the directory for the run.")
        if self.continue_learning and self.overwrite_output:
            raise UserError(
                "--continue_learning and --overwrite_output exclude each other. Remove one."
            )
        if self.eager and (self.device.use_tpu or self.device.xla):
            raise UserError("--eager compiles nothing. Remove it, or --use_tpu and --xla.")


GROUPS: dict[str, type[Options]] = {
    "device": DeviceOptions,
    "hosts": HostOptions,
    "validation": ValidationOptions,
    "exports": ExportOptions,
}

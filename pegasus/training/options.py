"""How a run is carried out, as opposed to what it trains."""

import dataclasses
from collections.abc import Sequence

from pegasus.backend.options import DeviceOptions
from pegasus.errors import UserError, require_at_least, suggest
from pegasus.evaluation import names, sets
from pegasus.export import formats


@dataclasses.dataclass(frozen=True)
class ValidationOptions:
    """Each field is the train flag of the same name."""

    eval_every_steps: int | None = None
    eval_sets: Sequence[str] = ()
    best_set: str = ""
    best_metric: str = ""
    best_direction: str = ""
    early_stopping_patience: int = 0
    results: str = ""

    def __post_init__(self) -> None:
        require_at_least(self, eval_every_steps=0, early_stopping_patience=0)
        set_name, metric, direction = self.criterion
        if set_name not in sets.parse(self.entries):
            raise UserError(f"--best_set={set_name} is not evaluated. Add it to --eval_sets.")
        if metric not in names.ALL:
            raise UserError(f'--best_metric: there is no "{metric}". {suggest(metric, names.ALL)}')
        if direction not in ("max", "min"):
            raise UserError(
                f"Set --best_direction to max or min, whichever is better for {metric}."
            )

    @property
    def entries(self) -> Sequence[str]:
        return self.eval_sets or ["dev"]

    @property
    def criterion(self) -> tuple[str, str, str]:
        """The set, metric and direction that make a checkpoint the best."""
        metric = self.best_metric or names.COMBINED_ROUGE
        usual = "max" if metric in names.HIGHER_IS_BETTER else ""
        usual = "min" if metric in names.LOWER_IS_BETTER else usual
        first_set = next(iter(sets.parse(self.entries)))
        return self.best_set or first_set, metric, self.best_direction or usual

    def flags_that_need_periodic(self) -> list[str]:
        needy = ["best_set", "best_metric", "best_direction", "early_stopping_patience"]
        needy += [] if self.results else ["eval_sets"]
        return [f"--{name}" for name in needy if getattr(self, name)]


@dataclasses.dataclass(frozen=True)
class ExportOptions:
    """Each field is the train flag of the same name."""

    export_format: Sequence[str] = ()
    export_when: str = "end"
    keep_export_max: int = 3

    def __post_init__(self) -> None:
        require_at_least(self, keep_export_max=0)
        for name in self.export_format:
            formats.check_name(name)
        if self.export_when not in ("end", "best"):
            raise UserError(f"--export_when must be end or best, not {self.export_when}.")
        for name in () if self.export_format else ("export_when", "keep_export_max"):
            if getattr(self, name) != getattr(ExportOptions, name):
                raise UserError(f"--{name} is for exports. Add --export_format, or remove it.")


@dataclasses.dataclass(frozen=True)
class RunOptions:
    """Each plain field is the train flag of the same name."""

    model_dir: str
    device: DeviceOptions = dataclasses.field(default_factory=DeviceOptions)
    validation: ValidationOptions = dataclasses.field(default_factory=ValidationOptions)
    exports: ExportOptions = dataclasses.field(default_factory=ExportOptions)
    train_init_checkpoint: str = ""
    train_warmup_steps: int | None = None
    save_checkpoints_steps: int = 1000
    keep_checkpoint_max: int = 5
    save_summary_steps: int = 100
    save_profiling_steps: int = 0
    eager: bool = False
    continue_learning: bool | None = None
    overwrite_params: bool = False
    overwrite_output: bool = False

    def __post_init__(self) -> None:
        if not self.model_dir:
            raise UserError("--model_dir is missing or empty. Name the directory for the run.")
        require_at_least(
            self,
            train_warmup_steps=0,
            save_checkpoints_steps=1,
            keep_checkpoint_max=0,
            save_summary_steps=1,
            save_profiling_steps=0,
        )
        if self.continue_learning and self.overwrite_output:
            raise UserError(
                "--continue_learning and --overwrite_output exclude each other. Remove one."
            )
        if self.eager and (self.device.use_tpu or self.device.xla):
            raise UserError("--eager compiles nothing. Remove it, or --use_tpu and --xla.")

    @property
    def timing(self) -> tuple[object, ...]:
        """What decides the steps and their grouping into calls, which hosts must share."""
        device = self.device
        intervals = self.save_checkpoints_steps, self.save_summary_steps, device.iterations_per_loop
        others = self.train_warmup_steps, self.save_profiling_steps, self.eager
        return *intervals, *others, device.num_shards, device.xla

    def call_end(self, step: int, segment_end: int, eval_every_steps: int = 0) -> int:
        """Returns the step at which a call to the device that begins at `step` must stop."""
        intervals = (self.save_checkpoints_steps, self.save_summary_steps, eval_every_steps)
        next_multiples = (step - step % interval + interval for interval in intervals if interval)
        most = 1 if self.eager else self.device.iterations_per_loop
        if every := self.save_profiling_steps:  # A traced step has a call to itself.
            most = min(most, -(step + 1) % every or 1)
        return min(segment_end, step + most, *next_multiples)

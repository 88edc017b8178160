"""How a run is carried out, as opposed to what it trains."""

import dataclasses

from pegasus.errors import UserError

_MINIMUMS = {
    "iterations_per_loop": 1,
    "num_shards": 1,
    "train_warmup_steps": 0,
    "save_checkpoints_steps": 1,
    "keep_checkpoint_max": 0,
    "save_summary_steps": 1,
}


@dataclasses.dataclass(frozen=True)
class RunOptions:
    """Each field is the train flag of the same name."""

    model_dir: str
    iterations_per_loop: int = 1000
    num_shards: int = 1
    train_init_checkpoint: str = ""
    train_warmup_steps: int | None = None
    save_checkpoints_steps: int = 1000
    keep_checkpoint_max: int = 5
    save_summary_steps: int = 100
    xla: bool | None = None

    def __post_init__(self) -> None:
        if not self.model_dir:
            raise UserError("--model_dir is empty. Name the directory for the run.")
        for name, minimum in _MINIMUMS.items():
            value = getattr(self, name)
            if value is not None and value < minimum:
                raise UserError(f"--{name} must be at least {minimum}, not {value}.")

    def call_end(self, step: int, segment_end: int) -> int:
        """Returns the step at which a call to the device that begins at `step` must stop."""
        intervals = (self.save_checkpoints_steps, self.save_summary_steps)
        next_multiples = (step - step % interval + interval for interval in intervals)
        return min(segment_end, step + self.iterations_per_loop, *next_multiples)

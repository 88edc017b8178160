"""Where programs written for the original PEGASUS get their estimator."""

import os
from typing import TYPE_CHECKING

from pegasus.errors import UserError
from pegasus.params.schema import Params
from pegasus.training.options import RunOptions

if TYPE_CHECKING:
    from pegasus.training.estimator import Estimator


def create_estimator(
    master: str | None,
    model_dir: str | os.PathLike[str],
    use_tpu: bool,
    iterations_per_loop: int,
    num_shards: int,
    params: Params,
    *,
    train_init_checkpoint: str | os.PathLike[str] | None = None,
    train_warmup_steps: int | None = None,
    save_checkpoints_steps: int = RunOptions.save_checkpoints_steps,
    keep_checkpoint_max: int | None = RunOptions.keep_checkpoint_max,
    save_summary_steps: int = RunOptions.save_summary_steps,
    xla: bool | None = None,
) -> "Estimator":
    """Each argument means what the train flag of its name does. Nothing is written yet."""
    if use_tpu:
        raise UserError("This version cannot train on a TPU. Remove --use_tpu to use this machine.")
    if master not in (None, "", "local"):
        raise UserError(f"This version cannot train on --master={master}. Remove --master.")
    params.validate()
    options = RunOptions(
        model_dir=os.fspath(model_dir),
        iterations_per_loop=iterations_per_loop,
        num_shards=num_shards,
        train_init_checkpoint=os.fspath(train_init_checkpoint or ""),
        train_warmup_steps=train_warmup_steps,
        save_checkpoints_steps=save_checkpoints_steps,
        keep_checkpoint_max=keep_checkpoint_max or 0,
        save_summary_steps=save_summary_steps,
        xla=xla,
    )
    # TensorFlow takes seconds to import, so the mistakes above are reported without it.
    from pegasus.training.estimator import Estimator

    return Estimator(params, options)

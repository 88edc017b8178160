"""Whether a plan still belongs to the run that it resumes."""

import logging

from pegasus.errors import UserError
from pegasus.params import overrides, saved
from pegasus.training.plan import Plan

_log = logging.getLogger(__name__)

_OF_THE_DATA = {"train_pattern", "input_field", "target_field", "text_encoding", "dev_share"}


def check(plan: Plan) -> None:
    """Refuses to resume as another experiment, and reports data that has changed."""
    before = plan.before
    if not before:
        return
    changes = saved.differences(plan.params, before["params"])
    if "optimizer_name" in changes:
        raise UserError(
            f"{plan.origin.run.path} has no state for {plan.params.optimizer_name}. Set "
            f"optimizer_name={changes['optimizer_name'][1]}, or pass the run as "
            "--train_init_checkpoint, with a new --model_dir."
        )
    shares = plan.params.held_out_share, saved.restored(before["params"]).held_out_share
    if shares[0] != shares[1]:
        changes["dev_share"] = shares  # Adding or removing dev_pattern does that too.
    if before.get("data") == plan.data:
        # The same examples, which have been moved or saved in another way.
        changes = {name: pair for name, pair in changes.items() if name not in _OF_THE_DATA}
    elif "data" in before and not changes.keys() & _OF_THE_DATA:
        _log.warning(
            f"The training data has changed since the last start: it had "
            f"{before['data'].get('examples')} examples, and has {len(plan.source)}. The run "
            "goes on, but some examples of this epoch will be repeated and some left out."
        )
    if "global_batch_size" in before:
        changes.pop("batch_size", None)
    counts = {
        "batch_size x --num_shards": (plan.global_batch_size, before.get("global_batch_size")),
        "--train_warmup_steps": (plan.schedule.warmup_steps, before.get("warmup_steps")),
    }
    changes |= {name: (now, was) for name, (now, was) in counts.items() if was not in (now, None)}
    listed = ", ".join(
        f"{name}={overrides.spell(now)} (was {overrides.spell(was)})"
        for name, (now, was) in changes.items()
    )
    if changes and not plan.options.overwrite_params:
        raise UserError(
            f"{plan.origin.run.path} was trained with other params: {listed}. Set them back, "
            "pass --overwrite_params to go on with the new ones, or choose another --model_dir."
        )
    if changes:
        _log.warning("Going on with other params: %s.", listed)

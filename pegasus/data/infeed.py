"""Describes an estimator's input."""

import dataclasses

from pegasus.data.sources import patterns
from pegasus.errors import UserError
from pegasus.params.extensions import DATASETS
from pegasus.params.groups import MOST_TASKS
from pegasus.params.schema import PROGRAM, Params, declarations

_MODES = ("train", "eval", "infer")
DEFAULT_PARALLELISM = 32
_READING = {
    *("train_pattern", "dev_pattern", "reference_fields", "eval_max_predictions", "task_id"),
    *("max_input_len", "max_target_len", "eval.max_input_len", "eval.max_target_len"),
}


@dataclasses.dataclass(frozen=True)
class InputFn:
    """Describes an input. The estimator opens it, since only the estimator has the vocabulary."""

    params: Params
    pattern: str
    mode: str
    parallelism: int

    def applied_to(self, params: Params) -> Params:
        """Returns an estimator's params with those of this input that say how data is read."""
        own, known = self.params, declarations()
        shared = {name for name in known if known[name].use == "shared"}
        of_data = {name for entry in DATASETS.all().values() for name in entry.params}
        for name in (shared | of_data | _READING) & vars(own).keys():
            if vars(params).get(name) != own[name]:
                value = {name: own[name]}
                params = params.replace(**value).replace(own.origins.get(name, PROGRAM), **value)
        return params


def get_input_fn(
    parser_fn: Params, input_pattern: str, mode: str, parallelism: int = DEFAULT_PARALLELISM
) -> InputFn:
    """Checks the pattern's grammar and reads nothing yet. `parser_fn` is `params.parser`."""
    if mode not in _MODES:
        raise UserError(f'There is no mode "{mode}". Use one of: {", ".join(_MODES)}.')
    if parallelism < 1:
        raise UserError(f"--train_infeed_parallelism must be at least 1, not {parallelism}.")
    sets = len(patterns.leaves(patterns.parse(input_pattern)))
    if parser_fn.add_task_id and sets > MOST_TASKS:
        raise UserError(f"There are ids for {MOST_TASKS} tasks, not {sets}. Join sets with a glob.")
    return InputFn(parser_fn.replace(), input_pattern, mode, parallelism)

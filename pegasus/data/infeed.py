"""Describes an estimator's input."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from pegasus.data.sources import patterns
from pegasus.errors import UserError
from pegasus.params import saved
from pegasus.params.schema import MOST_TASKS, Params

_MODES = ("train", "eval", "infer")
DEFAULT_PARALLELISM = 32


@dataclasses.dataclass(frozen=True)
class InputFn:
    """Describes an input. The estimator opens it, since only the estimator has the vocabulary."""

    params: Params
    pattern: str
    mode: str
    parallelism: int

    def with_own_defaults(self, of_run: Mapping[str, Any]) -> Self:
        """Returns the input as a run with these params reads it."""
        return dataclasses.replace(self, params=saved.with_own_defaults(self.params, of_run))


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
    return InputFn(copy.copy(parser_fn), input_pattern, mode, parallelism)

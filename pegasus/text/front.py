"""The ids that come before the text of an input."""

import dataclasses
from typing import Self

from pegasus.errors import UserError
from pegasus.params.schema import Params
from pegasus.text.vocabulary import Vocabulary

_FIRST_BUCKET = 20
_LAST_BUCKET = 49
_FIRST_TASK = 50


@dataclasses.dataclass(frozen=True)
class Front:
    """The id of the task, that of the target's length, and the prefix. Each may be absent."""

    vocabulary: Vocabulary
    add_task_id: bool = False
    length_bucket_size: int = 0
    prefix_ids: tuple[int, ...] = ()

    @classmethod
    def from_params(cls, params: Params, vocabulary: Vocabulary) -> Self:
        prefix = vocabulary.encode_bare(params.input_prefix.strip(" "), params.max_input_len)
        front = cls(vocabulary, params.add_task_id, params.length_bucket_size, tuple(prefix))
        if prefix and front.length + 1 >= params.max_input_len:
            raise UserError("input_prefix leaves no room for the input. Raise max_input_len.")
        return front

    @property
    def length(self) -> int:
        return self.add_task_id + bool(self.length_bucket_size) + len(self.prefix_ids)

    def markers(self, task: int, target_len: int) -> list[int]:
        numbers = [_FIRST_TASK + task] * self.add_task_id
        if self.length_bucket_size:
            numbers.append(min(_FIRST_BUCKET + target_len // self.length_bucket_size, _LAST_BUCKET))
        return list(map(self.vocabulary.reserved_id, numbers))

    def ids(self, task: int, target_len: int) -> list[int]:
        return [*self.markers(task, target_len), *self.prefix_ids]

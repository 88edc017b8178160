"""Turns a pair of texts into the ids that the model trains on."""

import dataclasses
from typing import NamedTuple, Self

import numpy as np

from pegasus.params.schema import Params
from pegasus.text.vocabulary import Vocabulary

_FIRST_BUCKET_ID = 20
_LAST_BUCKET_ID = 49
_FIRST_TASK_ID = 50


class Example(NamedTuple):
    """int32 ids without padding. Neither side is ever empty."""

    inputs: np.ndarray
    targets: np.ndarray


@dataclasses.dataclass(frozen=True)
class ExampleEncoder:
    vocabulary: Vocabulary
    max_input_len: int
    max_target_len: int
    length_bucket_size: int = 0
    add_task_id: bool = False
    task_id: int = 0

    @classmethod
    def from_params(cls, params: Params, vocabulary: Vocabulary) -> Self:
        return cls(
            vocabulary,
            params.max_input_len,
            params.max_target_len,
            params.length_bucket_size,
            params.add_task_id,
            params.task_id,
        )

    def __call__(self, input_text: str, target_text: str) -> Example:
        targets = self.vocabulary.encode(target_text, self.max_target_len)
        inputs, _ = self.encode_input(input_text, len(targets))
        return Example(inputs, np.array(targets, np.int32))

    def encode_input(self, text: str, target_len: int) -> tuple[np.ndarray, bool]:
        """Returns the ids, and whether any of the text was cut off."""
        ids = self.vocabulary.encode(text, self.max_input_len + 2)
        if self.length_bucket_size:
            bucket = _FIRST_BUCKET_ID + target_len // self.length_bucket_size
            ids.insert(0, min(bucket, _LAST_BUCKET_ID))
        if self.add_task_id:
            ids.insert(0, _FIRST_TASK_ID + self.task_id)
        # With one id too many, only the EOS is lost.
        return np.array(ids[: self.max_input_len], np.int32), len(ids) > self.max_input_len + 1

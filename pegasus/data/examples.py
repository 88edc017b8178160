"""Turns pairs of texts, and documents, into the ids that the model trains on."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from pegasus.data.blocks import RawBlock, Source
from pegasus.data.records import Document, TextPair
from pegasus.gaps.masking import Masked, Masker
from pegasus.params.pretrain_params import PretrainParams
from pegasus.params.schema import Params
from pegasus.text.front import Front
from pegasus.text.vocabulary import Vocabulary

# A text, or its ids and EOS.
Side = str | list[int]


class Example(NamedTuple):
    """int32 ids without padding. Neither side is ever empty."""

    inputs: np.ndarray
    targets: np.ndarray


class Item(NamedTuple):
    """A row, with its gaps if it is a document."""

    row: TextPair
    masked: Masked | None
    is_filtered: bool

    @property
    def sides(self) -> tuple[Side, Side]:
        return (self.masked.inputs, self.masked.targets) if self.masked else self.row


@dataclasses.dataclass(frozen=True)
class ExampleEncoder:
    vocabulary: Vocabulary
    max_input_len: int
    max_target_len: int
    front: Front
    task_id: int = 0
    masker: Masker | None = None
    target_filter_min: int = 0

    @classmethod
    def from_params(cls, params: Params, vocabulary: Vocabulary, masks: bool = True) -> Self:
        pretraining = params if masks and isinstance(params, PretrainParams) else None
        return cls(
            vocabulary,
            params.max_input_len,
            params.max_target_len,
            Front.from_params(params, vocabulary),
            params.task_id,
            Masker(pretraining, vocabulary) if pretraining else None,
            pretraining.pretrain_target_filter_min if pretraining else 0,
        )

    def __call__(self, inputs: Side, targets: Side) -> Example:
        target_ids = self._ids(targets, self.max_target_len)
        input_ids, _ = self.encode_input(inputs, len(target_ids))
        return Example(input_ids, np.array(target_ids, np.int32))

    def encode_input(self, inputs: Side, target_len: int) -> tuple[np.ndarray, bool]:
        """Returns the ids, and whether any of the text was cut off."""
        ids = self.front.ids(self.task_id, target_len) + self._ids(inputs, self.max_input_len + 2)
        kept = self.vocabulary.cut(ids, self.max_input_len)
        has_eos = kept[-1] == self.vocabulary.eos_id
        return np.array(kept, np.int32), len(kept) - has_eos < len(ids) - 1

    def items(self, block: RawBlock, epoch: int | None = 0) -> Iterator[Item]:
        """Without an epoch, as in evaluation, a document's gaps do not depend on its place."""
        for number, row in enumerate(block.texts(), block.first_number):
            if not (self.masker and isinstance(row, Document)):
                yield Item(row, None, is_filtered=False)
                continue
            masked = self.masker(row.inputs, *((0, 0) if epoch is None else (epoch, number)))
            is_short = min(len(masked.targets), self.max_target_len) <= self.target_filter_min
            yield Item(row, masked, is_filtered=is_short or not masked.sentences)

    def kept_items(self, source: Source, epoch: int | None = None) -> Iterator[Item]:
        """In the order of the files."""
        for block in source.blocks():
            yield from (item for item in self.items(block.read(), epoch) if not item.is_filtered)

    def readable(self, item: Item) -> TextPair:
        """Returns a document's input as the model gets it, and the whole text of its gaps."""
        if not item.masked:
            return item.row
        inputs = self.vocabulary.decode(self(*item.sides).inputs, names_masks=True)
        return TextPair(inputs.strip(" "), item.masked.target_text)

    def _ids(self, side: Side, max_len: int) -> list[int]:
        if isinstance(side, str):
            return self.vocabulary.encode(side, max_len)
        return self.vocabulary.cut(side, max_len)

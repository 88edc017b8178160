"""Turns texts into the ids that the model trains on, and streams them from worker processes."""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

import numpy as np

from pegasus import terminal
from pegasus.data import shuffling
from pegasus.data.formats import Document, Record, TextPair
from pegasus.data.packing import Example, SeveralTargets
from pegasus.data.shuffling import sample_blocks
from pegasus.data.sources.blocks import Block, RawBlock, Source
from pegasus.data.workers import WorkerPool
from pegasus.errors import UserError
from pegasus.params.schema import Params
from pegasus.text.gaps import Masked, Masker
from pegasus.text.prompt import Prompt
from pegasus.text.vocabulary import InputPrefix, Vocabulary, parse_vocabulary, train_vocabulary

_log = logging.getLogger(__name__)

# A text, or its ids and EOS.
Side = str | list[int]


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
    prefix: InputPrefix
    task_id: int = 0
    masker: Masker | None = None
    target_filter_min: int = 0
    global_slots: int = 0
    end_cut_targets: bool = False
    prompt: Prompt | None = None  # It takes the place of the prefix and of an input's EOS.

    @classmethod
    def from_params(cls, params: Params, vocabulary: Vocabulary, masks: bool = True) -> Self:
        pretraining = params if masks and params.pretrains else None
        prompt = Prompt.from_params(params, vocabulary) if vocabulary.has_prompt else None
        return cls(
            vocabulary,
            params.max_input_len,
            params.max_target_len,
            InputPrefix(vocabulary) if prompt else InputPrefix.from_params(params, vocabulary),
            params.task_id,
            Masker(pretraining, vocabulary) if pretraining else None,
            pretraining.pretrain_target_filter_min if pretraining else 0,
            params.global_slots,
            params.end_cut_targets,
            prompt,
        )

    def __call__(self, inputs: Side, targets: Side) -> Example:
        target_ids = self.encode_target(targets)
        return Example(self.encode_input(inputs, len(target_ids))[0], target_ids)

    def with_candidates(self, row: Record) -> SeveralTargets:
        inputs, reference = self(*row)
        targets = [reference, *map(self.encode_target, row.candidates)]
        return SeveralTargets.of(inputs, targets, row.ranks, row.start_log_probs)

    def encode_target(self, targets: Side) -> np.ndarray:
        if self.prompt and isinstance(targets, str):
            targets = [
                *self.prompt.encode_answer(targets, self.max_target_len),
                self.vocabulary.eos_id,
            ]
        ids = [*self.vocabulary.leading_ids, *self._ids(targets, self.max_target_len)]
        # An EOS after a cut would teach the model to stop in the middle of a sentence.
        most = self.max_target_len
        target_ids = self.vocabulary.cut(ids, most) if self.end_cut_targets else ids[:most]
        return np.array(target_ids, np.int32)

    @property
    def room(self) -> int:
        """How many ids of its own text an input keeps."""
        if self.prompt:  # Less one, since a text can split a piece of the template in two.
            return max(self.max_input_len - self.prompt.length - 1, 1)
        vocabulary = self.vocabulary
        special = len(vocabulary.leading_ids) + (not vocabulary.follows_the_original)
        return self.max_input_len - self.prefix.length - special

    def text_length(self, text: str) -> int:
        """Counts the ids that a text takes in an input, up to one more than there is room for."""
        return len(self._ids(text, self.room + 1, bool(self.prefix.prefix_ids))) - 1

    def encode_input(
        self, inputs: Side, target_len: int, most_counted: int = 1
    ) -> tuple[np.ndarray, int]:
        """Returns the input's slots, and how many ids were cut off, up to about `most_counted`."""
        if self.prompt and isinstance(inputs, str):
            slots, cut = self.prompt.encode(inputs, self.max_input_len, most_counted)
            return np.array([0] * self.global_slots + slots, np.int32), cut
        vocabulary = self.vocabulary
        own = self._ids(inputs, self.max_input_len + most_counted, bool(self.prefix.prefix_ids))
        ids = [*vocabulary.leading_ids, *self.prefix.ids(self.task_id, target_len), *own]
        slots = [0] * self.global_slots + vocabulary.cut(ids, self.max_input_len)
        return np.array(slots, np.int32), max(len(own) - 1 - self.room, 0)

    def items(self, block: RawBlock, epoch: int | None = 0) -> Iterator[Item]:
        """Yields a block's rows, with documents masked.

        Evaluation passes no epoch, so that a document always gets the same gaps.
        """
        for number, row in enumerate(block.texts(), block.first_number):
            yield self.item(row, number, epoch)

    def item(self, row: TextPair, number: int, epoch: int | None) -> Item:
        if not (self.masker and isinstance(row, Document)):
            return Item(row, None, is_filtered=False)
        masked = self.masker(row.inputs, *((0, 0) if epoch is None else (epoch, number)))
        is_short = min(len(masked.targets), self.max_target_len) <= self.target_filter_min
        return Item(row, masked, is_filtered=is_short or not masked.sentences)

    def is_filtered(self, row: TextPair, number: int, epoch: int) -> bool:
        """Tells what `item` would, and masks only if the length of the target decides."""
        if self.masker and isinstance(row, Document) and not self.target_filter_min:
            return not self.masker.has_sentences(row.inputs)
        return self.item(row, number, epoch).is_filtered

    def kept_items(self, source: Source, epoch: int | None = None) -> Iterator[Item]:
        """Yields the rows that give an example, in the order of the files."""
        for block in source.blocks():
            yield from (item for item in self.items(block.read(), epoch) if not item.is_filtered)

    def readable(self, item: Item) -> TextPair:
        """Returns a document's input as the model gets it, and the whole text of its gaps."""
        if not item.masked:
            return item.row
        ids = self(*item.sides).inputs[self.global_slots :]
        inputs = self.vocabulary.decode(ids, names_masks=True)
        return TextPair(inputs.strip(" "), item.masked.target_text)

    def _ids(self, side: Side, max_len: int, follows: bool = False) -> list[int]:
        """Returns a text's own ids and EOS."""
        if not isinstance(side, str):
            return side
        vocabulary = self.vocabulary
        encode = vocabulary.encode_following if follows else vocabulary.encode_bare
        return [*encode(side, max_len), vocabulary.eos_id]


_MOST_FILTERED_IN_A_ROW = 10_000


# Stands in the order for an example that another host encodes.
_ELSEWHERE = Example(*np.zeros((2, 0), np.int32))


def is_here(example: Example) -> bool:
    return bool(len(example.inputs))


class HostShare(NamedTuple):
    """One of `hosts` that take the rows in turn."""

    host: int = 0
    hosts: int = 1

    def most_of(self, examples: int) -> int:
        """Bounds a host's part of a step, which varies where rows are filtered or sets mixed."""
        return min(examples, 2 * -(-examples // self.hosts) + 64)


_ALL = HostShare()


class ExampleReader:
    """A context that parses and encodes blocks in worker processes."""

    def __init__(self, source: Source, encoder: ExampleEncoder, parallelism: int) -> None:
        self._source = source
        self._pool = WorkerPool(functools.partial(_encode_block, encoder), parallelism)
        self.rows_read = self.rows_encoded = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.close()

    def shuffled(self, seed: int, position: int, share: HostShare = _ALL) -> Iterator[Example]:
        """Yields examples for ever. The first `position` rows are skipped without being read."""
        examples = (example for _, example in self.with_positions(seed, position, share))
        return filter(is_here, examples)

    def with_positions(
        self, seed: int, position: int, share: HostShare = _ALL
    ) -> Iterator[tuple[int, Example]]:
        """Yields each example with the position after it. A row that is filtered has one too.

        Other hosts' examples come too, but empty, so that all hosts end a step at the same row.
        """
        last = position
        for after, example in enumerate(self._rows(seed, position, share), position + 1):
            if example:
                last = after
                yield after, example
            elif after - last >= _MOST_FILTERED_IN_A_ROW:
                raise UserError(
                    f"{_MOST_FILTERED_IN_A_ROW:,} rows in a row gave no example. Lower "
                    "pretrain_target_filter_min, and check the data with `pegasus data`."
                )

    def _rows(self, seed: int, position: int, share: HostShare) -> Iterator[Example | None]:
        if not (members := self._source.members):
            return self._of_task(self._source, 0, seed, position, share)
        given, turns = shuffling.mixture_order(
            [member.weight for member in members], seed, position
        )
        streams = [
            self._of_task(member.source, task, seed, given[task], share)
            for task, member in enumerate(members)
        ]
        return (next(streams[task]) for task in turns)

    def _of_task(
        self, source: Source, task: int, seed: int, position: int, share: HostShare
    ) -> Iterator[Example | None]:
        windows, upcoming = itertools.tee(shuffling.windows_from(source, seed, position))

        def loaders() -> Iterator[Callable[[], _Work]]:
            first = position + task  # So that the sets of a mixture start on different hosts.
            for window in upcoming:
                sizes = [len(block.examples) for block in window.blocks]
                is_own = np.zeros(sum(sizes), bool)
                is_own[window.order[(share.host - first) % share.hosts :: share.hosts]] = True
                first += len(window.order)
                of_blocks = np.split(is_own, np.cumsum(sizes))
                for block, own in zip(window.blocks, of_blocks, strict=False):
                    yield functools.partial(_load, block, task, window.epoch, own)

        encoded = self._pool.map(loaders(), ahead=shuffling.WINDOW_BLOCKS // 2)
        for window in windows:
            examples = [example for _ in window.blocks for example in next(encoded)]
            self.rows_read += len(examples)
            self.rows_encoded += sum(map(is_here, filter(None, examples)))
            yield from (examples[number] for number in window.order)


_Work = tuple[RawBlock, int, int, np.ndarray]


def _load(block: Block, task: int, epoch: int, is_own: np.ndarray) -> _Work:
    return block.read(), task, epoch, is_own


def _encode_block(encoder: ExampleEncoder, work: _Work) -> list[Example | None]:
    block, task, epoch, is_own = work
    encoder = dataclasses.replace(encoder, task_id=task)

    def encoded(number: int, row: TextPair, own: bool) -> Example | None:
        if not own:
            return None if encoder.is_filtered(row, number, epoch) else _ELSEWHERE
        if isinstance(row, Record) and row.ranks:
            return encoder.with_candidates(row)
        item = encoder.item(row, number, epoch)
        return None if item.is_filtered else encoder(*item.sides)

    return list(map(encoded, itertools.count(block.first_number), block.texts(), is_own))


def new_vocabulary(source: Source, params: Params) -> Vocabulary:
    _log.info("Training a vocabulary of up to %d pieces.", params.vocab_size)
    texts = (
        text
        for block in sample_blocks(source, params.seed)
        for row in block.texts()
        for text in row
    )
    with terminal.busy("training the vocabulary"):
        model = train_vocabulary(texts, params.vocab_size, params.encoder_type).model
    return parse_vocabulary(model, params, "The new vocabulary")

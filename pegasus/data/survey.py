"""Measures a data set, and says what is seriously wrong with it."""

import array
import collections
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from pegasus.data import sampling
from pegasus.data.blocks import RawBlock, Source
from pegasus.data.examples import ExampleEncoder, Item
from pegasus.data.records import TextPair
from pegasus.data.selection import content_key
from pegasus.gaps import sentences

LONGEST_MEASURED = 16_384
# What training looks at by itself, which takes a second or two.
_BLOCKS_TO_COMPARE, _MOST_ROWS_TOKENISED, _MOST_CHARACTERS = 160, 1000, 3_000_000
_LEAST_TO_JUDGE = 20


@dataclasses.dataclass
class Lengths:
    """Of one side, in ids with the EOS."""

    limit: int
    counts: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)
    unknown_ids: int = 0

    def percentile(self, percent: float) -> int:
        """Returns the least length that so many do not exceed."""
        lengths = sorted(self.counts)
        reached = np.cumsum([self.counts[length] for length in lengths])
        return lengths[int(np.searchsorted(100 * reached, percent * reached[-1]))]

    def share_between(self, low: int, high: float = np.inf) -> float:
        """Of those above `low` and up to `high`."""
        return (
            sum(n for length, n in self.counts.items() if low < length <= high)
            / self.counts.total()
        )

    @property
    def truncated_share(self) -> float:
        return self.share_between(self.limit)

    @property
    def unknown_share(self) -> float:
        return self.unknown_ids / max(sum((length - 1) * n for length, n in self.counts.items()), 1)


class Survey:
    """Keeps 8 bytes for each row."""

    def __init__(
        self, blocks: Iterable[RawBlock], encoder: ExampleEncoder, is_a_sample: bool = False
    ) -> None:
        self._encoder = encoder
        self.inputs, self.targets = Lengths(encoder.max_input_len), Lengths(encoder.max_target_len)
        self.copies = self.filtered = self.documents = self.one_sentence = self.unpunctuated = 0
        self.one_fits = characters = 0
        keys = array.array("Q")
        for block in blocks:
            if not is_a_sample or (
                len(keys) < _MOST_ROWS_TOKENISED and characters < _MOST_CHARACTERS
            ):
                rows = list(map(self._measured, encoder.items(block)))
                characters += sum(len(row.inputs) for row in rows)
            else:
                rows = block.texts()
            keys.extend(content_key(row.inputs) for row in rows)
            self.copies += sum(row.inputs.strip() == row.targets.strip() for row in rows)
        self._keys = np.unique(np.frombuffer(keys, np.uint64))
        self.examples, self.duplicates = len(keys), len(keys) - len(self._keys)

    @classmethod
    def of_a_sample(cls, source: Source, encoder: ExampleEncoder, seed: int) -> "Survey":
        blocks = itertools.islice(sampling.sample(source, seed), _BLOCKS_TO_COMPARE)
        return cls(blocks, encoder, is_a_sample=True)

    def _measured(self, item: Item) -> TextPair:
        encoder, vocabulary, row = self._encoder, self._encoder.vocabulary, item.row
        self.filtered += item.is_filtered
        if item.masked:
            self.documents += 1
            is_alone = item.masked.sentences == 1 and not item.masked.has_more
            self.one_fits += item.masked.sentences == 1 and item.masked.has_more
            self.one_sentence += is_alone
            self.unpunctuated += is_alone and not sentences.has_an_end(row.inputs)
        # A document counts with its whole length, and not with that of its input.
        for lengths, side, extra in (
            (self.inputs, row.inputs, encoder.front.length),
            (self.targets, item.sides[1], 0),
        ):
            most = max(LONGEST_MEASURED, lengths.limit + 1)
            ids = vocabulary.encode(side, most) if isinstance(side, str) else side
            lengths.counts[len(ids) + extra] += 1
            lengths.unknown_ids += ids.count(vocabulary.unknown_id)
        return row

    def overlap(self, other: Source) -> int:
        """Counts the examples of `other` whose input is here too."""
        keys = np.fromiter((content_key(pair.inputs) for pair in other.texts()), np.uint64)
        return int(np.isin(keys, self._keys).sum())

    def warnings(self, overlaps: Sequence[tuple[str, float]]) -> Iterator[str]:
        """Takes the share of each evaluation set that is in the training data."""
        inputs, targets = self.inputs, self.targets
        if inputs.counts.total() < _LEAST_TO_JUDGE:
            return
        measured = inputs.counts.total()
        if (share := self.one_sentence / measured) > 0.2:
            yield (
                f"{share:.0%} of the rows are documents of one sentence, which leaves the model "
                "nothing to read. Put a whole document on each line, or [SEP] between sentences."
            )
        if (share := self.one_fits / measured) > 0.2:
            yield f"Of {share:.0%} of the rows, only one sentence fits. Raise max_input_len."
        if (share := self.filtered / measured) > 0.5:
            yield f"{share:.0%} of the rows give no example. Lower pretrain_target_filter_min."
        # A document that is cut loses nothing that its target needs.
        most_inputs = 0.5 + self.documents / measured
        for name, side, most in (("input", inputs, most_inputs), ("target", targets, 0.2)):
            if side.truncated_share > most:
                yield (
                    f"{side.truncated_share:.0%} of the {name}s are cut at max_{name}_len="
                    f"{side.limit}. {side.percentile(95)} would cover 95%."
                )
        if (unknown := max(inputs.unknown_share, targets.unknown_share)) > 0.02:
            yield f"The vocabulary lacks {unknown:.0%} of the ids. Use one made for this language."
        if not self.documents and targets.percentile(50) > inputs.percentile(50):
            yield "The targets are longer than the inputs. Check input_field and target_field."
        if (share := self.copies / self.examples) > 0.1:
            yield f"{share:.0%} of the targets equal their input, which teaches copying."
        if (share := self.duplicates / self.examples) > 0.2:
            yield f"{share:.0%} of the inputs repeat an earlier one. Remove the duplicates."
        for name, share in overlaps:
            if share > 0.1:
                yield (
                    f"{share:.0%} of the inputs of {name} are in the training data, so its scores "
                    "will be too good. Remove them from one of the two."
                )

"""Measures a data set, and says what is seriously wrong with it."""

import array
import collections
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from pegasus.data import stream
from pegasus.data.blocks import Source
from pegasus.data.records import TextPair
from pegasus.data.selection import content_key
from pegasus.params.schema import Params
from pegasus.text.vocabulary import Vocabulary

LONGEST_MEASURED = 16_384
# What training looks at by itself, which takes a second or two.
_SAMPLE_TO_COMPARE, _SAMPLE_TO_TOKENISE = 20_000, 1000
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
    """Keeps 8 bytes for each example."""

    def __init__(
        self,
        pairs: Iterable[TextPair],
        params: Params,
        vocabulary: Vocabulary,
        most_tokenised: float = np.inf,
    ) -> None:
        self.inputs, self.targets = Lengths(params.max_input_len), Lengths(params.max_target_len)
        self.examples = self.copies = 0
        keys, prefix = array.array("Q"), params.add_task_id + bool(params.length_bucket_size)
        for pair in pairs:
            keys.append(content_key(pair.inputs))
            self.copies += pair.inputs.strip() == pair.targets.strip()
            self.examples += 1
            if self.examples <= most_tokenised:
                for side, text, extra in zip(
                    (self.inputs, self.targets), pair, (prefix, 0), strict=True
                ):
                    ids = vocabulary.encode(text, max(LONGEST_MEASURED, side.limit + 1))
                    side.counts[len(ids) + extra] += 1
                    side.unknown_ids += ids.count(vocabulary.unknown_id)
        self._keys = np.unique(np.frombuffer(keys, np.uint64))
        self.duplicates = self.examples - len(self._keys)

    @classmethod
    def of_a_sample(cls, source: Source, params: Params, vocabulary: Vocabulary) -> "Survey":
        pairs = itertools.islice(stream.sample(source, params.seed), _SAMPLE_TO_COMPARE)
        return cls(pairs, params, vocabulary, _SAMPLE_TO_TOKENISE)

    def overlap(self, other: Source) -> int:
        """Counts the examples of `other` whose input is here too."""
        keys = np.fromiter((content_key(pair.inputs) for pair in other.texts()), np.uint64)
        return int(np.isin(keys, self._keys).sum())

    def warnings(self, overlaps: Sequence[tuple[str, float]]) -> Iterator[str]:
        """Takes the share of each evaluation set that is in the training data."""
        inputs, targets = self.inputs, self.targets
        if self.examples < _LEAST_TO_JUDGE:
            return
        for name, side, most in (("input", inputs, 0.5), ("target", targets, 0.2)):
            if side.truncated_share > most:
                yield (
                    f"{side.truncated_share:.0%} of the {name}s are cut at max_{name}_len="
                    f"{side.limit}. {side.percentile(95)} would cover 95%."
                )
        if (unknown := max(inputs.unknown_share, targets.unknown_share)) > 0.02:
            yield f"The vocabulary lacks {unknown:.0%} of the ids. Use one made for this language."
        if targets.percentile(50) > inputs.percentile(50):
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

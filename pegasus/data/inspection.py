"""Measures a data set, warns of what is seriously wrong, and formats `pegasus data`'s report."""

import array
import collections
import dataclasses
import itertools
import logging
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from pegasus import redaction
from pegasus.data import shuffling
from pegasus.data.formats import TextPair
from pegasus.data.overlap import TrainingData, input_key, input_keys
from pegasus.data.sources.blocks import RawBlock, Source
from pegasus.data.tokenizing import ExampleEncoder, Item
from pegasus.errors import UserError
from pegasus.params import overrides
from pegasus.params.schema import Params
from pegasus.text import gaps
from pegasus.text.vocabulary import Vocabulary

_log = logging.getLogger(__name__)

LONGEST_MEASURED = 16_384
# What training looks at by itself, which takes a second or two.
_BLOCKS_TO_COMPARE, _MOST_ROWS_TOKENISED, _MOST_CHARACTERS = 160, 1000, 3_000_000
_LEAST_TO_JUDGE = 20
_MOST_CHARACTERS_LISTED = 12
STRAY_LINE_FEEDS = 0.01  # In no more of the targets than this, they may as well be spaces.
_NAMED = {"\n": "the line feed"}


@dataclasses.dataclass
class Lengths:
    """The lengths of the inputs or of the targets, in ids and with the EOS."""

    limit: int
    counts: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)
    unknown_ids: int = 0
    characters: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)

    @property
    def longest_measured(self) -> int:
        """Every longer text counts as one id longer than this."""
        return max(LONGEST_MEASURED, self.limit)

    def percentile(self, percent: float) -> int:
        """Returns the least length that `percent` of the lengths do not exceed."""
        lengths = sorted(self.counts)
        reached = np.cumsum([self.counts[length] for length in lengths])
        return lengths[int(np.searchsorted(100 * reached, percent * reached[-1]))]

    def share_between(self, low: int, high: float = np.inf) -> float:
        """Returns the share of lengths above `low` and up to `high`."""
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


class DataStatistics:
    """Counts lengths, duplicates and other faults of a data set. It keeps 8 bytes a row."""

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
                for row in rows:
                    self._count_characters(row.targets)
            keys.extend(input_key(row.inputs) for row in rows)
            self.copies += sum(row.inputs.strip() == row.targets.strip() for row in rows)
        self._keys = np.unique(np.frombuffer(keys, np.uint64))
        self.examples, self.duplicates = len(keys), len(keys) - len(self._keys)

    @classmethod
    def of_a_sample(cls, source: Source, encoder: ExampleEncoder, seed: int) -> "DataStatistics":
        blocks = itertools.islice(shuffling.sample_blocks(source, seed), _BLOCKS_TO_COMPARE)
        return cls(blocks, encoder, is_a_sample=True)

    def _measured(self, item: Item) -> TextPair:
        encoder, vocabulary, row = self._encoder, self._encoder.vocabulary, item.row
        self.filtered += item.is_filtered
        if item.masked:
            self.documents += 1
            is_alone = item.masked.sentences == 1 and not item.masked.has_more
            self.one_fits += item.masked.sentences == 1 and item.masked.has_more
            self.one_sentence += is_alone
            self.unpunctuated += is_alone and not gaps.has_sentence_end(row.inputs)
        # A document counts with its whole length, and not with that of its input.
        for lengths, side, extra in (
            # A prompt has no EOS.
            (
                self.inputs,
                row.inputs,
                encoder.prompt.length - 1 if encoder.prompt else encoder.prefix.length,
            ),
            (self.targets, item.sides[1], 0),
        ):
            most = lengths.longest_measured + 1
            ids = vocabulary.encode(side, most) if isinstance(side, str) else side
            lengths.counts[min(len(ids) + extra, most)] += 1
            lengths.unknown_ids += ids.count(vocabulary.unknown_id)
            if lengths is self.inputs and vocabulary.unknown_id in ids:
                lengths.characters.update(row.inputs[:LONGEST_MEASURED])
        self._count_characters(item.masked.target_text if item.masked else row.targets)
        return row

    def _count_characters(self, target: str) -> None:
        self.targets.characters.update(unicodedata.normalize("NFC", target.strip()))

    def unwritable(self, side: Lengths) -> dict[str, int]:
        """Counts the characters that the vocabulary drops or changes, the commonest first."""
        can_write = self._encoder.vocabulary.can_write
        return {c: count for c, count in side.characters.most_common() if not can_write(c)}

    def overlap(self, other: Source) -> int:
        """Counts the examples of `other` whose input is here too."""
        return int(np.isin(input_keys(other), self._keys).sum())

    def warn(self, params: Params, suffix: str = "") -> None:
        # These list characters of the texts.
        for warning in self._of_the_vocabulary():
            _log.warning("%s%s", warning, suffix, extra=redaction.QUOTES_DATA)
        # A document that is cut loses nothing that its target needs.
        has_targets = 2 * self.documents < self.inputs.counts.total()
        for name, side, most in (("input", self.inputs, 0.5), ("target", self.targets, 0.01)):
            if (share := side.truncated_share) and (has_targets or name == "target"):
                advice = _coverage(name, _side(side))
                if side.limit == params["learned_positions"]:
                    advice = "The model has no more positions."
                _log.log(
                    logging.WARNING if share > most else logging.INFO,
                    f"{share:.{int(share < 0.1)}%} of the {name}s are cut at max_{name}_len="
                    f"{side.limit}. {advice}{suffix}",
                )
        for warning in self._of_the_rows():
            _log.warning("%s%s", warning, suffix)

    def _of_the_vocabulary(self) -> Iterator[str]:
        inputs = self.inputs
        lost = self.unwritable(self.targets)
        if lost.get("\n", 0) <= STRAY_LINE_FEEDS * self.examples:
            lost.pop("\n", None)
        if lost:
            yield (
                "The vocabulary cannot write these characters, so summaries will lack them: "
                f"{_listed(lost)} in {self.examples:,} targets. {self._remedy(lost)}"
            )
        if inputs.unknown_share > 0.02 and inputs.counts.total() >= _LEAST_TO_JUDGE:
            lost = self.unwritable(inputs)
            yield (
                f"The vocabulary lacks {inputs.unknown_share:.0%} of the inputs' ids, for "
                f"{_listed(lost)}. {self._remedy(lost)}"
            )

    def _of_the_rows(self) -> Iterator[str]:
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
        if not self.documents and targets.percentile(50) > inputs.percentile(50):
            yield "The targets are longer than the inputs. Check input_field and target_field."
        if (share := self.copies / self.examples) > 0.1:
            yield f"{share:.0%} of the targets equal their input, which teaches copying."
        if (share := self.duplicates / self.examples) > 0.2:
            yield f"{share:.0%} of the inputs repeat an earlier one. Remove the duplicates."

    def _remedy(self, lost: Mapping[str, int]) -> str:
        vocabulary = self._encoder.vocabulary
        if list(lost) == ["\n"] and vocabulary.follows_the_original:
            return "To keep line feeds, set encoder_type=sentencepiece_newline."
        tokens = [c for c in lost if c == "\n" or c.isprintable()]
        if not 0 < len(tokens) <= _MOST_CHARACTERS_LISTED:
            return (
                "Replace them in the data, or list them in add_tokens. Or train from scratch, "
                "without vocab_filename and with a vocab_size of 1000 or more, which gives a "
                "vocabulary that writes any character."
            )
        value = " ".join([*vocabulary.added_tokens, *tokens]).replace("\n", "\\n")
        return f"Replace them in the data, or train with add_tokens={overrides.spell(value)}."


def _listed(counts: Mapping[str, int]) -> str:
    some = itertools.islice(counts.items(), _MOST_CHARACTERS_LISTED)
    listed = [f"{_NAMED.get(c, repr(c))} ({count:,})" for c, count in some]
    more = len(counts) - len(listed)
    return ", ".join(listed) + f" and {more:,} more" * bool(more)


def check_data(
    source: Source,
    datasets: Mapping[str, Source],
    params: Params,
    vocabulary: Vocabulary,
) -> None:
    """Warns of what a sample of a new run's data shows."""
    encoder = ExampleEncoder.from_params(params, vocabulary)
    for name, other in datasets.items():
        if not any(encoder.kept_items(other)):
            raise UserError(
                f"No document of {name} gives an example. Lower "
                "pretrain_target_filter_min, or give it more data."
            )
    statistics = DataStatistics.of_a_sample(source, encoder, params.seed)
    if statistics.documents:
        _log.info(
            f"Of {statistics.documents:,} sampled documents, {statistics.one_sentence:,} have one "
            f"sentence, {statistics.unpunctuated:,} no punctuation, and "
            f"{statistics.filtered:,} give no example."
        )
    elif params.pretrains:
        _log.warning(
            "The data has targets, so no gaps are made. To pre-train on its inputs, set "
            "input_field and no target_field."
        )
    statistics.warn(params, " `pegasus data` tells more.")


_PERCENTILES = (0, 5, 25, 50, 75, 95, 99, 100)
_BAR_WIDTH = 40


def report_figures(
    whole: Source, data: TrainingData, statistics: DataStatistics, others: Mapping[str, Source]
) -> dict[str, Any]:
    """`whole` still has the rows that `data` leaves out."""
    source, skipped = data.source, [part.file.index.skipped for part in whole.parts]
    total = sum(member.weight for member in source.members)
    return {
        "examples": statistics.examples,
        "left_out": len(whole) - len(source),
        "skipped_empty": sum(one.empty for one in skipped),
        "skipped_bad": sum(one.bad for one in skipped),
        "mixture": [{"examples": len(m.source), "share": m.weight / total} for m in source.members],
        "duplicates": statistics.duplicates,
        "targets_equal_to_inputs": statistics.copies,
        "documents": statistics.documents,
        "documents_of_one_sentence": statistics.one_sentence,
        "documents_without_punctuation": statistics.unpunctuated,
        "filtered": statistics.filtered,
        "sets": {
            name: {
                "examples": len(other),
                "left_out": data.left_out.by_set.get(name, 0),
                "also_in_train": statistics.overlap(other),
            }
            for name, other in others.items()
        },
        "inputs": _side(statistics.inputs),
        "targets": _side(statistics.targets),
        "unwritable_characters": statistics.unwritable(statistics.targets),
    }


def report_lines(found: Mapping[str, Any]) -> Iterator[str]:
    def counted(label: str, count: int, of: int = found["examples"]) -> str:
        return f"{label:32}{count:>11,}  {count / of:6.1%}"

    yield f"{'Training examples':32}{found['examples']:>11,}"
    for task, member in enumerate(found["mixture"]):
        yield f"  of set {task:<23}{member['examples']:>11,}  {member['share']:6.1%} of each step"
    yield counted("  duplicates of an earlier input", found["duplicates"])
    yield counted("  targets equal to their inputs", found["targets_equal_to_inputs"])
    if found["documents"] or found["filtered"]:
        yield counted("  documents, with no target", found["documents"])
        yield counted("    of one sentence", found["documents_of_one_sentence"])
        yield counted("    without punctuation", found["documents_without_punctuation"])
        yield counted("  filtered out in epoch 1", found["filtered"])
    yield f"{'Skipped as empty':32}{found['skipped_empty']:>11,}"
    yield f"{'Skipped as malformed':32}{found['skipped_bad']:>11,}"
    if found["left_out"]:
        yield f"{'Left out for the sets below':32}{found['left_out']:>11,}"
    for name, other in found["sets"].items():
        yield f"{f'Examples in {name}':32}{other['examples']:>11,}"
        if other["left_out"]:
            yield f"{'  left out of train for it':32}{other['left_out']:>11,}"
        yield counted("  overlap with train", other["also_in_train"], other["examples"])

    sides = {"input": found["inputs"], "target": found["targets"]}
    heads = ["min", *(f"p{percent}" for percent in _PERCENTILES[1:-1]), "max"]
    yield f"\n{'Length in ids':14}{''.join(f'{head:>7}' for head in heads)}  truncated  unknown"
    for name, side in sides.items():
        lengths = "".join(f"{_length(n, side):>7}" for n in side["percentiles"].values())
        yield f"{f'{name}s':14}{lengths}{side['truncated_share']:11.1%}{side['unknown_share']:9.2%}"
    for name, side in sides.items():
        yield f"\n{name.capitalize()} lengths"
        tallest = max(side["histogram"].values())
        for bounds, share in side["histogram"].items():
            yield f"{bounds:>13} {share:6.1%} {'#' * round(_BAR_WIDTH * share / tallest)}".rstrip()
    yield ""
    known = {n: s for n, s in sides.items() if s["percentiles"]["99"] <= s["longest_measured"]}
    yield from (_coverage(name, side) for name, side in sides.items() if name not in known)
    if known:
        cover = ",".join(f"max_{n}_len={side['percentiles']['99']}" for n, side in known.items())
        now = " and ".join(str(side["limit"]) for side in known.values())
        they_are = " of each. They are" if len(known) > 1 else ". It is"
        yield f"{cover} would cover 99%{they_are} {now}."


def _side(lengths: Lengths) -> dict[str, Any]:
    first, last = ((lengths.percentile(percent) - 1).bit_length() for percent in (0, 100))
    most = lengths.longest_measured
    bounds = sorted({min(2**power // 2, most) for power in range(first, last + 2)})
    histogram = {
        f"{low + 1}-{high}": lengths.share_between(low, high)
        for low, high in itertools.pairwise(bounds)
    }
    longer = lengths.share_between(most)
    return {
        "limit": lengths.limit,
        "longest_measured": most,
        "longer_share": longer,
        "percentiles": {str(percent): lengths.percentile(percent) for percent in _PERCENTILES},
        "histogram": histogram | ({f"over {most}": longer} if longer else {}),
        "truncated_share": lengths.truncated_share,
        "unknown_share": lengths.unknown_share,
    }


def _coverage(name: str, side: Mapping[str, Any]) -> str:
    if (enough := side["percentiles"]["99"]) <= side["limit"]:
        return f"The longest has {_length(side['percentiles']['100'], side)} ids."
    if enough <= side["longest_measured"]:
        return f"{enough} would cover 99%."
    return (
        f"{side['longer_share']:.0%} of the {name}s are longer than {side['longest_measured']:,} "
        "ids, where measuring stops."
    )


def _length(ids: int, side: Mapping[str, Any]) -> str:
    return f">{ids - 1}" if ids > side["longest_measured"] else str(ids)

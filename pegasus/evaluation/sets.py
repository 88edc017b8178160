"""Evaluation sets by name, as --eval_sets lists them."""

import dataclasses
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Self

from pegasus.data import sources
from pegasus.data.formats import TextPair
from pegasus.data.sources import patterns
from pegasus.data.sources.blocks import Source
from pegasus.errors import UserError
from pegasus.params import saved
from pegasus.params.schema import Params

_log = logging.getLogger(__name__)

OWN = ("train", "dev", "test")
# Not the param `seed`, so that all runs and all systems are scored on the same sample.
_SAMPLE_SEED = 0
SAMPLE_WHILE_TRAINING = 1000
# The names of the columns that identify an example.
ID = r"(?i:(\w+[_ -])?(id|idx|uid|guid|uuid)|fname)|\w*[a-z]I[dD]"
_MOST_GROUPS = 200


@dataclasses.dataclass(frozen=True)
class EvalSet:
    name: str
    pattern: str
    source: Source
    available: int  # Examples before the cap.
    fingerprint: str  # Of the examples before the cap.
    has_inputs: bool = True  # References alone can score a file of predictions.
    sampled: Sequence[int] = ()  # The numbers of the examples that a cap has kept.
    has_references: bool = True
    group_by: str = ""  # The column whose values each get scores of their own.

    @property
    def numbers(self) -> Sequence[int]:
        """The number of each example in the whole set."""
        return self.sampled or range(self.available)

    @property
    def shown_pattern(self) -> str:
        return saved.without_credentials(self.pattern)

    def id_of(self, row: TextPair) -> str:
        labels = labels_of(row).items()
        return ", ".join(text for name, text in labels if text and re.fullmatch(ID, name))

    def group_of(self, row: TextPair) -> str:
        return labels_of(row).get(self.group_by, "").strip()

    def grouped(self, column: str) -> Self:
        """Takes --group_by, whose column must have been among the `labels_for` the set's rows."""
        grouped = dataclasses.replace(self, group_by=column)
        groups = set(map(grouped.group_of, self.source.texts())) if column else set()
        if column and not any(groups):
            raise UserError(
                f'"{self.shown_pattern}" has no values in a column "{column}". Correct --group_by.'
            )
        if len(groups) > _MOST_GROUPS:
            raise UserError(
                f"--group_by={column} makes {len(groups):,} groups, and at most {_MOST_GROUPS} can "
                "be shown. Name another column, or pass --per_example."
            )
        return grouped

    def capped(self, most: int) -> Self:
        """Keeps a sample of `most` examples, or all if that is not above 0."""
        if not 0 < most < len(self.source):
            return self
        numbers = self.source.sample_numbers(most, _SAMPLE_SEED)
        # Each of them may lie in a block of its own, so they are read once and copied.
        some = sources.spooled(self.pattern, self.source.at(numbers).texts())
        return dataclasses.replace(self, source=some, sampled=numbers.tolist())


def labels_for(group_by: str) -> str:
    """Returns the regex of the columns that are read beside the texts."""
    return f"{ID}|{re.escape(group_by)}" if group_by else ID


def labels_of(row: TextPair) -> Mapping[str, str]:
    return getattr(row, "labels", {})


def of_inputs(name: str, pattern: str, params: Params, group_by: str = "") -> EvalSet:
    """Opens a set without references. Its blank rows are left out."""
    _log.info(
        "No references are read from %s, so there is no ROUGE.", saved.without_credentials(pattern)
    )
    rows = sources.open_inputs(pattern, params, labels=labels_for(group_by)).texts()
    if not (source := sources.spooled(pattern, (row for row in rows if row.inputs.strip()))):
        raise UserError(f'"{pattern}" has no inputs. Name data that has some.')
    dataset = EvalSet(
        name, pattern, source, len(source), source.fingerprint(), has_references=False
    )
    return dataset.grouped(group_by)


def for_named_data(params: Params, pattern: str = "") -> Params:
    """Returns the params to read data with that a command names, rather than the run."""
    if pattern.startswith(f"{patterns.HELD_OUT}:"):
        return params
    # Without a train_pattern, the training file is read whole.
    return with_named_encoding(params).replace(train_pattern="")


def with_named_encoding(params: Params) -> Params:
    """A run's text_encoding is that of its own files, and would garble UTF-8 without an error."""
    return params if "text_encoding" in params.assigned else params.replace(text_encoding="")


def parse(entries: Iterable[str]) -> dict[str, str | None]:
    """Maps each name to its pattern, or to None where the params hold it."""
    named: dict[str, str | None] = {}
    for entry in entries:
        name, equals, pattern = entry.partition("=")
        # Names go into file names.
        if not re.fullmatch(r"[\w-]{1,60}", name) or not (pattern if equals else name in OWN):
            raise UserError(
                f'Cannot read "{entry}" in --eval_sets. List train, dev, test or NAME=PATTERN, '
                "with a name of letters, digits, _ and -, as in dev,news=jsonl:news.jsonl."
            )
        if name in named:
            raise UserError(f"--eval_sets has the name {name} twice. Rename one.")
        if pattern:
            patterns.parse(pattern)
        named[name] = pattern or None
    return named


def open_all(
    entries: Iterable[str], params: Params, group_by: str = "", may_lack_references: bool = False
) -> list[EvalSet]:
    opened, labels = [], labels_for(group_by)
    for name, own_pattern in parse(entries).items():
        if pattern := own_pattern or getattr(params, f"{name}_pattern"):
            reading = for_named_data(params, pattern) if own_pattern else params
            if may_lack_references and sources.has_only_inputs(pattern, reading):
                opened.append(of_inputs(name, pattern, reading, group_by))
                continue
            source = sources.for_task(sources.open_source(pattern, reading, labels=labels), params)
        else:
            pattern = sources.held_out_pattern(params)
            source = sources.open_held_out(params, labels) if name == "dev" else Source([])
        if not source:
            raise UserError(
                f"There is no {name} set to evaluate. Set {name}_pattern, as in "
                f"--param_overrides={name}_pattern={name}.csv."
            )
        # The fingerprint goes by training's order of files, as it does in stored scores.
        ordered = source.in_natural_order()
        opened.append(
            EvalSet(name, pattern, ordered, len(source), source.fingerprint()).grouped(group_by)
        )
    return opened

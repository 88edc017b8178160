"""Reads another system's summaries, and pairs them with their references."""

import collections
import dataclasses
import itertools
import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Self

from pegasus import files, terminal
from pegasus.data import sources
from pegasus.data.formats import Record, TextPair, references_of
from pegasus.data.sources import patterns
from pegasus.errors import UserError
from pegasus.evaluation import sets
from pegasus.evaluation.sets import ID, EvalSet, labels_of
from pegasus.inference.predictor import Prediction
from pegasus.params.schema import Params

_log = logging.getLogger(__name__)

_SEPARATOR = re.compile(r"(?m)^-----:([0-9]{1,18})(?:\n|\Z)")
# The names of the columns that hold a system's summaries.
_GENERATED = (
    r"(?i:(\w+[_ -])?(preds?|predictions?|hyps?|hypothesis|generations?|generated|output)"
    r"|(generated|predicted|pred|model|system)[_ -]?(summary|summaries|text))"
)
_OF_PER_EXAMPLE = ("set", "example")

Labels = Mapping[str, str]
Summaries = dict[int, str]  # By the example's number in its set.


@dataclasses.dataclass(frozen=True)
class References:
    dataset: EvalSet
    is_scored: list[bool]  # For each row of the file. One with an empty side is not.
    ids: list[Labels]  # Likewise.

    @classmethod
    def of_inputs(cls, pattern: str, params: Params, name: str, group_by: str) -> Self:
        """Opens examples for metrics that need no references."""
        rows = sources.open_inputs(pattern, params, labels=ID).texts()
        found = [(bool(row.inputs.strip()), _ids(row)) for row in rows]
        dataset = sets.of_inputs(name, pattern, params, group_by)
        return cls(dataset, [is_scored for is_scored, _ in found], [ids for _, ids in found])

    @classmethod
    def open(
        cls, pattern: str, params: Params, name: str, group_by: str = "", may_lack: bool = False
    ) -> Self:
        """With `may_lack`, a table of inputs alone will do. Plain lines are always references."""
        parsed = patterns.parse(pattern := patterns.or_text_file(pattern))
        if (
            isinstance(parsed, patterns.FilePattern)
            and parsed.kind == "text"
            and not parsed.targets
        ):
            lines = sources.open_column(pattern, "summary", params.text_encoding).texts()
            source = sources.spooled(pattern, (Record("", line.inputs) for line in lines))
        elif may_lack and sources.has_only_inputs(pattern, params):
            return cls.of_inputs(pattern, params, name, group_by)
        else:
            source = sources.open_references(pattern, params, labels=sets.labels_for(group_by))
        rows = [
            (bool(row.inputs.strip()), bool(row.targets.strip()), _ids(row))
            for row in source.texts()
        ]
        has_inputs = any(has_input for has_input, _, _ in rows)
        is_scored = [has_target and has_input == has_inputs for has_input, has_target, _ in rows]
        if not any(is_scored):
            raise UserError(f'"{pattern}" has no references. Name data that has some.')
        if not has_inputs:
            _log.info("No inputs were found in %s, so no score needs them.", pattern)
        if empty := is_scored.count(False):
            _log.warning(f"Skipped {empty:,} rows of %s whose input or target is empty.", pattern)
            source = sources.spooled(pattern, itertools.compress(source.texts(), is_scored))
        dataset = EvalSet(name, pattern, source, len(source), source.fingerprint(), has_inputs)
        return cls(dataset.grouped(group_by), is_scored, [ids for _, _, ids in rows])

    def summaries_in(self, pattern: str, params: Params) -> Summaries:
        """Pairs a file's summaries by the numbers that `evaluate` gave them, by id or by place."""
        labels = "|".join([ID, _GENERATED, *_OF_PER_EXAMPLE])
        readable = patterns.or_text_file(pattern)
        rows = list(sources.open_column(readable, "summary", params.text_encoding, labels).texts())
        texts, ids = [row.inputs for row in rows], list(map(_ids, rows))
        is_named = all(
            getattr(p, "fields", None) for p in patterns.leaves(patterns.parse(readable))
        )
        if not is_named:
            _refuse_another_column(pattern, rows)
        if (numbered := _numbered(pattern, rows)) is not None:
            found = self._by_number(pattern, numbered)
        elif shared := sorted(_names(ids) & _names(self.ids)):
            found = self._by_id(pattern, shared, zip(ids, texts, strict=True))
        else:
            self._refuse_another_order(pattern, ids)
            found = self._by_place(pattern, texts)
        if not is_named and self.dataset.has_references and self._are_read_again(readable, found):
            raise UserError(
                f"The summaries of {pattern} are the references themselves. Name the file of "
                f"predictions, or their column, as in {pattern}#FIELD."
            )
        return found

    def lined_up(
        self, systems: Mapping[str, Summaries], limit: int = 0
    ) -> tuple[EvalSet, dict[str, list[str]]]:
        """Returns the examples to score, and each system's summaries of them.

        They are a sample if there is a `limit`, or if `evaluate` made a file from a sample.
        """
        size = limit if limit > 0 else min(map(len, systems.values()), default=0)
        dataset = self.dataset.capped(size)
        for name, summaries in systems.items():
            if not all(number in summaries for number in dataset.numbers):
                raise UserError(
                    f"{name} has summaries of {len(summaries):,} of the {dataset.available:,} "
                    f"examples of {dataset.pattern}, which are not their sample of "
                    f"{len(dataset.source):,}. Make it again with evaluate --full."
                )
        return dataset, {name: [own[n] for n in dataset.numbers] for name, own in systems.items()}

    def _by_place(self, pattern: str, texts: list[str]) -> Summaries:
        rows = len(self.is_scored)
        while len(texts) > rows and not texts[-1].strip():
            texts.pop()
        # Fewer will not do where rows are empty, since the count cannot tell which are left out.
        if len(texts) != rows:
            empty = ", even an empty one," * (not all(self.is_scored))
            raise UserError(
                f"{pattern} has {len(texts):,} summaries, and {self.dataset.pattern} has {rows:,} "
                f"examples. Give each example{empty} one summary in the same order, or give both "
                "files an id column. In a text file, a summary is one line."
            )
        return dict(enumerate(itertools.compress(texts, self.is_scored)))

    def _refuse_another_order(self, pattern: str, ids: Sequence[Labels]) -> None:
        """Columns of different names may hold the same ids, or one may only count the rows."""
        for name, other in itertools.product(sorted(_names(ids)), sorted(_names(self.ids))):
            given = [row.get(name, "") for row in ids]
            wanted = [row.get(other, "") for row in self.ids]
            if given != wanted and sorted(given) == sorted(wanted):
                raise UserError(
                    f"The column {name} of {pattern} holds the {other} of {self.dataset.pattern} "
                    "in another order. Give both columns one name to pair by them, or remove one "
                    "to pair by order."
                )

    def _by_number(self, pattern: str, numbered: Summaries) -> Summaries:
        if max(numbered) < self.dataset.available:
            return numbered
        # The original numbers empty examples too.
        if sorted(numbered) == list(range(len(self.is_scored))):
            return self._by_place(pattern, [text for _, text in sorted(numbered.items())])
        raise UserError(
            f"{pattern} has a summary of example {max(numbered):,}, and {self.dataset.pattern} has "
            f"{self.dataset.available:,} examples. Name the data that it was made from."
        )

    def _by_id(
        self, pattern: str, names: Sequence[str], rows: Iterable[tuple[Labels, str]]
    ) -> Summaries:
        """Rows that share an id are paired in their order."""

        def key(ids: Labels) -> tuple[str, ...]:
            return tuple(ids.get(name, "") for name in names)

        given = collections.defaultdict[tuple[str, ...], collections.deque[str]](collections.deque)
        for ids, text in rows:
            given[key(ids)].append(text)
        keys = list(map(key, self.ids))
        counts, needed = collections.Counter(keys), itertools.compress(keys, self.is_scored)
        for one in [*needed, *given]:
            if len(given[one]) != counts[one]:
                which = " and ".join(f'{n} "{value}"' for n, value in zip(names, one, strict=True))
                raise UserError(
                    f"{pattern} has {len(given[one]):,} summaries with {terminal.one_line(which)}, "
                    f"and {self.dataset.pattern} has {counts[one]:,} such examples. Give each "
                    "example one summary. To pair by order instead, remove that column."
                )
        return self._by_place(pattern, [given[one].popleft() if given[one] else "" for one in keys])

    def _are_read_again(self, pattern: str, summaries: Summaries) -> bool:
        own = sources.files_of(self.dataset.pattern)
        return any(files.is_among(path, own) for path in sources.files_of(pattern)) and all(
            summaries.get(number, "").strip() in map(str.strip, references_of(row))
            for number, row in enumerate(self.dataset.source.texts())
        )


def paired(dataset: EvalSet, summaries: list[str]) -> Iterator[tuple[TextPair, Prediction]]:
    predictions = (Prediction(text, False, False) for text in summaries)
    return zip(dataset.source.texts(), predictions, strict=True)


def _ids(row: TextPair) -> Labels:
    labels = labels_of(row).items()
    return {name.casefold(): text.strip() for name, text in labels if re.fullmatch(ID, name)}


def _names(rows: Iterable[Labels]) -> set[str]:
    """Returns the columns that have a value in some row."""
    return {name for row in rows for name, text in row.items() if text}


def _refuse_another_column(pattern: str, rows: Sequence[TextPair]) -> None:
    """Beside a column such as generated_summary, `summary` is likely to hold the references."""
    for name in sorted(_names(map(labels_of, rows))):
        if re.fullmatch(_GENERATED, name):
            raise UserError(
                f"{pattern} has the columns summary and {name}, and either could hold the "
                f"predictions. Name one as FILE#FIELD, as in {pattern}#{name}."
            )


def _numbered(pattern: str, rows: Sequence[TextPair]) -> Summaries | None:
    """Reads a predictions file of `evaluate` or of the original, or a file of --per_example."""
    if rows and _SEPARATOR.fullmatch(rows[0].inputs):
        _, *pieces = _SEPARATOR.split("\n".join(row.inputs for row in rows))
        numbers, texts = pieces[::2], [text.removesuffix("\n") for text in pieces[1::2]]
    elif rows and labels_of(rows[0]).keys() >= {*_OF_PER_EXAMPLE}:
        numbers, texts = [labels_of(r).get("example", "") for r in rows], [r.inputs for r in rows]
        if not all(re.fullmatch("[0-9]{1,18}", number) for number in numbers):
            return None
    else:
        return None
    found = dict(zip(map(int, numbers), texts, strict=True))
    if len(found) < len(texts):
        raise UserError(f"{pattern} holds the summaries of several sets. Give each its own file.")
    return found

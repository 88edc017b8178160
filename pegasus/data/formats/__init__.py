"""What the file formats share: rows, the errors of a bad row, and the choice of columns.

Each format's module yields pairs of texts, or says which record is bad and why.
"""

import dataclasses
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, ClassVar, NamedTuple, Protocol

from pegasus import terminal
from pegasus.errors import suggest

_log = logging.getLogger(__name__)

MOST_RECORD_BYTES = 64 * 2**20


class TextPair(NamedTuple):
    inputs: str
    targets: str = ""


class Document(TextPair):
    """A row that has no target, as opposed to an empty one."""

    __slots__ = ()


def row_of(texts: Iterable[str]) -> TextPair:
    """Makes a row from an input and, if there is one, its target."""
    inputs, *targets = texts
    return TextPair(inputs, *targets) if targets else Document(inputs)


class BadRecord(Exception):
    """A malformed record. The message has the cause and the fix, and the reader adds the place."""


class BadFile(BadRecord):
    """Damage that makes the rest of the file unreliable, so `max_bad_records` cannot skip it."""


class Row(NamedTuple):
    unit: str
    number: int
    content: TextPair | BadRecord


class Format(Protocol):
    """A file format whose records can be read again from their offsets."""

    unit: ClassVar[str]  # What a user calls one record of the file.

    def split(self, stream: IO[bytes]) -> Iterator[bytes | BadRecord]:
        """Yields each record, and leaves the stream just after it."""

    def parse(self, record: bytes) -> TextPair | None:
        """Returns None for a record that is no example, such as a blank line."""


def rows_of(stream: IO[bytes], file_format: Format) -> Iterator[Row]:
    for number, record in enumerate(file_format.split(stream), 1):
        content: TextPair | BadRecord | None
        try:
            content = record if isinstance(record, BadRecord) else file_format.parse(record)
        except BadRecord as error:
            content = error
        if content is not None:
            yield Row(file_format.unit, number, content)


def too_large(other_cause: str = "") -> BadFile:
    return BadFile(f"the record is over the limit of 64 MiB{other_cause}. Shorten or remove it.")


WELL_KNOWN = (
    ("inputs", "targets"),
    ("text", "summary"),
    ("article", "highlights"),
    ("document", "summary"),
    ("source", "target"),
)
_PARAMS = ("input_field", "target_field")
_MOST_LISTED = 30


class NoSuchFields(BadFile):
    pass


@dataclasses.dataclass(frozen=True)
class Fields:
    """Chooses the columns of inputs and targets. An empty name means a well-known one."""

    names: tuple[str, str] = ("", "")
    labelled: bool = True
    insists: bool = True  # If false, a file without these names may use well-known ones.
    takes_documents: bool = False  # If only the input is named, or there is no target.

    def choose(self, columns: Sequence[str]) -> tuple[str, ...]:
        """Returns the input's column and, if targets are wanted, the target's."""
        if self.takes_documents and not self._names_a_target(columns):
            is_named = self.names[0] and (self.insists or _matches(self.names[0], columns))
            if is_named or not _has_well_known(columns, labelled=True):
                return dataclasses.replace(self, labelled=False)._choose(columns)
        return self._choose(columns)

    def _names_a_target(self, columns: Sequence[str]) -> bool:
        return bool(self.names[1] and (self.insists or _matches(self.names[1], columns)))

    def _choose(self, columns: Sequence[str]) -> tuple[str, ...]:
        named = self._named(columns)
        pairs = {
            tuple(name or _column(known, columns) for name, known in zip(named, pair, strict=False))
            for pair in WELL_KNOWN
        }
        whole = [pair for pair in pairs if None not in pair and len(set(pair)) == len(pair)]
        if len(whole) > 1:
            whole = _likeliest(whole, columns)
        if len(whole) != 1:
            cause = "several columns could be" if whole else "no well-known columns for"
            wanted = [param for param, name in zip(_PARAMS, named, strict=False) if not name]
            roles = " and ".join(param.removesuffix("_field") for param in wanted)
            has_only_inputs = self.labelled and not whole and _has_well_known(columns, False)
            if not wanted:
                raise NoSuchFields("input_field and target_field name one column. Change one.")
            hint = " To pre-train without targets, use --params=pegasus_small."
            raise NoSuchFields(
                f"{cause} the {roles} ({_found(columns)}). Set {' and '.join(wanted)}, as in "
                f"--param_overrides={','.join(f'{param}=NAME' for param in wanted)}."
                + (hint if has_only_inputs else "")
            )
        return tuple(map(str, whole[0]))

    def warn_of_others(self, file_name: str, chosen: Sequence[str]) -> None:
        if any(name and not _matches(name, chosen) for name in self._wanted[: len(chosen)]):
            _log.warning(
                f"{file_name} has no {' or '.join(filter(None, self._wanted))}, so its "
                f"{' and '.join(chosen)} will be read."
            )

    @property
    def _wanted(self) -> tuple[str, ...]:
        return self.names[: 1 + self.labelled]

    def _named(self, columns: Sequence[str]) -> list[str | None]:
        named = [_column(name, columns) if name else None for name in self._wanted]
        for param, name, column in zip(_PARAMS, self._wanted, named, strict=False):
            if name and not column:
                if not (self.insists or any(named)) and _has_well_known(columns, self.labelled):
                    return named
                others = [terminal.one_line(c) for c in columns[:1000] if c and c not in named]
                hint = f" {suggest(name, others)}" if others else ""
                raise NoSuchFields(f'no column "{name}" ({_found(columns)}). Set {param}.{hint}')
        return named


def _found(columns: Iterable[str]) -> str:
    names = [terminal.one_line(column[:60]) for column in columns if column.strip()]
    more = ", ..." * (len(names) > _MOST_LISTED)
    return f"found: {', '.join(names[:_MOST_LISTED]) or 'none'}{more}"


def missing_field(name: str, columns: Iterable[str]) -> BadRecord:
    return BadRecord(f'no field "{name}" ({_found(columns)}). Give every record the same fields.')


def join_sentences(sentences: Iterable[str]) -> str:
    return " ".join(filter(None, map(str.strip, sentences)))


def _matches(name: str, columns: Sequence[str]) -> list[str]:
    exact = [column for column in columns if column == name]
    return exact or [c for c in columns if c.strip().casefold() == name.strip().casefold()]


def _column(name: str, columns: Sequence[str]) -> str | None:
    matches = _matches(name, columns)
    if len(matches) > 1:
        raise BadFile(f'"{name}" occurs twice. Rename one.')
    return matches[0] if matches else None


def _has_well_known(columns: Sequence[str], labelled: bool) -> bool:
    return any(all(_matches(n, columns) for n in pair[: 1 + labelled]) for pair in WELL_KNOWN)


def _likeliest(
    choices: list[tuple[str | None, ...]], columns: Sequence[str]
) -> list[tuple[str | None, ...]]:
    """Narrows several choices: to inputs/targets, or else to a pair with both names present."""
    present = [{_column(name, columns) for name in pair} for pair in WELL_KNOWN]
    own = [choice for choice in choices if present[0].issuperset(choice)]
    paired = [
        c for c in choices if any(None not in pair and pair.issuperset(c) for pair in present)
    ]
    # Beside a text, `source` usually says where it came from.
    texts = [choice for choice in choices if list(choice) == [_column("text", columns)]]
    return own or paired or texts or choices

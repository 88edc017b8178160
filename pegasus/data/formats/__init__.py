"""What the file formats share: rows, and the errors of a bad row.

Each format's module yields pairs of texts, or says which record is bad and why.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import IO, Any, ClassVar, NamedTuple, Protocol

OTHER_SHAPES = "Data of any other shape can be read with register_dataset (docs/extending.md)."
MOST_RECORD_BYTES = 64 * 2**20


class TextPair(NamedTuple):
    inputs: str
    targets: str = ""


class Record(TextPair):
    """A pair, with what else its row says."""

    group = ""  # The value of dev_group_field.
    has_several_targets = False
    references: Sequence[str] = ()  # If it has several. The first is usually the target.
    rejected = ""  # A summary that is worse than the target.
    candidates: Sequence[str] = ()
    # Once those are ranked, these have an entry for the target and then for each candidate.
    ranks: Sequence[int] = ()  # From 1 for the best. Equals share one, and 0 is not ranked.
    start_log_probs: Sequence[float] = ()  # By the model that the run started from.
    kept: Sequence[Any] = ()  # The values of --keep_fields.
    labels: Mapping[str, str] = MappingProxyType({})  # The columns that `Fields.labels` matches.


class Document(Record):
    """A row that has no target, as opposed to an empty one."""


def references_of(pair: TextPair) -> Sequence[str]:
    return getattr(pair, "references", ()) or [pair.targets]


class BadRecord(Exception):
    """A malformed record. The message has the cause and the fix, and the reader adds the place."""


class BadFile(BadRecord):
    """Damage that makes the rest of the file unreliable, so `max_bad_records` cannot skip it."""


class Row(NamedTuple):
    unit: str
    number: int
    content: TextPair | BadRecord

    @classmethod
    def of(cls, unit: str, number: int, parse: Callable[..., TextPair], *arguments: Any) -> "Row":
        try:
            return cls(unit, number, parse(*arguments))
        except BadRecord as error:
            return cls(unit, number, error)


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


def several_tables(file_name: str, what: str, names: Sequence[str]) -> BadFile:
    return BadFile(
        f"several {what} hold rows ({', '.join(names[:10])}). Name one, as in "
        f"{file_name}@{names[0]}."
    )

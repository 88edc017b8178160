"""What a file format provides."""

from collections.abc import Iterable, Iterator
from typing import IO, ClassVar, NamedTuple, Protocol

MOST_RECORD_BYTES = 64 * 2**20


class TextPair(NamedTuple):
    inputs: str
    targets: str = ""


class Document(TextPair):
    """A row that has no target, as opposed to an empty one."""

    __slots__ = ()


def row_of(texts: Iterable[str]) -> TextPair:
    """Takes an input, and its target if it has one."""
    inputs, *targets = texts
    return TextPair(inputs, *targets) if targets else Document(inputs)


class BadRecord(Exception):
    """Gives the cause and the fix. The reader, which knows the place, adds that."""


class BadFile(BadRecord):
    """One that `max_bad_records` cannot excuse, since what follows it cannot be trusted."""


class Row(NamedTuple):
    unit: str
    number: int
    content: TextPair | BadRecord


class Format(Protocol):
    """Of a file whose records can be read again from their offsets."""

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

"""What a file format provides."""

from collections.abc import Iterable, Iterator
from typing import IO, ClassVar, NamedTuple, Protocol


class TextPair(NamedTuple):
    inputs: str
    targets: str = ""


class BadRecord(Exception):
    """Gives the cause and the fix. The reader, which knows the place, adds that."""


class Format(Protocol):
    unit: ClassVar[str]  # What a user calls one record of the file.

    def split(self, stream: IO[bytes]) -> Iterator[bytes]:
        """Yields each record, and leaves the stream just after it."""

    def parse(self, record: bytes) -> TextPair | None:
        """Returns None for a record that is no example, such as a blank line."""


def missing_field(name: str, found: Iterable[str]) -> BadRecord:
    return BadRecord(
        f'no field "{name}" (found: {", ".join(sorted(found)) or "none"}). '
        f'Name the field that holds the {name} "{name}".'
    )

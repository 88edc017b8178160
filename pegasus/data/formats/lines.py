"""Plain text: one document a line. Two such files side by side hold inputs and targets."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import IO, ClassVar

from pegasus import text_files
from pegasus.data.formats import (
    MOST_RECORD_BYTES,
    BadFile,
    BadRecord,
    Document,
    Row,
    TextPair,
    too_large,
)


@dataclasses.dataclass(frozen=True)
class TextLines:
    """One document a line. A blank line is an empty document."""

    encoding: str = "utf-8"  # The encoding that the file had before it became UTF-8.
    unit: ClassVar[str] = "line"

    def split(self, stream: IO[bytes]) -> Iterator[bytes | BadRecord]:
        while line := stream.readline(MOST_RECORD_BYTES + 2):
            is_too_long = (
                len(line) > MOST_RECORD_BYTES and len(line.rstrip(b"\r\n")) > MOST_RECORD_BYTES
            )
            yield too_large() if is_too_long else line

    def parse(self, record: bytes) -> TextPair | None:
        text = self.decoded(record)
        if "\0" in text:
            raise BadRecord(
                "not text, since it holds a zero byte. Remove that, or if the file is UTF-16, set "
                "text_encoding=utf-16-le."
            )
        return Document(text.removesuffix("\n").removesuffix("\r"))

    def decoded(self, record: bytes) -> str:
        try:
            # On any line, since joining files with cat leaves the mark in the middle.
            return record.decode().removeprefix("\ufeff")
        except UnicodeDecodeError:
            raise BadRecord(text_files.not_text(self.encoding)) from None


def side_by_side(inputs: Iterator[Row], targets: Iterator[Row], other: str) -> Iterator[Row]:
    """Pairs the lines of two files. `other` is the name of the file of targets."""
    for left, right in itertools.zip_longest(inputs, targets):
        if left and isinstance(left.content, BadRecord):
            yield left
        elif right and isinstance(right.content, BadRecord):
            yield right._replace(content=type(right.content)(f"in {other}, {right.content}"))
        elif left and right:
            yield left._replace(content=TextPair(left.content.inputs, right.content.inputs))
        elif (extra := left or right).content.inputs.strip():  # Blank last lines do no harm.
            problem = f"{other} has ended" if left else f"the file has ended, and {other} has not"
            yield extra._replace(content=BadFile(f"{problem}. Give both the same number of lines."))

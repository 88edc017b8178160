"""Our own temporary form, for examples from a file that cannot be entered in the middle."""

import dataclasses
import struct
from collections.abc import Iterator
from typing import IO, ClassVar

from pegasus.data.records import Document, TextPair

# Of the input and the target, and whether there is a target.
_LENGTHS = struct.Struct("<II?")


@dataclasses.dataclass(frozen=True)
class Packed:
    unit: ClassVar[str] = "example"

    def write(self, pair: TextPair) -> bytes:
        inputs, targets = pair.inputs.encode(), pair.targets.encode()
        return b"".join(
            [
                _LENGTHS.pack(len(inputs), len(targets), not isinstance(pair, Document)),
                inputs,
                targets,
            ]
        )

    def split(self, stream: IO[bytes]) -> Iterator[bytes]:
        while lengths := stream.read(_LENGTHS.size):
            yield lengths + stream.read(sum(_LENGTHS.unpack(lengths)[:2]))

    def parse(self, record: bytes) -> TextPair:
        length, _, is_labelled = _LENGTHS.unpack_from(record)
        middle, kind = _LENGTHS.size + length, TextPair if is_labelled else Document
        return kind(record[_LENGTHS.size : middle].decode(), record[middle:].decode())

"""TFRecord files of tf.Example, read without TensorFlow so that workers stay small."""

import contextlib
import dataclasses
import functools
import itertools
import struct
from collections.abc import Iterator
from typing import IO, Any, ClassVar, Self

from google.protobuf import message

from pegasus.data.formats import MOST_RECORD_BYTES, BadFile, BadRecord, TextPair, too_large
from pegasus.data.formats.fields import Choose
from pegasus.data.formats.selection import Selection
from pegasus.protos import Field, message_class

_HEADER = struct.Struct("<QI")  # The payload's length, and a checksum of that length.
_FOOTER = struct.Struct("<I")  # A checksum of the payload.
_REWRITE = "Copy or write the file again."


@dataclasses.dataclass(frozen=True)
class TfRecords:
    selection: Selection = Selection()  # noqa: RUF009
    required: tuple[str, str] | None = None  # A feature and the value that examples have.
    strip_targets: bool = False
    unit: ClassVar[str] = "record"

    def fitted(self, stream: IO[bytes], choose: Choose) -> Self:
        """Returns the format with its fields chosen from the first record that can be read."""
        for record in itertools.islice(self.split(stream), 20):
            columns = None
            with contextlib.suppress(BadRecord):
                columns = sorted(_features(record)) if isinstance(record, bytes) else None
            if columns is not None:
                return dataclasses.replace(self, selection=choose(columns))
        return self

    def split(self, stream: IO[bytes]) -> Iterator[bytes | BadRecord]:
        ends_early = BadRecord(f"the file ends in the middle of it. {_REWRITE}")
        while header := stream.read(_HEADER.size):
            if not is_header(header):
                damaged = BadFile(f"damaged, or not a TFRecord file. Check the kind. {_REWRITE}")
                yield ends_early if len(header) < _HEADER.size else damaged
                return
            length, _ = _HEADER.unpack(header)
            if length > MOST_RECORD_BYTES:
                yield too_large()
                return
            payload, footer = stream.read(length), stream.read(_FOOTER.size)
            if len(footer) < _FOOTER.size:
                yield ends_early
            elif _FOOTER.unpack(footer) != (_checksum(payload),):
                yield BadRecord(f"damaged, as its checksum is wrong. {_REWRITE}")
            else:
                yield payload

    def parse(self, record: bytes) -> TextPair | None:
        features = _features(record)
        if self.required and self._text(features, self.required[0]) != self.required[1]:
            return None
        row: dict[str, Any] = dict.fromkeys(features)  # So that an error lists them all.
        row |= {name: self._text(features, name) for name in self.selection.among(features)}
        pair = self.selection.record(row)
        if not self.strip_targets:
            return pair
        stripped = pair._replace(targets=pair.targets.strip())
        vars(stripped).update(vars(pair))
        return stripped

    def _text(self, features: dict[str, Any], name: str) -> Any:
        if name not in features:
            raise BadRecord(f'no feature "{name}". Give every record the same features.')
        if numbers := features[name].floats or features[name].ints:
            if name == self.selection.group:
                return str(numbers.hex())
            if name in self.selection.kept or name in self.selection.labels:
                kind = "float" if features[name].floats else "int64"
                values = list(_list_class(kind).FromString(numbers).value)
                return values[0] if len(values) == 1 else values
            raise BadRecord(f'"{name}" holds numbers. Store its text as bytes.')
        try:
            texts: list[str] = [value.decode() for value in features[name].bytes_list.value]
        except UnicodeDecodeError:
            if name in self.selection.labels and name not in self.selection.names:
                return None
            raise BadRecord(f'"{name}" is not UTF-8 text. Encode it as that.') from None
        return texts[0] if len(texts) == 1 else texts


def is_header(data: bytes) -> bool:
    """Tells whether `data` begins as a record does."""
    return len(data) >= _HEADER.size and _HEADER.unpack_from(data)[1] == _checksum(data[:8])


def _checksum(data: bytes) -> int:
    import google_crc32c  # Late, so that the GPU benchmark runs without it.

    crc: int = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _features(record: bytes) -> dict[str, Any]:
    try:
        example = _example_class().FromString(record)
    except message.DecodeError:
        raise BadRecord("not a tf.Example. Write serialized tf.train.Example protos.") from None
    return {entry.key.decode(errors="replace"): entry.value for entry in example.features.feature}


@functools.cache
def _list_class(kind: str) -> Any:
    return message_class("List", {"List": [Field("value", 1, kind, repeated=True)]})


@functools.cache
def _example_class() -> Any:
    """Declares the part of tf.Example's wire format that holds byte strings."""
    messages = {
        "Example": [Field("features", 1, "Features")],
        "Features": [Field("feature", 1, "Entry", repeated=True)],
        "Entry": [Field("key", 1, "bytes"), Field("value", 2, "Feature")],
        "Feature": [
            Field("bytes_list", 1, "BytesList"),
            Field("floats", 2, "bytes"),
            Field("ints", 3, "bytes"),
        ],
        "BytesList": [Field("value", 1, "bytes", repeated=True)],
    }
    return message_class("Example", messages)

"""TFRecord files of tf.Example, read without TensorFlow so that workers stay small."""

import dataclasses
import functools
import struct
from collections.abc import Iterator
from typing import IO, Any, ClassVar

import google_crc32c
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

from pegasus.data.records import BadRecord, TextPair, missing_field

_HEADER = struct.Struct("<QI")  # The payload's length, and a checksum of that length.
_FOOTER = struct.Struct("<I")  # A checksum of the payload.
_REWRITE = "Copy or write the file again."


@dataclasses.dataclass(frozen=True)
class TfRecords:
    fields: tuple[str, ...] = TextPair._fields
    required: tuple[str, str] | None = None  # A feature and the value that examples have.
    strip_targets: bool = False
    unit: ClassVar[str] = "record"

    def split(self, stream: IO[bytes]) -> Iterator[bytes]:
        while header := stream.read(_HEADER.size):
            if not is_header(header):
                raise BadRecord(f"damaged, or not a TFRecord file. Check the kind. {_REWRITE}")
            length, _ = _HEADER.unpack(header)
            payload, footer = stream.read(length), stream.read(_FOOTER.size)
            if len(footer) < _FOOTER.size:
                raise BadRecord(f"the file ends in the middle of it. {_REWRITE}")
            if _FOOTER.unpack(footer) != (_checksum(payload),):
                raise BadRecord(f"damaged, as its checksum is wrong. {_REWRITE}")
            yield payload

    def parse(self, record: bytes) -> TextPair | None:
        try:
            example = _example_class().FromString(record)
        except message.DecodeError:
            raise BadRecord("not a tf.Example. Write serialized tf.train.Example protos.") from None
        features = {
            entry.key.decode(errors="replace"): entry.value.bytes_list.value
            for entry in example.features.feature
        }
        if self.required and _text(features, self.required[0]) != self.required[1]:
            return None
        pair = TextPair(*(_text(features, name) for name in self.fields))
        return pair._replace(targets=pair.targets.strip()) if self.strip_targets else pair


def is_header(data: bytes) -> bool:
    """Tells whether `data` begins as a record does."""
    return len(data) >= _HEADER.size and _HEADER.unpack_from(data)[1] == _checksum(data[:8])


def _checksum(data: bytes) -> int:
    crc: int = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _text(features: dict[str, Any], name: str) -> str:
    if name not in features:
        raise missing_field(name, features)
    values: list[bytes] = features[name]
    if len(values) != 1:
        raise BadRecord(f'"{name}" holds {len(values)} byte strings. Store exactly one.')
    # As SentencePiece treats stray bytes, so files that the original took still train.
    return values[0].decode(errors="replace")


@functools.cache
def _example_class() -> Any:
    """Declares the part of tf.Example's wire format that holds byte strings."""
    field = descriptor_pb2.FieldDescriptorProto
    one, many = field.LABEL_OPTIONAL, field.LABEL_REPEATED
    messages: dict[str, list[tuple[str, int, str | None]]] = {
        "Example": [("features", one, "Features")],
        "Features": [("feature", many, "Entry")],
        "Entry": [("key", one, None), ("value", one, "Feature")],
        "Feature": [("bytes_list", one, "BytesList")],
        "BytesList": [("value", many, None)],
    }
    file = descriptor_pb2.FileDescriptorProto(name="example.proto")
    for name, fields in messages.items():
        declared = file.message_type.add(name=name)
        for number, (field_name, label, nested) in enumerate(fields, 1):
            kind = field.TYPE_MESSAGE if nested else field.TYPE_BYTES
            declared.field.add(
                name=field_name, number=number, label=label, type=kind, type_name=nested
            )
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))

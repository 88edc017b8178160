"""Declares protocol buffer classes, for formats whose generated ones we cannot import."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory


class Field(NamedTuple):
    name: str
    number: int
    kind: str  # A scalar type such as "bytes", or one of the messages.
    default: str | None = None
    repeated: bool = False


def message_class(name: str, messages: Mapping[str, Sequence[Field]]) -> Any:
    file, pool = descriptor_pb2.FileDescriptorProto(name=name), descriptor_pool.DescriptorPool()
    for message, fields in messages.items():
        declared = file.message_type.add(name=message)
        for field in fields:
            nested = field.kind in messages
            declared.field.add(
                name=field.name,
                number=field.number,
                label="LABEL_REPEATED" if field.repeated else "LABEL_OPTIONAL",
                type="TYPE_MESSAGE" if nested else f"TYPE_{field.kind.upper()}",
                type_name=field.kind if nested else None,
                default_value=field.default,
            )
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(name))

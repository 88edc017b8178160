"""The fields of a SentencePiece model that import and export use.

The library's own generated class needs a newer protobuf than TensorFlow's TPU build allows.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, BYTE = 1, 2, 3, 4, 6  # A piece's `type`.
UNIGRAM = 1  # A `model_type`.

# Each field's name, number and type, and its default if that is not empty.
_MESSAGES: dict[str, list[tuple[str, int, str, str | None]]] = {
    "Piece": [("piece", 1, "string", None), ("score", 2, "float", None), ("type", 3, "int32", "1")],
    "Trainer": [
        ("model_type", 3, "int32", "1"),
        ("split_by_whitespace", 22, "bool", "true"),
        ("treat_whitespace_as_suffix", 24, "bool", None),
        ("byte_fallback", 35, "bool", None),
        ("unk_piece", 45, "string", "<unk>"),
        ("eos_piece", 47, "string", "</s>"),
        ("pad_piece", 48, "string", "<pad>"),
    ],
    "Normalizer": [
        ("precompiled_charsmap", 2, "bytes", None),
        ("add_dummy_prefix", 3, "bool", "true"),
        ("remove_extra_whitespaces", 4, "bool", "true"),
        ("escape_whitespaces", 5, "bool", "true"),
    ],
    "Model": [
        ("pieces", 1, "Piece", None),
        ("trainer_spec", 2, "Trainer", None),
        ("normalizer_spec", 3, "Normalizer", None),
    ],
}


def _model_class() -> Any:
    file, pool = descriptor_pb2.FileDescriptorProto(name="model"), descriptor_pool.DescriptorPool()
    for message, fields in _MESSAGES.items():
        described = file.message_type.add(name=message)
        for name, number, kind, default in fields:
            label = "LABEL_REPEATED" if kind == "Piece" else "LABEL_OPTIONAL"
            form = {"type_name": kind} if kind in _MESSAGES else {"type": f"TYPE_{kind.upper()}"}
            described.field.add(
                name=name, number=number, label=label, default_value=default, **form
            )
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Model"))


Model = _model_class()

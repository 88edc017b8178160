"""The fields of a SentencePiece model that import and export use.

The library's own generated class needs a newer protobuf than TensorFlow's TPU build allows.
"""

from pegasus.protos import Field, message_class

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, BYTE = 1, 2, 3, 4, 6  # A piece's `type`.
UNIGRAM = 1  # A `model_type`.

_MESSAGES = {
    "Piece": [
        Field("piece", 1, "string"),
        Field("score", 2, "float"),
        Field("type", 3, "int32", "1"),
    ],
    "Trainer": [
        Field("model_type", 3, "int32", "1"),
        Field("split_by_whitespace", 22, "bool", "true"),
        Field("treat_whitespace_as_suffix", 24, "bool"),
        Field("byte_fallback", 35, "bool"),
        Field("unk_piece", 45, "string", "<unk>"),
        Field("eos_piece", 47, "string", "</s>"),
        Field("pad_piece", 48, "string", "<pad>"),
    ],
    "Normalizer": [
        Field("precompiled_charsmap", 2, "bytes"),
        Field("add_dummy_prefix", 3, "bool", "true"),
        Field("remove_extra_whitespaces", 4, "bool", "true"),
        Field("escape_whitespaces", 5, "bool", "true"),
    ],
    "Model": [
        Field("pieces", 1, "Piece", repeated=True),
        Field("trainer_spec", 2, "Trainer"),
        Field("normalizer_spec", 3, "Normalizer"),
    ],
}

Model = message_class("Model", _MESSAGES)

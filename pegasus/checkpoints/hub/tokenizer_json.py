"""Converts between a SentencePiece model and tokenizer.json, which transformers 5 saves."""

import base64
import re
from collections.abc import Iterator, Mapping
from typing import Any

import sentencepiece

from pegasus.errors import UserError
from pegasus.models.interface import Unsupported
from pegasus.protos import Field, message_class
from pegasus.text.vocabulary import NEWLINE, SPACE_MARK, T5_SENTINELS, Vocabulary

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, BYTE = 1, 2, 3, 4, 6  # A piece's `type`.
UNIGRAM = 1  # A `model_type`.

# The fields of a SentencePiece model that we use. The library's own generated class needs a newer
# protobuf than TensorFlow's TPU build allows.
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
    "SentencePieceModel": [
        Field("pieces", 1, "Piece", repeated=True),
        Field("trainer_spec", 2, "Trainer"),
        Field("normalizer_spec", 3, "Normalizer"),
    ],
}

SentencePieceModel = message_class("SentencePieceModel", _MESSAGES)

FILE, SETTINGS_FILE, SENTENCEPIECE_FILE = "tokenizer.json", "tokenizer_config.json", "spiece.model"

_RESERVED = re.compile(r"<(extra_id|mask|unk|unused)_\d+>")
_BYTE_NAME = re.compile(r"<0x[0-9A-F]{2}>")
_NEVER = -1000.0  # The score of a name that no text should be cut into.


def to_sentencepiece(tokenizer: Mapping[str, Any], convention: str) -> bytes:
    unigram, model = tokenizer["model"], SentencePieceModel()
    if not isinstance(unigram.get("vocab"), list):
        raise Unsupported("a tokenizer that is no unigram model")
    offset = 0 if convention == "t5" else len(Vocabulary.RESERVED)
    pieces = unigram["vocab"][:2] + unigram["vocab"][2 + offset :]
    while _RESERVED.fullmatch(pieces[-1][0]):
        pieces.pop()
    if not 2 <= (unknown := unigram["unk_id"] - offset) < len(pieces):
        raise Unsupported(f"a tokenizer whose pieces do not begin at id {offset + 2}")
    model.trainer_spec.byte_fallback = bool(unigram.get("byte_fallback"))
    for number, (text, score) in enumerate(pieces):
        kind = NORMAL if score else USER_DEFINED
        kind = BYTE if unigram.get("byte_fallback") and _BYTE_NAME.fullmatch(text) else kind
        kind = CONTROL if number < 2 else UNKNOWN if number == unknown else kind
        model.pieces.add(piece=text, score=score, type=kind)
    specs = model.trainer_spec
    specs.pad_piece, specs.eos_piece, specs.unk_piece = (pieces[n][0] for n in (0, 1, unknown))
    maps = [
        step["precompiled_charsmap"] for step in _steps(tokenizer) if step["type"] == "Precompiled"
    ]
    if maps:
        model.normalizer_spec.precompiled_charsmap = base64.b64decode(maps[0])
    else:
        usual = sentencepiece.SentencePieceNormalizer(rule_name="nmt_nfkc").serialized_model_proto()
        model.normalizer_spec.CopyFrom(SentencePieceModel.FromString(usual).normalizer_spec)
        model.normalizer_spec.ClearField("add_dummy_prefix")
        model.normalizer_spec.ClearField("escape_whitespaces")
        model.normalizer_spec.ClearField("remove_extra_whitespaces")
    return bytes(model.SerializeToString())


def keeps_newlines(tokenizer: Mapping[str, Any]) -> bool:
    return _replace("\n", NEWLINE) in _steps(tokenizer)


def foreign_tokens(tokenizer: Mapping[str, Any], vocabulary: Vocabulary) -> list[str]:
    """Returns those that were added in transformers, and that SentencePiece does not know."""
    known = set(vocabulary.pieces())
    added = (token["content"] for token in tokenizer.get("added_tokens", ()))
    return [text for text in added if text not in known and not _RESERVED.fullmatch(text)]


def tokens(vocabulary: Vocabulary) -> list[str]:
    """Returns a name for each id: the one that transformers has for it, if it has one."""
    names = [f"<unused_{id_}>" for id_ in range(vocabulary.num_ids)]
    pieces, text_ids = vocabulary.pieces(), vocabulary.text_ids
    names[:2], names[text_ids.start : text_ids.stop] = pieces[:2], pieces[2:]
    if vocabulary.offset:
        names[2 : text_ids.start] = ["<mask_1>", "<mask_2>", *(f"<unk_{n}>" for n in range(2, 103))]
    elif vocabulary.num_ids >= text_ids.stop + T5_SENTINELS:
        for number in range(T5_SENTINELS):
            names[vocabulary.reserved_id(2 + number)] = f"<extra_id_{number}>"
    return names


def check(vocabulary: Vocabulary) -> None:
    specs = SentencePieceModel.FromString(vocabulary.model).trainer_spec
    if specs.model_type != UNIGRAM or specs.treat_whitespace_as_suffix:
        raise UserError("This format takes only a usual unigram vocabulary. Use saved_model.")


def from_vocabulary(vocabulary: Vocabulary, max_len: int, markers: list[int]) -> dict[str, Any]:
    """Returns a tokenizer that gives the ids that we do, where a prefix names the `markers`."""
    model, names = SentencePieceModel.FromString(vocabulary.model), tokens(vocabulary)
    specs, rules = model.trainer_spec, model.normalizer_spec
    scores, eos = {piece.piece: piece.score for piece in model.pieces}, names[vocabulary.eos_id]

    normalizers = [_replace("\n", NEWLINE)] * vocabulary.keeps_newlines
    if rules.precompiled_charsmap:
        charsmap = base64.b64encode(rules.precompiled_charsmap).decode()
        normalizers.append({"type": "Precompiled", "precompiled_charsmap": charsmap})
    if rules.remove_extra_whitespaces:
        normalizers.append({"type": "Strip", "strip_left": True, "strip_right": True})
        normalizers.append(_replace(" {2,}", " ", "Regex"))
    ending = None
    if vocabulary.follows_the_original:
        # As part of the text, the EOS goes when the text is cut. A template's would stay.
        normalizers.append(_replace(r"\z", eos, "Regex"))
    else:
        ending = _template(eos, vocabulary.eos_id)
    spaces = {
        "type": "Metaspace",
        "replacement": SPACE_MARK,
        "prepend_scheme": "always" if rules.add_dummy_prefix else "never",
        "split": specs.split_by_whitespace,
    }
    decoders = [spaces, *[{"type": "ByteFallback"}] * specs.byte_fallback, {"type": "Fuse"}]
    decoders += [_replace(NEWLINE, "\n")] * vocabulary.keeps_newlines
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        "version": "1.0",
        "truncation": {
            "direction": "Right",
            "max_length": max_len,
            "strategy": "LongestFirst",
            "stride": 0,
        },
        "padding": None,
        "added_tokens": [
            {"id": id_, "content": name, "special": id_ not in markers, **plain}
            for id_, name in enumerate(names)
            if id_ not in vocabulary.text_ids or id_ == vocabulary.unknown_id
        ],
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": spaces,
        "post_processor": ending,
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {
            "type": "Unigram",
            "unk_id": vocabulary.unknown_id,
            "byte_fallback": specs.byte_fallback,
            "vocab": [[name, scores.get(name, _NEVER)] for name in names],
        },
    }


def _steps(tokenizer: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    if normalizer := tokenizer.get("normalizer"):
        yield from normalizer.get("normalizers", [normalizer])


def _replace(old: str, new: str, kind: str = "String") -> dict[str, Any]:
    return {"type": "Replace", "pattern": {kind: old}, "content": new}


def _template(eos: str, eos_id: int) -> dict[str, Any]:
    end = {"SpecialToken": {"id": eos, "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [first, end],
        "pair": [first, end, second, end],
        "special_tokens": {eos: {"id": eos, "ids": [eos_id], "tokens": [eos]}},
    }

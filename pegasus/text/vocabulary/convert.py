"""Gives a vocabulary the form that an export needs, and older files that of a tokenizer.json."""

import base64
import re
from collections.abc import Mapping, Sequence

import sentencepiece

from pegasus.errors import UserError
from pegasus.text.vocabulary import sentence_piece
from pegasus.text.vocabulary.interface import NEWLINE, SPACE_MARK, Vocabulary
from pegasus.text.vocabulary.sentence_piece import SentencePieceModel, SentencePieceVocabulary
from pegasus.text.vocabulary.tokenizer_json import (
    BUILT_IN_TOKEN,
    NEVER,
    Json,
    JsonVocabulary,
    added_token,
    is_unigram,
    names_in,
    replace,
    sparing,
    splitting_names,
    steps,
)

_BYTE_NAME = re.compile(r"<0x[0-9A-F]{2}>")


def check_for_json(vocabulary: Vocabulary) -> None:
    if isinstance(vocabulary, SentencePieceVocabulary):
        specs = SentencePieceModel.FromString(vocabulary.model).trainer_spec
        if specs.model_type != sentence_piece.UNIGRAM or specs.treat_whitespace_as_suffix:
            raise UserError("This format takes only a usual unigram vocabulary. Use saved_model.")


def to_json(vocabulary: Vocabulary, markers: Sequence[int] = ()) -> Json:
    """Returns a tokenizer that gives the ids that we do, where a prefix names the `markers`."""
    names = vocabulary.tokens()
    if isinstance(vocabulary, JsonVocabulary):
        tokenizer = dict(vocabulary.tokenizer)
    else:
        assert isinstance(vocabulary, SentencePieceVocabulary)
        tokenizer = _from_sentencepiece(vocabulary, names)
    added = {token["id"]: token for token in tokenizer["added_tokens"]}
    # A model can write the ids of its embedding's spare rows too.
    spare = range(len(names_in(tokenizer)), len(names))
    added |= {id_: added_token(id_, names[id_], special=True) for id_ in spare}
    added |= {id_: added_token(id_, names[id_], special=False) for id_ in markers}
    tokenizer["added_tokens"] = [added[id_] for id_ in sorted(added)]
    adds_no_eos = vocabulary.follows_the_original or vocabulary.has_prompt
    if not (tokenizer.get("post_processor") or adds_no_eos):
        tokenizer["post_processor"] = _template(names[vocabulary.eos_id], vocabulary.eos_id)
    # With the original's rules, the normalizer adds the EOS by its name.
    return tokenizer if vocabulary.follows_the_original else splitting_names(tokenizer)


def _from_sentencepiece(vocabulary: SentencePieceVocabulary, names: list[str]) -> Json:
    model = SentencePieceModel.FromString(vocabulary.whole_model)
    specs, rules = model.trainer_spec, model.normalizer_spec
    scores = {piece.piece: piece.score for piece in model.pieces}
    normalizers = [replace("\n", NEWLINE)] * vocabulary.keeps_newlines
    if rules.precompiled_charsmap:
        charsmap = base64.b64encode(rules.precompiled_charsmap).decode()
        normalizers.append({"type": "Precompiled", "precompiled_charsmap": charsmap})
    if rules.remove_extra_whitespaces:
        normalizers.append({"type": "Strip", "strip_left": True, "strip_right": True})
        normalizers.append(replace(" {2,}", " ", "Regex"))
    normalizers = sparing([names[id_] for id_ in vocabulary.added_ids], normalizers)
    if vocabulary.follows_the_original:
        # As part of the text, the EOS goes when the text is cut. A template's would stay.
        normalizers.append(replace(r"\z", names[vocabulary.eos_id], "Regex"))
    spaces = {
        "type": "Metaspace",
        "replacement": SPACE_MARK,
        "prepend_scheme": "always" if rules.add_dummy_prefix else "never",
        "split": specs.split_by_whitespace,
    }
    decoders = [spaces, *[{"type": "ByteFallback"}] * specs.byte_fallback, {"type": "Fuse"}]
    # SentencePiece drops all the spaces that a text begins with, and Metaspace only one.
    decoders += [replace(r"\A +", "", "Regex")] * rules.remove_extra_whitespaces
    decoders += [replace(NEWLINE, "\n")] * vocabulary.writes_newlines
    return {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": [
            added_token(id_, name, special=True)
            for id_, name in enumerate(names)
            if not vocabulary.is_text(id_) or id_ == vocabulary.unknown_id
        ],
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": spaces,
        "post_processor": None,
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {
            "type": "Unigram",
            "unk_id": vocabulary.unknown_id,
            "byte_fallback": specs.byte_fallback,
            "vocab": [
                [name, scores[name] if id_ < 2 or vocabulary.is_text(id_) else NEVER]
                for id_, name in enumerate(names)
            ],
        },
    }


def from_merges(pieces: Mapping[str, int], merges: str) -> Json:
    """Takes the vocab.json and merges.txt of a byte-level BPE, which is all that DistilBART has."""
    spaces = {"add_prefix_space": False, "trim_offsets": True}
    ends = {"cls": ["<s>", pieces["<s>"]], "sep": ["</s>", pieces["</s>"]]}
    lines = merges.splitlines()
    return {
        "version": "1.0",
        "added_tokens": [
            added_token(id_, name, special=True)
            for name, id_ in pieces.items()
            if BUILT_IN_TOKEN.fullmatch(name)
        ],
        "normalizer": None,
        "pre_tokenizer": {"type": "ByteLevel", **spaces},
        "post_processor": {"type": "RobertaProcessing", **ends, **spaces},
        "decoder": {"type": "ByteLevel", **spaces},
        "model": {
            "type": "BPE",
            "vocab": pieces,
            "merges": [line for line in lines if line and not line.startswith("#version")],
        },
    }


def to_sentencepiece(vocabulary: Vocabulary) -> tuple[bytes, int]:
    """Returns a model for TensorFlow's tokenizer, and what to add to its pieces' numbers."""
    if isinstance(vocabulary, SentencePieceVocabulary):
        return vocabulary.whole_model, vocabulary.offset
    assert isinstance(vocabulary, JsonVocabulary)
    tokenizer, model = vocabulary.tokenizer, SentencePieceModel()
    added = (token["content"] for token in tokenizer["added_tokens"])
    if not is_unigram(tokenizer) or not all(map(BUILT_IN_TOKEN.fullmatch, added)):
        what = "tokens that were added in transformers" if is_unigram(tokenizer) else "its BPE"
        raise UserError(
            f"A SavedModel cannot hold this tokenizer, since TensorFlow has no op for {what}. Use "
            "huggingface or ctranslate2."
        )
    has_bytes = model.trainer_spec.byte_fallback = bool(tokenizer["model"].get("byte_fallback"))
    for id_, (text, score) in enumerate(tokenizer["model"]["vocab"]):
        if id_ == vocabulary.unknown_id:
            kind = sentence_piece.UNKNOWN
        elif not vocabulary.is_text(id_):
            kind = sentence_piece.CONTROL
        elif has_bytes and _BYTE_NAME.fullmatch(text):
            kind = sentence_piece.BYTE
        else:
            kind = sentence_piece.NORMAL if score else sentence_piece.USER_DEFINED
        model.pieces.add(piece=text, score=score, type=kind)
    maps = [step for step in steps(tokenizer, "normalizer") if step["type"] == "Precompiled"]
    if maps:
        charsmap = base64.b64decode(maps[0]["precompiled_charsmap"])
    else:
        usual = sentencepiece.SentencePieceNormalizer(rule_name="nmt_nfkc").serialized_model_proto()
        charsmap = SentencePieceModel.FromString(usual).normalizer_spec.precompiled_charsmap
    model.normalizer_spec.precompiled_charsmap = charsmap
    return bytes(model.SerializeToString()), 0


def _template(eos: str, eos_id: int) -> Json:
    end = {"SpecialToken": {"id": eos, "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [first, end],
        "pair": [first, end, second, end],
        "special_tokens": {eos: {"id": eos, "ids": [eos_id], "tokens": [eos]}},
    }

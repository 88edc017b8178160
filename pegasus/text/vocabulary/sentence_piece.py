"""A SentencePiece model with PEGASUS's or T5's ids, and training one."""

import io
import re
import tempfile
from collections.abc import Iterable, Iterator

import sentencepiece

from pegasus.errors import UserError
from pegasus.params.schema import Params
from pegasus.protos import Field, message_class
from pegasus.text.vocabulary.interface import (
    NEWLINE,
    RESERVED,
    SPACE_MARK,
    Vocabulary,
    pegasus_name,
    t5_name,
)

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
    ],
    "Normalizer": [
        Field("precompiled_charsmap", 2, "bytes"),
        Field("add_dummy_prefix", 3, "bool", "true"),
        Field("remove_extra_whitespaces", 4, "bool", "true"),
        Field("escape_whitespaces", 5, "bool", "true"),
        Field("normalization_rule_tsv", 6, "string"),
    ],
    "SentencePieceModel": [
        Field("pieces", 1, "Piece", repeated=True),
        Field("trainer_spec", 2, "Trainer"),
        Field("normalizer_spec", 3, "Normalizer"),
    ],
}

SentencePieceModel = message_class("SentencePieceModel", _MESSAGES)

_T5_SENTINELS = 100


class SentencePieceVocabulary(Vocabulary):
    """Ids 0 and 1 are pad and EOS, and 103 more are reserved.

    PEGASUS reserves 2 to 104, so that piece p >= 2 is id p + 103. T5 reserves ids after its pieces.
    """

    file_name = "vocab.model"

    def __init__(self, model: bytes, params: Params) -> None:
        super().__init__(model, params)
        self._processor = processor = sentencepiece.SentencePieceProcessor()
        processor.load_from_serialized_proto(model)
        self.follows_the_original = params.vocab_convention == "pegasus" and not self.has_prompt
        self.offset = 0 if params.vocab_convention == "t5" else len(RESERVED)
        self.text_ids = range(2 + self.offset, len(processor) + self.offset)
        self.unknown_id = processor.unk_id() + self.offset
        rows = params.vocab_rows or len(processor) + len(RESERVED)
        new = self._new_pieces(map(processor.id_to_piece, range(len(processor))))
        self.added_ids, self.num_ids = range(rows, rows + len(new)), rows + len(new)
        self.whole_model = model  # With the added tokens.
        if new:
            whole = SentencePieceModel.FromString(model)
            for id_ in range(self.text_ids.stop, rows):
                whole.pieces.add(piece=f"<unused_{id_}>", type=CONTROL)
            for piece in new:
                whole.pieces.add(piece=piece, type=USER_DEFINED)
            self.whole_model = whole.SerializeToString()
            processor.load_from_serialized_proto(self.whole_model)

    def check(self, name: str) -> None:
        processor = self._processor
        if (processor.pad_id(), processor.eos_id()) != (0, 1):
            raise UserError(
                f"{name} has pad_id={processor.pad_id()} and eos_id={processor.eos_id()}, but "
                "PEGASUS and T5 need 0 and 1. Set vocab_filename to a model trained with "
                "pad_id=0, eos_id=1, unk_id=2 and bos_id=-1."
            )
        if (self.special.pad, self.special.eos) != (0, 1):
            raise UserError(
                f"{name} has pad_id=0 and eos_id=1, and the model has {self.special.pad} and "
                f"{self.special.eos}. Use the model's own vocabulary, or leave both as they are."
            )
        if self.added_ids.start < self.text_ids.stop:
            raise self._too_few_rows(name, self.text_ids.stop)
        if not self.offset and self.keeps_newlines and self.unknown_id in self._encode("\n"):
            raise self._no_line_feed(name)

    def tokens(self) -> list[str]:
        names = [f"<unused_{id_}>" for id_ in range(self.num_ids)]
        names[:2] = map(self._processor.id_to_piece, (0, 1))
        for id_ in (*self.text_ids, *self.added_ids):
            names[id_] = self._processor.id_to_piece(id_ - self.offset)
        if self.offset:
            names[RESERVED.start : RESERVED.stop] = map(pegasus_name, RESERVED)
        elif self.added_ids.start >= self.text_ids.stop + _T5_SENTINELS:
            for number in RESERVED[:_T5_SENTINELS]:
                names[self.reserved_id(number)] = t5_name(number)
        return names

    def is_text(self, id_: int) -> bool:
        return id_ in self.text_ids or id_ in self.added_ids

    def _reserved_id(self, number: int) -> int | None:
        if self.offset:
            return number
        # mT5's sentinels are pieces.
        id_: int = self._processor.piece_to_id(SPACE_MARK + t5_name(number))
        if id_ == self.unknown_id:
            # T5 counts its hundred down from the top, and the last three come after those.
            id_ = self.text_ids.stop + (_T5_SENTINELS + 1 - number) % len(RESERVED)
        return id_ if id_ < self.added_ids.start else None

    def _encode(self, text: str) -> list[int]:
        pieces = self._processor.encode(
            text.replace("\n", NEWLINE) if self.keeps_newlines else text
        )
        return [piece + self.offset for piece in pieces]

    def _decode(self, ids: list[int]) -> str:
        text: str = self._processor.decode([id_ - self.offset for id_ in ids]) if ids else ""
        return text.replace(NEWLINE, "\n") if self.writes_newlines else text


_SAMPLE_CHARACTERS_A_PIECE = 1000
_LEAST_SAMPLE, _MOST_SAMPLE = 10_000_000, 100_000_000
_LEAST_FOR_BYTES = 1000  # They take 256 pieces.
# So that a few huge documents cannot fill the sample.
_CHARACTERS_OF_A_TEXT = 20_000
# SentencePiece skips longer lines without a word, so they are cut, at a space if there is one.
_LINE_CHARACTERS = 1000
_LINE = re.compile(rf".{{1,{_LINE_CHARACTERS}}}(?=\s|$)|.{{1,{_LINE_CHARACTERS}}}")


def train_vocabulary(texts: Iterable[str], max_pieces: int, encoder_type: str) -> Vocabulary:
    """Trains on the first of `texts`. A small corpus gives fewer than `max_pieces` pieces."""
    size = min(max(_SAMPLE_CHARACTERS_A_PIECE * max_pieces, _LEAST_SAMPLE), _MOST_SAMPLE)
    # Repeated documents slow the trainer down badly and teach it nothing.
    newline = NEWLINE if encoder_type == "sentencepiece_newline" else " "
    lines = dict.fromkeys(_sample_lines(texts, newline, size))
    if not lines:
        raise UserError("The training data holds no text to learn a vocabulary from. Check it.")
    try:
        try:
            model = _trained(lines, max_pieces, with_bytes=max_pieces >= _LEAST_FOR_BYTES)
        except RuntimeError:  # The characters alone may still fit.
            model = _trained(lines, max_pieces, with_bytes=False)
    except (RuntimeError, ValueError) as error:
        if needed := re.search(r"smaller than required_chars\. \d+ vs (\d+)", str(error)):
            raise UserError(
                f"vocab_size={max_pieces} cannot hold the characters of the training data. "
                f"Set vocab_size well above {needed[1]}."
            ) from None
        raise UserError(
            f"SentencePiece cannot learn from the training data ({error}). Set vocab_filename."
        ) from None
    return SentencePieceVocabulary(model, Params(encoder_type=encoder_type))


def _trained(lines: Iterable[str], max_pieces: int, with_bytes: bool) -> bytes:
    """With bytes, a character that has no piece is spelled out in UTF-8, and so is not lost."""
    written = io.BytesIO()
    # SentencePiece's own rules would turn 10⁶ into 106. These turn tab, LF and CR into spaces.
    with tempfile.NamedTemporaryFile("w") as rules:
        print("9\t20\nA\t20\nD\t20", file=rules, flush=True)
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines),
            model_writer=written,
            vocab_size=max_pieces,
            hard_vocab_limit=False,
            pad_id=0,
            eos_id=1,
            unk_id=2,
            bos_id=-1,
            user_defined_symbols=[NEWLINE],
            normalization_rule_tsv=rules.name,
            byte_fallback=with_bytes,
            character_coverage=0.99995,
            max_sentence_length=4 * _LINE_CHARACTERS,
            num_threads=8,  # Fixed, because the result depends on it.
            minloglevel=2,
        )
    # Without that file's name, the same texts always give the same bytes.
    model = SentencePieceModel.FromString(written.getvalue())
    model.normalizer_spec.ClearField("normalization_rule_tsv")
    return bytes(model.SerializeToString())


def _sample_lines(texts: Iterable[str], newline: str, size: int) -> Iterator[str]:
    characters = 0
    for text in texts:
        start = text.strip()[:_CHARACTERS_OF_A_TEXT].replace("\n", newline)
        yield from filter(str.strip, _LINE.findall(start))
        characters += len(start)
        if characters >= size:
            return

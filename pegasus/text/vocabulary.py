"""A SentencePiece model with PEGASUS's or T5's ids, the prefix of an input, and training one."""

import dataclasses
import functools
import io
import itertools
import re
import tempfile
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import sentencepiece

from pegasus import files
from pegasus.errors import UserError
from pegasus.params.schema import Params
from pegasus.protos import Field, message_class
from pegasus.text import words

NEWLINE = "<n>"
SPACE_MARK = "\u2581"
T5_SENTINELS = 100
_FIX = "Set vocab_filename to a SentencePiece .model file."
_CHARACTERS_A_PIECE = 8  # More than most text has.
_MARGIN_PIECES = 32


def newline_text(encoder_type: str) -> str:
    """Returns what SentencePiece is shown in place of a line feed."""
    return NEWLINE if encoder_type == "sentencepiece_newline" else " "


class Vocabulary:
    """Turns text into ids and back. Ids 0 and 1 are pad and EOS, and 103 more are reserved.

    PEGASUS reserves 2 to 104, so that piece p >= 2 is id p + 103. T5 reserves ids after its pieces.
    """

    pad_id = 0
    eos_id = 1
    RESERVED = range(2, 105)  # As PEGASUS numbers them. `reserved_id` gives any vocabulary's.
    SENTENCE_MASK = 2
    WORD_MASK = 3

    def __init__(
        self, model: bytes, encoder_type: str, convention: str = "pegasus", rows: int = 0
    ) -> None:
        self.model, self.encoder_type, self.convention = model, encoder_type, convention
        self.keeps_newlines = newline_text(encoder_type) == NEWLINE
        # Otherwise a cut keeps the EOS, and summaries leave out all that is not text.
        self.follows_the_original = convention == "pegasus"
        self._processor = sentencepiece.SentencePieceProcessor()
        self._processor.load_from_serialized_proto(model)
        self.offset = 0 if convention == "t5" else len(self.RESERVED)
        self.text_ids = range(2 + self.offset, len(self._processor) + self.offset)
        self.num_ids = rows or len(self._processor) + len(self.RESERVED)

    @classmethod
    def load(cls, path: files.Path, params: Params) -> Self:
        with files.reported(f"read the vocabulary {path}", _FIX):
            return cls.parse(path.read_bytes(), params, str(path))

    @classmethod
    def parse(cls, model: bytes, params: Params, name: str) -> Self:
        try:
            vocabulary = cls(model, params.encoder_type, params.vocab_convention, params.vocab_rows)
        except (RuntimeError, ValueError):
            raise UserError(f"{name} is not a SentencePiece model. {_FIX}") from None
        processor = vocabulary._processor
        if (processor.pad_id(), processor.eos_id()) != (cls.pad_id, cls.eos_id):
            raise UserError(
                f"{name} has pad_id={processor.pad_id()} and eos_id={processor.eos_id()}, but "
                "PEGASUS and T5 need 0 and 1. Set vocab_filename to a model trained with "
                "pad_id=0, eos_id=1, unk_id=2 and bos_id=-1."
            )
        if vocabulary.num_ids < vocabulary.text_ids.stop:
            raise UserError(
                f"{name} needs {vocabulary.text_ids.stop:,} ids, and the model has "
                f"vocab_rows={vocabulary.num_ids}. Use the model's own vocabulary."
            )
        is_t5 = params.vocab_convention == "t5"
        if is_t5 and vocabulary.keeps_newlines and processor.unk_id() in processor.encode(NEWLINE):
            raise UserError(f"{name} has no piece for a line feed. Set encoder_type=sentencepiece.")
        return vocabulary

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.model, self.encoder_type, self.convention, self.num_ids)

    @property
    def unknown_id(self) -> int:
        return int(self._processor.unk_id()) + self.offset

    def reserved_id(self, number: int) -> int:
        """Returns this vocabulary's id for a reserved id as PEGASUS numbers them.

        T5 counts its hundred sentinels down from the top, and the last three come after those.
        """
        if self.offset:
            return number
        id_ = self.text_ids.stop + (T5_SENTINELS + 1 - number) % len(self.RESERVED)
        if id_ >= self.num_ids:
            raise UserError(
                "The model has too few spare ids for masks, task ids or length buckets. Do without."
            )
        return id_

    def pieces(self) -> list[str]:
        return [self._processor.id_to_piece(piece) for piece in range(len(self._processor))]

    def encode(self, text: str, max_len: int) -> list[int]:
        """Returns the text's ids and EOS, cut to `max_len`."""
        return self.cut([*self.encode_bare(text, max_len), self.eos_id], max_len)

    def encode_bare(self, text: str, max_len: int) -> list[int]:
        """Returns up to `max_len` ids, without EOS."""
        return [piece + self.offset for piece in self._first_pieces(text, max_len)[:max_len]]

    def cut(self, ids: list[int], max_len: int) -> list[int]:
        """Cuts ids that end with EOS. The original drops the EOS then, and the others keep it."""
        if self.follows_the_original or len(ids) <= max_len:
            return ids[:max_len]
        return [*ids[: max_len - 1], self.eos_id]

    def can_write(self, character: str) -> bool:
        """Tells whether a summary can hold the character. Spaces and invisible ones always pass."""
        if character != "\n" and unicodedata.category(character)[0] in "CZ":
            return True
        return character in self.decode(self.encode(f"a{character}a", _MARGIN_PIECES))

    def word_spans(self, ids: Sequence[int]) -> list[list[int]]:
        """Returns where each word starts and ends. Reserved ids belong to none."""
        spans: list[list[int]] = []
        for at, id_ in enumerate(ids):
            if id_ in self.text_ids:
                if id_ in self._word_starts or not spans or spans[-1][1] < at:
                    spans.append([at, at])
                spans[-1][1] = at + 1
        return spans

    @functools.cached_property
    def _word_starts(self) -> frozenset[int]:
        return frozenset(
            number + self.offset
            for number, piece in enumerate(self.pieces())
            if piece.startswith(SPACE_MARK) or words.is_unspaced(piece[0])
        )

    def _first_pieces(self, text: str, count: int) -> list[int]:
        """Returns at least `count` if there are this many, and reads no more than that takes."""
        size = _CHARACTERS_A_PIECE * (count + _MARGIN_PIECES)
        while True:
            # No piece spans a space. Without one, the margin keeps the cut away from the result.
            end = text.rfind(" ", size // 2, size) if size < len(text) else -1
            start = text[: end if end > 0 else size]
            pieces: list[int] = self._processor.encode(
                start.replace("\n", NEWLINE) if self.keeps_newlines else start
            )
            if size >= len(text) or len(pieces) >= count + _MARGIN_PIECES:
                return pieces
            size *= 4

    def decode(self, ids: Iterable[int], names_masks: bool = False) -> str:
        """Returns the text before the first EOS. The original writes a reserved id k as <k>."""
        kept = list(itertools.takewhile(lambda id_: id_ != self.eos_id, map(int, ids)))
        names = {self.reserved_id(k): name for k, name in _MASK_NAMES.items() if names_masks}
        if not (self.follows_the_original or names_masks):
            unknown_id = self.unknown_id
            kept = [id_ for id_ in kept if id_ in self.text_ids and id_ != unknown_id]
        parts = []
        for is_text, run in itertools.groupby(kept, self.text_ids.__contains__):
            if is_text:
                parts.append(self._processor.decode([id_ - self.offset for id_ in run]))
            else:
                parts.extend(f"<{names.get(id_, id_)}>" for id_ in run)
        # The original leaves a space outside a reserved id at either end.
        if kept and kept[0] not in self.text_ids:
            parts.insert(0, "")
        if kept and kept[-1] not in self.text_ids:
            parts.append("")
        text = " ".join(parts)
        return text.replace(NEWLINE, "\n") if self.keeps_newlines else text


_MASK_NAMES = {Vocabulary.SENTENCE_MASK: "mask_1", Vocabulary.WORD_MASK: "mask_2"}

_FIRST_BUCKET = 20
_LAST_BUCKET = 49
_FIRST_TASK = 50


@dataclasses.dataclass(frozen=True)
class InputPrefix:
    """The ids before an input's text: its task, its target's length and input_prefix, if set."""

    vocabulary: Vocabulary
    add_task_id: bool = False
    length_bucket_size: int = 0
    prefix_ids: tuple[int, ...] = ()

    @classmethod
    def from_params(cls, params: Params, vocabulary: Vocabulary) -> Self:
        ids = vocabulary.encode_bare(params.input_prefix.strip(" "), params.max_input_len)
        prefix = cls(vocabulary, params.add_task_id, params.length_bucket_size, tuple(ids))
        if ids and prefix.length + 1 >= params.max_input_len:
            raise UserError("input_prefix leaves no room for the input. Raise max_input_len.")
        return prefix

    @property
    def length(self) -> int:
        return self.add_task_id + bool(self.length_bucket_size) + len(self.prefix_ids)

    def markers(self, task: int, target_len: int) -> list[int]:
        numbers = [_FIRST_TASK + task] * self.add_task_id
        if self.length_bucket_size:
            numbers.append(min(_FIRST_BUCKET + target_len // self.length_bucket_size, _LAST_BUCKET))
        return list(map(self.vocabulary.reserved_id, numbers))

    def ids(self, task: int, target_len: int) -> list[int]:
        return [*self.markers(task, target_len), *self.prefix_ids]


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
    lines = dict.fromkeys(_sample_lines(texts, newline_text(encoder_type), size))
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
    return Vocabulary(model, encoder_type)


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
            pad_id=Vocabulary.pad_id,
            eos_id=Vocabulary.eos_id,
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
    messages = {
        "Model": [Field("normalizer_spec", 3, "Normalizer")],
        "Normalizer": [Field("normalization_rule_tsv", 6, "string")],
    }
    model = message_class("Model", messages).FromString(written.getvalue())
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

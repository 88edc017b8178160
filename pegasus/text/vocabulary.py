"""A SentencePiece model under PEGASUS's numbering."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Self

import sentencepiece

from pegasus import files
from pegasus.errors import UserError
from pegasus.text import words

NEWLINE = "<n>"
_SPACE_MARK = "\u2581"
_CHARACTERS_A_PIECE = 8  # More than most text has.
_MARGIN_PIECES = 32


def newline_text(encoder_type: str) -> str:
    """Returns what SentencePiece is shown in place of a line feed."""
    return NEWLINE if encoder_type == "sentencepiece_newline" else " "


class Vocabulary:
    """Ids 0 and 1 are pad and EOS, 2 to 104 are reserved, and piece p >= 2 is id p + 103."""

    pad_id = 0
    eos_id = 1
    ID_OFFSET = 103
    SENTENCE_MASK_ID = 2
    WORD_MASK_ID = 3
    FIRST_TEXT_ID = 105
    _MASK_NAMES: ClassVar = {SENTENCE_MASK_ID: "mask_1", WORD_MASK_ID: "mask_2"}

    def __init__(self, model: bytes, encoder_type: str) -> None:
        self.model = model
        self.encoder_type = encoder_type
        self._keeps_newlines = newline_text(encoder_type) == NEWLINE
        self._processor = sentencepiece.SentencePieceProcessor()
        self._processor.load_from_serialized_proto(model)

    @classmethod
    def load(cls, path: files.Path, encoder_type: str) -> Self:
        fix = "Set vocab_filename to a SentencePiece .model file."
        with files.reported(f"read the vocabulary {path}", fix):
            model = path.read_bytes()
        try:
            vocabulary = cls(model, encoder_type)
        except (RuntimeError, ValueError):
            raise UserError(f"{path} is not a SentencePiece model. {fix}") from None
        processor = vocabulary._processor
        if (processor.pad_id(), processor.eos_id()) != (cls.pad_id, cls.eos_id):
            raise UserError(
                f"{path} has pad_id={processor.pad_id()} and eos_id={processor.eos_id()}, but "
                "PEGASUS needs 0 and 1. Set vocab_filename to a model trained with "
                "pad_id=0, eos_id=1, unk_id=2 and bos_id=-1."
            )
        return vocabulary

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.model, self.encoder_type)

    @property
    def num_ids(self) -> int:
        return len(self._processor) + self.ID_OFFSET

    @property
    def unknown_id(self) -> int:
        return int(self._processor.unk_id()) + self.ID_OFFSET

    def pieces(self) -> list[str]:
        return [self._processor.id_to_piece(piece) for piece in range(len(self._processor))]

    def encode(self, text: str, max_len: int) -> list[int]:
        """Returns the text's ids and EOS, cut to `max_len`."""
        return [*self.encode_bare(text, max_len), self.eos_id][:max_len]

    def encode_bare(self, text: str, max_len: int) -> list[int]:
        """Without EOS."""
        return [piece + self.ID_OFFSET for piece in self._first_pieces(text, max_len)[:max_len]]

    def word_spans(self, ids: Sequence[int]) -> list[list[int]]:
        """Returns where each word starts and ends. Reserved ids belong to none."""
        spans: list[list[int]] = []
        for at, id_ in enumerate(ids):
            if id_ >= self.FIRST_TEXT_ID:
                if id_ in self._word_starts or not spans or spans[-1][1] < at:
                    spans.append([at, at])
                spans[-1][1] = at + 1
        return spans

    @functools.cached_property
    def _word_starts(self) -> frozenset[int]:
        return frozenset(
            number + self.ID_OFFSET
            for number, piece in enumerate(self.pieces())
            if piece.startswith(_SPACE_MARK) or words.is_unspaced(piece[0])
        )

    def _first_pieces(self, text: str, count: int) -> list[int]:
        """Returns at least `count` if there are so many, and reads no more than that takes."""
        size = _CHARACTERS_A_PIECE * (count + _MARGIN_PIECES)
        while True:
            # No piece spans a space. Without one, the margin keeps the cut away from the result.
            end = text.rfind(" ", size // 2, size) if size < len(text) else -1
            start = text[: end if end > 0 else size]
            pieces: list[int] = self._processor.encode(
                start.replace("\n", NEWLINE) if self._keeps_newlines else start
            )
            if size >= len(text) or len(pieces) >= count + _MARGIN_PIECES:
                return pieces
            size *= 4

    def decode(self, ids: Iterable[int], names_masks: bool = False) -> str:
        """Returns the text before the first EOS, with a reserved id k written as <k>."""
        before_eos = itertools.takewhile(lambda id_: id_ != self.eos_id, map(int, ids))
        parts, names = [], self._MASK_NAMES if names_masks else {}
        runs = [
            (is_text, list(run))
            for is_text, run in itertools.groupby(before_eos, self.FIRST_TEXT_ID.__le__)
        ]
        for is_text, run in runs:
            if is_text:
                parts.append(self._processor.decode([id_ - self.ID_OFFSET for id_ in run]))
            else:
                parts.extend(f"<{names.get(id_, id_)}>" for id_ in run)
        # The original leaves a space outside a reserved id at either end.
        if runs and not runs[0][0]:
            parts.insert(0, "")
        if runs and not runs[-1][0]:
            parts.append("")
        text = " ".join(parts)
        return text.replace(NEWLINE, "\n") if self._keeps_newlines else text

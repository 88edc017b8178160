"""What every tokenizer provides."""

import abc
import functools
import itertools
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, NamedTuple, Self

from pegasus.errors import UserError
from pegasus.params.schema import Params
from pegasus.text import words

NEWLINE = "<n>"  # The piece for a line feed, in a vocabulary that reads white space as a space.
SPACE_MARK = "\u2581"
# The reserved ids as PEGASUS numbers them. `Vocabulary.reserved_id` gives any vocabulary's.
RESERVED = range(2, 105)
SENTENCE_MASK, WORD_MASK = 2, 3

_WORD_STARTS = (SPACE_MARK, "\u0120")  # The second is a space in a byte-level vocabulary.
_CHARACTERS_A_PIECE = 8  # More than most text has.
_MARGIN_PIECES = 32


class SpecialIds(NamedTuple):
    pad: int
    start: int  # What the decoder is given first.
    eos: int
    forced_first: int  # What every summary begins with, or -1.
    ends: tuple[int, ...]  # The EOS, and any other id that ends a summary.

    @classmethod
    def from_params(cls, params: Params) -> Self:
        ends = tuple(dict.fromkeys([params.eos_id, *map(int, params.other_eos_ids.split())]))
        return cls(params.pad_id, params.start_id, params.eos_id, params.forced_first_id, ends)


def pegasus_name(number: int) -> str:
    """Returns what transformers calls one of PEGASUS's reserved ids."""
    return f"<mask_{number - 1}>" if number <= WORD_MASK else f"<unk_{number - 2}>"


def t5_name(number: int) -> str:
    """Returns the name of the sentinel that stands for one of PEGASUS's reserved ids."""
    return f"<extra_id_{number - 2}>"


def spell_tokens(tokens: Iterable[str]) -> str:
    """Returns the value of `add_tokens` that lists these tokens."""
    return " ".join(dict.fromkeys(tokens)).replace("\n", "\\n")


class Vocabulary(abc.ABC):
    """Turns text into ids and back.

    The tokens of `add_tokens` get the ids after all others, so that adding some moves no id.
    """

    file_name: ClassVar[str]  # In a run directory.

    leading_ids: tuple[int, ...] = ()  # What every input and target begins with, as BART's <s>.
    # If not, a cut keeps the EOS, and summaries leave out all that is not text.
    follows_the_original = False
    num_ids: int
    text_ids: range  # Those of the pieces that it was trained with, and of the unknown piece.
    unknown_id: int  # -1 if it has none.

    def __init__(self, model: bytes, params: Params) -> None:
        self.model, self._params = model, params  # The file, as the user gave it.
        self.special = SpecialIds.from_params(params)
        self.has_prompt = bool(params.prompt_template)  # That then adds all special tokens.
        self.eos_id, self.added_tokens = params.eos_id, params.added_tokens
        self.keeps_newlines = (
            params.encoder_type == "sentencepiece_newline" or "\n" in self.added_tokens
        )
        self.writes_newlines = self.keeps_newlines or params.encoder_type != "sentencepiece"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.model, self._params)

    def with_tokens(self, tokens: Iterable[str]) -> Self:
        """Returns the vocabulary with these tokens after the ones that it has."""
        params = self._params.replace(add_tokens=spell_tokens([*self.added_tokens, *tokens]))
        return type(self)(self.model, params)

    @abc.abstractmethod
    def check(self, name: str) -> None:
        """Refuses a file that does not go with the params. `name` is the file's."""

    @abc.abstractmethod
    def tokens(self) -> list[str]:
        """Returns a name for each id: the one that transformers has for it, if it has one."""

    @abc.abstractmethod
    def is_text(self, id_: int) -> bool: ...

    @abc.abstractmethod
    def _reserved_id(self, number: int) -> int | None: ...

    @abc.abstractmethod
    def _encode(self, text: str) -> list[int]: ...

    @abc.abstractmethod
    def _decode(self, ids: list[int]) -> str:
        """Takes ids of text alone."""

    def pieces(self) -> list[str]:
        return self.tokens()[self.text_ids.start : self.text_ids.stop]

    def reserved_id(self, number: int) -> int:
        """Returns this vocabulary's id for a reserved id as PEGASUS numbers them."""
        if (id_ := self._reserved_id(number)) is None:
            raise UserError(
                "The model has too few spare ids for masks, task ids or length buckets. Do without."
            )
        return id_

    def encode(self, text: str, max_len: int) -> list[int]:
        """Returns the ids of a whole input or target, cut to `max_len`."""
        return self.cut([*self.leading_ids, *self.encode_bare(text, max_len), self.eos_id], max_len)

    def encode_bare(
        self, text: str, max_len: int, encode: Callable[[str], list[int]] | None = None
    ) -> list[int]:
        """Returns up to `max_len` ids, none of them special. It reads no more than that takes."""
        size = _CHARACTERS_A_PIECE * (max_len + _MARGIN_PIECES)
        while True:
            # No piece spans a space. Without one, the margin keeps the cut away from the result.
            end = text.rfind(" ", size // 2, size) if size < len(text) else -1
            ids = (encode or self._encode)(text[: end if end > 0 else size])
            if size >= len(text) or len(ids) >= max_len + _MARGIN_PIECES:
                return ids[:max_len]
            size *= 4

    def encode_following(self, text: str, max_len: int) -> list[int]:
        """Does what `encode_bare` does, for a text that comes after another and a space."""
        return self.encode_bare(text, max_len)

    def encode_part(self, text: str, max_len: int, follows_a_token: bool) -> list[int]:
        """Does what `encode_bare` does, for a text between the special tokens of a prompt."""
        return self.encode_bare(text, max_len)

    def encode_continuing(self, text: str, max_len: int) -> list[int]:
        """Does what `encode_bare` does, for a text that goes on from another with no space."""
        return self.encode_bare(text, max_len)

    def special_tokens(self) -> dict[str, int]:
        """Returns the ids that a chat template can name."""
        return {name: id_ for id_, name in enumerate(self.tokens()) if not self.is_text(id_)}

    def cut(self, ids: list[int], max_len: int) -> list[int]:
        """Cuts ids that end with EOS. The original drops the EOS then, and the others keep it."""
        if self.follows_the_original or len(ids) <= max_len:
            return ids[:max_len]
        return [*ids[: max_len - 1], self.eos_id]

    def decode(self, ids: Iterable[int], names_masks: bool = False) -> str:
        """Returns the text before the first EOS. The original writes a reserved id k as <k>."""
        kept = list(itertools.takewhile(lambda id_: id_ != self.eos_id, map(int, ids)))
        if not (self.follows_the_original or names_masks):
            return self._decode([i for i in kept if self.is_text(i) and i != self.unknown_id])
        masks = (WORD_MASK, SENTENCE_MASK) if names_masks else ()
        names = {self._reserved_id(number): pegasus_name(number) for number in masks}
        kept = [id_ for id_ in kept if id_ not in self.leading_ids]
        parts = []
        for is_text, run in itertools.groupby(kept, self.is_text):
            if is_text:
                parts.append(self._decode(list(run)))
            else:
                parts.extend(names.get(id_, f"<{id_}>") for id_ in run)
        # The original leaves a space outside a reserved id at either end.
        if kept and not self.is_text(kept[0]):
            parts.insert(0, "")
        if kept and not self.is_text(kept[-1]):
            parts.append("")
        return " ".join(parts)

    def can_write(self, text: str) -> bool:
        """Tells whether a summary can hold the text. A space or an invisible character passes."""
        if len(text) == 1 and text != "\n" and unicodedata.category(text)[0] in "CZ":
            return True
        # No accent combines with a q, so the normalizer leaves a lone accent as it is.
        return text in self.decode(self._encode(f"q{text}q"))

    def word_spans(self, ids: Sequence[int]) -> list[list[int]]:
        """Returns where each word starts and ends. Reserved ids belong to none."""
        spans: list[list[int]] = []
        for at, id_ in enumerate(ids):
            if self.is_text(id_):
                if id_ in self._word_starts or not spans or spans[-1][1] < at:
                    spans.append([at, at])
                spans[-1][1] = at + 1
        return spans

    @functools.cached_property
    def _word_starts(self) -> frozenset[int]:
        return frozenset(
            id_
            for id_, token in enumerate(self.tokens())
            if token.startswith(_WORD_STARTS) or words.is_unspaced(token[:1])
        )

    def _new_pieces(self, known: Iterable[str]) -> list[str]:
        """Returns the pieces for those of `add_tokens` that are not pieces already."""
        wanted = [NEWLINE if token == "\n" else token for token in self.added_tokens]
        present = set(known) if wanted else ()
        return [piece for piece in dict.fromkeys(wanted) if piece not in present]

    def _too_few_rows(self, name: str, needed: int) -> UserError:
        return UserError(
            f"{name} needs {needed:,} ids, and the model has "
            f"vocab_rows={self._params.vocab_rows}. Use the model's own vocabulary."
        )

    def _no_line_feed(self, name: str) -> UserError:
        return UserError(
            f"{name} has no piece for a line feed. Set encoder_type=sentencepiece, or train with "
            "add_tokens=\\n."
        )

"""Opens a vocabulary of either kind, and makes the ids that come before an input's text."""

import codecs
import dataclasses
import unicodedata
from collections.abc import Iterable
from typing import Self

from pegasus import files
from pegasus.errors import UserError
from pegasus.params.schema import Params
from pegasus.text.vocabulary.interface import SpecialIds, Vocabulary, spell_tokens
from pegasus.text.vocabulary.sentence_piece import SentencePieceVocabulary, train_vocabulary
from pegasus.text.vocabulary.tokenizer_json import JsonVocabulary

__all__ = ["SpecialIds", "Vocabulary", "spell_tokens", "train_vocabulary"]

FILE_NAMES = (SentencePieceVocabulary.file_name, JsonVocabulary.file_name)
_FIX = "Set vocab_filename to a SentencePiece .model file or a tokenizer.json."


def load_vocabulary(path: files.Path, params: Params) -> Vocabulary:
    with files.reported(f"read the vocabulary {path}", _FIX):
        return parse_vocabulary(path.read_bytes(), params, str(path))


def parse_vocabulary(model: bytes, params: Params, name: str) -> Vocabulary:
    # A SentencePiece model begins with the tag of its first piece, which is a line feed.
    is_json = model.startswith((b"{", codecs.BOM_UTF8, codecs.BOM_UTF16_LE))
    try:
        vocabulary = (JsonVocabulary if is_json else SentencePieceVocabulary)(model, params)
    except UserError:
        raise
    except Exception as error:  # `tokenizers` raises Exception itself.
        kind = f"tokenizer.json ({error!r:.200})" if is_json else "SentencePiece model"
        raise UserError(f"{name} is not a {kind}. {_FIX}") from None
    vocabulary.check(name)
    for special in ("pad_id", "start_id", "forced_first_id"):
        if getattr(params, special) >= vocabulary.num_ids:
            raise UserError(f"{name} has only {vocabulary.num_ids:,} ids. Lower {special}.")
    if max(vocabulary.special.ends) >= vocabulary.num_ids:
        raise UserError(f"{name} has only {vocabulary.num_ids:,} ids. Lower other_eos_ids.")
    for token in params.added_tokens:
        if not vocabulary.can_write(token):
            raise UserError(
                f"{name} cannot write {token!r:.40} even as a token of its own. Remove it from "
                "add_tokens."
            )
    return vocabulary


def missing_tokens(vocabulary: Vocabulary, texts: Iterable[str]) -> list[str]:
    """Returns the characters of the texts that the vocabulary can write only once they are added.

    It reads each text once and keeps none. The order of the texts does not change the result.
    """
    characters: set[str] = set()
    for text in texts:
        characters.update(unicodedata.normalize("NFC", text.strip()))
    characters.discard("\ufffd")  # It stands for text that was lost already.
    lost = sorted(character for character in characters if not vocabulary.can_write(character))
    # A few cannot be tokens, such as SentencePiece's own mark for a space.
    return list(filter(vocabulary.with_tokens(lost).can_write, lost)) if lost else []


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
        if ids and len(vocabulary.leading_ids) + prefix.length + 1 >= params.max_input_len:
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

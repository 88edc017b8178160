"""Turns an input into the ids of a prompt, by the model's chat template."""

import dataclasses
import functools
import re
from typing import Self

from pegasus.errors import UserError
from pegasus.params.schema import Params
from pegasus.text.chat_template import ChatFormat
from pegasus.text.vocabulary import Vocabulary

_ALL = 10**6


@dataclasses.dataclass(frozen=True)
class Prompt:
    """Special tokens come from the template alone, so no input can end its own turn.

    The text between the two special tokens around the message is tokenized as a whole, as
    transformers does, since a piece may span the edge of the message.
    """

    vocabulary: Vocabulary
    form: ChatFormat
    prefix: str  # What the message has before the input.
    opening: list[int]  # Up to the last special token before the message.
    lead: str  # From there to the message.
    trail: str  # From the message to the next special token.
    closing: list[int]

    @classmethod
    def from_params(cls, params: Params, vocabulary: Vocabulary) -> Self:
        names, special = vocabulary.tokens(), vocabulary.special_tokens()
        variables = {"bos_token": names[params.start_id], "eos_token": names[params.eos_id]}
        form = ChatFormat.of(params.prompt_template, variables)
        if (
            params.chat_template
            and "\n" in form.before + form.after
            and not vocabulary.keeps_newlines
        ):
            raise UserError(
                "chat_template has line feeds, which would be read as spaces. Set "
                "encoder_type=sentencepiece_newline."
            )
        pattern = "|".join(map(re.escape, sorted(special, key=len, reverse=True))) or "(?!)"
        # Texts and special tokens take turns, with a text at each end.
        before, after = (re.split(f"({pattern})", text) for text in (form.before, form.after))

        def ids(parts: list[str]) -> list[int]:
            each = (
                [special[part]] if at % 2 else vocabulary.encode_part(part, _ALL, at > 0)
                for at, part in enumerate(parts)
            )
            return [id_ for own in each for id_ in own]

        words = params.input_prefix.strip()
        prefix = words and f"{words}\n\n"
        edges = ids(before[:-1]), before[-1], after[0], ids(["", *after[1:]])
        prompt = cls(vocabulary, form, prefix, *edges)
        if prompt.length >= params.max_input_len:
            raise UserError(
                f"The prompt takes {prompt.length} ids without the input, which leaves it no room. "
                "Raise max_input_len, or shorten input_prefix."
            )
        return prompt

    @functools.cached_property
    def length(self) -> int:
        """Counts the ids that are not the input's."""
        start = self._ids(self.lead + self.prefix, _ALL)
        return len(self.opening) + len(start) + len(self._ending())

    def encode(self, text: str, max_len: int, most_counted: int = 1) -> tuple[list[int], int]:
        """Returns the ids, and how many of the input's were cut off, up to `most_counted`."""
        message = (self.prefix + text).strip() if self.form.strips else self.prefix + text
        room = max_len - len(self.opening) - len(self.closing)
        ids = self._ids(self.lead + message + self.trail, room + most_counted)
        if len(ids) <= room:
            return [*self.opening, *ids, *self.closing], 0
        ending = self._ending()
        kept = max_len - len(self.opening) - len(ending)
        return [*self.opening, *ids[:kept], *ending], len(ids) - room

    def encode_answer(self, text: str, max_len: int) -> list[int]:
        return self.vocabulary.encode_continuing(self.form.before_answer + text, max_len)

    def _ids(self, text: str, max_len: int) -> list[int]:
        return self.vocabulary.encode_part(text, max_len, bool(self.opening))

    def _ending(self) -> list[int]:
        return [*self.vocabulary.encode_continuing(self.trail, _ALL), *self.closing]

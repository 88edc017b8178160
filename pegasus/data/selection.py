"""Which of a file's well-formed rows are examples, and which of those are held out."""

import dataclasses
import enum
import hashlib

from pegasus.data.records import Document, TextPair

# Inputs that agree this far are the same to a model, which cuts them.
_KEY_CHARACTERS = 4096


class Fate(enum.Enum):
    KEPT = enum.auto()
    EMPTY = enum.auto()
    HELD_OUT = enum.auto()


@dataclasses.dataclass(frozen=True)
class Selection:
    skips_empty: bool = False
    held_out_share: float = 0.0

    def fate(self, pair: TextPair) -> Fate:
        texts = pair[:1] if isinstance(pair, Document) else pair
        if self.skips_empty and not all(text and not text.isspace() for text in texts):
            return Fate.EMPTY
        if self.held_out_share and content_key(pair.inputs) < self.held_out_share * 2**64:
            return Fate.HELD_OUT
        return Fate.KEPT


def content_key(text: str) -> int:
    """Returns 64 bits that ignore case and spacing. Stored runs depend on them for their split."""
    plain = " ".join(text[: 4 * _KEY_CHARACTERS].casefold().split())[:_KEY_CHARACTERS]
    return int.from_bytes(hashlib.blake2b(plain.encode(), digest_size=8).digest())

"""Trains a vocabulary on a bounded sample of text."""

import io
import re
from collections.abc import Iterable, Iterator

import sentencepiece

from pegasus.errors import UserError
from pegasus.text.vocabulary import NEWLINE, Vocabulary, newline_text

_CHARACTERS_A_PIECE = 1000
_LEAST_SAMPLE, _MOST_SAMPLE = 10_000_000, 100_000_000
# So that a few huge documents cannot fill the sample.
_CHARACTERS_OF_A_TEXT = 20_000
# SentencePiece skips longer lines without a word, so they are cut, at a space if there is one.
_LINE_CHARACTERS = 1000
_LINE = re.compile(rf".{{1,{_LINE_CHARACTERS}}}(?=\s|$)|.{{1,{_LINE_CHARACTERS}}}")


def train_vocabulary(texts: Iterable[str], max_pieces: int, encoder_type: str) -> Vocabulary:
    """Learns from the start of `texts`. A small corpus gives fewer than `max_pieces`."""
    size = min(max(_CHARACTERS_A_PIECE * max_pieces, _LEAST_SAMPLE), _MOST_SAMPLE)
    # Repeated documents slow the trainer down badly and teach it nothing.
    lines = dict.fromkeys(_sample_lines(texts, newline_text(encoder_type), size))
    if not lines:
        raise UserError("The training data holds no text to learn a vocabulary from. Check it.")
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines),
            model_writer=model,
            vocab_size=max_pieces,
            hard_vocab_limit=False,
            pad_id=Vocabulary.pad_id,
            eos_id=Vocabulary.eos_id,
            unk_id=2,
            bos_id=-1,
            user_defined_symbols=[NEWLINE],
            character_coverage=0.99995,
            max_sentence_length=4 * _LINE_CHARACTERS,
            num_threads=8,  # Fixed, because the result depends on it.
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        if needed := re.search(r"smaller than required_chars\. \d+ vs (\d+)", str(error)):
            raise UserError(
                f"vocab_size={max_pieces} cannot hold the characters of the training data. "
                f"Set vocab_size well above {needed[1]}."
            ) from None
        raise UserError(
            f"SentencePiece cannot learn from the training data ({error}). Set vocab_filename."
        ) from None
    return Vocabulary(model.getvalue(), encoder_type)


def _sample_lines(texts: Iterable[str], newline: str, size: int) -> Iterator[str]:
    characters = 0
    for text in texts:
        start = text.strip()[:_CHARACTERS_OF_A_TEXT].replace("\n", newline)
        yield from filter(str.strip, _LINE.findall(start))
        characters += len(start)
        if characters >= size:
            return

"""A sample from all over a source, and the vocabulary that is trained on one."""

import itertools
import logging
from collections.abc import Iterator

from pegasus.data import shuffling
from pegasus.data.blocks import Block, RawBlock, Source
from pegasus.params.schema import Params
from pegasus.text.vocabulary import Vocabulary
from pegasus.text.vocabulary_training import train_vocabulary

_log = logging.getLogger(__name__)


def sample(source: Source, seed: int) -> Iterator[RawBlock]:
    """Yields blocks from all over the source, each once. The sets of a mixture take turns."""

    def blocks(source: Source) -> Iterator[Block]:
        return itertools.chain.from_iterable(shuffling.epoch_windows(source, seed, epoch=0))

    each = [member.source for member in source.members] or [source]
    for turn in itertools.zip_longest(*map(blocks, filter(None, each))):
        yield from (block.read() for block in turn if block)


def new_vocabulary(source: Source, params: Params) -> Vocabulary:
    _log.info("Training a vocabulary of up to %d pieces.", params.vocab_size)
    texts = (text for block in sample(source, params.seed) for row in block.texts() for text in row)
    model = train_vocabulary(texts, params.vocab_size, params.encoder_type).model
    return Vocabulary.parse(model, params, "The new vocabulary")

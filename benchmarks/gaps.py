"""Times the masking of documents by 1 and 2 workers, and selection as documents grow.

Usage: python -m benchmarks.gaps --data=train.jsonl.gz --vocab=vocab.model
"""

import itertools
import json
import pathlib
import statistics
import tempfile
import time
import timeit
from collections.abc import Iterator

import numpy as np

from benchmarks import workloads
from pegasus import files
from pegasus.data import sources
from pegasus.data.tokenizing import ExampleEncoder, ExampleReader
from pegasus.params.schema import Params
from pegasus.text import gaps
from pegasus.text.gaps import SentenceSelector
from pegasus.text.vocabulary import load_vocabulary

_WORDS, _DOCUMENTS, _ROUNDS = 500, 4096, 3
_EPOCHS = 4


def documents(data: str, words: int) -> Iterator[str]:
    texts = (pair.inputs for pair in sources.open_source(f"jsonl:{data}").texts())
    stream = itertools.cycle(word for text in texts for word in text.split())
    while True:
        yield " ".join(itertools.islice(stream, words))


def documents_a_second(path: str, vocab: str, workers: int) -> float:
    """From the start of the workers on. Inputs are long enough to hold every sentence."""
    params = Params(pretrains=True, max_input_len=1024, max_target_len=256)
    source = sources.open_source(path, params)
    vocabulary = load_vocabulary(files.Path(vocab), params)
    began = time.perf_counter()
    with ExampleReader(source, ExampleEncoder.from_params(params, vocabulary), workers) as reader:
        count = sum(1 for _ in itertools.islice(reader.shuffled(0, 0), _EPOCHS * len(source)))
        return count / (time.perf_counter() - began)


def microseconds_a_word(strategy: str, data: str, words: int) -> float:
    chooser, rng = (
        SentenceSelector(Params(pretrains=True), gaps.load_stop_words("english")),
        np.random.default_rng(0),
    )
    texts = list(gaps.split_sentences(next(documents(data, words))))
    seconds = min(timeit.repeat(lambda: chooser.choose(strategy, texts, rng), number=1, repeat=5))
    return 1e6 * seconds / words


def main() -> None:
    parser = workloads.argument_parser(__doc__)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        path = pathlib.Path(directory, "documents.jsonl")
        some = itertools.islice(documents(args.data, _WORDS), _DOCUMENTS)
        path.write_text("".join(json.dumps({"text": text}) + "\n" for text in some))
        rounds = [
            [documents_a_second(str(path), args.vocab, n) for n in (1, 2)] for _ in range(_ROUNDS)
        ]
    one, two = map(statistics.median, zip(*rounds, strict=True))
    print(f"documents a second: {one:.0f} with 1 worker, {two:.0f} with 2 ({two / one:.2f} times)")
    sizes = (500, 5000, 50_000)
    for strategy in ("rouge", "dynamic_rouge", "continuous_rouge"):
        costs = (f"{microseconds_a_word(strategy, args.data, n):.2f} at {n:,}" for n in sizes)
        print(f"{strategy}, microseconds a word: {', '.join(costs)}")


if __name__ == "__main__":
    main()

"""The peer of `benchmarks/decoding.py` in CTranslate2, on an export of the same weights.

Prints its examples a second as the last line, by the better of its two ways to use the cores.
"""

import functools
import json
import os
import pathlib

import ctranslate2
import tokenizers

from benchmarks import timing
from benchmarks.peers import data


def main() -> None:
    parser = data.argument_parser(__doc__)
    parser.add_argument("--inputs", type=int, required=True)
    parser.add_argument("--export", required=True)
    args = parser.parse_args()

    tokenizer = tokenizers.Tokenizer.from_file(f"{args.export}/tokenizer.json")
    examples = data.read_examples(args)[: args.inputs]
    inputs = [list(map(tokenizer.id_to_token, example["input_ids"])) for example in examples]
    options = json.loads(pathlib.Path(args.export, "summarize.json").read_bytes())["options"]
    options["max_batch_size"] = args.workload["batch_size"]  # It sorts by length itself.

    def decode(translator: ctranslate2.Translator) -> None:
        results = translator.translate_batch(inputs, **options)
        assert {len(r.hypotheses[0]) for r in results} == {args.workload["max_decode_len"]}

    cores, seconds = len(os.sched_getaffinity(0)), []
    for batches, threads in ((1, cores), (cores, 1)):
        translator = ctranslate2.Translator(
            args.export, inter_threads=batches, intra_threads=threads
        )
        seconds.append(timing.seconds_when_warm(functools.partial(decode, translator)))
    print(len(inputs) / min(seconds))


if __name__ == "__main__":
    main()

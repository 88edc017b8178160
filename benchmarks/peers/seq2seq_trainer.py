"""The peer of `benchmarks/training.py`: the same job in transformers' Seq2SeqTrainer.

Prints its examples a second as the last line. Tokenising happens before the clock starts.
"""

import tempfile
import time
from typing import Any

import transformers

from benchmarks.peers import data
from benchmarks.peers.model import build_model, pad_to_longest


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.step_ends: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.step_ends.append(time.perf_counter())


def main() -> None:
    parser = data.argument_parser(__doc__)
    parser.add_argument("--untimed_steps", type=int, required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--sampling", choices=["random", "group_by_length"], required=True)
    parser.add_argument("--compiled", type=int, required=True)
    parser.add_argument("--model")
    args = parser.parse_args()

    if args.model:
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
        examples = data.read_examples(
            args, lambda text, limit: tokenizer.encode(text, truncation=True, max_length=limit)
        )
        rate = args.workload["dropout"]
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(args.model, dropout_rate=rate)
    else:
        examples, model = data.read_examples(args), build_model(args.vocab, args.workload)
    # Compiling meets new shapes all through the first 50 steps, and is not to be timed.
    untimed = args.untimed_steps + 50 * args.compiled
    batch_size, clock = args.workload["batch_size"], Clock()
    with tempfile.TemporaryDirectory() as output_dir:
        transformers.Seq2SeqTrainer(
            model=model,
            args=transformers.Seq2SeqTrainingArguments(
                output_dir,
                per_device_train_batch_size=batch_size,
                max_steps=untimed + args.steps,
                optim="adafactor",
                max_grad_norm=0,
                torch_compile=bool(args.compiled),
                label_smoothing_factor=args.workload["label_smoothing"],
                train_sampling_strategy=args.sampling,
                save_strategy="no",
                report_to="none",
                disable_tqdm=True,
                use_cpu=True,
            ),
            train_dataset=examples,
            data_collator=pad_to_longest,
            callbacks=[clock],
        ).train()
    seconds = clock.step_ends[-1] - clock.step_ends[untimed - 1]
    print(args.steps * batch_size / seconds)


if __name__ == "__main__":
    main()

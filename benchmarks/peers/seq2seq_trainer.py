"""The peer of `benchmarks/training.py`: the same job in transformers' Seq2SeqTrainer.

Prints its examples a second as the last line. Tokenising happens before the clock starts.
"""

import tempfile
import time
from typing import Any

import transformers

from benchmarks.peers import common


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.step_ends: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.step_ends.append(time.perf_counter())


def main() -> None:
    parser = common.argument_parser(__doc__)
    parser.add_argument("--untimed_steps", type=int, required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--sampling", choices=["random", "group_by_length"], required=True)
    args = parser.parse_args()

    examples = common.read_examples(args.data, args.vocab, args.workload)
    batch_size, clock = args.workload["batch_size"], Clock()
    with tempfile.TemporaryDirectory() as output_dir:
        transformers.Seq2SeqTrainer(
            model=common.build_model(args.vocab, args.workload),
            args=transformers.Seq2SeqTrainingArguments(
                output_dir,
                per_device_train_batch_size=batch_size,
                max_steps=args.untimed_steps + args.steps,
                optim="adafactor",
                label_smoothing_factor=args.workload["label_smoothing"],
                train_sampling_strategy=args.sampling,
                save_strategy="no",
                report_to="none",
                disable_tqdm=True,
                use_cpu=True,
            ),
            train_dataset=examples,
            data_collator=common.pad_to_longest,
            callbacks=[clock],
        ).train()
    seconds = clock.step_ends[-1] - clock.step_ends[args.untimed_steps - 1]
    print(args.steps * batch_size / seconds)


if __name__ == "__main__":
    main()

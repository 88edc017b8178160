"""The peer of `benchmarks/training.py`: the same job in transformers' Seq2SeqTrainer.

Prints its examples a second as the last line. Tokenising happens before the clock starts.
"""

import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

from benchmarks.peers import data
from benchmarks.peers.model import build_model, pad_to_longest


class Clock(transformers.TrainerCallback):
    """Notes when the given steps end, and waits for a GPU only then."""

    def __init__(self, *steps: int) -> None:
        self._steps = steps
        self.step_ends: list[float] = []

    def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        if state.global_step in self._steps:
            if args.device.type == "cuda":
                torch.cuda.synchronize()
            self.step_ends.append(time.perf_counter())


def examples_per_sec(
    model: Any,
    examples: list[data.Example],
    workload: dict[str, Any],
    untimed: int,
    steps: int,
    collate: Callable[[list[data.Example]], object] = pad_to_longest,
    **arguments: object,
) -> float:
    """`arguments` are further ones for Seq2SeqTrainingArguments."""
    batch_size: int = workload["batch_size"]
    clock = Clock(untimed, untimed + steps)
    with tempfile.TemporaryDirectory() as output_dir:
        transformers.Seq2SeqTrainer(
            model=model,
            args=transformers.Seq2SeqTrainingArguments(
                output_dir,
                per_device_train_batch_size=batch_size,
                max_steps=untimed + steps,
                max_grad_norm=0,
                label_smoothing_factor=workload["label_smoothing"],
                save_strategy="no",
                report_to="none",
                disable_tqdm=True,
                **arguments,
            ),
            train_dataset=examples,
            data_collator=collate,
            callbacks=[clock],
        ).train()
    return steps * batch_size / (clock.step_ends[-1] - clock.step_ends[0])


def main() -> None:
    parser = data.argument_parser(__doc__)
    parser.add_argument("--untimed_steps", type=int, required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--sampling", choices=["random", "group_by_length"], required=True)
    parser.add_argument("--compiled", type=int, required=True)
    parser.add_argument("--bf16", type=int, default=0)
    parser.add_argument("--model")
    args = parser.parse_args()

    if args.model:
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
        examples = data.read_examples(
            args, lambda text, limit: tokenizer.encode(text, truncation=True, max_length=limit)
        )
        rate = args.workload["dropout"]
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(args.model, dropout_rate=rate)
        if rank := args.workload.get("lora_rank"):
            import peft  # Only here, since the GPU benchmark does without it.

            lora = peft.LoraConfig(task_type="SEQ_2_SEQ_LM", r=rank, target_modules="all-linear")
            model = peft.get_peft_model(model, lora)
    else:
        examples, model = data.read_examples(args), build_model(args.vocab, args.workload)
    # Compiling meets new shapes all through the first 50 steps, and is not to be timed.
    untimed = args.untimed_steps + 50 * args.compiled
    speed = examples_per_sec(
        model,
        examples,
        args.workload,
        untimed,
        args.steps,
        optim="adafactor",
        bf16=bool(args.bf16),
        torch_compile=bool(args.compiled),
        train_sampling_strategy=args.sampling,
        use_cpu=True,
    )
    print(speed)


if __name__ == "__main__":
    main()

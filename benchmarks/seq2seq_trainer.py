"""The peer of `benchmarks/training.py`: the same job in transformers' Seq2SeqTrainer.

Prints its examples a second as the last line. Tokenising happens before the clock starts.
"""

import argparse
import gzip
import json
import tempfile
import time
from typing import Any

import sentencepiece
import torch
import transformers

ID_OFFSET = 103
EOS = 1


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.step_ends: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.step_ends.append(time.perf_counter())


def read_examples(
    path: str, vocab: sentencepiece.SentencePieceProcessor, workload: dict[str, Any]
) -> list[dict[str, list[int]]]:
    def encode(text: str, limit: int) -> list[int]:
        pieces = vocab.encode(text.replace("\n", "<n>"))
        return [*(piece + ID_OFFSET for piece in pieces), EOS][:limit]

    with (gzip.open if path.endswith(".gz") else open)(path, "rb") as lines:
        return [
            {
                "input_ids": encode(row["inputs"], workload["max_input_len"]),
                "labels": encode(row["targets"], workload["max_target_len"]),
            }
            for row in map(json.loads, lines)
        ]


def pad_to_longest(examples: list[dict[str, list[int]]]) -> dict[str, torch.Tensor]:
    def pad(name: str, value: int) -> torch.Tensor:
        rows = [torch.tensor(example[name]) for example in examples]
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=value)

    input_ids, labels = pad("input_ids", 0), pad("labels", -100)
    return {
        "input_ids": input_ids,
        "attention_mask": (input_ids != 0).long(),
        "decoder_input_ids": torch.nn.functional.pad(labels.clamp(min=0)[:, :-1], (1, 0)),
        "labels": labels,
    }


def build_model(num_ids: int, workload: dict[str, Any]) -> torch.nn.Module:
    config = transformers.PegasusConfig(
        vocab_size=num_ids,
        d_model=workload["hidden_size"],
        encoder_ffn_dim=workload["filter_size"],
        decoder_ffn_dim=workload["filter_size"],
        encoder_attention_heads=workload["num_heads"],
        decoder_attention_heads=workload["num_heads"],
        encoder_layers=workload["num_encoder_layers"],
        decoder_layers=workload["num_decoder_layers"],
        max_position_embeddings=workload["max_input_len"],
        activation_function="relu",
        scale_embedding=True,
        dropout=workload["dropout"],
        attention_dropout=workload["dropout"],
        activation_dropout=workload["dropout"],
    )
    return transformers.PegasusForConditionalGeneration(config)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True)
    parser.add_argument("--vocab", required=True)
    parser.add_argument("--workload", type=json.loads, required=True)
    parser.add_argument("--untimed_steps", type=int, required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--sampling", choices=["random", "group_by_length"], required=True)
    args = parser.parse_args()

    vocab = sentencepiece.SentencePieceProcessor(model_file=args.vocab)
    examples = read_examples(args.data, vocab, args.workload)
    batch_size, clock = args.workload["batch_size"], Clock()
    with tempfile.TemporaryDirectory() as output_dir:
        transformers.Seq2SeqTrainer(
            model=build_model(len(vocab) + ID_OFFSET, args.workload),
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
            data_collator=pad_to_longest,
            callbacks=[clock],
        ).train()
    seconds = clock.step_ends[-1] - clock.step_ends[args.untimed_steps - 1]
    print(args.steps * batch_size / seconds)


if __name__ == "__main__":
    main()

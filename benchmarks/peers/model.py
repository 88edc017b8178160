"""The workloads' batches and model in transformers' terms."""

from typing import Any

import sentencepiece
import torch
import transformers

from benchmarks.peers.data import ID_OFFSET, Example


def pad_to_longest(examples: list[Example], multiple: int = 1) -> dict[str, torch.Tensor]:
    def pad(name: str, value: int) -> torch.Tensor:
        rows = [torch.tensor(example[name]) for example in examples]
        padded = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=value)
        return torch.nn.functional.pad(padded, (0, -padded.shape[1] % multiple), value=value)

    input_ids, labels = pad("input_ids", 0), pad("labels", -100)
    return {
        "input_ids": input_ids,
        "attention_mask": (input_ids != 0).long(),
        "decoder_input_ids": torch.nn.functional.pad(labels.clamp(min=0)[:, :-1], (1, 0)),
        "labels": labels,
    }


def build_model(vocab: sentencepiece.SentencePieceProcessor, workload: dict[str, Any]) -> Any:
    return build_pegasus(len(vocab) + ID_OFFSET, workload)


def build_pegasus(num_ids: int, workload: dict[str, Any]) -> Any:
    attention_dropout = workload.get("attention_dropout", -1)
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
        attention_dropout=workload["dropout"] if attention_dropout < 0 else attention_dropout,
        activation_dropout=workload["dropout"],
    )
    return transformers.PegasusForConditionalGeneration(config)


def build_t5(num_ids: int, workload: dict[str, Any]) -> Any:
    config = transformers.T5Config(
        vocab_size=num_ids,
        d_model=workload["hidden_size"],
        d_kv=workload["hidden_size"] // workload["num_heads"],
        d_ff=workload["filter_size"],
        num_heads=workload["num_heads"],
        num_layers=workload["num_encoder_layers"],
        num_decoder_layers=workload["num_decoder_layers"],
        dropout_rate=workload["dropout"],
        decoder_start_token_id=0,
    )
    return transformers.T5ForConditionalGeneration(config)

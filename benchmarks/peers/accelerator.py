"""The peers of `benchmarks/accelerator`: Seq2SeqTrainer and `generate`, at their best on a GPU."""

import functools
import sys
from typing import Any

import torch
import transformers

from benchmarks.accelerator import examples
from benchmarks.accelerator.job import UNTIMED_STEPS, Figures, Job, serve
from benchmarks.peers import generate, seq2seq_trainer
from benchmarks.peers.data import Example
from benchmarks.peers.model import build_pegasus, build_t5, pad_to_longest

_OPTIMIZERS = {"adafactor": "adafactor", "adamw": "adamw_torch_fused"}
# The sampler sorts a quarter of the data at a time, up to 50 batches.
_COPIES = 4


def measure(job: Job) -> Figures:
    values, on_gpu = job.values, job.device == "gpu"
    if on_gpu and not torch.cuda.is_available():
        sys.exit("PyTorch finds no GPU.")
    transformers.set_seed(values["seed"])
    build = build_t5 if values["model_name"] == "t5" else build_pegasus
    model = build(values["vocab_rows"], values)
    data = [{"input_ids": x.tolist(), "labels": y.tolist()} for x, y in examples.draw(job)]
    # cuDNN's attention builds a plan for every new shape, which pays only where there is one shape.
    torch.backends.cuda.enable_cudnn_sdp(job.task == "training" and job.lengths == "full")
    if values["precision"] == "tensorfloat32":
        torch.set_float32_matmul_precision("high")
    speed = (_train if job.task == "training" else _decode)(job, model, data)
    assert model.device.type == ("cuda" if on_gpu else "cpu")
    return {
        "device": torch.cuda.get_device_name() if on_gpu else "CPU",
        "library": f"transformers {transformers.__version__}, PyTorch {torch.__version__}",
        "parameters": _parameters(model),
        "attention": model.config._attn_implementation,
        "peak_bytes": torch.cuda.max_memory_allocated() if on_gpu else None,
        "examples_per_sec": speed,
    }


def _parameters(model: Any) -> int:
    """Counts as we do. Here PEGASUS's sinusoids are parameters, and its logits' bias is not."""
    weights = [w for name, w in model.named_parameters() if "embed_positions" not in name]
    weights += [w for name, w in model.named_buffers() if name == "final_logits_bias"]
    return sum(weight.numel() for weight in weights)


def _train(job: Job, model: Any, data: list[Example]) -> float:
    values = job.values
    return seq2seq_trainer.examples_per_sec(
        model,
        data * _COPIES,
        values,
        UNTIMED_STEPS,
        job.batches,
        functools.partial(pad_to_longest, multiple=8),  # As the tensor cores need.
        optim=_OPTIMIZERS[values["optimizer_name"]],
        bf16=values["precision"] == "bfloat16",
        fp16=values["precision"] == "float16",
        train_sampling_strategy="group_by_length",
        logging_nan_inf_filter=False,  # It would wait for the GPU in every step.
        use_cpu=job.device == "cpu",
    )


def _decode(job: Job, model: Any, data: list[Example]) -> float:
    values = job.values
    model.to(getattr(torch, values["precision"].removeprefix("tensor")))
    if job.device == "gpu":
        model.to("cuda")
    return generate.examples_per_sec(model, data, values, multiple=8)


if __name__ == "__main__":
    serve(measure)

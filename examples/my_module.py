"""Registers one of each kind. Keyword-only arguments become params, such as staircase.every."""

import dataclasses
import math
import pathlib
from collections.abc import Iterator, Mapping

import numpy as np

from pegasus.backend import ops
from pegasus.models.interface import Axis, Weights, WeightSpec
from pegasus.models.pegasus import Transformer
from pegasus.params import public_params, registry
from pegasus.params.schema import Params
from pegasus.training.callbacks import Callback, RunContext


@registry.register_dataset("sections")
def sections(path: str, *, least_words: int = 5) -> Iterator[tuple[str, str]]:
    """The sections of a Markdown file, with their headings as the summaries."""
    for section in pathlib.Path(path).read_text(encoding="utf-8").split("\n## ")[1:]:
        heading, _, body = section.partition("\n")
        if len(body.split()) >= least_words:
            yield body.strip(), heading


@registry.register_schedule("staircase")
def staircase(
    step: int, warmup_steps: int, last_step: int, *, every: int = 1000, factor: float = 0.5
) -> float:
    return factor ** (step // every)


@dataclasses.dataclass(frozen=True)
class WithOutputBias(Transformer):
    scale: float = 1.0

    def weight_specs(self) -> dict[str, WeightSpec]:
        ids = Axis(self.num_ids, "vocab_filename")
        bias = WeightSpec((ids,), lambda rng, shape: np.zeros(shape))
        return super().weight_specs() | {"output_bias": bias}

    def logits(self, weights: Weights, states: ops.Tensor) -> ops.Tensor:
        return super().logits(weights, states) + self.scale * weights["output_bias"]

    def logits_weights(self) -> list[str]:
        return [*super().logits_weights(), "output_bias"]


@registry.register_model("biased", engines=["tensorflow", "jax"])
def biased(params: Params, num_ids: int, *, scale: float = 1.0) -> WithOutputBias:
    return dataclasses.replace(WithOutputBias.from_params(params, num_ids), scale=scale)


@registry.register_callback("good_enough")
class GoodEnough(Callback):
    """Ends the run once the training loss is low enough."""

    def __init__(self, *, loss: float = 1.0) -> None:
        self._loss = loss

    def on_log(self, context: RunContext, metrics: Mapping[str, float]) -> None:
        if metrics.get("loss", math.inf) <= self._loss:
            context.request_stop()


@registry.register("headings")
def headings(param_overrides: str | None, *, width: int = 64) -> Params:
    defaults = {
        "train_pattern": "sections:README.md",
        "model_name": "biased",
        "learning_rate_schedule": "staircase",
        "hidden_size": width,
        "filter_size": 4 * width,
        "num_heads": 2,
        "num_encoder_layers": 1,
        "num_decoder_layers": 1,
        "train_steps": 6,
        "learning_rate": 0.01,
    }
    return public_params.transformer_params(defaults, param_overrides)

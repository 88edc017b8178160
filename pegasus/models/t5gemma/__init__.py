"""T5Gemma (Zhang et al., 2025): an encoder and a decoder, each made of Gemma 2's layers.

Those are Llama's with a norm after each sublayer too, soft caps, and a window in every other one.
"""

import dataclasses

from pegasus.backend.ops import DType as DType
from pegasus.backend.ops import Tensor
from pegasus.models import attention
from pegasus.models.attention import AttentionSpec
from pegasus.models.encoder_decoder import EMBEDDING
from pegasus.models.interface import Axis, Weights, WeightSpec
from pegasus.models.llama import LlamaLayers
from pegasus.params.extensions import MODELS
from pegasus.params.fields import param

ENCODER_EMBEDDING = f"encoder/{EMBEDDING}"


@MODELS.add("t5gemma")
@dataclasses.dataclass(frozen=True, kw_only=True)
class T5Gemma(LlamaLayers):
    sliding_window: int = param(0, "Above 0, how far layers 0, 2, 4 and so on see.", at_least=0)
    attention_soft_cap: float = param(0.0, "Above 0, bounds attention's scores.", at_least=0)
    logits_soft_cap: float = param(0.0, "Above 0, bounds the logits.", at_least=0)
    query_scalar: int = param(
        0, "Queries are divided by its root. 0 means a head's width.", at_least=0
    )

    def weight_specs(self) -> dict[str, WeightSpec]:
        specs = super().weight_specs()
        return specs | {ENCODER_EMBEDDING: specs[EMBEDDING]}

    def logits(self, weights: Weights, states: Tensor) -> Tensor:
        return attention.soft_capped(super().logits(weights, states), self.logits_soft_cap)

    def attention_spec(self, stack: str, layer: int = 0) -> AttentionSpec:
        # The encoder's window reaches so far to each side. The decoder's counts the token itself.
        window = self.sliding_window and self.sliding_window + (stack == "encoder")
        return (
            super()
            .attention_spec(stack)
            ._replace(
                query_scale=(self.query_scalar or self.head_width) ** -0.5,
                window=0 if layer % 2 else window,
                soft_cap=self.attention_soft_cap,
            )
        )

    def fusing_obstacle(self) -> str:
        is_plain = not (self.sliding_window or self.attention_soft_cap)
        return "" if is_plain else "the kernels have no sliding window or soft cap"

    def _norms(self, scope: str, hidden: Axis) -> dict[str, Axis]:
        return {scope: hidden, f"{scope}/output": hidden}

    def _embed(self, weights: Weights, stack: str, ids: Tensor, positions: Tensor) -> Tensor:
        table = weights[ENCODER_EMBEDDING if stack == "encoder" else EMBEDDING]
        return self._embedded({EMBEDDING: table}, ids) * self.hidden_size**0.5

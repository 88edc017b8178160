"""BART (Lewis et al., 2020). It has PEGASUS's weights, with each norm after its sum."""

import dataclasses

from pegasus.backend.ops import Tensor
from pegasus.errors import UserError as UserError
from pegasus.models import layers
from pegasus.models.attention import AttentionSpec as AttentionSpec
from pegasus.models.interface import Weights
from pegasus.models.pegasus import Transformer
from pegasus.models.sublayers import Sublayers
from pegasus.params.extensions import MODELS
from pegasus.params.fields import Value
from pegasus.params.fields import param as param
from pegasus.params.schema import LENGTHS as LENGTHS
from pegasus.params.schema import Params


@MODELS.add("bart")
@dataclasses.dataclass(frozen=True, kw_only=True)
class Bart(Transformer):
    """A stack's own norm is applied to its embeddings, and not to its output."""

    post_norm = True

    @classmethod
    def fine_tuning(cls, params: Params) -> dict[str, Value]:
        # The preset's rate ruins a BART in one step, since its norms follow the sums.
        is_absolute = not (params["adafactor_relative_rate"] or params.lora_rank)
        return {"learning_rate": 3e-5} if is_absolute else {}

    def _embed(self, weights: Weights, stack: str, ids: Tensor, positions: Tensor) -> Tensor:
        x_NxD = super()._embed(weights, stack, ids, positions)
        gamma, beta = (weights[f"{stack}/LayerNorm/{name}"] for name in ("gamma", "beta"))
        return layers.layer_norm(x_NxD, gamma, beta, self.layer_norm_epsilon)

    def _finish(self, sublayers: Sublayers, stack: str, x_NxD: Tensor) -> Tensor:
        return x_NxD

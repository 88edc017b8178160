"""BART (Lewis et al., 2020). It has PEGASUS's weights, with each norm after its sum."""

import dataclasses

from pegasus.backend.ops import Tensor
from pegasus.models import layers
from pegasus.models.encoder_decoder import Sublayers
from pegasus.models.interface import Weights
from pegasus.models.pegasus import Transformer


@dataclasses.dataclass(frozen=True, kw_only=True)
class Bart(Transformer):
    """A stack's own norm is applied to its embeddings, and not to its output."""

    built_in_name = "bart"
    post_norm = True

    def _embed(self, weights: Weights, stack: str, ids: Tensor, positions: Tensor) -> Tensor:
        x_NxD = super()._embed(weights, stack, ids, positions)
        gamma, beta = (weights[f"{stack}/LayerNorm/{name}"] for name in ("gamma", "beta"))
        return layers.layer_norm(x_NxD, gamma, beta, self.layer_norm_epsilon)

    def _finish(self, sublayers: Sublayers, stack: str, x_NxD: Tensor) -> Tensor:
        return x_NxD

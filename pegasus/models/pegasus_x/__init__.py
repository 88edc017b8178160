"""PEGASUS-X (Phang, Zhao and Liu, 2022), whose encoder's cost is linear in the input's length.

A token attends to its own block and to the global tokens, and those attend to the whole input.
Each input begins with `Params.global_slots` for its global tokens, so it packs as any other does.
"""

import dataclasses

import numpy as np

from pegasus.backend import ops
from pegasus.backend.ops import Tensor
from pegasus.errors import UserError as UserError
from pegasus.models import attention as attention
from pegasus.models import layers
from pegasus.models.attention import AttentionSpec
from pegasus.models.attention import Block as Block
from pegasus.models.attention import Blocks as Blocks
from pegasus.models.dropout import Dropout
from pegasus.models.encoder_decoder import EMBEDDING, Derived
from pegasus.models.interface import Axis, Cache, Rows, Weights, WeightSpec
from pegasus.models.pegasus import Transformer
from pegasus.models.sublayers import Sublayers
from pegasus.params.extensions import MODELS
from pegasus.params.fields import Value as Value
from pegasus.params.fields import param
from pegasus.params.schema import LENGTHS as LENGTHS
from pegasus.params.schema import Params as Params

GLOBAL_EMBEDDING = "encoder/global_embeddings"


@MODELS.add("pegasus_x")
@dataclasses.dataclass(frozen=True, kw_only=True)
class PegasusX(Transformer):
    """PEGASUS with global embeddings, and in each encoder layer a norm for the global tokens."""

    extends = "transformer"

    block_size: int = param(512, "Ids in a block of local attention.", at_least=1)
    stagger_blocks: bool = param(True, "Every second layer shifts its blocks by half.")
    global_tokens: int = param(128, "Tokens that see a whole input.", at_least=1, limit=2**16)
    # These are PEGASUS's params, and are fixed here.
    sinusoid_form: str = "pegasus"
    learned_positions: int = 0
    decoder_start: str = "pad"
    extra_biases: bool = False

    def weight_specs(self) -> dict[str, WeightSpec]:
        specs = super().weight_specs()
        axes = Axis(self.global_tokens, "global_tokens"), Axis(self.hidden_size, "hidden_size")
        specs[GLOBAL_EMBEDDING] = WeightSpec(axes, layers.normal_init(1.0))
        return specs | {name: specs[usual] for name, usual in self._global_norms().items()}

    def derived_weights(self) -> dict[str, Derived]:
        """As in the paper: tokens drawn from the embedding, and copies of the layers' norms."""

        def drawn(embedding: np.ndarray, rng: np.random.Generator) -> np.ndarray:
            rows = rng.choice(embedding, self.global_tokens, len(embedding) < self.global_tokens)
            scale = self.hidden_size**0.5 if self.scale_embeddings else 1
            return np.asarray(rows * scale, np.float32)

        norms = {name: Derived(usual) for name, usual in self._global_norms().items()}
        return norms | {GLOBAL_EMBEDDING: Derived(EMBEDDING, drawn)}

    def attention_spec(self, stack: str, layer: int = 0) -> AttentionSpec:
        spec, shift = super().attention_spec(stack), self.block_size // 2 * self.stagger_blocks
        if stack == "decoder":
            return spec
        return spec._replace(
            block_size=self.block_size,
            block_shift=shift * (layer % 2),
            global_tokens=self.global_tokens,
        )

    def _begin(self, sublayers: Sublayers, stack: str) -> Tensor:
        if stack == "decoder":
            return super()._begin(sublayers, stack)
        (ids, _, positions), weights, count = sublayers.rows, sublayers.weights, self.global_tokens
        positions_N = ops.reshape(positions, [-1])
        return ops.where(
            positions_N[:, None] < count,
            ops.embed(weights[GLOBAL_EMBEDDING], ops.minimum(positions_N, count - 1)),
            sublayers.drop(self._embed(weights, stack, ids, positions - count), stack),
        )

    def decode(
        self, weights: Weights, memory: Tensor, inputs: Rows, targets: Rows, dropout: Dropout
    ) -> Tensor:
        # To the decoder, the global tokens are padding.
        segments = ops.where(inputs.positions < self.global_tokens, 0, inputs.segments)
        return super().decode(weights, memory, inputs._replace(segments=segments), targets, dropout)

    def decode_next(
        self,
        weights: Weights,
        memory: Cache,
        past: Cache,
        previous_ids_BxM: Tensor,
        position: Tensor,
    ) -> tuple[Tensor, list[Tensor]]:
        is_text_W = ops.arange(ops.shape(memory.visible)[2]) >= self.global_tokens
        memory = memory._replace(visible=memory.visible & is_text_W)
        return super().decode_next(weights, memory, past, previous_ids_BxM, position)

    def _global_norms(self) -> dict[str, str]:
        """Maps each weight of the global tokens' norms to that of the other tokens'."""
        return {
            f"{layer}/self_attention/global/{weight}": f"{layer}/self_attention/{weight}"
            for layer in self._layers("encoder")
            for weight in ("LayerNorm/gamma", "LayerNorm/beta")
        }

    def _encoder_pairs(self, lengths: np.ndarray) -> np.ndarray:
        tokens = lengths - self.global_tokens
        local = tokens * (np.minimum(tokens, self.block_size) + self.global_tokens)
        return np.asarray(local + self.global_tokens * lengths)

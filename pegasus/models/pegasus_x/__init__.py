"""PEGASUS-X (Phang, Zhao and Liu, 2022), whose encoder's cost is linear in the input's length.

A token attends to its own block and to the global tokens, and those attend to the whole input.
Each input begins with `Params.global_slots` for its global tokens, so it packs as any other does.
Shapes in names: R rows, W width, B ids in a block, G global tokens.
"""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np

from pegasus.backend import ops
from pegasus.backend.ops import Tensor
from pegasus.models import attention, layers
from pegasus.models.attention import Block, Blocks
from pegasus.models.dropout import Dropout
from pegasus.models.encoder_decoder import EMBEDDING, LAYER, Derived, Sublayers
from pegasus.models.interface import Axis, Cache, Rows, Weights, WeightSpec
from pegasus.models.pegasus import Transformer
from pegasus.params.schema import Params

GLOBAL_EMBEDDING = "encoder/global_embeddings"


@dataclasses.dataclass(frozen=True, kw_only=True)
class PegasusX(Transformer):
    """PEGASUS with global embeddings, and in each encoder layer a norm for the global tokens."""

    built_in_name = "pegasus_x"

    decoder_start: str = "pad"
    block_size: int = Params.block_size
    stagger_blocks: bool = Params.stagger_blocks
    global_tokens: int = Params.global_tokens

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

    def encode(self, weights: Weights, inputs: Rows, dropout: Dropout) -> Tensor:
        sublayers, count = (
            self._make_sublayers(weights, inputs.segments, dropout),
            self.global_tokens,
        )
        positions_N = ops.reshape(inputs.positions, [-1])
        is_global_Nx1 = positions_N[:, None] < count
        x_NxD = ops.where(
            is_global_Nx1,
            ops.embed(weights[GLOBAL_EMBEDDING], ops.minimum(positions_N, count - 1)),
            sublayers.drop(
                self._embed(weights, "encoder", inputs.ids, inputs.positions - count), "encoder"
            ),
        )
        of_globals = self._global_blocks(inputs)
        shifts = [0, self.block_size // 2] if self.stagger_blocks else [0]
        masks = [[self._local_blocks(inputs, shift), of_globals] for shift in shifts]

        def one_layer(mask: list[Blocks], sublayers: Sublayers, x_NxD: Tensor) -> Tensor:
            scope = f"{LAYER}/self_attention"
            norms = (sublayers.norm(x_NxD, name) for name in (f"{scope}/global", scope))
            input_NxD = ops.where(is_global_Nx1, *norms)
            keys_and_values = sublayers.keys_and_values(input_NxD, scope)
            x_NxD = sublayers.attend(x_NxD, input_NxD, keys_and_values, mask, scope)
            return sublayers.feed_forward(x_NxD, f"{LAYER}/ffn")

        kinds = [self._as_layer(functools.partial(one_layer, mask), sublayers) for mask in masks]
        for number, name in enumerate(self._layers("encoder")):
            x_NxD = kinds[number % len(kinds)](name, x_NxD)
        return self._finish(sublayers, "encoder", x_NxD)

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

    def _local_blocks(self, inputs: Rows, shift: int) -> Blocks:
        """An input's blocks count from its own start, which may be anywhere in its row."""
        positions = inputs.positions - self.global_tokens
        opens = (positions == 0) | ((positions + shift) % self.block_size == 0)
        number, find = _runs(opens, (positions >= 0) & (inputs.segments > 0), self.block_size)

        def block(number: Tensor) -> Block:
            slots_RxB, real_RxB = find(number)
            first_Rx1 = slots_RxB[:, :1] - ops.take_in_rows(inputs.positions, slots_RxB[:, :1])
            last = ops.shape(inputs.ids)[1] - 1
            globals_RxG = ops.minimum(first_Rx1 + ops.arange(self.global_tokens), last)
            allowed = ops.concatenate([ops.ones_like(globals_RxG) > 0, real_RxB], 1)
            keys = ops.concatenate([globals_RxG, slots_RxB], 1)
            return Block(slots_RxB, real_RxB, keys, attention.bias_from(allowed[:, None]))

        return Blocks(number, block)

    def _global_blocks(self, inputs: Rows) -> Blocks:
        is_global = (inputs.positions < self.global_tokens) & (inputs.segments > 0)
        number, find = _runs(inputs.positions == 0, is_global, self.global_tokens)

        def block(number: Tensor) -> Block:
            slots_RxG, real_RxG = find(number)
            allowed_RxW = inputs.segments == ops.take_in_rows(inputs.segments, slots_RxG[:, :1])
            return Block(slots_RxG, real_RxG, None, attention.bias_from(allowed_RxW[:, None]))

        return Blocks(number, block)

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


def _runs(
    opens_RxW: Tensor, member_RxW: Tensor, longest: int
) -> tuple[Tensor, Callable[[Tensor], tuple[Tensor, Tensor]]]:
    """Finds the runs of members, each of which begins at a slot that `opens`.

    Returns the most that a row has, and a function from a number to the slots of each row's run of
    that number, with which of them are real.
    """
    opens_RxW, width = ops.cast(opens_RxW & member_RxW, "int32"), ops.shape(member_RxW)[1]
    numbers_RxW = ops.where(member_RxW, ops.exclusive_cumsum(opens_RxW) + opens_RxW - 1, -1)
    size = min(longest, width) if isinstance(width, int) else ops.minimum(longest, width)

    def find(number: Tensor) -> tuple[Tensor, Tensor]:
        first_R = ops.argmax(ops.cast(numbers_RxW == number, "int32"), 1)
        slots = first_R[:, None] + ops.arange(size)
        inside, slots = slots < width, ops.minimum(slots, width - 1)
        return slots, inside & (ops.take_in_rows(numbers_RxW, slots) == number)

    return ops.max(numbers_RxW) + 1, find

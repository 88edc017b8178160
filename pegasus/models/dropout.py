"""Stateless dropout, with the mask shapes that PEGASUS was trained with."""

import dataclasses
import zlib
from collections.abc import Sequence

from pegasus.backend import ops
from pegasus.backend.ops import Tensor


@dataclasses.dataclass(frozen=True)
class Dropout:
    """Stateless dropout. A mask depends only on `key` and the site, so remat can draw it again."""

    rate: float = 0.0
    key: Tensor | None = None  # From `key_for`.
    max_segment: Tensor | int = 0
    attention_rate: float | None = None  # None: the same as `rate`.
    kernel_seed: int = 0  # For a fused kernel, whose seed must be a constant of the program.

    @property
    def rate_in_attention(self) -> float:
        return self.rate if self.attention_rate is None else self.attention_rate

    def per_example(self, x_NxD: Tensor, segments: Tensor, site: str) -> Tensor:
        """Drops the same features at every position of an example."""
        if not self.rate:
            return x_NxD
        masks = self._mask([self.max_segment + 1, x_NxD.shape[-1]], site, self.rate)
        return x_NxD * ops.take(ops.cast(masks, x_NxD.dtype), ops.reshape(segments, [-1]), 0)

    def attention(self, weights_RxHxQxK: Tensor, site: str) -> Tensor:
        """Drops the same query-key pairs in every row and head."""
        mask = self.attention_mask(ops.shape(weights_RxHxQxK)[-2:], site)
        if mask is None:
            return weights_RxHxQxK
        return weights_RxHxQxK * ops.cast(mask, weights_RxHxQxK.dtype)

    def attention_mask(self, shape_QxK: Sequence[Tensor | int], site: str) -> Tensor | None:
        """Returns what `attention` multiplies by, or None if nothing is dropped."""
        rate = self.rate_in_attention
        return self._mask(shape_QxK, site, rate) if rate else None

    def seed_for(self, site: str) -> int:
        return _hash(f"{self.kernel_seed}/{site}")

    def for_block(self, number: Tensor) -> "Dropout":
        """Returns dropout with other masks, for one of the blocks that attention works in."""
        return self._salted((number + 1) * 2**16)

    def for_layer(self, layer: str) -> "Dropout":
        """Returns dropout with other masks, for one of the layers, whose sites are alike."""
        salted = self._salted(_hash(f"{layer}/"))
        return dataclasses.replace(salted, kernel_seed=self.seed_for(layer))

    def _salted(self, salt: Tensor | int) -> "Dropout":
        if self.key is None:
            return self
        return dataclasses.replace(self, key=ops.bitwise_xor(self.key, ops.stack([salt, 0])))

    def _mask(self, shape: Sequence[Tensor | int], site: str, rate: float) -> Tensor:
        site_key = ops.bitwise_xor(self.key, ops.asarray([_hash(site), 0]))
        # Otherwise XLA may draw a small mask again for every element that it is broadcast to.
        kept = ops.barrier(ops.uniform(shape, site_key) >= rate)
        return ops.cast(kept, "float32") * (1 / (1 - rate))


def key_for(seed: int, step: Tensor, micro_batch: Tensor) -> Tensor:
    """Returns int32 [2]. A wider key would not help: XLA reads only 32 bits of each half."""
    return ops.stack([_hash(str(seed)) + micro_batch, step])


def _hash(text: str) -> int:
    return zlib.crc32(text.encode()) >> 2  # Leaves room to add to it.

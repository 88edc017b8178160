"""Stateless dropout, with the mask shapes that PEGASUS was trained with."""

import dataclasses
import zlib

from pegasus.backend import tf


@dataclasses.dataclass(frozen=True)
class Dropout:
    """Masks depend on `key` and the site's name alone, so they can be drawn again."""

    rate: float = 0.0
    key: tf.Tensor | None = None  # From `key_for`.
    max_segment: tf.Tensor | int = 0

    def per_example(self, x_NxD: tf.Tensor, segments: tf.Tensor, site: str) -> tf.Tensor:
        """Drops the same features at every position of an example."""
        if not self.rate:
            return x_NxD
        masks = self._mask([self.max_segment + 1, x_NxD.shape[-1]], site)
        return x_NxD * tf.gather(tf.cast(masks, x_NxD.dtype), tf.reshape(segments, [-1]))

    def attention(self, weights_RxHxQxK: tf.Tensor, site: str) -> tf.Tensor:
        """Drops the same query-key pairs in every row and head."""
        if not self.rate:
            return weights_RxHxQxK
        mask = self._mask(tf.shape(weights_RxHxQxK)[-2:], site)
        return weights_RxHxQxK * tf.cast(mask, weights_RxHxQxK.dtype)

    def _mask(self, shape: tf.Tensor | list[tf.Tensor | int], site: str) -> tf.Tensor:
        site_key = tf.bitwise.bitwise_xor(self.key, [_hash(site), 0])
        kept = tf.random.stateless_uniform(shape, site_key) >= self.rate
        return tf.cast(kept, tf.float32) * (1 / (1 - self.rate))


def key_for(seed: int, step: tf.Tensor, micro_batch: tf.Tensor) -> tf.Tensor:
    """Returns int32 [2]. A wider key would not help: XLA reads only 32 bits of each half."""
    return tf.stack([_hash(str(seed)) + micro_batch, step])


def _hash(text: str) -> int:
    return zlib.crc32(text.encode()) >> 2  # Leaves room to add to it.

"""Stateless dropout, with the mask shapes that PEGASUS was trained with."""

import dataclasses
import zlib

from pegasus.backend import tf


@dataclasses.dataclass(frozen=True)
class Dropout:
    """Masks depend on `key` and the site's name alone, so they can be drawn again."""

    rate: float = 0.0
    key: tf.Tensor | None = None  # int64 [2], different for each micro-batch of each step.
    max_segment: tf.Tensor | int = 0

    def per_example(self, x_NxD: tf.Tensor, segments: tf.Tensor, site: str) -> tf.Tensor:
        """Drops the same features at every position of an example."""
        if not self.rate:
            return x_NxD
        masks = self._mask([self.max_segment + 1, x_NxD.shape[-1]], site)
        return x_NxD * tf.gather(masks, tf.reshape(segments, [-1]))

    def attention(self, weights_RxHxQxK: tf.Tensor, site: str) -> tf.Tensor:
        """Drops the same query-key pairs in every row and head."""
        if not self.rate:
            return weights_RxHxQxK
        return weights_RxHxQxK * self._mask(tf.shape(weights_RxHxQxK)[-2:], site)

    def _mask(self, shape: tf.Tensor | list[tf.Tensor | int], site: str) -> tf.Tensor:
        site_key = tf.bitwise.bitwise_xor(
            self.key, tf.constant([zlib.crc32(site.encode()), 0], tf.int64)
        )
        kept = tf.random.stateless_uniform(shape, site_key) >= self.rate
        return tf.cast(kept, tf.float32) * (1 / (1 - self.rate))

"""The sublayers of a pre-norm Transformer. A bias or a gate is used if the weights hold one."""

import dataclasses
import functools

from pegasus.backend import tf
from pegasus.models import layers
from pegasus.models.dropout import Dropout
from pegasus.models.interface import Weights

_ACTIVATIONS = {
    "relu": tf.nn.relu,
    "gelu": tf.nn.gelu,
    "gelu_tanh": functools.partial(tf.nn.gelu, approximate=True),
    "silu": lambda x: x * tf.sigmoid(x),
}


@dataclasses.dataclass(frozen=True)
class Blocks:
    """Those of one stack. Each returns what is added to the residual stream."""

    weights: Weights
    segments: tf.Tensor
    dropout: Dropout
    num_heads: int
    query_scale: float
    activation: str
    epsilon: float
    dtype: tf.DType  # Within a sublayer. The residual stream and the norms are float32.

    def drop(self, x_NxD: tf.Tensor, site: str) -> tf.Tensor:
        return self.dropout.per_example(x_NxD, self.segments, site)

    def norm(self, x_NxD: tf.Tensor, scope: str) -> tf.Tensor:
        gamma = self.weights[f"{scope}/LayerNorm/gamma"]
        if (beta := self.weights.get(f"{scope}/LayerNorm/beta")) is None:
            return layers.rms_norm(x_NxD, gamma, self.epsilon)
        return layers.layer_norm(x_NxD, gamma, beta, self.epsilon)

    def attention(
        self, x_NxD: tf.Tensor, memory: tf.Tensor | None, bias: tf.Tensor, scope: str
    ) -> tf.Tensor:
        x_NxD = self.norm(x_NxD, scope)
        source = x_NxD if memory is None else memory
        return self.attend(x_NxD, self.keys_and_values(source, scope), bias, scope)

    def keys_and_values(self, source_NxD: tf.Tensor, scope: str) -> list[tf.Tensor]:
        return [self._heads(self._dense(source_NxD, f"{scope}/{name}_proj")) for name in "kv"]

    def attend(
        self, normed_NxD: tf.Tensor, keys_and_values: list[tf.Tensor], bias: tf.Tensor, scope: str
    ) -> tf.Tensor:
        queries_NxD = self._dense(normed_NxD, f"{scope}/q_proj")
        if self.query_scale != 1:
            queries_NxD *= self.query_scale
        keys, values = keys_and_values
        mixed_NxD = layers.attend(
            self._heads(queries_NxD), keys, values, bias, self.dropout, f"{scope}/weights"
        )
        return tf.cast(self.drop(self._dense(mixed_NxD, f"{scope}/output_proj"), scope), tf.float32)

    def feed_forward(self, x_NxD: tf.Tensor, scope: str) -> tf.Tensor:
        x_NxD, site = self.norm(x_NxD, scope), f"{scope}/relu"
        inner_NxF, activate = self._dense(x_NxD, f"{scope}/dense"), _ACTIVATIONS[self.activation]
        if f"{scope}/gate/kernel" in self.weights:
            inner_NxF = self.drop(inner_NxF, site) * activate(self._dense(x_NxD, f"{scope}/gate"))
        elif self.activation == "relu":
            # Dropout commutes with it, and this order keeps one wide tensor less for the gradient.
            inner_NxF = activate(self.drop(inner_NxF, site))
        else:
            inner_NxF = self.drop(activate(inner_NxF), site)
        return tf.cast(self.drop(self._dense(inner_NxF, f"{scope}/dense_1"), scope), tf.float32)

    def _dense(self, x_NxI: tf.Tensor, scope: str) -> tf.Tensor:
        y_NxO = layers.project(tf.cast(x_NxI, self.dtype), self.weights[f"{scope}/kernel"])
        bias = self.weights.get(f"{scope}/bias")
        return y_NxO if bias is None else tf.nn.bias_add(y_NxO, tf.cast(bias, self.dtype))

    def _heads(self, x_NxD: tf.Tensor) -> tf.Tensor:
        return layers.split_heads(x_NxD, tf.shape(self.segments)[0], self.num_heads)

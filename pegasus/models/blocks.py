"""The sublayers of a pre-norm Transformer. A bias or a gate is used if the weights hold one."""

import dataclasses
from collections.abc import Callable

from pegasus.backend import ops
from pegasus.backend.ops import DType, Tensor
from pegasus.models import layers
from pegasus.models.dropout import Dropout
from pegasus.models.interface import Weights

# Each is looked up when it is called, since only then is the engine known.
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": lambda x: ops.relu(x),
    "gelu": lambda x: ops.gelu(x),
    "gelu_tanh": lambda x: ops.gelu(x, approximate=True),
    "silu": lambda x: x * ops.sigmoid(x),
}


@dataclasses.dataclass(frozen=True)
class Blocks:
    """Those of one stack. Each returns what is added to the residual stream."""

    weights: Weights
    segments: Tensor
    dropout: Dropout
    num_heads: int
    query_scale: float
    activation: str
    epsilon: float
    dtype: DType  # Within a sublayer. The residual stream and the norms are float32.

    def drop(self, x_NxD: Tensor, site: str) -> Tensor:
        return self.dropout.per_example(x_NxD, self.segments, site)

    def norm(self, x_NxD: Tensor, scope: str) -> Tensor:
        gamma = self.weights[f"{scope}/LayerNorm/gamma"]
        if (beta := self.weights.get(f"{scope}/LayerNorm/beta")) is None:
            return layers.rms_norm(x_NxD, gamma, self.epsilon)
        return layers.layer_norm(x_NxD, gamma, beta, self.epsilon)

    def attention(self, x_NxD: Tensor, memory: Tensor | None, bias: Tensor, scope: str) -> Tensor:
        x_NxD = self.norm(x_NxD, scope)
        source = x_NxD if memory is None else memory
        return self.attend(x_NxD, self.keys_and_values(source, scope), bias, scope)

    def keys_and_values(self, source_NxD: Tensor, scope: str) -> list[Tensor]:
        return [self._heads(self._dense(source_NxD, f"{scope}/{name}_proj")) for name in "kv"]

    def attend(
        self, normed_NxD: Tensor, keys_and_values: list[Tensor], bias: Tensor, scope: str
    ) -> Tensor:
        queries_NxD = self._dense(normed_NxD, f"{scope}/q_proj")
        if self.query_scale != 1:
            queries_NxD *= self.query_scale
        keys, values = keys_and_values
        mixed_NxD = layers.attend(
            self._heads(queries_NxD), keys, values, bias, self.dropout, f"{scope}/weights"
        )
        return ops.cast(self.drop(self._dense(mixed_NxD, f"{scope}/output_proj"), scope), "float32")

    def feed_forward(self, x_NxD: Tensor, scope: str) -> Tensor:
        x_NxD, site = self.norm(x_NxD, scope), f"{scope}/relu"
        inner_NxF, activate = self._dense(x_NxD, f"{scope}/dense"), _ACTIVATIONS[self.activation]
        if f"{scope}/gate/kernel" in self.weights:
            inner_NxF = self.drop(inner_NxF, site) * activate(self._dense(x_NxD, f"{scope}/gate"))
        elif self.activation == "relu":
            # Dropout commutes with it, and this order keeps one wide tensor less for the gradient.
            inner_NxF = activate(self.drop(inner_NxF, site))
        else:
            inner_NxF = self.drop(activate(inner_NxF), site)
        return ops.cast(self.drop(self._dense(inner_NxF, f"{scope}/dense_1"), scope), "float32")

    def _dense(self, x_NxI: Tensor, scope: str) -> Tensor:
        kernel_IxO = ops.cast(self.weights[f"{scope}/kernel"], self.dtype)
        y_NxO = ops.dense(ops.cast(x_NxI, self.dtype), kernel_IxO)
        bias = self.weights.get(f"{scope}/bias")
        return y_NxO if bias is None else ops.bias_add(y_NxO, ops.cast(bias, self.dtype))

    def _heads(self, x_NxD: Tensor) -> Tensor:
        return layers.split_heads(x_NxD, ops.shape(self.segments)[0], self.num_heads)

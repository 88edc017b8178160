"""The training step, as two pure functions with accumulation left between them.

Losses and gradients are sums over real target tokens until `update` divides once, so the way
that a step's examples are laid out changes its speed and not its result.
"""

import dataclasses
from collections.abc import Mapping
from typing import Protocol

from pegasus.backend import tf
from pegasus.checkpoints.bundles import AVERAGE
from pegasus.models import loss
from pegasus.models.dropout import Dropout
from pegasus.models.interface import Model, Rows, Weights
from pegasus.params.schema import Params
from pegasus.training import averaging, loss_scale
from pegasus.training.adafactor import Adafactor
from pegasus.training.adamw import AdamW

State = Mapping[str, tf.Tensor]


class Optimizer(Protocol):
    def slot_shapes(self, weights: Mapping[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
        """Of its own state, which starts at zero."""

    def update(
        self, state: State, gradients: Weights, step: tf.Tensor, learning_rate: tf.Tensor
    ) -> dict[str, tf.Tensor]:
        """Returns new weights and slots."""


@dataclasses.dataclass(frozen=True)
class Step:
    model: Model
    params: Params
    global_batch_size: int

    @property
    def _optimizer(self) -> Optimizer:
        params = self.params
        if params.optimizer_name == "adamw":
            return AdamW(params.adam_beta1, params.adam_beta2, params.adam_epsilon)
        return Adafactor(params.adafactor_relative_rate)

    def state_shapes(self) -> dict[str, tuple[int, ...]]:
        """Of all that `update` changes, in float32, under the names that checkpoints have."""
        weights = {name: spec.shape for name, spec in self.model.weight_specs().items()}
        shapes = weights | self._optimizer.slot_shapes(weights)
        if self.params.weight_averaging_decay:
            shapes |= {name + AVERAGE: shape for name, shape in weights.items()}
        return shapes | dict.fromkeys(
            loss_scale.FIRST_VALUES if self.params.use_float16 else (), ()
        )

    def gradients(
        self, state: State, inputs: Rows, targets: Rows, key: tf.Tensor, loss_pieces: int = 1
    ) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
        """Returns one micro-batch's summed loss, and its gradients times the loss scale."""
        params, scale = self.params, state.get(loss_scale.SCALE, 1.0)
        model = self.model.for_training(tf.as_dtype(params.compute_type), params.remat)
        weights = {name: state[name] for name in model.weight_specs()}
        # A bound on the examples here that comes from shapes alone, as XLA needs.
        most_examples = tf.minimum(self.global_batch_size, tf.size(targets.ids))
        dropout = Dropout(params.dropout, key, most_examples)
        with tf.GradientTape() as tape:
            tape.watch(weights)
            scaled = loss.summed_loss(
                model, weights, inputs, targets, params.label_smoothing, dropout, loss_pieces, scale
            )
        # A user's model may leave a weight unused, or look rows of one up.
        gradients = tape.gradient(scaled, weights, unconnected_gradients="zero")
        return scaled / scale, {name: tf.convert_to_tensor(g) for name, g in gradients.items()}

    def update(
        self,
        state: State,
        summed_loss: tf.Tensor,
        summed_gradients: Weights,
        target_tokens: tf.Tensor,
        step: tf.Tensor,
        learning_rate: tf.Tensor,
    ) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
        """Returns the state that follows a whole step, and the norm of its gradient.

        If the loss or the norm is not finite, the norm is NaN and the weights stay as they were.
        """
        share = 1 / (tf.cast(target_tokens, tf.float32) * state.get(loss_scale.SCALE, 1.0))
        gradients = {name: summed * share for name, summed in summed_gradients.items()}
        norm = tf.linalg.global_norm(list(gradients.values()))
        finite = tf.math.is_finite(norm + summed_loss)
        if most := self.params.max_gradient_norm:
            gradients = {name: g * (most / tf.maximum(norm, most)) for name, g in gradients.items()}
        moved = self._optimizer.update(state, gradients, step, learning_rate)
        if decay := self.params.weight_decay:
            for name in (name for name in gradients if state[name].shape.rank > 1):
                moved[name] -= learning_rate * decay * state[name]
        if decay := self.params.weight_averaging_decay:
            moved |= averaging.update({**state, **moved}, gradients, step, decay)
        new_state = {name: tf.where(finite, value, state[name]) for name, value in moved.items()}
        if self.params.use_float16:
            new_state |= loss_scale.update(state, finite)
        return new_state, tf.where(finite, norm, float("nan"))

"""The training step, as two pure functions with accumulation left between them.

Losses and gradients are sums over real target tokens until `update` divides once, so the way
that a step's examples are laid out changes its speed and not its result.
"""

import dataclasses
from collections.abc import Mapping

from pegasus.backend import tf
from pegasus.models.dropout import Dropout
from pegasus.models.interface import Model, Rows, Weights
from pegasus.models.loss import summed_loss
from pegasus.training import adafactor, averaging


@dataclasses.dataclass(frozen=True)
class Step:
    model: Model
    label_smoothing: float
    dropout_rate: float
    global_batch_size: int
    averaging_decay: float = 0.0

    def gradients(
        self, weights: Weights, inputs: Rows, targets: Rows, key: tf.Tensor
    ) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
        """Returns one micro-batch's summed loss and its gradients."""
        # A bound on the examples here that comes from shapes alone, as XLA needs.
        most_examples = tf.minimum(self.global_batch_size, tf.size(targets.ids))
        dropout = Dropout(self.dropout_rate, key, most_examples)
        with tf.GradientTape() as tape:
            tape.watch(weights)
            loss = summed_loss(self.model, weights, inputs, targets, self.label_smoothing, dropout)
        return loss, tape.gradient(loss, dict(weights))

    def update(
        self,
        state: Mapping[str, tf.Tensor],
        summed_gradients: Mapping[str, tf.Tensor],
        target_tokens: tf.Tensor,
        step: tf.Tensor,
        learning_rate: tf.Tensor,
    ) -> dict[str, tf.Tensor]:
        """Returns the weights and optimizer state that follow a whole step's gradients."""
        share = 1 / tf.cast(target_tokens, tf.float32)
        gradients = {name: summed * share for name, summed in summed_gradients.items()}
        new_state = adafactor.update(state, gradients, step, learning_rate)
        if self.averaging_decay:
            new_state |= averaging.update(
                {**state, **new_state}, gradients, step, self.averaging_decay
            )
        return new_state

"""The training step, as two pure functions with accumulation left between them.

Losses and gradients are sums over real target tokens until `update` divides once, so the way
that a step's examples are laid out changes its speed and not its result.
"""

import dataclasses
from collections.abc import Mapping
from typing import Protocol

from pegasus.backend import ops
from pegasus.backend.loop import State
from pegasus.backend.ops import Tensor
from pegasus.checkpoints.bundles import AVERAGE
from pegasus.models import loss
from pegasus.models.dropout import Dropout
from pegasus.models.interface import Model, Rows, Weights
from pegasus.optim import averaging, loss_scale
from pegasus.optim.adafactor import Adafactor
from pegasus.optim.adamw import AdamW
from pegasus.params.schema import Params


class Optimizer(Protocol):
    def slot_shapes(self, weights: Mapping[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
        """Of its own state, which starts at zero."""

    def update(
        self, state: State, gradients: Weights, step: Tensor, learning_rate: Tensor
    ) -> dict[str, Tensor]:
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
        self, state: State, inputs: Rows, targets: Rows, key: Tensor, loss_pieces: int = 1
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns one micro-batch's summed loss, and its gradients times the loss scale."""
        params, scale = self.params, state.get(loss_scale.SCALE, 1.0)
        model = self.model.for_training(ops.as_dtype(params.compute_type), params.remat)
        weights = {name: state[name] for name in model.weight_specs()}
        # A bound on the examples here that comes from shapes alone, as XLA needs.
        slots = ops.size(targets.ids)
        most_examples = (min if isinstance(slots, int) else ops.minimum)(
            self.global_batch_size, slots
        )
        dropout = Dropout(params.dropout, key, most_examples, params.attention_dropout_rate)

        def scaled_loss(weights: Weights) -> Tensor:
            return loss.summed_loss(
                model, weights, inputs, targets, params.label_smoothing, dropout, loss_pieces, scale
            )

        scaled, gradients = ops.value_and_gradient(scaled_loss, weights)
        return scaled / scale, gradients

    def update(
        self,
        state: State,
        summed_loss: Tensor,
        summed_gradients: Weights,
        target_tokens: Tensor,
        step: Tensor,
        learning_rate: Tensor,
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Returns the state that follows a whole step, and the norm of its gradient.

        If the loss or the norm is not finite, the norm is NaN and the weights stay as they were.
        """
        share = 1 / (ops.cast(target_tokens, "float32") * state.get(loss_scale.SCALE, 1.0))
        gradients = {name: summed * share for name, summed in summed_gradients.items()}
        norm = ops.global_norm(gradients.values())
        finite = ops.isfinite(norm + summed_loss)
        if most := self.params.max_gradient_norm:
            gradients = {
                name: g * (most / ops.maximum(norm, most)) for name, g in gradients.items()
            }
        moved = self._optimizer.update(state, gradients, step, learning_rate)
        if decay := self.params.weight_decay:
            for name in (name for name in gradients if state[name].ndim > 1):
                moved[name] -= learning_rate * decay * state[name]
        if decay := self.params.weight_averaging_decay:
            moved |= averaging.update({**state, **moved}, gradients, step, decay)
        new_state = {name: ops.where(finite, value, state[name]) for name, value in moved.items()}
        if self.params.use_float16:
            new_state |= loss_scale.update(state, finite)
        return new_state, ops.where(finite, norm, float("nan"))

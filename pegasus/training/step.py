"""The training step, as pure functions that every engine runs.

`Step` has the arithmetic: the gradients of one micro-batch, and the update from their sum.
`Replica` adds up one device's micro-batches in between. Losses and gradients are sums until the
update divides once, so a step's layout changes its speed but not its result.
"""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, Self, cast

from pegasus import optim
from pegasus.backend import ops
from pegasus.backend.checkpoints import AVERAGE
from pegasus.backend.loop import ReplicaBatches, State, StepScalars, Totals
from pegasus.backend.ops import Spec, Tensor
from pegasus.data.packing import LOG_PROB_UNIT, FixedLayout, Layout, target_planes
from pegasus.data.tokenizing import HostShare
from pegasus.models import dropout, loss
from pegasus.models.architectures import for_rows, for_several_targets, is_built_in, is_on_gpu
from pegasus.models.dropout import Dropout
from pegasus.models.interface import Model, Rows, Weights
from pegasus.models.trainable import (
    KERNEL,
    NEW_ROWS,
    TrainableSet,
    lora_names,
    with_rows,
)
from pegasus.objectives import Objective
from pegasus.params.extensions import OBJECTIVES, OPTIMIZERS
from pegasus.params.schema import Params

TEACHER = "teacher/"  # The prefix of its weights' names in the state.
_MOST_GROUPED = 2**26  # Values, since a group's gradients are copied.


@dataclasses.dataclass(frozen=True)
class Step:
    model: Model
    params: Params
    global_batch_size: int
    teacher: Model | None = None
    new_rows: Mapping[str, tuple[int, ...]] | None = None  # See `InitialCheckpoint.new_rows`.

    @functools.cached_property
    def trainable(self) -> TrainableSet:
        return TrainableSet.choose(self.model.weight_specs(), self.params, self.new_rows)

    @property
    def lora_scale(self) -> float:
        return self.params.lora_alpha / self.params.lora_rank

    @property
    def _scales_loss(self) -> bool:
        return self.params.compute_type == "float16"

    @functools.cached_property
    def objective(self) -> Objective:
        return cast(Objective, self.params.build(OBJECTIVES))

    @functools.cached_property
    def _optimizer(self) -> optim.Optimizer:
        optimizer: optim.Optimizer = self.params.build(OPTIMIZERS)
        return optimizer.for_lora() if self.params.lora_rank else optimizer

    def state_shapes(self) -> dict[str, tuple[int, ...]]:
        """Returns the shape of all that `update` changes, under its name in a checkpoint."""
        weights = {name: spec.shape for name, spec in self.trainable.trained.items()}
        shapes = weights | self._optimizer.slot_shapes(weights)
        if self.params.weight_averaging_decay:
            shapes |= {name + AVERAGE: shape for name, shape in weights.items()}
        return shapes | dict.fromkeys(optim.INITIAL_LOSS_SCALE if self._scales_loss else (), ())

    def fixed_specs(self) -> dict[str, Spec]:
        """Describes the rest of the state: the frozen weights, and the teacher's."""

        def described(model: Model, name: str, shape: tuple[int, ...]) -> Spec:
            return Spec(shape, "bfloat16" if self._is_rounded(model, name) else "float32")

        frozen = self.trainable.frozen.items()
        specs = {name: described(self.model, name, spec.shape) for name, spec in frozen}
        if teacher := self.teacher:
            for name, spec in teacher.weight_specs().items():
                specs[TEACHER + name] = described(teacher, name, spec.shape)
        return specs

    def rounded(self, state: State) -> State:
        """Casts the trained kernels once, for all the micro-batches of a step."""
        kernels = [name for name in self.trainable.trained if self._is_rounded(self.model, name)]
        return {**state, **{name: ops.cast(state[name], "bfloat16") for name in kernels}}

    def _is_rounded(self, model: Model, name: str) -> bool:
        """Each product would round such a kernel anyway, so doing it first changes no result."""
        is_narrow = self.params.compute_type == "bfloat16"
        return is_narrow and name.endswith(KERNEL) and is_built_in(model)

    def model_axes(self) -> dict[str, int | None]:
        """Says of each part of the state which axis --model_shards splits."""
        specs = self.trainable.trained | self.trainable.frozen
        for name, spec in self.teacher.weight_specs().items() if self.teacher else ():
            specs[TEACHER + name] = spec
        axes = {name: spec.model_axis for name, spec in specs.items()}
        for name, shape in self.state_shapes().items():
            weight = name.rpartition("/")[0]  # An optimizer's slot, or an average, is under it.
            if name not in specs and weight in specs and shape == specs[weight].shape:
                axes[name] = axes[weight]
        return axes

    def gradients(
        self,
        state: State,
        inputs: Rows,
        targets: Rows,
        key: Tensor,
        loss_pieces: int = 1,
        marks: loss.Marks | None = None,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns one micro-batch's `Sums` as a vector, and its gradients times the loss scale."""
        params, scale = self.params, state.get(optim.LOSS_SCALE, 1.0)
        dtype = ops.as_dtype(params.compute_type)
        model = self.model.for_training(dtype, params.remat)
        if marks:
            model = for_several_targets(model)
            in_nats = ops.cast(marks.start_log_probs, "float32") * LOG_PROB_UNIT
            marks = marks._replace(start_log_probs=in_nats)
        frozen = {name: state[name] for name in self.trainable.frozen}
        constant = frozen.keys() - self.trainable.with_new_rows
        # A bound on the examples here that comes from shapes alone, as XLA needs.
        slots = ops.size(targets.ids)
        most_examples = (min if isinstance(slots, int) else ops.minimum)(
            self.global_batch_size, slots
        )
        rates = params.dropout, params.attention_dropout_rate
        dropout = Dropout(rates[0], key, most_examples, rates[1], kernel_seed=params.seed)

        def scaled_loss(teacher: loss.Forward | None, trained: Weights) -> tuple[Tensor, Tensor]:
            forward = dataclasses.replace(
                loss.Forward.of(
                    model, self._combined({**frozen, **trained}), inputs, targets, dropout
                ),
                pieces=loss_pieces,
                loss_scale=scale,
                frozen=constant,
                teacher=teacher,
                marks=marks,
            )
            sums = self.objective.sums(forward, params)
            return sums.loss * scale, ops.stack([sums.loss, sums.divisor, *sums.figures])

        trained, teacher = {name: state[name] for name in self.trainable.trained}, None
        with ops.matmul_precision(params.matmul_precision):
            if self.teacher:
                its = {name: state[TEACHER + name] for name in self.teacher.weight_specs()}
                teacher = loss.Forward.of(
                    self.teacher.for_training(dtype, False), its, inputs, targets, Dropout()
                )
            (_, sums), gradients = ops.value_and_gradient(
                functools.partial(scaled_loss, teacher), trained, has_aux=True
            )
        return sums, gradients

    def _combined(self, weights: dict[str, Tensor]) -> Weights:
        """Gives the frozen weights their new rows and LoRA's matrices.

        A built-in model applies the matrices in turn, which spares their product's gradient.
        """
        for name in self.trainable.with_new_rows:
            weights[name] = with_rows(weights[name], weights.pop(name + NEW_ROWS))
        for kernel in self.trainable.kernels_with_lora:
            a, b = lora_names(kernel)
            weights[b] = weights[b] * self.lora_scale
            if not is_built_in(self.model):
                weights[kernel] = weights[kernel] + ops.matmul(weights.pop(a), weights.pop(b))
        return weights

    def update(
        self,
        state: State,
        sums: Tensor,
        summed_gradients: Weights,
        step: Tensor,
        learning_rate: Tensor,
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Returns what a whole step changes of the state, and the norm of its gradient.

        If the loss or the norm is not finite, the norm is NaN and the weights stay as they were.
        """
        share = 1 / (sums[1] * state.get(optim.LOSS_SCALE, 1.0))
        groups = self._update_groups()
        stacks = (optim.stack(summed_gradients[name] for name in group) for group in groups)
        norm = ops.global_norm(stacks) * share
        finite = ops.isfinite(norm + sums[0])
        if most := self.params.max_gradient_norm:
            share *= most / ops.maximum(norm, most)

        @ops.subroutine
        def update_group(values: list[Tensor], sums: list[Tensor]) -> list[Tensor]:
            # Weights go by number here, so that one trace serves every group of a shape.
            summed, shape = {str(at): x for at, x in enumerate(sums)}, sums[0].shape
            own = dict(zip(self._state_of(list(summed), shape), values, strict=True))
            new = self._optimizer.update(own, summed, step, learning_rate, share)
            if (decay := self.params.weight_decay) and len(shape) > 1:
                new |= {name: new[name] - learning_rate * decay * own[name] for name in summed}
            if decay := self.params.weight_averaging_decay:
                new |= optim.update_averages(own | new, summed, step, decay)
            return [ops.either(finite, new[name], old) for name, old in own.items()]

        new_state: dict[str, Tensor] = {}
        for group in groups:
            own = [summed_gradients[name] for name in group]
            names = self._state_of(group, own[0].shape)
            new_state |= zip(names, update_group([state[n] for n in names], own), strict=True)
        if self._scales_loss:
            new_state |= optim.update_loss_scale(state, finite)
        return new_state, ops.where(finite, norm, float("nan"))

    def _state_of(self, weights: list[str], shape: tuple[int, ...]) -> list[str]:
        """Names all that the update of these weights changes."""
        averages = [name + AVERAGE for name in weights if self.params.weight_averaging_decay]
        return [*weights, *self._optimizer.slot_shapes(dict.fromkeys(weights, shape)), *averages]

    def _update_groups(self) -> list[list[str]]:
        """Lists the weights that are updated together. They have one shape, and are split alike.

        On a GPU, one small weight's update would be mostly the overhead of its kernels. Larger
        groups than these compile slowly.
        """
        alike: dict[object, list[str]] = {}
        for name, spec in self.trainable.trained.items():
            alike.setdefault((spec.shape, spec.model_axis), []).append(name)
        groups = []
        for names in alike.values():
            shape = self.trainable.trained[names[0]].shape
            most = min(_MOST_GROUPED // math.prod(shape), 16 if len(shape) > 1 else 64)
            count = max(most, 1) if is_on_gpu(self.model) else 1
            groups += [names[at : at + count] for at in range(0, len(names), count)]
        return groups


class Replica:
    """One device's part in a step. Implements `backend.loop.ReplicaStep`."""

    def __init__(
        self,
        step: Step,
        layout: Layout,
        replicas: int,
        at_once: int = 1,
        hosts: int = 1,
        memory_bytes: int = 0,
    ) -> None:
        """`at_once` micro-batches may be worked on together. `replicas` counts all `hosts`'."""
        self._fixed = layout if isinstance(layout, FixedLayout) else None
        teacher = step.teacher and for_rows(step.teacher, layout.examples_a_row)
        model = for_rows(step.model, layout.examples_a_row * step.params.most_targets)
        self._step = step = dataclasses.replace(step, model=model, teacher=teacher)
        self._replicas, self._at_once = replicas, at_once
        self.overflow_share = self._fixed.overflow_share if self._fixed else 1.0
        self._planes = 3, target_planes(step.params.ranks)
        slots = layout.most_target_slots(step.params.target_width)
        self._loss_pieces = loss.pieces_for(
            slots, model.num_ids * (1 + bool(teacher)), memory_bytes
        )
        self.state_spec = {name: Spec(shape) for name, shape in step.state_shapes().items()}
        trained = {name: self.state_spec[name] for name in step.trainable.trained}
        self.totals_spec: Totals = Spec((3 + len(step.objective.figures),)), trained
        self.state_spec |= step.fixed_specs()
        self._most: int | None = None  # Micro-batches.
        if self._fixed:
            # Enough for a step in which no two examples share a row.
            examples = HostShare(hosts=hosts).most_of(step.global_batch_size)
            self._most = math.ceil(math.ceil(examples / self._fixed.rows) / (replicas // hosts))

    @property
    def share_spec(self) -> ReplicaBatches:
        count, fixed = self._most, self._fixed
        inputs, targets = self._planes
        size = fixed and fixed.rows * (inputs * fixed.input_width + targets * fixed.target_width)
        shapes = (count, size) if size else (None,), (count,), (count, 3), (), ()
        return ReplicaBatches(*(Spec(shape, "int32") for shape in shapes))

    def for_one_micro_batch(self) -> dict[int, Self]:
        fixed = self._fixed
        assert fixed
        steps = {}
        for rows in (*fixed.fewer_rows, fixed.rows):
            steps[rows] = single = copy.copy(self)
            single._most, single._fixed = 1, dataclasses.replace(fixed, rows=rows)
        return steps

    def accumulate(self, state: State, share: ReplicaBatches, scalars: StepScalars) -> Totals:
        micro_batch = functools.partial(self._micro_batch, share)
        total, gradients = self._summed(state, micro_batch, share.count, share.number, scalars)
        return ops.concatenate([ops.stack([scalars.wants_to_stop]), total], 0), gradients

    def accumulate_together(
        self,
        state: State,
        shares: ReplicaBatches,
        scalars: StepScalars,
        shard_like_weights: Callable[[State], State],
    ) -> Totals:
        # A replica that has fewer micro-batches works on padding, which adds nothing.
        micro_batch, count = functools.partial(self._joined, shares), ops.max(shares.count)
        total, gradients = self._summed(state, micro_batch, count, 0, scalars, shard_like_weights)
        return ops.concatenate([ops.stack([ops.sum(scalars.wants_to_stop)]), total], 0), gradients

    def _summed(
        self,
        state: State,
        micro_batch: Callable[[Tensor], list[list[Tensor]]],
        count: Tensor,
        replica: Tensor,
        scalars: StepScalars,
        shard_like_weights: Callable[[State], State] = dict,
    ) -> tuple[Tensor, Weights]:
        # XLA decides for itself whether the copy is worth its memory.
        read = state if self._fixed else self._step.rounded(state)

        def of_micro_batch(index: Tensor) -> tuple[Tensor, Weights]:
            number = index * self._replicas + replica
            key = dropout.key_for(self._step.params.seed, scalars.step, number)
            inputs, targets = micro_batch(index)
            sides, marks = (Rows(*inputs), Rows(*targets[:3])), targets[3:]
            sums, new = self._step.gradients(
                read, *sides, key, self._loss_pieces, loss.Marks(*marks) if marks else None
            )
            return sums, shard_like_weights(
                {name: ops.cast(x, "float32") for name, x in new.items()}
            )

        def add(index: Tensor, total: Tensor, gradients: Weights) -> tuple[Any, ...]:
            loss, new = of_micro_batch(index)
            return index + 1, total + loss, {name: gradients[name] + x for name, x in new.items()}

        if self._most == 1:  # A replica that has none works on padding, which adds nothing.
            return of_micro_batch(0)
        zeros = {name: ops.zeros_like(state[name]) for name in self._step.trainable.trained}
        first = 0, ops.zeros([2 + len(self._step.objective.figures)]), shard_like_weights(zeros)
        _, total, gradients = ops.while_loop(lambda at, *_: at < count, add, first, self._at_once)
        return total, gradients

    def update(self, state: State, totals: Totals, scalars: StepScalars) -> tuple[State, Tensor]:
        sums, gradients = totals
        new, norm = self._step.update(
            state, sums[1:], gradients, scalars.step, scalars.learning_rate
        )
        return new, ops.concatenate([ops.stack([norm]), sums], 0)

    def _micro_batch(self, share: ReplicaBatches, index: Tensor) -> list[list[Tensor]]:
        """Returns the planes of each side."""
        if fixed := self._fixed:
            data, start = ops.take(share.data, index, 0), 0
            rows, widths = fixed.rows, [fixed.input_width, fixed.target_width]
        else:
            data, start, shape = share.data, share.starts[index], share.shapes[index]
            rows, widths = shape[0], [shape[1], shape[2]]
        size = self._planes[0] * widths[0] + self._planes[1] * widths[1]
        by_row = ops.reshape(data[start : start + rows * size], [rows, size])
        sides, at = [], 0
        for planes, width in zip(self._planes, widths, strict=True):
            sides.append([by_row[:, at + n * width : at + (n + 1) * width] for n in range(planes)])
            at += planes * width
        return sides

    def _joined(self, shares: ReplicaBatches, index: Tensor) -> list[list[Tensor]]:
        """Returns one micro-batch with the rows of every replica's."""
        sides = ops.map_rows(lambda share: self._micro_batch(share, index), shares)
        # Dropout draws a mask for each segment number, so those of each replica follow the last's.
        before_Rx1x1 = ops.exclusive_cumsum(ops.max(sides[0][1], (1, 2)))[:, None, None]
        numbered = [
            (ids, ops.where(segments > 0, segments + before_Rx1x1, 0), *rest)
            for ids, segments, *rest in sides
        ]
        return [[ops.by_rows(ops.reshape(x, [-1, x.shape[2]])) for x in side] for side in numbered]

"""The training step, as pure functions that every engine runs, and the state that it changes.

`Step` has the arithmetic: the gradients of one micro-batch, and the update from their sum.
`Replica` adds up one device's micro-batches in between. Losses and gradients are sums over real
target tokens until the update divides once, so a step's layout changes its speed but not its
result.
"""

import copy
import dataclasses
import functools
import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import ml_dtypes
import numpy as np

from pegasus import optim
from pegasus.backend import ops
from pegasus.backend.device import Device
from pegasus.backend.loop import Loop, ReplicaBatches, State, StepScalars, Totals
from pegasus.backend.ops import Spec, Tensor
from pegasus.checkpoints import store
from pegasus.checkpoints.loading import InitialCheckpoint, ResumeState
from pegasus.checkpoints.store import AVERAGE
from pegasus.data.packing import FixedLayout, Layout
from pegasus.data.tokenizing import HostShare
from pegasus.models import dropout, loss
from pegasus.models.architectures import for_rows, is_built_in, is_on_gpu
from pegasus.models.dropout import Dropout
from pegasus.models.interface import Model, Rows, Weights
from pegasus.models.trainable import (
    KERNEL,
    NEW_ROWS,
    TrainableSet,
    last_rows,
    lora_names,
    with_rows,
)
from pegasus.optim import Adafactor, AdamW
from pegasus.params.schema import Params

_TEACHER = "teacher/"  # The prefix of its weights' names in the state.
_MOST_GROUPED = 2**26  # Values, since a group's gradients are copied.
_TYPES = {"float32": np.float32, "bfloat16": ml_dtypes.bfloat16}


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

    @property
    def _optimizer(self) -> Adafactor | AdamW:
        params = self.params
        if params.optimizer_name == "adamw":
            return AdamW(params.adam_beta1, params.adam_beta2, params.adam_epsilon)
        # Half of LoRA's matrices start as zeros, which relative steps would hardly move.
        return Adafactor(params.adafactor_relative_rate and not params.lora_rank)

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
                specs[_TEACHER + name] = described(teacher, name, spec.shape)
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
            specs[_TEACHER + name] = spec
        axes = {name: spec.model_axis for name, spec in specs.items()}
        for name, shape in self.state_shapes().items():
            weight = name.rpartition("/")[0]  # An optimizer's slot, or an average, is under it.
            if name not in specs and weight in specs and shape == specs[weight].shape:
                axes[name] = axes[weight]
        return axes

    def gradients(
        self, state: State, inputs: Rows, targets: Rows, key: Tensor, loss_pieces: int = 1
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns one micro-batch's summed loss, and its gradients times the loss scale."""
        params, scale = self.params, state.get(optim.LOSS_SCALE, 1.0)
        dtype, teacher = ops.as_dtype(params.compute_type), None
        model = self.model.for_training(dtype, params.remat)
        frozen = {name: state[name] for name in self.trainable.frozen}
        constant = frozen.keys() - self.trainable.with_new_rows
        if self.teacher:
            teacher = loss.Teacher(
                self.teacher.for_training(dtype, False),
                {name: state[_TEACHER + name] for name in self.teacher.weight_specs()},
                params.teacher_weight,
                params.teacher_temperature,
            )
        # A bound on the examples here that comes from shapes alone, as XLA needs.
        slots = ops.size(targets.ids)
        most_examples = (min if isinstance(slots, int) else ops.minimum)(
            self.global_batch_size, slots
        )
        rates = params.dropout, params.attention_dropout_rate
        dropout = Dropout(rates[0], key, most_examples, rates[1], kernel_seed=params.seed)

        def scaled_loss(trained: Weights) -> Tensor:
            weights, smoothing = self._combined({**frozen, **trained}), params.label_smoothing
            return loss.summed_loss(
                model,
                weights,
                inputs,
                targets,
                smoothing,
                dropout,
                loss_pieces,
                scale,
                constant,
                teacher,
            )

        trained = {name: state[name] for name in self.trainable.trained}
        with ops.matmul_precision(params.training_precision):
            scaled, gradients = ops.value_and_gradient(scaled_loss, trained)
        return scaled / scale, gradients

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
        summed_loss: Tensor,
        summed_gradients: Weights,
        target_tokens: Tensor,
        step: Tensor,
        learning_rate: Tensor,
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Returns what a whole step changes of the state, and the norm of its gradient.

        If the loss or the norm is not finite, the norm is NaN and the weights stay as they were.
        """
        share = 1 / (ops.cast(target_tokens, "float32") * state.get(optim.LOSS_SCALE, 1.0))
        groups = self._update_groups()
        stacks = (optim.stack(summed_gradients[name] for name in group) for group in groups)
        norm = ops.global_norm(stacks) * share
        finite = ops.isfinite(norm + summed_loss)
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
            sums = [summed_gradients[name] for name in group]
            names = self._state_of(group, sums[0].shape)
            new_state |= zip(names, update_group([state[n] for n in names], sums), strict=True)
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
        model = for_rows(step.model, layout.examples_a_row)
        self._step = step = dataclasses.replace(step, model=model, teacher=teacher)
        self._replicas, self._at_once = replicas, at_once
        self.overflow_share = self._fixed.overflow_share if self._fixed else 1.0
        slots = layout.most_target_slots(step.params.max_target_len)
        self._loss_pieces = loss.pieces_for(
            slots, model.num_ids * (1 + bool(teacher)), memory_bytes
        )
        self.state_spec = {name: Spec(shape) for name, shape in step.state_shapes().items()}
        trained = {name: self.state_spec[name] for name in step.trainable.trained}
        self.totals_spec: Totals = Spec((2,)), trained
        self.state_spec |= step.fixed_specs()
        self._most: int | None = None  # Micro-batches.
        if self._fixed:
            # Enough for a step in which no two examples share a row.
            examples = HostShare(hosts=hosts).most_of(step.global_batch_size)
            self._most = math.ceil(math.ceil(examples / self._fixed.rows) / (replicas // hosts))

    @property
    def share_spec(self) -> ReplicaBatches:
        count, fixed = self._most, self._fixed
        size = 3 * fixed.rows * (fixed.input_width + fixed.target_width) if fixed else None
        shapes = (count, size) if size else (None,), (count,), (count, 3), (), ()
        return ReplicaBatches(*(Spec(shape, "int32") for shape in shapes))

    def for_one_micro_batch(self) -> Self:
        single = copy.copy(self)
        single._most = 1
        return single

    def accumulate(self, state: State, share: ReplicaBatches, scalars: StepScalars) -> Totals:
        micro_batch = functools.partial(self._micro_batch, share)
        total, gradients = self._summed(state, micro_batch, share.count, share.number, scalars)
        return ops.stack([total, scalars.wants_to_stop]), gradients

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
        return ops.stack([total, ops.sum(scalars.wants_to_stop)]), gradients

    def _summed(
        self,
        state: State,
        micro_batch: Callable[[Tensor], list[Rows]],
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
            loss, new = self._step.gradients(read, inputs, targets, key, self._loss_pieces)
            return loss, shard_like_weights(
                {name: ops.cast(x, "float32") for name, x in new.items()}
            )

        def add(index: Tensor, total: Tensor, gradients: Weights) -> tuple[Any, ...]:
            loss, new = of_micro_batch(index)
            return index + 1, total + loss, {name: gradients[name] + x for name, x in new.items()}

        if self._most == 1:  # A replica that has none works on padding, which adds nothing.
            return of_micro_batch(0)
        zeros = {name: ops.zeros_like(state[name]) for name in self._step.trainable.trained}
        _, total, gradients = ops.while_loop(
            lambda index, *_: index < count, add, (0, 0.0, shard_like_weights(zeros)), self._at_once
        )
        return total, gradients

    def update(self, state: State, totals: Totals, scalars: StepScalars) -> tuple[State, Tensor]:
        sums, gradients = totals
        new_state, norm = self._step.update(
            state, sums[0], gradients, scalars.target_tokens, scalars.step, scalars.learning_rate
        )
        return new_state, ops.stack([sums[0], norm, sums[1]])

    def _micro_batch(self, share: ReplicaBatches, index: Tensor) -> list[Rows]:
        if fixed := self._fixed:
            data, start = ops.take(share.data, index, 0), 0
            rows, widths = fixed.rows, [fixed.input_width, fixed.target_width]
        else:
            data, start, shape = share.data, share.starts[index], share.shapes[index]
            rows, widths = shape[0], [shape[1], shape[2]]
        sides = []
        for width in widths:
            end = start + 3 * rows * width
            side = ops.reshape(data[start:end], [3, rows, width])
            sides.append(Rows(side[0], side[1], side[2]))
            start = end
        return sides

    def _joined(self, shares: ReplicaBatches, index: Tensor) -> list[Rows]:
        """Returns one micro-batch with the rows of every replica's."""
        sides = ops.map_rows(lambda share: self._micro_batch(share, index), shares)
        # Dropout draws a mask for each segment number, so those of each replica follow the last's.
        before_Rx1x1 = ops.exclusive_cumsum(ops.max(sides[0].segments, (1, 2)))[:, None, None]
        numbered = [
            side._replace(segments=ops.where(side.segments > 0, side.segments + before_Rx1x1, 0))
            for side in sides
        ]
        return [
            Rows(*(ops.by_rows(ops.reshape(x, [-1, x.shape[2]])) for x in side))
            for side in numbered
        ]


class TrainState:
    """Everything that training changes, and the frozen weights and the teacher's beside it."""

    def __init__(
        self,
        step: Step,
        device: Device,
        initial: InitialCheckpoint | None = None,
        resume: ResumeState | None = None,
        teacher: Weights | None = None,
    ) -> None:
        trained, frozen = step.trainable.trained, step.trainable.frozen
        specs, shapes = trained | frozen, step.state_shapes()
        if resume:
            # A resume may turn averaging or float16 on, which adds state that was not saved.
            optional = {*optim.INITIAL_LOSS_SCALE, *(name + store.AVERAGE for name in specs)}
            resume.require((shapes.keys() - optional) | frozen.keys())

        def first_value(name: str) -> np.ndarray:
            if resume and name in resume.bundle.shapes:
                return resume.bundle.read(name).astype(np.float32, copy=False)
            if name.endswith(store.AVERAGE):
                return first_value(name.removesuffix(store.AVERAGE))
            if name.endswith(NEW_ROWS):
                return first_value(name.removesuffix(NEW_ROWS))[last_rows(shapes[name])].copy()
            if name not in specs:
                return np.full(shapes[name], optim.INITIAL_LOSS_SCALE.get(name, 0), np.float32)
            # Keyed by name, so a weight starts the same whatever else the model holds.
            rng = np.random.default_rng([step.params.seed, zlib.crc32(name.encode())])
            if initial and (value := initial.weight(name, step.model, rng)) is not None:
                return value
            return np.asarray(specs[name].initializer(rng, specs[name].shape), np.float32)

        # What every checkpoint records of the weights that it leaves out.
        self._constants: dict[str, np.ndarray] = {}
        self.unsaved_base: dict[str, Tensor] = {}
        model_axes = step.model_axes()
        saves_base = device.saves and not (resume and resume.bundle.frozen)

        def first_values() -> Iterator[tuple[str, np.ndarray]]:
            """Yields one at a time, so that no host holds more of a sharded state than its own."""
            yield from ((name, first_value(name)) for name in shapes)
            for name, spec in step.fixed_specs().items():
                if name in frozen:
                    value, key = first_value(name), store.BASE_CHECKSUM
                    if saves_base:
                        self.unsaved_base[name] = device.to_save(value, model_axes[name])
                else:
                    assert teacher
                    value, key = teacher[name.removeprefix(_TEACHER)], store.TEACHER_CHECKSUM
                self._constants[key] = store.checksum([value], self._constants.get(key, 0))
                yield name, value.astype(_TYPES[spec.dtype], copy=False)

        self.variables = device.variables(first_values(), model_axes)
        if frozen and resume:
            resume.check_base(self._constants[store.BASE_CHECKSUM])
        if self.unsaved_base:
            self.unsaved_base[store.OWN_CHECKSUM] = self._constants[store.BASE_CHECKSUM]
        if step.params.lora_rank:
            self._constants[store.LORA_SCALE] = np.array(step.lora_scale)
        self._names, self._weight_names = list(shapes), list(trained)
        self.model, self._step, self._device = step.model, step, device
        self.trains_all = not frozen
        self._loop: tuple[Layout, Loop] | None = None
        self.averaged = step.params.weight_averaging_decay > 0
        self.step = resume.step if resume else 0
        # The original saved no place in the data, so its runs go on from where ours would be.
        at_full_batches = self.step * step.global_batch_size
        self.examples_seen = resume.examples_seen(at_full_batches) if resume else 0

    def loop(self, layout: Layout, eager: bool = False) -> Loop:
        """Returns the engine's loop over this state. It is compiled again only for a new layout."""
        if not self._loop or self._loop[0] != layout:
            device = self._device
            sizes = device.replicas, device.tasks_at_once, len(device.hosts), device.memory_bytes
            replica = Replica(self._step, layout, *sizes)
            self._loop = layout, self.variables.loop(replica, eager)
        return self._loop[1]

    def weights_to_evaluate(self) -> dict[str, Tensor]:
        """Only if it `trains_all`, since frozen weights may be rounded or lack LoRA's sum."""
        suffix = store.AVERAGE if self.averaged else ""
        return {name: self.variables.value(name + suffix) for name in self._weight_names}

    def is_finite(self) -> bool:
        """Tells whether the weights' squares are finite, since the next step computes those."""
        return self.variables.squares_are_finite(self._weight_names)

    def snapshot(self, counters: Mapping[str, float]) -> dict[str, Tensor]:
        """Returns a checkpoint's tensors in this host's memory, which later steps leave alone."""
        return {
            store.STEP: np.array(self.step, np.int64),
            store.EXAMPLES_SEEN: np.array(self.examples_seen, np.int64),
            **{store.PROGRESS + k: np.array(v, np.float64) for k, v in counters.items() if v},
            **self._constants,
            **self.variables.on_host(self._names),
        }

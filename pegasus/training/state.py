"""The state that the steps change: its first values, and its snapshots for checkpoints."""

import zlib
from collections.abc import Iterator, Mapping

import ml_dtypes
import numpy as np

from pegasus import optim
from pegasus.backend.checkpoints import AVERAGE
from pegasus.backend.device import Device
from pegasus.backend.loop import Loop
from pegasus.backend.ops import Tensor
from pegasus.checkpoints import store
from pegasus.checkpoints.initial import InitialCheckpoint
from pegasus.checkpoints.resume import ResumeState
from pegasus.data.packing import Layout
from pegasus.models.interface import Weights
from pegasus.models.trainable import NEW_ROWS, last_rows
from pegasus.training.step import TEACHER, Replica, Step

_TYPES = {"float32": np.float32, "bfloat16": ml_dtypes.bfloat16}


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
            optional = {*optim.INITIAL_LOSS_SCALE, *(name + AVERAGE for name in specs)}
            resume.require((shapes.keys() - optional) | frozen.keys())

        def first_value(name: str) -> np.ndarray:
            if resume and name in resume.bundle.shapes:
                return resume.bundle.read(name).astype(np.float32, copy=False)
            if name.endswith(AVERAGE):
                return first_value(name.removesuffix(AVERAGE))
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
                    value, key = teacher[name.removeprefix(TEACHER)], store.TEACHER_CHECKSUM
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
        self.objective, self.trains_all = step.objective, not frozen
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
        suffix = AVERAGE if self.averaged else ""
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

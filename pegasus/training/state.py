"""Everything that training changes, and that a checkpoint therefore holds."""

import zlib
from collections.abc import Mapping

import numpy as np

from pegasus.backend import tf
from pegasus.checkpoints import bundles
from pegasus.checkpoints.origin import Origin
from pegasus.models.interface import WeightSpec
from pegasus.training import adafactor


class TrainState:
    def __init__(
        self,
        specs: Mapping[str, WeightSpec],
        origin: Origin,
        seed: int,
        global_batch_size: int,
        averaged: bool = False,
    ) -> None:
        slots = {
            slot: shape
            for name, spec in specs.items()
            for slot, shape in adafactor.slot_shapes(name, spec.shape).items()
        }
        origin.require([*specs, *slots])
        bundle = origin.bundle

        def first_value(name: str) -> np.ndarray:
            if bundle and name in bundle.shapes and (origin.resumes or name in specs):
                return bundle.read(name).astype(np.float32, copy=False)
            if name in slots:
                return np.zeros(slots[name], np.float32)
            # Keyed by name, so a weight starts the same whatever else the model holds.
            rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
            return specs[name].initializer(rng, specs[name].shape)

        self.weight_names = list(specs)
        self.variables = {name: tf.Variable(first_value(name)) for name in [*specs, *slots]}
        self._suffix = bundles.AVERAGE if averaged else ""
        for name in specs if averaged else ():
            saved = bundle and origin.resumes and name + bundles.AVERAGE in bundle.shapes
            start = first_value(name + bundles.AVERAGE) if saved else self.variables[name].numpy()
            self.variables[name + bundles.AVERAGE] = tf.Variable(start)
        step = origin.counter(bundles.STEP)
        self.step = tf.Variable(step, dtype=tf.int64)
        # The original kept no place in the data, so its runs go on from where ours would be.
        self.examples_seen = origin.counter(bundles.EXAMPLES_SEEN, step * global_batch_size)

    def weights_to_evaluate(self) -> dict[str, tf.Tensor]:
        return {name: self.variables[name + self._suffix].value() for name in self.weight_names}

    def is_finite(self) -> bool:
        """Looks at squares, since a weight whose square overflows ruins the next step as well."""
        weights = (self.variables[name] for name in self.weight_names)
        return all(np.isfinite(tf.nn.l2_loss(weight)) for weight in weights)

    def tensors(self) -> dict[str, tf.Tensor]:
        return {
            bundles.STEP: self.step.value(),
            bundles.EXAMPLES_SEEN: tf.constant(self.examples_seen, tf.int64),
            **{name: variable.value() for name, variable in self.variables.items()},
        }

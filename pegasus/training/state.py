"""Everything that training changes, and that a checkpoint therefore holds."""

import zlib
from collections.abc import Mapping

import numpy as np

from pegasus.backend import tf
from pegasus.checkpoints import bundles
from pegasus.checkpoints.origin import Origin
from pegasus.training import loss_scale
from pegasus.training.step import Step


class TrainState:
    def __init__(self, step: Step, origin: Origin, strategy: tf.distribute.Strategy) -> None:
        specs, shapes, bundle = step.model.weight_specs(), step.state_shapes(), origin.bundle
        # A resume may turn averaging or float16 on, and so bring state that was not saved.
        optional = {*loss_scale.FIRST_VALUES, *(name + bundles.AVERAGE for name in specs)}
        origin.require(shapes.keys() - optional)

        def first_value(name: str) -> np.ndarray:
            if bundle and name in bundle.shapes and (origin.resumes or name in specs):
                return bundle.read(name).astype(np.float32, copy=False)
            if name.endswith(bundles.AVERAGE):
                return first_value(name.removesuffix(bundles.AVERAGE))
            if name not in specs:
                return np.full(shapes[name], loss_scale.FIRST_VALUES.get(name, 0), np.float32)
            # Keyed by name, so a weight starts the same whatever else the model holds.
            rng = np.random.default_rng([step.params.seed, zlib.crc32(name.encode())])
            return np.asarray(specs[name].initializer(rng, specs[name].shape), np.float32)

        with strategy.scope():
            self.variables = {name: tf.Variable(first_value(name)) for name in shapes}
        self._strategy, self._weight_names = strategy, list(specs)
        self.averaged = step.params.weight_averaging_decay > 0
        self.step = origin.counter(bundles.STEP)
        # The original kept no place in the data, so its runs go on from where ours would be.
        self.examples_seen = origin.counter(
            bundles.EXAMPLES_SEEN, self.step * step.global_batch_size
        )

    def weights_to_evaluate(self) -> dict[str, tf.Tensor]:
        suffix = bundles.AVERAGE if self.averaged else ""
        return {name: self._value(name + suffix) for name in self._weight_names}

    def is_finite(self) -> bool:
        """Looks at squares, since a weight whose square overflows ruins the next step as well."""
        return all(np.isfinite(tf.nn.l2_loss(self._value(name))) for name in self._weight_names)

    def snapshot(self, progress: Mapping[str, float]) -> dict[str, tf.Tensor]:
        """Returns a checkpoint's tensors in this host's memory, which later steps leave alone."""
        values = {name: self._value(name) for name in self.variables}
        with tf.device("CPU"):
            counts = {k: tf.constant(v, tf.float64) for k, v in progress.items() if v}
            return {
                bundles.STEP: tf.constant(self.step, tf.int64),
                bundles.EXAMPLES_SEEN: tf.constant(self.examples_seen, tf.int64),
                **{bundles.PROGRESS + name: count for name, count in counts.items()},
                **{name: tf.identity(value) for name, value in values.items()},
            }

    def _value(self, name: str) -> tf.Tensor:
        return self._strategy.experimental_local_results(self.variables[name])[0].value()

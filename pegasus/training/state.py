"""Everything that training changes, and that a checkpoint therefore holds."""

import zlib
from collections.abc import Mapping

import numpy as np

from pegasus.backend.device import Device
from pegasus.backend.ops import Tensor
from pegasus.checkpoints import bundles
from pegasus.checkpoints.origin import Origin
from pegasus.optim import loss_scale
from pegasus.training.step import Step


class TrainState:
    def __init__(self, step: Step, origin: Origin, device: Device) -> None:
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

        self.variables = device.variables((name, first_value(name)) for name in shapes)
        self._names, self._weight_names = list(shapes), list(specs)
        self.averaged = step.params.weight_averaging_decay > 0
        self.step = origin.counter(bundles.STEP)
        # The original kept no place in the data, so its runs go on from where ours would be.
        self.examples_seen = origin.counter(
            bundles.EXAMPLES_SEEN, self.step * step.global_batch_size
        )

    def weights_to_evaluate(self) -> dict[str, Tensor]:
        suffix = bundles.AVERAGE if self.averaged else ""
        return {name: self.variables.value(name + suffix) for name in self._weight_names}

    def is_finite(self) -> bool:
        """Looks at squares, since a weight whose square overflows ruins the next step as well."""
        return self.variables.squares_are_finite(self._weight_names)

    def snapshot(self, progress: Mapping[str, float]) -> dict[str, Tensor]:
        """Returns a checkpoint's tensors in this host's memory, which later steps leave alone."""
        return {
            bundles.STEP: np.array(self.step, np.int64),
            bundles.EXAMPLES_SEEN: np.array(self.examples_seen, np.int64),
            **{bundles.PROGRESS + k: np.array(v, np.float64) for k, v in progress.items() if v},
            **self.variables.on_host(self._names),
        }

"""Runs a model once over many short texts, which are packed into rows."""

from collections.abc import Callable, Sequence

import numpy as np

from pegasus.backend import ops
from pegasus.backend.device import Device
from pegasus.backend.ops import Spec, Tensor
from pegasus.backend.pool import DevicePool
from pegasus.data import packing
from pegasus.inference.decoders import ResultCache, key_of
from pegasus.models.architectures import for_device
from pegasus.models.interface import Model, Rows, Weights
from pegasus.params.schema import Params

_TARGET_SLOTS = 64

# Takes the model, its weights, the inputs and the targets. It returns something for each slot.
Pass = Callable[[Model, Weights, Rows, Rows], Tensor]


class PackedModel:
    def __init__(
        self,
        model: Model,
        params: Params,
        device: Device,
        weights: Weights,
        specs: dict[str, Spec],
        one_pass: Pass,
    ) -> None:
        """Casts each of the `weights` to the type that its spec has."""
        # A fused kernel would have to know how many texts a row holds.
        model = for_device(model, params.replace(attention="plain"), device)
        with ops.using(device.engine):
            weights = {name: ops.cast(w, specs[name].dtype) for name, w in weights.items()}
        self._pool = DevicePool(device, weights)
        self._layout = device.padded_layout(params, _TARGET_SLOTS)

        def of_arrays(weights: Weights, *sides: Tensor) -> Tensor:
            inputs, targets = (Rows(side[0], side[1], side[2]) for side in sides)
            return one_pass(model, weights, inputs, targets)

        side = Spec((3, None, None), "int32")
        self._pass = device.compile(of_arrays, specs, side, side)

    def of_inputs(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Returns each input's part of a pass whose results are for the input slots."""
        return self._parts(inputs, [], 0, self._run)

    def of_targets(
        self, inputs: Sequence[np.ndarray], start: Sequence[int], cached: ResultCache
    ) -> list[np.ndarray]:
        """Gives each input the target `start` and one more slot, and returns their results."""

        def run(weights: Weights, batch: packing.MicroBatch) -> np.ndarray:
            return np.array(cached(key_of(*batch), lambda: self._run(weights, batch).tolist()))

        return self._parts(inputs, start, 1, run)

    def _run(self, weights: Weights, batch: packing.MicroBatch) -> np.ndarray:
        return np.asarray(self._pass(weights, *batch))

    def _parts(
        self,
        inputs: Sequence[np.ndarray],
        start: Sequence[int],
        side: int,
        run: Callable[[Weights, packing.MicroBatch], np.ndarray],
    ) -> list[np.ndarray]:
        # Packing changes the order. No slot reads a target's last id, so that holds its number.
        examples = [packing.Example(ids, np.array([*start, n])) for n, ids in enumerate(inputs)]
        batches, numbers = self._layout.pack(examples), []
        for ids, segments, positions in (batch.targets for batch in batches):
            is_last = (segments > 0) & (positions == len(start))
            numbers.append(ids[is_last])
            ids[is_last] = 0
        parts: dict[int, np.ndarray] = {}
        for batch, own, slots in zip(batches, numbers, self._pool.map(run, batches), strict=True):
            segments = batch[side][1].ravel()
            parts |= {number: slots[segments == at] for at, number in enumerate(own, 1)}
        return [parts[number] for number in range(len(inputs))]

"""Runs the search on a device: groups inputs by length, and drops them as they finish."""

import functools
import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from pegasus.backend import tf
from pegasus.data.packing import rung
from pegasus.decoding.search import Search, State
from pegasus.devices.device import Device
from pegasus.models.dropout import Dropout
from pegasus.models.interface import Cache, Rows, Weights, weight_signature

_LEAST_WIDTH = 32
_LEAST_ROOM = 8


class Decoder:
    """Traces once, whatever weights and inputs it is given.

    XLA compiles for each shape, so there a batch keeps its size and only its width varies.
    """

    def __init__(
        self, search: Search, device: Device, batch_size: int, slots: int, most_steps: int
    ) -> None:
        """`slots` input tokens are encoded at a time, and a call chooses up to `most_steps` ids."""
        self._search, self._device = search, device
        self._batch_size, self._slots, self._most_steps = batch_size, slots, most_steps
        weights = weight_signature(search.model)
        lengths = tf.TensorSpec([None], tf.int32)
        ids = tf.TensorSpec([None, None], tf.int32)
        self._encode = device.compile(self._projections, weights, ids, lengths)
        projections = [
            tf.TensorSpec([None, heads, None, depth])
            for _, heads, _, depth in (output.shape for output in self._encode.structured_outputs)
        ]
        memory = Cache(projections, tf.TensorSpec([None, 1, None], tf.bool))
        self._start = device.compile(search.start, memory, tf.TensorSpec([None], tf.int64))
        state = tf.nest.map_structure(tf.TensorSpec.from_tensor, self._start.structured_outputs)
        position = tf.TensorSpec([], tf.int32)
        self._advance = device.compile(
            self._in_room, weights, state._replace(past=projections), *[position] * 3
        )

    def decode(
        self,
        weights: Weights,
        inputs: Sequence[np.ndarray],
        on_progress: Callable[[int], object] = lambda count: None,
    ) -> np.ndarray:
        """Returns [inputs, max_decode_len], zero after the EOS. Reports each batch's size."""
        outputs = np.zeros((len(inputs), self._search.settings.max_decode_len), np.int32)
        # Longest first, so that too little memory shows at once.
        order = sorted(range(len(inputs)), key=lambda number: -len(inputs[number]))
        batches = [
            order[at : at + self._batch_size] for at in range(0, len(order), self._batch_size)
        ]
        work = functools.partial(self._decode_batch, dict(weights))
        decoded = self._device.map(work, ([inputs[number] for number in b] for b in batches))
        for numbers, ids in zip(batches, decoded, strict=True):
            outputs[numbers] = ids[: len(numbers)]
            on_progress(len(numbers))
        return outputs

    def _decode_batch(self, weights: Weights, inputs: list[np.ndarray]) -> np.ndarray:
        search, length = self._search, self._search.settings.max_decode_len
        if self._device.xla:
            inputs = inputs + inputs[-1:] * (self._batch_size - len(inputs))
        # From the content and not the place, so that a sample is the same in any company.
        keys = [search.settings.seed << 32 | zlib.crc32(ids.tobytes()) for ids in inputs]
        state = self._start(self._memory(weights, inputs), tf.constant(keys, tf.int64))
        outputs = np.zeros((len(inputs), length), np.int32)
        rows, position = np.arange(len(inputs)), 0
        while True:
            room = length if self._device.xla else min(rung(position + 1, _LEAST_ROOM), length)
            end = min(room, position + self._most_steps)
            state = self._advance(weights, state, *map(tf.constant, (room, position, end)))
            outputs[rows], position, settled = search.result(state), end, state.settled_B.numpy()
            if settled.all():
                return outputs
            # A power of two, to keep the shapes few.
            needed = 1 << (int(np.count_nonzero(~settled)) - 1).bit_length()
            if needed < len(rows) and not self._device.xla:
                kept = np.argsort(settled, kind="stable")[:needed]
                state = tf.nest.map_structure(functools.partial(tf.gather, indices=kept), state)
                rows = rows[kept]

    def _memory(self, weights: Weights, inputs: list[np.ndarray]) -> Cache:
        parts = [self._encode(weights, *_padded(group)) for group in self._groups(inputs)]
        width = parts[0][0].shape[2]

        def widened(part: tf.Tensor) -> tf.Tensor:
            return tf.pad(part, [[0, 0], [0, 0], [0, width - part.shape[2]], [0, 0]])

        projections = [tf.concat(list(map(widened, same)), 0) for same in zip(*parts, strict=True)]
        visible = np.arange(width) < np.array([len(ids) for ids in inputs])[:, None, None]
        return Cache(projections, tf.constant(visible))

    def _groups(self, inputs: list[np.ndarray]) -> Iterator[list[np.ndarray]]:
        """Splits a batch, longest first, into what the encoder takes at a time."""
        if self._device.xla:
            yield inputs
            return
        for width, alike in itertools.groupby(inputs, lambda ids: rung(len(ids), _LEAST_WIDTH)):
            rest = list(alike)
            while rest:
                count = 1 << max(min(self._slots // width, len(rest)), 1).bit_length() - 1
                yield rest[:count]
                rest = rest[count:]

    def _projections(self, weights: Weights, ids: tf.Tensor, lengths: tf.Tensor) -> Any:
        positions = tf.broadcast_to(tf.range(tf.shape(ids)[1]), tf.shape(ids))
        inputs = Rows(ids, tf.cast(positions < lengths[:, None], tf.int32), positions)
        model = self._search.model
        return model.project_memory(weights, model.encode(weights, inputs, Dropout()), inputs)

    def _in_room(
        self, weights: Weights, state: State, room: tf.Tensor, first: tf.Tensor, end: tf.Tensor
    ) -> State:
        return self._search.advance(weights, self._search.with_room(state, room), first, end)


def _padded(inputs: list[np.ndarray]) -> tuple[tf.Tensor, tf.Tensor]:
    width = rung(len(inputs[0]), _LEAST_WIDTH)
    ids = [np.pad(row, (0, width - len(row))) for row in inputs]
    return tf.constant(np.array(ids), tf.int32), tf.constant(list(map(len, inputs)))

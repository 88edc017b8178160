"""Two ways to run the search on a batch of inputs, which come longest first."""

import functools
import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from pegasus import backend
from pegasus.backend import ops
from pegasus.backend.device import Device
from pegasus.backend.ops import Spec, Tensor
from pegasus.backend.spread import Spread
from pegasus.data.packing import rung
from pegasus.decoding.search import Search, State
from pegasus.models.interface import Cache, Weights, weight_signature
from pegasus.params.schema import Params

_LEAST_WIDTH = 32
_LEAST_ROOM = 8
_IDS, _LENGTHS, _KEYS = Spec((None, None), "int32"), Spec((None,), "int32"), Spec((None,), "int32")


class Decoder(Protocol):
    """Traced once, whatever weights and inputs it is given."""

    def __call__(self, weights: Weights, inputs: list[np.ndarray]) -> np.ndarray:
        """Returns [inputs, max_decode_len], zero after the EOS."""


def for_device(search: Search, device: Device, params: Params) -> Decoder:
    return (_Static if device.xla else _Staged)(search, device, params)


class _Static:
    """For XLA, which compiles for each shape: a program for each width, and on a TPU just one."""

    def __init__(self, search: Search, device: Device, params: Params) -> None:
        self._search, self._rows = search, params.examples_at_once
        self._width = params.max_input_len if device.kind == "TPU" else None
        weights = weight_signature(search.model)
        self._whole = device.compile(search.whole, weights, _IDS, _LENGTHS, _KEYS)

    def __call__(self, weights: Weights, inputs: list[np.ndarray]) -> np.ndarray:
        filled = inputs + inputs[-1:] * (self._rows - len(inputs))
        ids = self._whole(weights, *_padded(filled, self._width), _keys(self._search, filled))
        return np.asarray(ids)[: len(inputs)]


class _Staged:
    """Does no work on padding: the cache grows in stages, and settled inputs leave between them.

    That takes a graph that serves any shape, which only TensorFlow without XLA has.
    """

    def __init__(self, search: Search, device: Device, params: Params) -> None:
        self._search, self._slots = search, device.slots(params)
        self._most_steps = device.options.iterations_per_loop
        weights = weight_signature(search.model)
        self._remember = device.compile(search.remember, weights, _IDS, _LENGTHS)
        shapes = (output.shape for output in _outputs(self._remember).projections)
        projections = [Spec((None, heads, None, depth)) for _, heads, _, depth in shapes]
        memory = Cache(projections, Spec((None, 1, None), "bool"))
        self._start = device.compile(search.start, memory, _KEYS)
        self._map = backend.tf.nest.map_structure
        state = self._map(lambda x: Spec(tuple(x.shape), x.dtype.name), _outputs(self._start))
        position = Spec((), "int32")
        self._advance = device.compile(
            self._in_room, weights, state._replace(past=projections), *[position] * 3
        )

    def __call__(self, weights: Weights, inputs: list[np.ndarray]) -> np.ndarray:
        search, length = self._search, self._search.settings.max_decode_len
        state = self._start(self._memory(weights, inputs), _keys(search, inputs))
        outputs = np.zeros((len(inputs), length), np.int32)
        rows, position = np.arange(len(inputs)), 0
        while True:
            room = min(rung(position + 1, _LEAST_ROOM), length)
            end = min(room, position + self._most_steps)
            state = self._advance(weights, state, *map(np.int32, (room, position, end)))
            outputs[rows], position, settled = search.result(state), end, state.settled_B.numpy()
            if settled.all():
                return outputs
            # A power of two, to keep the shapes few.
            needed = 1 << (int(np.count_nonzero(~settled)) - 1).bit_length()
            if needed < len(rows):
                kept = np.argsort(settled, kind="stable")[:needed]
                state = self._map(functools.partial(ops.take, indices=kept, axis=0), state)
                rows = rows[kept]

    def _memory(self, weights: Weights, inputs: list[np.ndarray]) -> Cache:
        parts = [self._remember(weights, *_padded(group)) for group in self._groups(inputs)]
        width = parts[0].visible.shape[2]

        def widened(part: Tensor) -> Tensor:
            padding = [[0, 0]] * part.ndim
            padding[2] = [0, width - part.shape[2]]
            return ops.pad(part, padding)

        joined: Cache = self._map(lambda *same: ops.concatenate([*map(widened, same)], 0), *parts)
        return joined

    def _groups(self, inputs: list[np.ndarray]) -> Iterator[list[np.ndarray]]:
        """Splits a batch into what the encoder takes at a time."""
        for width, alike in itertools.groupby(inputs, lambda ids: rung(len(ids), _LEAST_WIDTH)):
            rest = list(alike)
            while rest:
                count = 1 << (max(min(self._slots // width, len(rest)), 1).bit_length() - 1)
                yield rest[:count]
                rest = rest[count:]

    def _in_room(
        self, weights: Weights, state: State, room: Tensor, first: Tensor, end: Tensor
    ) -> State:
        return self._search.advance(weights, self._search.with_room(state, room), first, end)


def _outputs(traced: Any) -> Any:
    return traced.structured_outputs


def _padded(inputs: list[np.ndarray], width: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    width = width or rung(len(inputs[0]), _LEAST_WIDTH)
    ids = [np.pad(row, (0, width - len(row))) for row in inputs]
    return np.array(ids, np.int32), np.array(list(map(len, inputs)), np.int32)


def _keys(search: Search, inputs: list[np.ndarray]) -> np.ndarray:
    """From the content and not the place, so that a sample is the same in any company."""
    keys = [zlib.crc32(ids.tobytes(), search.settings.seed) for ids in inputs]
    return np.array(keys, np.uint32).view(np.int32)


def decode_all(
    decoder: Decoder,
    spread: Spread,
    inputs: Sequence[np.ndarray],
    batch_size: int,
    on_progress: Callable[[int], object] = lambda count: None,
) -> list[np.ndarray]:
    """Returns each input's ids, after decoding those of like length together."""
    # Longest first, so that too little memory shows at once.
    order = sorted(range(len(inputs)), key=lambda number: -len(inputs[number]))
    batches = [order[at : at + batch_size] for at in range(0, len(order), batch_size)]
    outputs: dict[int, np.ndarray] = {}
    decoded = spread.map(decoder, ([inputs[number] for number in batch] for batch in batches))
    for numbers, ids in zip(batches, decoded, strict=True):
        outputs.update(zip(numbers, ids, strict=True))
        on_progress(len(numbers))
    return [outputs[number] for number in range(len(inputs))]

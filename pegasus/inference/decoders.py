"""Runs the search on batches of ids, in the way that suits the device."""

import dataclasses
import functools
import hashlib
import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from pegasus.backend import ops
from pegasus.backend.device import Device
from pegasus.backend.ops import Spec, Tensor
from pegasus.backend.pool import DevicePool
from pegasus.checkpoints.trained import TrainedModel
from pegasus.data.packing import bucket_size
from pegasus.inference.diverse_search import DiverseSearch
from pegasus.inference.search import Search, State
from pegasus.models.architectures import decoding_signature, for_device, for_rows, with_padded_table
from pegasus.models.interface import Cache, Model, Weights
from pegasus.params.schema import Params

_LEAST_WIDTH = 32
_LEAST_ROOM = 8
IDS_AT_ONCE = 8
_IDS, _LENGTHS, _KEYS = Spec((None, None), "int32"), Spec((None,), "int32"), Spec((None,), "int32")


class Decoded(NamedTuple):
    """The results of a search, best first. For a batch, each has one more axis in front."""

    ids: np.ndarray  # [results, max_decode_len], zero after the EOS.
    scores: np.ndarray


# Takes a key and the work that gives its value, and may return that of an earlier start instead.
ResultCache = Callable[[str, Callable[[], Any]], Any]


# Decodes one batch, whose inputs come longest first. Each `draw` samples differently.
Decode = Callable[..., Decoded]


class Decoder(Protocol):
    """What writes summaries: our search, or CTranslate2's."""

    precision: str
    compiled_widths: Sequence[int]  # An input's length for each program that it may compile.

    def weights_of(self, opened: Any) -> Weights:
        """Returns the weights of a model like the first one, as `__call__` takes them."""

    def __call__(self, weights: Weights, inputs: list[np.ndarray], draw: int = 0) -> Decoded: ...


class SearchDecoder:
    """Implements `Decoder`. It is traced once, and serves any weights of the model."""

    def __init__(
        self, model: Model, params: Params, device: Device, results: int, diversity: float = 0.0
    ) -> None:
        search = Search.from_params(for_rows(for_device(model, params, device), 1), params, results)
        if diversity:
            search = DiverseSearch(**vars(search), penalty=diversity)
        self._decode, self.precision = make_decoder(search, device, params), params.matmul_precision
        lengths = range(params.global_slots + 1, params.input_width + 1) if device.xla else ()
        self.compiled_widths: Sequence[int] = list(
            {bucket_size(length, _LEAST_WIDTH): length for length in lengths}.values()
        )
        self._specs, self._engine = (
            decoding_signature(search.model, params.compute_type),
            device.engine,
        )

    def weights_of(self, opened: TrainedModel) -> Weights:
        """Casts the matrices once, where each step of the search would cast them again."""
        with ops.using(self._engine):
            return {
                name: w if (dtype := self._specs[name].dtype) == "float32" else ops.cast(w, dtype)
                for name, w in opened.weights.items()
            }

    def __call__(self, weights: Weights, inputs: list[np.ndarray], draw: int = 0) -> Decoded:
        return self._decode(weights, inputs, draw)


def key_of(*values: np.ndarray | int) -> str:
    lists = [np.asarray(value).tolist() for value in values]
    return hashlib.sha256(repr(lists).encode()).hexdigest()


def with_result_cache(decoder: Decode, cached: ResultCache) -> Decode:
    def decode(weights: Weights, inputs: list[np.ndarray], draw: int = 0) -> Decoded:
        key = key_of(draw, *inputs)
        parts = cached(key, lambda: [part.tolist() for part in decoder(weights, inputs, draw)])
        return Decoded(*map(np.array, parts))

    return decode


def make_decoder(search: Search, device: Device, params: Params) -> Decode:
    return (_StaticDecoder if device.xla else _StagedDecoder)(search, device, params)


def whole_search(search: Search, device: Device) -> Callable[..., tuple[Tensor, Tensor]]:
    """Returns `Search.ranked` in the form that suits the device's compiler."""
    if device.kind == "GPU":  # It waits for the host whenever it must decide if a loop goes on.
        search = dataclasses.replace(search, ids_at_once=IDS_AT_ONCE)
    return lambda weights, *inputs: search.ranked(with_padded_table(search.model, weights), *inputs)


class _StaticDecoder:
    """The decoder for XLA. It compiles one program for each input width, and on a TPU only one."""

    def __init__(self, search: Search, device: Device, params: Params) -> None:
        self._search, self._rows = search, params.examples_at_once * device.replicas_in_a_call
        self._width = params.input_width if device.kind == "TPU" else None
        weights = decoding_signature(search.model, params.compute_type)
        self._whole = device.compile(
            whole_search(search, device),
            weights,
            _IDS,
            _LENGTHS,
            _KEYS,
            precision=params.matmul_precision,
        )

    def __call__(self, weights: Weights, inputs: list[np.ndarray], draw: int = 0) -> Decoded:
        filled = inputs + inputs[-1:] * (self._rows - len(inputs))
        keys = _keys(self._search, filled, draw)
        parts = self._whole(weights, *_padded(filled, self._width), keys)
        return Decoded(*(np.asarray(part)[: len(inputs)] for part in parts))


class _StagedDecoder:
    """A decoder that skips padding: its cache grows in stages, and finished inputs leave early.

    This needs a graph that takes any shape, which only TensorFlow without XLA has.
    """

    def __init__(self, search: Search, device: Device, params: Params) -> None:
        self._search, self._slots = search, device.slots(params)
        self._most_steps = device.options.iterations_per_loop
        weights = decoding_signature(search.model, params.compute_type)
        compile_: Any = functools.partial(device.compile, precision=params.matmul_precision)
        self._encode = compile_(search.encode_inputs, weights, _IDS, _LENGTHS)
        projections = [
            Spec((None, output.shape[1], None, output.shape[3]), output.dtype.name)
            for output in self._encode.structured_outputs.projections
        ]
        memory = Cache(projections, Spec((None, 1, None), "bool"))
        self._start = compile_(search.start, memory, _IDS, _LENGTHS, _KEYS)
        state = ops.map_structure(
            lambda x: Spec(tuple(x.shape), x.dtype.name), self._start.structured_outputs
        )
        position = Spec((), "int32")
        self._advance = compile_(
            self._in_room, weights, state._replace(past=projections), *[position] * 3
        )

    def __call__(self, weights: Weights, inputs: list[np.ndarray], draw: int = 0) -> Decoded:
        search, length = self._search, self._search.settings.max_decode_len
        memory, keys = self._memory(weights, inputs), _keys(search, inputs, draw)
        state = self._start(memory, *_padded(inputs), keys)
        ids = np.zeros((len(inputs), search.results, length), np.int32)
        scores = np.zeros(ids.shape[:2], np.float32)
        rows, position = np.arange(len(inputs)), 0
        while True:
            room = min(bucket_size(position + 1, _LEAST_ROOM), length)
            end = min(room, position + self._most_steps)
            state = self._advance(weights, state, *map(np.int32, (room, position, end)))
            ids[rows], scores[rows] = search.result(state)
            position, settled = end, np.asarray(state.settled_B)
            if settled.all():
                return Decoded(ids, scores)
            # A power of two, to keep the shapes few.
            needed = 1 << (int(np.count_nonzero(~settled)) - 1).bit_length()
            if needed < len(rows):
                kept = np.argsort(settled, kind="stable")[:needed]
                state = ops.map_structure(functools.partial(ops.take, indices=kept, axis=0), state)
                rows = rows[kept]

    def _memory(self, weights: Weights, inputs: list[np.ndarray]) -> Cache:
        parts = [self._encode(weights, *_padded(group)) for group in self._groups(inputs)]
        width = parts[0].visible.shape[2]

        def widened(part: Tensor) -> Tensor:
            padding = [[0, 0]] * part.ndim
            padding[2] = [0, width - part.shape[2]]
            return ops.pad(part, padding)

        joined: Cache = ops.map_structure(
            lambda *same: ops.concatenate([*map(widened, same)], 0), *parts
        )
        return joined

    def _groups(self, inputs: list[np.ndarray]) -> Iterator[list[np.ndarray]]:
        """Splits a batch into what the encoder takes at a time."""
        for width, alike in itertools.groupby(
            inputs, lambda ids: bucket_size(len(ids), _LEAST_WIDTH)
        ):
            rest = list(alike)
            while rest:
                count = 1 << (max(min(self._slots // width, len(rest)), 1).bit_length() - 1)
                yield rest[:count]
                rest = rest[count:]

    def _in_room(
        self, weights: Weights, state: State, room: Tensor, first: Tensor, end: Tensor
    ) -> State:
        return self._search.advance(weights, self._search.with_room(state, room), first, end)


def _padded(inputs: list[np.ndarray], width: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    width = width or bucket_size(len(inputs[0]), _LEAST_WIDTH)
    ids = [np.pad(row, (0, width - len(row))) for row in inputs]
    return np.array(ids, np.int32), np.array(list(map(len, inputs)), np.int32)


def _keys(search: Search, inputs: list[np.ndarray], draw: int) -> np.ndarray:
    """Returns each input's key for sampling. It depends on the ids, and not on the batch."""
    keys = [zlib.crc32(ids.tobytes() + bytes(draw), search.settings.seed) for ids in inputs]
    return np.array(keys, np.uint32).view(np.int32)


def decode_all(
    decoder: Decode,
    pool: DevicePool,
    inputs: Sequence[np.ndarray],
    batch_size: int,
    on_progress: Callable[[int], object] = lambda count: None,
) -> list[Decoded]:
    """Returns each input's results, after decoding those of like length together."""
    # Longest first, so that too little memory shows at once.
    order = sorted(range(len(inputs)), key=lambda number: -len(inputs[number]))
    batches = [order[at : at + batch_size] for at in range(0, len(order), batch_size)]
    outputs: dict[int, Decoded] = {}
    decoded = pool.map_over_hosts(decoder, [[inputs[n] for n in batch] for batch in batches])
    for numbers, results in zip(batches, decoded, strict=True):
        outputs.update(zip(numbers, map(Decoded, *results), strict=True))
        on_progress(len(numbers))
    return [outputs[number] for number in range(len(inputs))]

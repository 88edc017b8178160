"""Turns texts into summaries: batches them by length, runs the search, and restores the order."""

import dataclasses
import functools
import hashlib
import itertools
import logging
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from pegasus import backend
from pegasus.backend import ops
from pegasus.backend.device import Device, DevicePool
from pegasus.backend.hosts import Hosts
from pegasus.backend.ops import Spec, Tensor
from pegasus.checkpoints.loading import TrainedModel
from pegasus.data.packing import bucket_size
from pegasus.data.tokenizing import ExampleEncoder, Side
from pegasus.errors import UserError
from pegasus.inference import chunking
from pegasus.inference.search import IMPOSSIBLE, Search, State
from pegasus.models.architectures import for_device
from pegasus.models.interface import Cache, Weights, weight_signature
from pegasus.params.schema import Params
from pegasus.terminal import Progress

_log = logging.getLogger(__name__)

# Sorting this many by length leaves little padding, and still lets the results flow.
_BATCHES_AT_ONCE = 32
_MEMORY_FIX = "Lower micro_batch_size, beam_size, max_input_len or max_decode_len."
_MOST_COUNTED = 10**6  # Of the ids that an input loses.


class Candidate(NamedTuple):
    summary: str
    score: float


class Prediction(NamedTuple):
    text: str
    input_truncated: bool
    hit_length_cap: bool
    ids_cut: int = 0
    chunked: bool = False
    candidates: Sequence[Candidate] = ()  # If they were asked for. The first has the text.


class Decoded(NamedTuple):
    """The results of a search, best first. For a batch, each has one more axis in front."""

    ids: np.ndarray  # [results, max_decode_len], zero after the EOS.
    scores: np.ndarray


# Takes a key and the work that gives its value, and may return that of an earlier start instead.
Remember = Callable[[str, Callable[[], Any]], Any]


class Predictor:
    """Compiles the search once, and can then summarize with any weights of the model."""

    def __init__(
        self, trained: TrainedModel, device: Device, candidates: int = 0, hosts: Hosts | None = None
    ) -> None:
        params = trained.params
        _warn_of_idle_params(params)
        check_candidates(candidates, params)
        self._vocabulary = trained.vocabulary
        self._encoder = ExampleEncoder.from_params(params, trained.vocabulary, masks=False)
        self._asked_length = params.asked_length
        if params.length_bucket_size and not params.bucket_decode_len:
            _log.info("Asking for %d ids. bucket_decode_len changes that.", self._asked_length)
        self._device, self._hosts = device, hosts
        self._batch_size = params.examples_at_once * device.replicas_in_a_call
        model = for_device(trained.model, params, device)
        search = Search.from_params(model, params, candidates)
        self._decoder = make_decoder(search, device, params)
        # A lone beam gives its candidates by sampling several times.
        self._candidates, self._draws = candidates, max(candidates, 1) // search.results
        replicas = (
            device.replicas if hosts or device.options.is_sharded else len(device.own_replicas)
        )
        self.window = _BATCHES_AT_ONCE * params.examples_at_once * replicas
        self._chunks = params.long_inputs == "chunk"
        # An EOS that was forced is one that the summary had not come to.
        self._free_ids = params.max_decode_len - params.force_eos

    def predict(
        self,
        weights: Weights,
        texts: Iterable[Side],
        counts: "LengthCounts",
        on_progress: Callable[[int], object] = lambda count: None,
        remember: Remember | None = None,
    ) -> Iterator[Prediction]:
        """Yields a prediction for each text, in order. A blank text gets an empty summary."""
        pool, rest = DevicePool(self._device, weights, self._hosts), iter(texts)
        decoder = _remembering(self._decoder, remember) if remember else self._decoder
        predict = functools.partial(self._predict, decoder, pool)
        while window := list(itertools.islice(rest, self.window)):
            with self._device.failures_explained(_MEMORY_FIX):
                inputs = self._shortened(predict, window) if self._chunks else window
                predictions = predict(inputs, on_progress, self._draws)
            for given, read, prediction in zip(window, inputs, predictions, strict=True):
                prediction = prediction._replace(chunked=given != read)
                counts.add(prediction)
                yield prediction

    def _predict(
        self,
        decoder: "Decoder",
        pool: DevicePool,
        texts: Sequence[Side],
        on_progress: Callable[[int], object],
        draws: int = 1,
    ) -> list[Prediction]:
        encoded = {
            at: self._encoder.encode_input(text, self._asked_length, _MOST_COUNTED)
            for at, text in enumerate(texts)
            if not isinstance(text, str) or text.strip()
        }
        inputs = [ids for ids, _ in encoded.values()]
        drawn = [
            decode_all(
                functools.partial(decoder, draw=draw),
                pool,
                inputs,
                self._batch_size,
                on_progress if draw == draws - 1 else lambda count: None,
            )
            for draw in range(draws)
        ]
        on_progress(len(texts) - len(inputs))
        predictions = [Prediction("", False, False)] * len(texts)
        for (at, (_, cut)), *outputs in zip(encoded.items(), *drawn, strict=True):
            found = [result for output in outputs for result in zip(*output, strict=True)]
            found = sorted(found, key=lambda result: -result[1]) if draws > 1 else found
            each = [Candidate(self._vocabulary.decode(ids), float(score)) for ids, score in found]
            capped = self._vocabulary.eos_id not in found[0][0][: self._free_ids]
            # Rules such as top_k can leave fewer ways to go on than there are beams.
            possible = [c for c in each[: self._candidates] if c.score > IMPOSSIBLE / 2]
            predictions[at] = Prediction(each[0].summary, cut > 0, capped, cut, False, possible)
        return predictions

    def _shortened(self, predict: Callable[..., list[Prediction]], sides: list[Side]) -> list[Side]:
        """Leaves alone the documents of pre-training, which are ids with gaps."""

        def summarize(parts: list[str]) -> list[str]:
            with Progress("part", len(parts), fleeting=True) as progress:
                return [each.text for each in predict(parts, progress.add)]

        texts, encoder = [side for side in sides if isinstance(side, str)], self._encoder
        short = iter(chunking.shortened(texts, encoder.room, encoder.text_length, summarize))
        return [next(short) if isinstance(side, str) else side for side in sides]


@dataclasses.dataclass
class LengthCounts:
    """Counts the inputs that were too long, and the summaries that reached max_decode_len."""

    inputs: int = 0
    truncated: int = 0
    capped: int = 0
    ids_cut: int = 0
    chunked: int = 0

    def add(self, prediction: Prediction) -> None:
        self.inputs += 1
        self.truncated += prediction.input_truncated
        self.capped += prediction.hit_length_cap
        self.ids_cut += prediction.ids_cut
        self.chunked += prediction.chunked

    def describe(self, params: Params) -> str:
        text = (
            f"{self.truncated:,} of {self.inputs:,} inputs were truncated "
            f"(max_input_len={params.max_input_len}), and {self.capped:,} summaries hit the length "
            f"cap (max_decode_len={params.max_decode_len})."
        )
        if self.chunked:
            text += f" {self.chunked:,} inputs were summarized in parts."
        if self.truncated:
            share = self.ids_cut / (self.ids_cut + self.truncated * params.max_input_len)
            fix = "Lower max_decode_len" if self.chunked else "Set long_inputs=chunk"
            text += f" Truncation cut {self.ids_cut:,} ids, {share:.0%} of those inputs."
            text += f" {fix} to read all of each."
        return text


def check_candidates(count: int, params: Params) -> None:
    if count > params.beam_size and not (params.beam_size == 1 and params.temperature):
        raise UserError(
            f"{count} candidates need as many beams, and beam_size is {params.beam_size}. Set "
            f"beam_size={count}, or sample with beam_size=1 and a temperature above 0."
        )


def _warn_of_idle_params(params: Params) -> None:
    if params.beam_size > 1:
        return
    if params.beam_min or params.beam_max > 0:
        _log.warning(
            "beam_min and beam_max do nothing at beam_size=1. min_decode_len and max_decode_len "
            "are hard limits at any size."
        )
    if (params.top_k or params.top_p) and not params.temperature:
        _log.warning("top_k and top_p do nothing at temperature=0. Set temperature=1 to sample.")


_LEAST_WIDTH = 32
_LEAST_ROOM = 8
_IDS, _LENGTHS, _KEYS = Spec((None, None), "int32"), Spec((None,), "int32"), Spec((None,), "int32")


class Decoder(Protocol):
    """Decodes one batch, whose inputs come longest first. It is traced only once."""

    def __call__(self, weights: Weights, inputs: list[np.ndarray], draw: int = 0) -> Decoded:
        """Each `draw` samples differently."""


def _remembering(decoder: Decoder, remember: Remember) -> Decoder:
    def decode(weights: Weights, inputs: list[np.ndarray], draw: int = 0) -> Decoded:
        key = hashlib.sha256(repr([draw, *(ids.tolist() for ids in inputs)]).encode()).hexdigest()
        parts = remember(key, lambda: [part.tolist() for part in decoder(weights, inputs, draw)])
        return Decoded(*map(np.array, parts))

    return decode


def make_decoder(search: Search, device: Device, params: Params) -> Decoder:
    return (_StaticDecoder if device.xla else _StagedDecoder)(search, device, params)


class _StaticDecoder:
    """The decoder for XLA. It compiles one program for each input width, and on a TPU only one."""

    def __init__(self, search: Search, device: Device, params: Params) -> None:
        self._search, self._rows = search, params.examples_at_once * device.replicas_in_a_call
        self._width = params.input_width if device.kind == "TPU" else None
        weights = weight_signature(search.model)
        self._whole = device.compile(search.ranked, weights, _IDS, _LENGTHS, _KEYS)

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

    def __call__(self, weights: Weights, inputs: list[np.ndarray], draw: int = 0) -> Decoded:
        search, length = self._search, self._search.settings.max_decode_len
        state = self._start(self._memory(weights, inputs), _keys(search, inputs, draw))
        ids = np.zeros((len(inputs), search.results, length), np.int32)
        scores = np.zeros(ids.shape[:2], np.float32)
        rows, position = np.arange(len(inputs)), 0
        while True:
            room = min(bucket_size(position + 1, _LEAST_ROOM), length)
            end = min(room, position + self._most_steps)
            state = self._advance(weights, state, *map(np.int32, (room, position, end)))
            ids[rows], scores[rows] = search.result(state)
            position, settled = end, state.settled_B.numpy()
            if settled.all():
                return Decoded(ids, scores)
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


def _outputs(traced: Any) -> Any:
    return traced.structured_outputs


def _padded(inputs: list[np.ndarray], width: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    width = width or bucket_size(len(inputs[0]), _LEAST_WIDTH)
    ids = [np.pad(row, (0, width - len(row))) for row in inputs]
    return np.array(ids, np.int32), np.array(list(map(len, inputs)), np.int32)


def _keys(search: Search, inputs: list[np.ndarray], draw: int) -> np.ndarray:
    """Returns each input's key for sampling. It depends on the ids, and not on the batch."""
    keys = [zlib.crc32(ids.tobytes() + bytes(draw), search.settings.seed) for ids in inputs]
    return np.array(keys, np.uint32).view(np.int32)


def decode_all(
    decoder: Callable[[Weights, list[np.ndarray]], Decoded],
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

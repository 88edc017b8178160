"""Turns texts into summaries: batches them by length, runs the search, and restores the order."""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np

from pegasus.backend.device import Device
from pegasus.backend.hosts import Hosts
from pegasus.backend.pool import DevicePool
from pegasus.checkpoints.ctranslate2 import ExportedModel
from pegasus.checkpoints.trained import OpenModel, TrainedModel
from pegasus.data.tokenizing import ExampleEncoder, Side
from pegasus.errors import UserError
from pegasus.inference import chunking
from pegasus.inference.ctranslate2 import CTranslate2Decoder
from pegasus.inference.decoders import (
    Decode,
    Decoded,
    Decoder,
    ResultCache,
    SearchDecoder,
    decode_all,
    with_result_cache,
)
from pegasus.inference.reranking import Reranker
from pegasus.inference.search import IMPOSSIBLE
from pegasus.models.interface import Weights
from pegasus.params.schema import Params
from pegasus.terminal import Progress

_log = logging.getLogger(__name__)

# Sorting this many by length leaves little padding, and still lets the results flow.
_BATCHES_AT_ONCE = 32
_MEMORY_FIX = "Lower micro_batch_size, beam_size, max_input_len or max_decode_len."
_WORD = "Hello."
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


class Predictor:
    """Compiles the search once, and can then summarize with any weights of the model."""

    def __init__(
        self,
        trained: OpenModel,
        device: Device,
        candidates: int = 0,
        hosts: Hosts | None = None,
        diversity: float = 0.0,
    ) -> None:
        """With a `diversity`, the beams are those of `DiverseSearch`."""
        params = device.resolved(trained.params)
        _warn_of_idle_params(params, scored=candidates > 0 or bool(params.rerank))
        check_candidates(candidates, params)
        self._vocabulary = trained.vocabulary
        self._encoder = ExampleEncoder.from_params(params, trained.vocabulary, masks=False)
        self._asked_length = params.asked_length
        if params.length_bucket_size and not params.bucket_decode_len:
            _log.info("Asking for %d ids. bucket_decode_len changes that.", self._asked_length)
        self._device, self._hosts = device, hosts
        self.batch_size = params.examples_at_once * device.replicas_in_a_call
        # A lone beam gives its candidates by sampling several times.
        self._candidates, self._reranked = candidates, params.reranked
        wanted = max(candidates, params.reranked, 1)
        results = wanted if params.beam_size > 1 else 1
        self._draws = wanted // results
        self._reranker = Reranker(params, device) if params.rerank else None
        if isinstance(trained, ExportedModel):
            self._decoder: Decoder = CTranslate2Decoder(trained.place, params, device, results)
        else:
            self._decoder = SearchDecoder(
                cast(TrainedModel, trained).model, params, device, results, diversity
            )
        self.precision = self._decoder.precision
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
        cached: ResultCache | None = None,
    ) -> Iterator[Prediction]:
        """Yields a prediction for each text, in order. A blank text gets an empty summary."""
        pool, rest = DevicePool(self._device, weights, self._hosts), iter(texts)
        decoder = with_result_cache(self._decoder, cached) if cached else self._decoder
        predict = functools.partial(self._predict, decoder, pool)
        while window := list(itertools.islice(rest, self.window)):
            with self._device.failures_explained(_MEMORY_FIX):
                inputs = self._shortened(predict, window) if self._chunks else window
                predictions = predict(inputs, on_progress, self._draws, window, cached)
            for given, read, prediction in zip(window, inputs, predictions, strict=True):
                prediction = prediction._replace(chunked=given != read)
                counts.add(prediction)
                yield prediction

    def warm_up(self, weights: Weights) -> None:
        """Loads and compiles all that an input of any length needs."""
        pool = DevicePool(self._device, weights, self._hosts)
        with self._device.failures_explained(_MEMORY_FIX):
            self._predict(self._decoder, pool, [_WORD], lambda count: None, self._draws, [_WORD])
            one = self._encoder.encode_input(_WORD, self._asked_length)[0]
            inputs = [np.resize(one, width) for width in self._decoder.compiled_widths]
            decode_all(self._decoder, pool, inputs, 1)

    def weights_of(self, trained: OpenModel) -> Weights:
        """Returns what `predict` takes, for the first model or another checkpoint of it."""
        with self._device.failures_explained(_MEMORY_FIX):
            return self._decoder.weights_of(trained)

    def _predict(
        self,
        decoder: Decode,
        pool: DevicePool,
        texts: Sequence[Side],
        on_progress: Callable[[int], object],
        draws: int = 1,
        originals: Sequence[Side] = (),
        cached: ResultCache | None = None,
    ) -> list[Prediction]:
        """Reranks against the `originals`, from which chunking has made the `texts`."""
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
                self.batch_size,
                on_progress if draw == draws - 1 else lambda count: None,
            )
            for draw in range(draws)
        ]
        on_progress(len(texts) - len(inputs))
        found = {at: self._possible(outputs) for at, *outputs in zip(encoded, *drawn, strict=True)}
        if self._reranker and originals and found:
            inputs_read = [self._as_text(originals[at]) for at in found]
            summaries = [[c.summary for c, _ in own[: self._reranked]] for own in found.values()]
            places = self._reranker.best(
                inputs_read, summaries, cached or (lambda key, work: work())
            )
            for own, place in zip(found.values(), places, strict=True):
                own.insert(0, own.pop(place))
        predictions = [Prediction("", False, False)] * len(texts)
        for at, own in found.items():
            (best, is_capped), cut = own[0], encoded[at][1]
            kept = [c for c, _ in own[: self._candidates] if c.score > IMPOSSIBLE / 2]
            predictions[at] = Prediction(best.summary, cut > 0, is_capped, cut, False, kept)
        return predictions

    def _possible(self, outputs: Sequence[Decoded]) -> list[tuple[Candidate, bool]]:
        """Returns an input's candidates, the likeliest first, each with whether it hit the cap."""
        found = [result for output in outputs for result in zip(*output, strict=True)]
        found = sorted(found, key=lambda result: -result[1]) if len(outputs) > 1 else found
        if self.precision == "float16" and not found[0][1] > IMPOSSIBLE / 2:
            raise UserError(
                "The model's values overflow float16, so it can write no summary. Set "
                "precision=auto or precision=float32."
            )
        # Rules such as top_k can leave fewer ways to go on than there are beams.
        found = found[:1] + [result for result in found[1:] if result[1] > IMPOSSIBLE / 2]
        vocabulary = self._vocabulary
        return [
            (
                Candidate(vocabulary.decode(ids), float(score)),
                vocabulary.eos_id not in ids[: self._free_ids],
            )
            for ids, score in found
        ]

    def _as_text(self, side: Side) -> str:
        return side if isinstance(side, str) else self._vocabulary.decode(side)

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


def _warn_of_idle_params(params: Params, scored: bool) -> None:
    if params.beam_size > 1:
        return
    idle = {"beam_early_stopping", "unfinished_beams_compete"}
    idle |= set() if scored else {"beam_alpha", "beam_start"}
    if "beam_size" not in params.assigned and (idle := idle & params.assigned):
        _log.warning("%s does nothing at beam_size=1. Raise beam_size.", min(idle))
    if params.beam_min or params.beam_max > 0:
        _log.warning(
            "beam_min and beam_max do nothing at beam_size=1. min_decode_len and max_decode_len "
            "are hard limits at any size."
        )
    if (params.top_k or params.top_p) and not params.temperature:
        _log.warning("top_k and top_p do nothing at temperature=0. Set temperature=1 to sample.")

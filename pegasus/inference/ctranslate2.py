"""Decodes with CTranslate2, in place of our own search."""

import ctypes
import importlib.metadata
from collections.abc import Sequence
from typing import Any

import numpy as np

from pegasus import environment
from pegasus.backend.device import Device
from pegasus.checkpoints.ctranslate2 import WEIGHTS, CTranslate2Export
from pegasus.errors import UserError
from pegasus.inference.decoders import Decoded
from pegasus.inference.search import IMPOSSIBLE
from pegasus.models.interface import Weights
from pegasus.models.pegasus import stored_positions
from pegasus.params.schema import Params
from pegasus.text.vocabulary import SpecialIds

_CUBLAS = "libcublas.so.12"
# On a GPU, CTranslate2 applies top_p to at most 8,192 ids. It also holds the top_k ids in 48 KB of
# shared memory, at 8 bytes each.
_MOST_FOR_TOP_P, _MOST_TOP_K = 8192, 4096


def decoding_options(params: Params, tokens: Sequence[str], for_gpu: bool) -> dict[str, Any]:
    """Returns the keywords for `Translator.translate_batch`, or for `Generator.generate_batch`.

    Those `for_gpu` work on a CPU too.
    """
    most, num_ids = max(params.max_decode_len - params.force_eos, 1), len(tokens)
    lengths = {"max_length": most, "min_length": min(params.min_decode_len, most)}
    options: dict[str, Any] = {
        "beam_size": params.beam_size,
        "length_penalty": params.beam_alpha,
        "no_repeat_ngram_size": params.no_repeat_ngram_size,
        "repetition_penalty": params.repetition_penalty,
    }
    if params.is_decoder_only:
        options |= lengths | {"include_prompt_in_result": False}
    else:
        options |= {name.replace("_", "_decoding_"): size for name, size in lengths.items()}
        options["max_input_length"] = params.max_input_len
    if len(ends := SpecialIds.from_params(params).ends) > 1:
        options["end_token"] = [tokens[id_] for id_ in ends]
    if params.temperature:
        top_k = params.top_k if params.top_k < num_ids else 0  # Either way, all ids are kept.
        if for_gpu and not top_k and 0 < params.top_p < 1 and num_ids > _MOST_FOR_TOP_P:
            top_k = _MOST_TOP_K
        options |= {"sampling_temperature": params.temperature, "sampling_topk": top_k}
        options["sampling_topp"] = params.top_p or 1.0
    return options


def check_sampling(params: Params) -> None:
    """CTranslate2 draws two candidates for each beam, and crashes if top_k leaves fewer ids."""
    least = 2 * params.beam_size
    if params.temperature and params.beam_size > 1 and 1 < params.top_k < least:
        raise UserError(
            f"To sample with beam_size={params.beam_size}, CTranslate2 needs top_k of {least} or "
            "more. Raise top_k, or set beam_size=1."
        )


class CTranslate2Decoder:
    """Implements `decoders.Decoder`."""

    compiled_widths: Sequence[int] = ()

    def __init__(
        self, export: CTranslate2Export, params: Params, device: Device, results: int
    ) -> None:
        _check(export, params, device)
        self.precision = export.precision
        library = environment.require_extra("ctranslate2", "ctranslate2", f"Running {export}")
        self._params, self._results, self._tokens = params, results, export.tokens
        self._ids = {token: id_ for id_, token in enumerate(self._tokens)}
        self._options = decoding_options(params, self._tokens, device.kind == "GPU")
        self._options |= {"num_hypotheses": results, "return_scores": True}
        # One worker for each task that a `DevicePool` has under way.
        places: dict[str, Any] = {
            "inter_threads": device.batches_at_once,
            "intra_threads": max(environment.usable_cores() // device.batches_at_once, 1),
        }
        if device.kind == "GPU":
            load_cublas()
            places = {"device": "cuda", "device_index": list(range(len(device.descriptions)))}
        with export.repository.reading(WEIGHTS):
            kind = library.Generator if params.is_decoder_only else library.Translator
            self._model = kind(str(export.directory), **places)

    def weights_of(self, opened: object) -> Weights:
        return {}  # The library has read them.

    def __call__(self, weights: Weights, inputs: list[np.ndarray], draw: int = 0) -> Decoded:
        params = self._params
        ids = np.zeros((len(inputs), self._results, params.max_decode_len), np.int32)
        scores = np.full(ids.shape[:2], IMPOSSIBLE, np.float32)
        batch = [[self._tokens[id_] for id_ in own] for own in inputs]
        for row, (hypotheses, own_scores) in enumerate(self._searched(batch)):
            scores[row, : len(own_scores)] = own_scores
            for rank, tokens in enumerate(hypotheses):
                found = [*map(self._ids.__getitem__, tokens), params.eos_id][: ids.shape[2]]
                ids[row, rank, : len(found)] = found
        return Decoded(ids, scores)

    def _searched(self, batch: list[list[str]]) -> list[tuple[list[list[str]], list[float]]]:
        if self._params.is_decoder_only:
            return [
                (r.sequences, r.scores) for r in self._model.generate_batch(batch, **self._options)
            ]
        first = self._params.forced_first_id
        starts = [[self._tokens[first]]] * len(batch) if first >= 0 else None
        options = self._options | {"max_input_length": 0}  # The inputs are cut already.
        return [
            (r.hypotheses, r.scores) for r in self._model.translate_batch(batch, starts, **options)
        ]


def load_cublas() -> None:
    """CTranslate2 asks for the library by name, and does not look where pip has put it."""
    packages = importlib.metadata.distributions(name="nvidia-cublas-cu12")
    found = (f.locate() for package in packages for f in package.files or () if f.name == _CUBLAS)
    try:
        ctypes.CDLL(str(next(found, _CUBLAS)))
    except OSError as error:
        raise UserError(
            f"On a GPU, CTranslate2 needs the cuBLAS of CUDA 12 ({error}). Run `pip install "
            "nvidia-cublas-cu12`, or pass --device=cpu."
        ) from None


def _check(export: CTranslate2Export, params: Params, device: Device) -> None:
    check_sampling(params)
    if device.kind == "TPU" or device.options.is_sharded or device.options.cpu_replicas > 1:
        raise UserError(
            f"CTranslate2 runs {export} whole, on a CPU or on GPUs. Remove --use_tpu, --sharding, "
            "--model_shards and --cpu_replicas, or name the run."
        )
    if (
        device.kind == "GPU"
        and params.temperature
        and _MOST_TOP_K < params.top_k < len(export.tokens)
    ):
        raise UserError(
            f"On a GPU, CTranslate2 takes top_k up to {_MOST_TOP_K}. Lower it, set it to 0 for all "
            "ids, or pass --device=cpu."
        )
    most = stored_positions(export.params)
    if (
        params.reads("learned_positions")
        and max(params.max_input_len, params.max_decode_len) > most
    ):
        raise UserError(
            f"{export} has {most} positions. Lower max_input_len and max_decode_len, or export "
            "the run again with those."
        )

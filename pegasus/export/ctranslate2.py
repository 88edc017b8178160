"""A model for CTranslate2, which its own library lays out, quantizes and saves."""

import logging
import pathlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from ctranslate2 import specs

from pegasus.checkpoints.trained import TrainedModel
from pegasus.export import consumers
from pegasus.inference.ctranslate2 import check_sampling, decoding_options
from pegasus.models.architectures import converters
from pegasus.models.encoder_decoder import EMBEDDING
from pegasus.params.schema import DEPTHS, Params
from pegasus.text.prompt import Prompt
from pegasus.text.vocabulary import Vocabulary

_log = logging.getLogger(__name__)

_ACTIVATIONS = {"relu": "RELU", "gelu": "GELU", "gelu_tanh": "GELUTanh", "silu": "SWISH"}


def check(params: Params, vocabulary: Vocabulary) -> None:
    consumers.check(params, vocabulary)
    check_sampling(params.for_evaluation())
    converters()[params.model_name].ctranslate2_options(params)


def write(trained: TrainedModel, directory: pathlib.Path, name: str) -> None:
    params, vocabulary = trained.params, trained.vocabulary
    if params.beam_size > 1:
        _log.info(
            "CTranslate2 has a beam search of its own, so some summaries will differ. To score "
            "those, pass the export to `pegasus evaluate` as --model_dir."
        )
    spec = _SpecBuilder(trained.weights).build(params)
    tokens = vocabulary.tokens()
    config = spec.config
    config.bos_token = tokens[vocabulary.special.start]
    if params.is_decoder_only:
        spec.register_vocabulary(tokens)
    else:
        spec.register_source_vocabulary(tokens)
        spec.register_target_vocabulary(tokens)
        config.decoder_start_token = config.bos_token
    config.eos_token, config.unk_token = tokens[vocabulary.eos_id], tokens[vocabulary.unknown_id]
    config.layer_norm_epsilon = params.layer_norm_epsilon
    spec.validate()
    spec.optimize("int8" if name.endswith("int8") else "float32")
    spec.save(str(directory))
    consumers.write_tokenizer(params, vocabulary, directory)
    settings: dict[str, Any] = {
        "prefix": consumers.prefix(params, vocabulary),
        "options": decoding_options(params, tokens, for_gpu=True),
    }
    if vocabulary.has_prompt:
        form = Prompt.from_params(params, vocabulary).form
        settings |= {"prefix": form.before + settings["prefix"], "suffix": form.after}
    if (first := vocabulary.special.forced_first) >= 0:
        settings["target_prefix"] = [tokens[first]]
    consumers.write_json(directory / "summarize.json", settings)


class _SpecBuilder:
    """Fills in the layers that all architectures share. The weights show which parts there are."""

    def __init__(self, weights: Mapping[str, Any]) -> None:
        self._weights = weights

    def build(self, params: Params) -> Any:
        converter = converters()[params.model_name]
        kind, depth = specs.TransformerSpec, tuple(params[name] for name in DEPTHS)
        if params.is_decoder_only:
            kind, depth = specs.TransformerDecoderModelSpec, depth[1]
        spec = kind.from_config(
            depth,
            params.num_heads,
            activation=getattr(specs.Activation, _ACTIVATIONS[params.activation]),
            **converter.ctranslate2_options(params),
        )
        spec.decoder.embeddings.weight = self._get(EMBEDDING)
        self._stack(spec.decoder, "decoder")
        if not params.is_decoder_only:
            spec.encoder.embeddings[0].weight = spec.decoder.embeddings.weight
            self._stack(spec.encoder, "encoder")
        converter.fill_ctranslate2(spec, params, self._get)
        return spec

    def _stack(self, spec: Any, stack: str) -> None:
        self._norm(getattr(spec, "layernorm_embedding", None) or spec.layer_norm, stack)
        for number, layer in enumerate(spec.layer):
            scope = f"{stack}/layer_{number}"
            self._attention(layer.self_attention, f"{scope}/self_attention", ["qkv"])
            if f"{scope}/memory_attention/q_proj/kernel" in self._weights:
                self._attention(layer.attention, f"{scope}/memory_attention", ["q", "kv"])
            self._feed_forward(layer.ffn, f"{scope}/ffn")

    def _attention(self, spec: Any, scope: str, fused: list[str]) -> None:
        self._norm(spec.layer_norm, scope)
        for linear, names in zip(spec.linear, [*fused, ["output"]], strict=True):
            self._linear(linear, *(f"{scope}/{name}_proj" for name in names))

    def _feed_forward(self, spec: Any, scope: str) -> None:
        self._norm(spec.layer_norm, scope)
        is_gated = f"{scope}/gate/kernel" in self._weights
        self._linear(spec.linear_0, f"{scope}/{'gate' if is_gated else 'dense'}")
        if is_gated:
            self._linear(spec.linear_0_noact, f"{scope}/dense")
        self._linear(spec.linear_1, f"{scope}/dense_1")

    def _linear(self, spec: Any, *scopes: str) -> None:
        kernels = [self._get(f"{scope}/kernel") for scope in scopes]
        spec.weight = np.ascontiguousarray(np.concatenate(kernels, axis=1).T)
        if f"{scopes[0]}/bias" in self._weights:
            spec.bias = np.concatenate([self._get(f"{scope}/bias") for scope in scopes])

    def _norm(self, spec: Any, scope: str) -> None:
        spec.gamma = self._get(f"{scope}/LayerNorm/gamma")
        if f"{scope}/LayerNorm/beta" in self._weights:
            spec.beta = self._get(f"{scope}/LayerNorm/beta")

    def _get(self, name: str) -> np.ndarray:
        return np.array(self._weights[name])  # A copy, since quantizing works in place.

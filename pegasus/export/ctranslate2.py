"""A model for CTranslate2, which its own library lays out, quantizes and saves."""

import pathlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from ctranslate2 import specs

from pegasus.checkpoints.trained import TrainedModel
from pegasus.export import consumers
from pegasus.hub import tokenizer_json
from pegasus.models import sinusoids
from pegasus.params.schema import Params

_ACTIVATIONS = {"relu": "RELU", "gelu": "GELU", "gelu_tanh": "GELUTanh", "silu": "SWISH"}
_EMBEDDING = "embeddings/weights"

check = consumers.check


def write(trained: TrainedModel, directory: pathlib.Path, name: str) -> None:
    params, vocabulary = trained.params, trained.vocabulary
    consumers.warn_of_the_search(params)
    spec = _Filler(params, trained.weights).spec()
    tokens = tokenizer_json.tokens(vocabulary)
    spec.register_source_vocabulary(tokens)
    spec.register_target_vocabulary(tokens)
    config = spec.config
    config.bos_token = config.decoder_start_token = tokens[vocabulary.pad_id]
    config.eos_token, config.unk_token = tokens[vocabulary.eos_id], tokens[vocabulary.unknown_id]
    config.layer_norm_epsilon = params.layer_norm_epsilon
    spec.validate()
    spec.optimize("int8" if name.endswith("int8") else "float32")
    spec.save(str(directory))
    consumers.write_tokenizer(params, vocabulary, directory)
    settings = {"prefix": consumers.prefix(params, vocabulary), "options": _options(params)}
    consumers.write_json(directory / "summarize.json", settings)


def _options(params: Params) -> dict[str, Any]:
    """Of `Translator.translate_batch`."""
    options: dict[str, Any] = {
        "beam_size": params.beam_size,
        "length_penalty": params.beam_alpha,
        "max_input_length": params.max_input_len,
        "max_decoding_length": params.max_decode_len,
        "min_decoding_length": params.min_decode_len,
        "no_repeat_ngram_size": params.no_repeat_ngram_size,
    }
    if params.temperature:
        options |= {"sampling_temperature": params.temperature, "sampling_topk": params.top_k}
        options["sampling_topp"] = params.top_p or 1.0
    return options


class _Filler:
    def __init__(self, params: Params, weights: Mapping[str, Any]) -> None:
        self._params, self._weights, self._is_t5 = params, weights, params.model_name == "t5"

    def spec(self) -> Any:
        params = self._params
        spec = specs.TransformerSpec.from_config(
            (params.num_encoder_layers, params.num_decoder_layers),
            params.num_heads,
            pre_norm=True,
            activation=getattr(specs.Activation, _ACTIVATIONS[params.activation]),
            ffn_glu=params.gated_ffn,
            relative_attention_bias=self._is_t5,
            rms_norm=self._is_t5,
        )
        encoder, decoder = spec.encoder, spec.decoder
        encoder.embeddings[0].weight = decoder.embeddings.weight = self._get(_EMBEDDING)
        self._stack(encoder, "encoder")
        self._stack(decoder, "decoder")
        output = _EMBEDDING if params.tie_embeddings else "logits/weights"
        decoder.projection.weight = self._get(output)
        if params.extra_biases:
            decoder.projection.bias = self._get("logits/bias")
        if self._is_t5 and params.tie_embeddings:
            decoder.scale_outputs = params.hidden_size**-0.5
        decoder.start_from_zero_embedding = not self._is_t5 and params.decoder_start == "zeros"
        return spec

    def _stack(self, spec: Any, stack: str) -> None:
        params = self._params
        spec.scale_embeddings = not self._is_t5 and params.scale_embeddings
        if params.learned_positions:
            spec.position_encodings.encodings = self._get(f"{stack}/positions")
        elif not self._is_t5:
            shape = sinusoids.rows_to_store(params), params.hidden_size
            spec.position_encodings.encodings = sinusoids.table(*shape, params.sinusoid_form)
        self._norm(spec.layer_norm, stack)
        for number, layer in enumerate(spec.layer):
            scope = f"{stack}/layer_{number}"
            self._attention(layer.self_attention, f"{scope}/self_attention", ["qkv"])
            if self._is_t5:
                layer.self_attention.relative_attention_bias = self._get(f"{stack}/relative_bias")
                far = np.int32(params.relative_max_distance)
                layer.self_attention.relative_attention_max_distance = far
            if stack == "decoder":
                self._attention(layer.attention, f"{scope}/memory_attention", ["q", "kv"])
            self._feed_forward(layer.ffn, f"{scope}/ffn")

    def _attention(self, spec: Any, scope: str, fused: list[str]) -> None:
        self._norm(spec.layer_norm, scope)
        for linear, names in zip(spec.linear, [*fused, ["output"]], strict=True):
            self._linear(linear, *(f"{scope}/{name}_proj" for name in names))
        if self._is_t5:
            spec.queries_scale = 1.0

    def _feed_forward(self, spec: Any, scope: str) -> None:
        self._norm(spec.layer_norm, scope)
        self._linear(spec.linear_0, f"{scope}/{'gate' if self._params.gated_ffn else 'dense'}")
        if self._params.gated_ffn:
            self._linear(spec.linear_0_noact, f"{scope}/dense")
        self._linear(spec.linear_1, f"{scope}/dense_1")

    def _linear(self, spec: Any, *scopes: str) -> None:
        kernels = [self._get(f"{scope}/kernel") for scope in scopes]
        spec.weight = np.ascontiguousarray(np.concatenate(kernels, axis=1).T)
        if f"{scopes[0]}/bias" in self._weights:
            spec.bias = np.concatenate([self._get(f"{scope}/bias") for scope in scopes])

    def _norm(self, spec: Any, scope: str) -> None:
        spec.gamma = self._get(f"{scope}/LayerNorm/gamma")
        if not self._is_t5:
            spec.beta = self._get(f"{scope}/LayerNorm/beta")

    def _get(self, name: str) -> np.ndarray:
        return np.array(self._weights[name])  # A copy, since quantizing works in place.

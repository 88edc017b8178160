"""Converts T5 to and from transformers, and to CTranslate2."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pegasus.models.interface import (
    ACTIVATIONS,
    SHARED_TABLES,
    ReadWeight,
    Tensors,
    Unsupported,
    our_activation,
    tensors_differ,
)
from pegasus.params.fields import Value
from pegasus.params.schema import Params

DEFAULTS: dict[str, dict[str, Any]] = {
    "t5": {"vocab_size": 32128, "feed_forward_proj": "relu"},
    # It is T5 1.1 with another vocabulary, and is exported as a T5.
    "mt5": {"vocab_size": 250112, "feed_forward_proj": "gated-gelu", "scale_decoder_outputs": False}
    | {"d_ff": 1024, "num_layers": 8, "num_heads": 6},
}
MODULE_PREFIX, TABLES = "", SHARED_TABLES

_HEAD = "lm_head.weight"
# Each of our params, with their field and its default.
_FIELDS: dict[str, tuple[str, Value]] = {
    "hidden_size": ("d_model", 512),
    "filter_size": ("d_ff", 2048),
    "num_heads": ("num_heads", 8),
    "head_size": ("d_kv", 64),
    "num_encoder_layers": ("num_layers", 6),
    "relative_buckets": ("relative_attention_num_buckets", 32),
    "relative_max_distance": ("relative_attention_max_distance", 128),
    "layer_norm_epsilon": ("layer_norm_epsilon", 1e-6),
}
_SUBLAYERS = {
    "encoder": {"self_attention": "SelfAttention", "ffn": "DenseReluDense"},
    "decoder": {
        "self_attention": "SelfAttention",
        "memory_attention": "EncDecAttention",
        "ffn": "DenseReluDense",
    },
}
_PROJECTIONS = {"q_proj": "q", "k_proj": "k", "v_proj": "v", "output_proj": "o"}


def architecture(config: Mapping[str, Any], tensors: Tensors) -> dict[str, Value]:
    sizes = {ours: config.get(theirs, default) for ours, (theirs, default) in _FIELDS.items()}
    form = config["feed_forward_proj"]
    # Their "gated-gelu" has always meant the approximation.
    activation = "gelu_new" if form == "gated-gelu" else form.removeprefix("gated-")
    if config.get("tie_word_embeddings") is False and _HEAD not in tensors:
        raise Unsupported("no output projection")
    return sizes | {
        "vocab_convention": "t5",
        "vocab_rows": config["vocab_size"],
        "num_decoder_layers": config.get("num_decoder_layers") or sizes["num_encoder_layers"],
        "activation": our_activation(config.get("dense_act_fn", activation)),
        "gated_ffn": form.startswith("gated-"),
        # transformers 5 calls every T5 tied, and goes by the weights.
        "tie_embeddings": _scales(config) and not tensors_differ(tensors, _HEAD, "shared.weight"),
    }


def names(params: Params) -> dict[str, str]:
    found = {"embeddings/weights": "shared.weight"}
    inner = {"gate": "wi_0", "dense": "wi_1"} if params["gated_ffn"] else {"dense": "wi"}
    for stack, sublayers in _SUBLAYERS.items():
        for number in range(getattr(params, f"num_{stack}_layers")):
            for place, (sublayer, module) in enumerate(sublayers.items()):
                ours = f"{stack}/layer_{number}/{sublayer}"
                theirs = f"{stack}.block.{number}.layer.{place}"
                found[f"{ours}/LayerNorm/gamma"] = f"{theirs}.layer_norm.weight"
                denses = inner | {"dense_1": "wo"} if sublayer == "ffn" else _PROJECTIONS
                for a, b in denses.items():
                    found[f"{ours}/{a}/kernel"] = f"{theirs}.{module}.{b}.weight"
        found[f"{stack}/LayerNorm/gamma"] = f"{stack}.final_layer_norm.weight"
        found[f"{stack}/relative_bias"] = (
            f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        )
    return found | ({} if params["tie_embeddings"] else {"logits/weights": _HEAD})


def imported(name: str, value: np.ndarray, params: Params, config: Mapping[str, Any]) -> np.ndarray:
    # Here only a tied projection is scaled, so another takes its scale in.
    is_scaled = name == "logits/weights" and _scales(config)
    return value * params.hidden_size**-0.5 if is_scaled else value


def config(params: Params, num_ids: int) -> dict[str, Any]:
    activation = ACTIVATIONS[params.activation][0]
    # The published name of the gated approximation.
    form = "gelu" if params["gated_ffn"] and activation == "gelu_new" else activation
    return {theirs: getattr(params, ours) for ours, (theirs, _) in _FIELDS.items()} | {
        "model_type": "t5",
        "architectures": ["T5ForConditionalGeneration"],
        "vocab_size": num_ids,
        "d_kv": params["head_size"] or params.hidden_size // params.num_heads,
        "num_decoder_layers": params.num_decoder_layers,
        "feed_forward_proj": "gated-" * params["gated_ffn"] + form,
        "dense_act_fn": activation,
        "dropout_rate": params.dropout,
        "tie_word_embeddings": params["tie_embeddings"],
        "scale_decoder_outputs": params["tie_embeddings"],
    }


def exported(params: Params, tensors: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return tensors


def ctranslate2_options(params: Params) -> dict[str, Any]:
    return {"ffn_glu": params["gated_ffn"], "relative_attention_bias": True, "rms_norm": True}


def fill_ctranslate2(spec: Any, params: Params, weight: ReadWeight) -> None:
    for stack in _SUBLAYERS:
        getattr(spec, stack).scale_embeddings = False
        for layer in getattr(spec, stack).layer:
            attention = layer.self_attention
            attention.relative_attention_bias = weight(f"{stack}/relative_bias")
            attention.relative_attention_max_distance = np.int32(params["relative_max_distance"])
            attention.queries_scale = 1.0
    decoder = spec.decoder
    for layer in decoder.layer:
        layer.attention.queries_scale = 1.0
    decoder.start_from_zero_embedding = False
    decoder.projection.weight = weight(
        "embeddings/weights" if params["tie_embeddings"] else "logits/weights"
    )
    if params["tie_embeddings"]:
        decoder.scale_outputs = params.hidden_size**-0.5


def _scales(config: Mapping[str, Any]) -> bool:
    return bool(config.get("scale_decoder_outputs", config.get("tie_word_embeddings", True)))

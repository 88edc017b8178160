"""Converts Llama, Qwen2 and Qwen3 to and from transformers, and to CTranslate2."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from pegasus.errors import UserError
from pegasus.models.encoder_decoder import EMBEDDING
from pegasus.models.interface import (
    ACTIVATIONS,
    ReadWeight,
    Tensors,
    Unsupported,
    our_activation,
    tensors_differ,
)
from pegasus.models.llama import OUTPUT
from pegasus.params.fields import Value
from pegasus.params.schema import Params

_LLAMA: dict[str, Any] = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
}
_QWEN = _LLAMA | {"vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32}
_QWEN |= {"max_position_embeddings": 32768}
DEFAULTS = {
    "llama": _LLAMA | {"bos_token_id": 1, "eos_token_id": 2},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
}
MODULE_PREFIX = "model."
TABLES = ("embed_tokens.weight", "lm_head.weight")

_FIELDS = {
    "hidden_size": "hidden_size",
    "filter_size": "intermediate_size",
    "num_heads": "num_attention_heads",
    "layer_norm_epsilon": "rms_norm_eps",
    "max_positions": "max_position_embeddings",
}
# Each is a setting that we do not compute, with the value at which it does nothing.
_IDLE = {
    "mlp_bias": False,
    "use_sliding_window": False,
    "rope_interleaved": False,
    "partial_rotary_factor": 1,
    "is_causal": True,
    "auto_map": {},
}
_PROJECTIONS = {"q_proj": "q_proj", "k_proj": "k_proj", "v_proj": "v_proj", "output_proj": "o_proj"}
_FEED_FORWARD = {"gate": "gate_proj", "dense": "up_proj", "dense_1": "down_proj"}
_NO_LIMIT = 2**20


def architecture(config: Mapping[str, Any], tensors: Tensors) -> dict[str, Value]:
    if set(config.get("layer_types") or ()) - {"full_attention"}:
        raise Unsupported("layer_types other than full_attention")
    if TABLES[1] not in tensors:
        raise Unsupported("no output projection")
    kind = config["model_type"]
    return sizes(config, config["hidden_act"]) | {
        "vocab_rows": config["vocab_size"],
        "num_encoder_layers": 0,
        "num_decoder_layers": config["num_hidden_layers"],
        "tie_embeddings": is_tied(config, tensors, TABLES),
        "qk_norm": kind == "qwen3",
        **({"attention_biases": "qkv"} if kind == "qwen2" else {}),
    }


def sizes(config: Mapping[str, Any], activation: str) -> dict[str, Value]:
    """Returns the params that each stack of a T5Gemma has too, under the same names."""
    rope = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    rope = {name: value for name, value in rope.items() if value is not None}
    for name, idle in _IDLE.items():
        if (value := rope.pop(name, config.get(name))) not in (None, idle):
            raise Unsupported(f"{name}={value!r:.40}")
    theta = rope.pop("rope_theta", config.get("rope_theta", 10_000))
    rope.setdefault("rope_type", rope.pop("type", "default"))
    if rope["rope_type"] in ("llama3", "yarn"):
        context = "original_max_position_embeddings"
        rope[context] = config.get(context, rope.get(context, config["max_position_embeddings"]))
    return {ours: config[theirs] for ours, theirs in _FIELDS.items()} | {
        "vocab_convention": "transformers",
        "activation": our_activation(activation),
        "head_size": config.get("head_dim") or 0,
        "num_kv_heads": config.get("num_key_value_heads") or 0,
        "attention_biases": "all" if config.get("attention_bias") else "none",
        "rope_theta": theta,
        "rope_scaling": "" if rope["rope_type"] == "default" else json.dumps(rope, sort_keys=True),
    }


def is_tied(config: Mapping[str, Any], tensors: Tensors, tables: tuple[str, ...]) -> bool:
    return bool(config["tie_word_embeddings"]) and not tensors_differ(tensors, *tables[::-1])


def names(params: Params) -> dict[str, str]:
    found = {EMBEDDING: TABLES[0], "decoder/LayerNorm/gamma": "norm.weight"}
    norms = {"self_attention": "input_layernorm", "ffn": "post_attention_layernorm"}
    for name in ("q_norm", "k_norm") if params["qk_norm"] else ():
        norms[f"self_attention/{name}"] = f"self_attn.{name}"
    for number in range(params.num_decoder_layers):
        scopes = f"decoder/layer_{number}", f"layers.{number}"
        found |= layer_names(params, *scopes, {"self_attention": "self_attn"}, norms)
    return found | ({} if params["tie_embeddings"] else {OUTPUT: TABLES[1]})


def layer_names(
    params: Params, ours: str, theirs: str, attentions: Mapping[str, str], norms: Mapping[str, str]
) -> dict[str, str]:
    found = {f"{a}/LayerNorm/gamma": f"{b}.weight" for a, b in norms.items()}
    found |= {f"ffn/{a}/kernel": f"mlp.{b}.weight" for a, b in _FEED_FORWARD.items()}
    for scope, module in attentions.items():
        for a, b in _PROJECTIONS.items():
            found[f"{scope}/{a}/kernel"] = f"{module}.{b}.weight"
            if params["attention_biases"] in ("all", "qkv" * (a != "output_proj")):
                found[f"{scope}/{a}/bias"] = f"{module}.{b}.bias"
    return {f"{ours}/{a}": f"{theirs}.{b}" for a, b in found.items()}


def imported(name: str, value: np.ndarray, params: Params, config: Mapping[str, Any]) -> np.ndarray:
    return value


def config(params: Params, num_ids: int) -> dict[str, Any]:
    kind = "Qwen3" if params["qk_norm"] else "Llama"
    if params["attention_biases"] == "qkv":
        if params["qk_norm"]:
            raise UserError(
                "transformers has no model with both qk_norm and attention_biases=qkv. Use "
                "ctranslate2."
            )
        kind = "Qwen2"
    return stack_config(params, num_ids) | {
        "model_type": kind.lower(),
        "architectures": [f"{kind}ForCausalLM"],
        "num_hidden_layers": params.num_decoder_layers,
        "hidden_act": ACTIVATIONS[params.activation][0],
    }


def stack_config(params: Params, num_ids: int) -> dict[str, Any]:
    return {theirs: params[ours] for ours, theirs in _FIELDS.items()} | {
        "vocab_size": num_ids,
        "max_position_embeddings": params["max_positions"] or _NO_LIMIT,
        "head_dim": _head_width(params),
        "num_key_value_heads": params["num_kv_heads"] or params.num_heads,
        "attention_bias": params["attention_biases"] == "all",
        "tie_word_embeddings": params["tie_embeddings"],
        # transformers 4 and 5 both read these two, as do the servers that take their files.
        "rope_theta": params["rope_theta"],
        "rope_scaling": json.loads(params["rope_scaling"] or "null"),
    }


def exported(params: Params, tensors: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {MODULE_PREFIX * (name != TABLES[1]) + name: x for name, x in tensors.items()}


def ctranslate2_options(params: Params) -> dict[str, Any]:
    from ctranslate2.specs.attention_spec import RotaryScalingType

    groups, scaling = params["num_kv_heads"], json.loads(params["rope_scaling"] or "{}")
    kinds = {None: None, "linear": RotaryScalingType.Linear, "llama3": RotaryScalingType.Llama3}
    if (kind := scaling.get("rope_type")) not in kinds:
        raise UserError(f"CTranslate2 has no rope_scaling by {kind}. Use huggingface.")
    return {
        "ffn_glu": True,
        "rms_norm": True,
        "qk_norm": params["qk_norm"],
        "head_dim": _head_width(params),
        "num_heads_kv": groups if 0 < groups < params.num_heads else None,
        "rotary_dim": _head_width(params),
        "rotary_interleave": False,
        "rotary_base": params["rope_theta"],
        "rotary_scaling_type": kinds[kind],
        "rotary_scaling_factor": scaling.get("factor", 1),
        "original_max_position_embeddings": scaling.get("original_max_position_embeddings", 0),
    }


def fill_ctranslate2(spec: Any, params: Params, weight: ReadWeight) -> None:
    scaling = json.loads(params["rope_scaling"] or "{}")
    for number, layer in enumerate(spec.decoder.layer):
        for name in ("q_norm", "k_norm") if params["qk_norm"] else ():
            scope = f"decoder/layer_{number}/self_attention/{name}"
            getattr(layer.self_attention, name).gamma = weight(f"{scope}/LayerNorm/gamma")
        for name in scaling.keys() & {"low_freq_factor", "high_freq_factor"}:
            setattr(layer.self_attention, f"rotary_{name}", np.float32(scaling[name]))
    spec.decoder.scale_embeddings = False
    spec.decoder.projection.weight = weight(EMBEDDING if params["tie_embeddings"] else OUTPUT)


def _head_width(params: Params) -> int:
    return int(params["head_size"] or params.hidden_size // params.num_heads)

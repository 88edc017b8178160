"""Converts PEGASUS to and from transformers, and to CTranslate2.

In transformers the same weights compute a slightly different function. On import, each difference
becomes a param. On export, it goes into the position tables, which transformers loads as weights.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pegasus.errors import UserError
from pegasus.models.interface import (
    ACTIVATIONS,
    SHARED_TABLES,
    ReadWeight,
    Tensors,
    Unsupported,
    our_activation,
    tensors_differ,
)
from pegasus.models.pegasus import sinusoid_table, stored_positions
from pegasus.params.fields import Value
from pegasus.params.schema import Params

_EPSILON = 1e-5  # Its config cannot change this.

_STACKS = ("encoder", "decoder")
_LOGITS_BIAS = "final_logits_bias"
_ROUNDING = 1e-4
_DEFAULTS: dict[str, Any] = {
    "vocab_size": 50265,
    "d_model": 1024,
    "encoder_layers": 12,
    "decoder_layers": 12,
    "encoder_ffn_dim": 4096,
    "decoder_ffn_dim": 4096,
    "encoder_attention_heads": 16,
    "decoder_attention_heads": 16,
    "activation_function": "gelu",
    "scale_embedding": False,
    "forced_eos_token_id": 1,
}
DEFAULTS = {"pegasus": _DEFAULTS}
MODULE_PREFIX, TABLES = "model.", SHARED_TABLES
_ATTENTIONS = {"self_attention": "self_attn", "memory_attention": "encoder_attn"}
_PROJECTIONS = {"q": "q", "k": "k", "v": "v", "output": "out"}


def architecture(config: Mapping[str, Any], tensors: Tensors) -> dict[str, Value]:
    scale = config["d_model"] ** 0.5 if config["scale_embedding"] else 1.0
    start = config.get("decoder_start_token_id") or 0
    return sizes(config, tensors) | biases(tensors) | _positions(tensors, scale, start)


def sizes(config: Mapping[str, Any], tensors: Tensors) -> dict[str, Value]:
    """Returns the params that BART and PEGASUS-X have too, under the same names."""
    for size in ("ffn_dim", "attention_heads"):
        if config[f"encoder_{size}"] != config[f"decoder_{size}"]:
            raise Unsupported(f"an encoder_{size} that differs from its decoder_{size}")
    if tensors_differ(tensors, "lm_head.weight", "shared.weight"):
        raise Unsupported("an output projection that is not its embedding")
    return {
        "vocab_convention": "transformers",
        "vocab_rows": config["vocab_size"],
        "hidden_size": config["d_model"],
        "filter_size": config["encoder_ffn_dim"],
        "num_heads": config["encoder_attention_heads"],
        "num_encoder_layers": config["encoder_layers"],
        "num_decoder_layers": config["decoder_layers"],
        "activation": our_activation(config["activation_function"]),
        "layer_norm_epsilon": _EPSILON,
        "scale_embeddings": config["scale_embedding"],
    }


def biases(tensors: Tensors) -> dict[str, Value]:
    found = (t for name, t in tensors.items() if name.endswith(("_proj.bias", _LOGITS_BIAS)))
    return {"extra_biases": any(bias.read().any() for bias in found)}


def _positions(tensors: Tensors, scale: float, start_id: int) -> dict[str, Value]:
    """Returns the position params. Tables that are not sinusoids are taken to be learned."""
    usual: dict[str, Value] = {"sinusoid_form": "transformers", "decoder_start": "pad"}
    if table_name("encoder") not in tensors:
        return usual
    encoder, decoder = (tensors[table_name(stack)].read() for stack in _STACKS)
    starts = {"pad": 0, "zeros": scale * tensors["shared.weight"].read()[start_id]}
    for form in ("transformers", "pegasus"):
        table = sinusoid_table(len(encoder), encoder.shape[1], form)
        for start, cancelled in starts.items():
            pairs = [(encoder, table), (decoder[1:], table[1:]), (decoder[0] + cancelled, table[0])]
            if all(np.allclose(found, wanted, 0, _ROUNDING) for found, wanted in pairs):
                return {"sinusoid_form": form, "decoder_start": start}
    return usual | {"learned_positions": len(encoder)}


def names(params: Params, stack_norm: str = "layer_norm") -> dict[str, str]:
    found = {"embeddings/weights": "shared.weight"}

    def add_norm(ours: str, theirs: str) -> None:
        found[f"{ours}/LayerNorm/gamma"] = f"{theirs}.weight"
        found[f"{ours}/LayerNorm/beta"] = f"{theirs}.bias"

    def add_dense(ours: str, theirs: str, has_bias: bool = True) -> None:
        found[f"{ours}/kernel"] = f"{theirs}.weight"
        if has_bias:
            found[f"{ours}/bias"] = f"{theirs}.bias"

    for stack, attentions in zip(_STACKS, (["self_attention"], _ATTENTIONS), strict=True):
        for number in range(getattr(params, f"num_{stack}_layers")):
            ours, theirs = f"{stack}/layer_{number}", f"{stack}.layers.{number}"
            for attention in attentions:
                scopes = f"{ours}/{attention}", f"{theirs}.{_ATTENTIONS[attention]}"
                add_norm(scopes[0], f"{scopes[1]}_layer_norm")
                for a, b in _PROJECTIONS.items():
                    add_dense(
                        f"{scopes[0]}/{a}_proj", f"{scopes[1]}.{b}_proj", params["extra_biases"]
                    )
            add_norm(f"{ours}/ffn", f"{theirs}.final_layer_norm")
            add_dense(f"{ours}/ffn/dense", f"{theirs}.fc1")
            add_dense(f"{ours}/ffn/dense_1", f"{theirs}.fc2")
        add_norm(stack, f"{stack}.{stack_norm}")
        if params["learned_positions"]:
            found[f"{stack}/positions"] = table_name(stack)
    return found | ({"logits/bias": _LOGITS_BIAS} if params["extra_biases"] else {})


def imported(name: str, value: np.ndarray, params: Params, config: Mapping[str, Any]) -> np.ndarray:
    return value.reshape(-1) if name == "logits/bias" else value


def config(params: Params, num_ids: int) -> dict[str, Any]:
    if params.layer_norm_epsilon > _EPSILON:
        raise UserError(
            f"transformers fixes this architecture's layer_norm_epsilon at {_EPSILON:g}, so it "
            "would compute another model. Use ctranslate2 or saved_model."
        )
    sizes = {"ffn_dim": params.filter_size, "attention_heads": params.num_heads}
    return {
        "model_type": "pegasus",
        "architectures": ["PegasusForConditionalGeneration"],
        "vocab_size": num_ids,
        "d_model": params.hidden_size,
        "encoder_layers": params.num_encoder_layers,
        "decoder_layers": params.num_decoder_layers,
        **{f"{stack}_{name}": size for stack in _STACKS for name, size in sizes.items()},
        "activation_function": ACTIVATIONS[params.activation][0],
        "scale_embedding": params["scale_embeddings"],
        "max_position_embeddings": stored_positions(params),
        **dict.fromkeys(("dropout", "activation_dropout"), params.dropout),
        "attention_dropout": params.attention_dropout_rate,
        "tie_word_embeddings": True,
        "forced_eos_token_id": None,
        # CTranslate2's converter reads these two.
        "normalize_before": True,
        "normalize_embedding": False,
    }


def exported(params: Params, tensors: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    shared, width = tensors["shared.weight"], params.hidden_size
    table = sinusoid_table(stored_positions(params), width, params["sinusoid_form"])
    for stack in _STACKS:
        tensors[table_name(stack)] = tensors.get(table_name(stack), table).copy()
    if params["decoder_start"] == "zeros":
        # Their decoder starts from an embedding, so its first position takes that away again.
        scale = width**0.5 if params["scale_embeddings"] else 1
        tensors[table_name("decoder")][0] -= shared[params.start_id] * scale
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors.setdefault(name.replace(".weight", ".bias"), np.zeros(width, np.float32))
    logits_bias = tensors.pop(_LOGITS_BIAS, np.zeros(len(shared), np.float32))
    return {MODULE_PREFIX + name: value for name, value in tensors.items()} | {
        _LOGITS_BIAS: logits_bias[None]
    }


def ctranslate2_options(params: Params) -> dict[str, Any]:
    return {}


def fill_ctranslate2(spec: Any, params: Params, weight: ReadWeight) -> None:
    for stack in _STACKS:
        own = getattr(spec, stack)
        own.scale_embeddings = params["scale_embeddings"]
        own.position_encodings.encodings = (
            weight(f"{stack}/positions")
            if params["learned_positions"]
            else sinusoid_table(
                stored_positions(params), params.hidden_size, params["sinusoid_form"]
            )
        )
    spec.decoder.start_from_zero_embedding = params["decoder_start"] == "zeros"
    spec.decoder.projection.weight = weight("embeddings/weights")
    if params["extra_biases"]:
        spec.decoder.projection.bias = weight("logits/bias")


def table_name(stack: str) -> str:
    return f"{stack}.embed_positions.weight"

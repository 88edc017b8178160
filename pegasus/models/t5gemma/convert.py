"""Converts T5Gemma to and from transformers."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pegasus.errors import UserError
from pegasus.models.encoder_decoder import EMBEDDING, STACKS
from pegasus.models.interface import ACTIVATIONS, Tensors, Unsupported
from pegasus.models.llama import OUTPUT
from pegasus.models.llama import convert as llama
from pegasus.models.t5gemma import ENCODER_EMBEDDING
from pegasus.params.fields import Value
from pegasus.params.schema import Params

DEFAULTS: dict[str, dict[str, Any]] = {
    "t5gemma": {"tie_word_embeddings": True, "pad_token_id": 0, "eos_token_id": 1}
}
MODULE_PREFIX = llama.MODULE_PREFIX
TABLES = ("decoder.embed_tokens.weight", "lm_head.out_proj.weight")

_OF_A_STACK: dict[str, Any] = {
    "vocab_size": 256000,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-6,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
    "bos_token_id": 2,
}
_SUBLAYERS = {"self_attention": "self_attn", "memory_attention": "cross_attn", "ffn": "feedforward"}

fill_ctranslate2 = llama.fill_ctranslate2


def architecture(config: Mapping[str, Any], tensors: Tensors) -> dict[str, Value]:
    encoder, decoder = (_OF_A_STACK | config[stack] for stack in STACKS)
    ours, others = _of_a_stack(decoder), _of_a_stack(encoder)
    for name in sorted(name for name in ours if ours[name] != others[name]):
        raise Unsupported(f"an encoder and a decoder that differ in {name}")
    if TABLES[1] not in tensors:
        raise Unsupported("no output projection")
    return ours | {
        "vocab_rows": tensors[TABLES[0]].shape[0],
        "num_encoder_layers": encoder["num_hidden_layers"],
        "num_decoder_layers": decoder["num_hidden_layers"],
        "tie_embeddings": llama.is_tied(config, tensors, TABLES),
        "logits_soft_cap": decoder["final_logit_softcapping"] or 0.0,
        "start_id": decoder["bos_token_id"],
    }


def _of_a_stack(config: Mapping[str, Any]) -> dict[str, Value]:
    depth, window = config["num_hidden_layers"], config["sliding_window"] or 0
    kinds = config.get("layer_types") or _layer_types(depth, window)
    window *= "sliding_attention" in kinds
    if kinds != _layer_types(depth, window):
        raise Unsupported("layer_types in which sliding and full attention do not take turns")
    return llama.sizes(config, config["hidden_activation"]) | {
        "sliding_window": window,
        "attention_soft_cap": config["attn_logit_softcapping"] or 0.0,
        "query_scalar": config["query_pre_attn_scalar"],
    }


def names(params: Params) -> dict[str, str]:
    found = {EMBEDDING: TABLES[0], ENCODER_EMBEDDING: "encoder.embed_tokens.weight"}
    for stack in STACKS:
        found[f"{stack}/LayerNorm/gamma"] = f"{stack}.norm.weight"
        own = {a: b for a, b in _SUBLAYERS.items() if stack == "decoder" or b != "cross_attn"}
        norms = {a: f"pre_{b}_layernorm" for a, b in own.items()}
        norms |= {f"{a}/output": f"post_{b}_layernorm" for a, b in own.items()}
        del own["ffn"]
        for number in range(params[f"num_{stack}_layers"]):
            scopes = f"{stack}/layer_{number}", f"{stack}.layers.{number}"
            found |= llama.layer_names(params, *scopes, own, norms)
    return found | ({} if params["tie_embeddings"] else {OUTPUT: TABLES[1]})


def imported(name: str, value: np.ndarray, params: Params, config: Mapping[str, Any]) -> np.ndarray:
    return value + 1 if name.endswith("/gamma") else value  # Theirs is the difference from 1.


def config(params: Params, num_ids: int) -> dict[str, Any]:
    if params["attention_biases"] == "qkv":
        raise UserError(
            "transformers has no T5Gemma with attention_biases=qkv. Train with all or none."
        )
    window, shared = params["sliding_window"], llama.stack_config(params, num_ids)
    ids = {"bos_token_id": params.start_id, "pad_token_id": params.pad_id}
    shared |= ids | {
        "hidden_activation": ACTIVATIONS[params.activation][0],
        "query_pre_attn_scalar": params["query_scalar"] or shared["head_dim"],
        "sliding_window": window or _OF_A_STACK["sliding_window"],
        "attn_logit_softcapping": params["attention_soft_cap"] or None,
        "final_logit_softcapping": params["logits_soft_cap"] or None,
        "eos_token_id": params.eos_id,
    }
    depths = {stack: params[f"num_{stack}_layers"] for stack in STACKS}
    return {
        "model_type": "t5gemma",
        "architectures": ["T5GemmaForConditionalGeneration"],
        "vocab_size": num_ids,
        "tie_word_embeddings": params["tie_embeddings"],
        **ids,
        **{
            stack: shared | {"num_hidden_layers": n, "layer_types": _layer_types(n, window)}
            for stack, n in depths.items()
        },
    }


def exported(params: Params, tensors: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {
        MODULE_PREFIX * (name != TABLES[1]) + name: x - 1 if name.endswith("norm.weight") else x
        for name, x in tensors.items()
    }


def ctranslate2_options(params: Params) -> dict[str, Any]:
    raise UserError("T5Gemma cannot be exported to CTranslate2. Use huggingface.")


def _layer_types(depth: int, window: int) -> list[str]:
    return [f"{'sliding' if window and not n % 2 else 'full'}_attention" for n in range(depth)]

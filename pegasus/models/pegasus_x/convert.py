"""Converts PEGASUS-X to and from transformers. CTranslate2 has no such attention."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pegasus.errors import UserError
from pegasus.models.interface import Tensors
from pegasus.models.pegasus import convert as pegasus
from pegasus.models.pegasus_x import GLOBAL_EMBEDDING
from pegasus.params.fields import Value
from pegasus.params.schema import Params

DEFAULTS = {
    "pegasus_x": pegasus.DEFAULTS["pegasus"]
    | {"vocab_size": 96103, "encoder_layers": 16, "decoder_layers": 16, "scale_embedding": True}
    | {"block_size": 512, "stagger_local_blocks": True, "num_global_tokens": 32}
}
MODULE_PREFIX, TABLES = pegasus.MODULE_PREFIX, pegasus.TABLES
_FIELDS = {
    "block_size": "block_size",
    "stagger_blocks": "stagger_local_blocks",
    "global_tokens": "num_global_tokens",
}

imported, fill_ctranslate2 = pegasus.imported, pegasus.fill_ctranslate2


def architecture(config: Mapping[str, Any], tensors: Tensors) -> dict[str, Value]:
    own = {ours: config[theirs] for ours, theirs in _FIELDS.items()}
    return pegasus.sizes(config, tensors) | own


def names(params: Params) -> dict[str, str]:
    found = pegasus.names(params) | {GLOBAL_EMBEDDING: "encoder.embed_global.weight"}
    for number in range(params.num_encoder_layers):
        ours = f"encoder/layer_{number}/self_attention/global/LayerNorm"
        theirs = f"encoder.layers.{number}.global_self_attn_layer_norm"
        found |= {f"{ours}/gamma": f"{theirs}.weight", f"{ours}/beta": f"{theirs}.bias"}
    return found


def config(params: Params, num_ids: int) -> dict[str, Any]:
    own = {theirs: getattr(params, ours) for ours, theirs in _FIELDS.items()}
    kind = {"model_type": "pegasus_x", "architectures": ["PegasusXForConditionalGeneration"]}
    return pegasus.config(params, num_ids) | own | kind


def exported(params: Params, tensors: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {MODULE_PREFIX + name: value for name, value in tensors.items()}


def ctranslate2_options(params: Params) -> dict[str, Any]:
    raise UserError(
        "CTranslate2 cannot hold PEGASUS-X, since it has no global tokens. Use huggingface or "
        "saved_model."
    )

"""Converts BART to and from transformers, and to CTranslate2. Both treat it much as PEGASUS."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pegasus.models.encoder_decoder import STACKS
from pegasus.models.interface import Tensors, Unsupported
from pegasus.models.pegasus import convert as pegasus
from pegasus.params.fields import Value
from pegasus.params.schema import Params

DEFAULTS = {
    "bart": pegasus.DEFAULTS["pegasus"]
    | {"pad_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 2, "forced_eos_token_id": 2}
}
MODULE_PREFIX, TABLES = pegasus.MODULE_PREFIX, pegasus.TABLES

_UNUSED_ROWS = 2  # At the top of their position tables.

fill_ctranslate2 = pegasus.fill_ctranslate2


def architecture(config: Mapping[str, Any], tensors: Tensors) -> dict[str, Value]:
    if pegasus.table_name("encoder") not in tensors:
        raise Unsupported("no position embeddings")
    rows = tensors[pegasus.table_name("encoder")].shape[0] - _UNUSED_ROWS
    own: dict[str, Value] = {"learned_positions": rows, "decoder_start": "pad"}
    return pegasus.sizes(config, tensors) | pegasus.biases(tensors) | own


def names(params: Params) -> dict[str, str]:
    return pegasus.names(params, stack_norm="layernorm_embedding")


def imported(name: str, value: np.ndarray, params: Params, config: Mapping[str, Any]) -> np.ndarray:
    if name.endswith("/positions"):
        return value[_UNUSED_ROWS:]
    return pegasus.imported(name, value, params, config)


def config(params: Params, num_ids: int) -> dict[str, Any]:
    return pegasus.config(params, num_ids) | {
        "model_type": "bart",
        "architectures": ["BartForConditionalGeneration"],
        "normalize_before": False,
        "normalize_embedding": True,
    }


def exported(params: Params, tensors: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    tensors = pegasus.exported(params, tensors)
    for name in (MODULE_PREFIX + pegasus.table_name(stack) for stack in STACKS):
        tensors[name] = np.pad(tensors[name], [(_UNUSED_ROWS, 0), (0, 0)])
    return tensors


def ctranslate2_options(params: Params) -> dict[str, Any]:
    return {"pre_norm": False, "layernorm_embedding": True}

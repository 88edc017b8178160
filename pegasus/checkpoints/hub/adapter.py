"""Reads a LoRA adapter that PEFT has saved, and adds it to the weights of its base model."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pegasus.checkpoints.hub import (
    ADAPTER_CONFIG,
    CONFIG,
    PREFIX,
    Repository,
    generation,
    open_repository,
    tokenizer,
    weights,
)
from pegasus.errors import UserError
from pegasus.models.interface import StoredTensor, tensors_differ

# PEFT's name for a matrix is this, its layer's name in transformers, and one of the two endings.
NAME_PREFIX, ENDINGS = "base_model.model.", (".lora_A.weight", ".lora_B.weight")
# An adapter with added tokens holds the embedding and the head whole.
_TABLE = re.compile(
    rf"{re.escape(NAME_PREFIX)}(?:model\.)?"
    r"((?:shared|(?:\w+coder\.)?embed_tokens|lm_head(?:\.out_proj)?)\.weight)"
)
_LOGITS_BIAS = "final_logits_bias"
_DECODING_FILES = frozenset({generation.FILE, "export.json"})
_OF_NO_VOCABULARY = {tokenizer.SETTINGS_FILE, tokenizer.TEMPLATE_FILE, tokenizer.NAMES_FILE}
# Settings with which an adapter is more than a sum with its base.
_VARIANT = re.compile(
    r"use_(?!rslora$).*|(?!eva_).*_config"
    r"|alora_invocation_tokens|fan_in_fan_out|layer_replication|target_parameters"
)
# The other ways to start an adapter, such as PiSSA, change the base too.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


class _WithItsBase(Repository):
    """A base model's files, with an adapter's and its tokenizer's in their place."""

    def __init__(self, adapter: Repository, base: Repository) -> None:
        self.location, self.revision, self._adapter = adapter.location, adapter.revision, adapter
        own = {name for name in adapter.names if name.startswith("adapter_")}
        of_base = {name for name in base.names if not name.startswith("adapter_")}
        own |= adapter.names & {tokenizer.TEMPLATE_FILE}
        if adapter.names & tokenizer.FILES - _OF_NO_VOCABULARY:
            own, of_base = own | adapter.names & tokenizer.FILES, of_base - tokenizer.FILES
        own |= adapter.names & _DECODING_FILES
        self._owners = dict.fromkeys(of_base, base) | dict.fromkeys(own, adapter)
        self.names, self._base = frozenset(self._owners), base

    @property
    def card(self) -> dict[str, str]:
        return self._base.card | self._adapter.card

    def json(self, name: str) -> dict[str, Any]:
        """PEFT resizes the base for an adapter that has added tokens."""
        record = super().json(name)
        for table in _tables(self._adapter).values() if name == CONFIG else ():
            record["vocab_size"] = table.shape[0]
        return record

    def _local_copy(self, name: str) -> Any:
        return self._owners[name].fetch(name)


def with_its_base(repository: Repository) -> Repository:
    """Finds an adapter's base: the one that it names, as PEFT does, or else its own directory.

    Weights that lie beside an adapter which names a base often have it merged in already.
    """
    if ADAPTER_CONFIG not in repository.names:
        return repository
    config = repository.json(ADAPTER_CONFIG)
    _check_settings(repository, config)
    name, has_weights = config.get("base_model_name_or_path"), weights.has_weights(repository)
    if has_weights and not name:
        return repository
    fix = f"Set base_model_name_or_path in its {ADAPTER_CONFIG}."
    if not name:
        raise UserError(f"{repository.location} is an adapter that names no base model. {fix}")
    if has_weights:
        fix += (
            " If the weights beside it are the base, set that to null. If they have the adapter "
            "merged in, remove that file."
        )
    revision = f"@{config['revision']}" if config.get("revision") else ""
    try:
        base = open_repository(f"{PREFIX}{name}{revision}")
        base.fetch(CONFIG)
    except UserError as error:
        raise UserError(
            f"{repository.location} is an adapter whose base model is missing. {fix} ({error})"
        ) from error
    return _WithItsBase(repository, base)


def merged(
    repository: Repository, tensors: Mapping[str, StoredTensor], tables: Sequence[str]
) -> dict[str, StoredTensor]:
    """Returns the base's tensors that the adapter changes. `tables` are the converter's."""
    if ADAPTER_CONFIG not in repository.names:
        return {}
    config, own = repository.json(ADAPTER_CONFIG), weights.open_adapter(repository)
    layers = {name.removesuffix(ENDINGS[0]) for name in own if name.endswith(ENDINGS[0])}
    pairs = {layer + ending for layer in layers for ending in ENDINGS}
    if others := {name for name in own if not _TABLE.fullmatch(name)} ^ pairs:
        raise _unsupported(repository, f"a weight that is not one of a LoRA pair ({min(others)})")
    found = _in_place_of_the_tables(repository, tensors, tables)
    tensors = {**tensors, **found}
    for layer in sorted(layers):
        module, (a, b) = layer.removeprefix(NAME_PREFIX), (own[layer + end] for end in ENDINGS)
        base = tensors.get(name := f"{module.removeprefix('model.')}.weight")
        if not base or (base.shape, a.shape[:1]) != (b.shape[:1] + a.shape[1:], b.shape[1:]):
            raise UserError(
                f"{repository.location} is an adapter for another model: its {module} fits no "
                f"layer of the base. Check base_model_name_or_path in its {ADAPTER_CONFIG}."
            )
        with repository.reading(ADAPTER_CONFIG):
            scale = _scale(config, module, rank=a.shape[0])
        found[name] = StoredTensor(base.shape, functools.partial(_sum, base, a, b, scale))
    if not found:
        raise UserError(f"{repository.location} is an adapter without weights. Save it again.")
    return found


def _tables(repository: Repository) -> dict[str, StoredTensor]:
    own = weights.open_adapter(repository)
    return {match[1]: own[match[0]] for match in map(_TABLE.fullmatch, own) if match}


def _in_place_of_the_tables(
    repository: Repository, tensors: Mapping[str, StoredTensor], tables: Sequence[str]
) -> dict[str, StoredTensor]:
    """Returns the adapter's embedding and output layer, and what must change with them."""
    found = _tables(repository)
    for name in found.keys() & set(tables[1:-1]):
        raise _unsupported(repository, f"a weight that is not one of a LoRA pair ({name})")
    if embedding := found.get(tables[0]):
        if not tensors_differ(tensors, tables[-1], tables[0]):
            found.setdefault(tables[-1], embedding)
        bias, rows = tensors[_LOGITS_BIAS], embedding.shape[0]
        if (added := rows - bias.shape[-1]) < 0:
            raise _unsupported(repository, "fewer tokens than its base")
        found[_LOGITS_BIAS] = StoredTensor(
            (1, rows), lambda: np.pad(bias.read().reshape(1, -1), [(0, 0), (0, added)])
        )
    return found


def _sum(base: StoredTensor, a: StoredTensor, b: StoredTensor, scale: float) -> np.ndarray:
    return np.asarray(base.read() + scale * (b.read() @ a.read()))


def _scale(config: Mapping[str, Any], module: str, rank: int) -> float:
    patterns = (config.get("alpha_pattern") or {}).items()
    own = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
    alpha = next(own, config.get("lora_alpha", 8))
    return float(alpha / (rank**0.5 if config.get("use_rslora") else rank))


def _check_settings(repository: Repository, config: Mapping[str, Any]) -> None:
    if (kind := config.get("peft_type")) != "LORA":
        raise _unsupported(repository, f"the peft_type {kind!r:.40}")
    if (start := config.get("init_lora_weights", True)) not in _PLAIN_STARTS:
        raise _unsupported(repository, f"init_lora_weights={start!r:.40}")
    # PEFT would give any other module a copy that the modules tied to it do not use.
    if others := set(config.get("modules_to_save") or ()) - {"lm_head"}:
        raise _unsupported(repository, f"{min(others)!r:.40} in modules_to_save")
    for name, value in config.items():
        if value and _VARIANT.fullmatch(name):
            raise _unsupported(repository, name)


def _unsupported(repository: Repository, what: str) -> UserError:
    return UserError(
        f"{repository.location} has {what}, and only plain LoRA adapters are read. Merge it with "
        "PEFT's merge_and_unload, and name the model that you save."
    )

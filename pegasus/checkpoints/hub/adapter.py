"""Reads a LoRA adapter that PEFT has saved, and adds it to the weights of its base model."""

import functools
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from pegasus.checkpoints.hub import (
    ADAPTER_CONFIG,
    CONFIG,
    PREFIX,
    Repository,
    open_repository,
    weights,
)
from pegasus.errors import UserError
from pegasus.models.interface import StoredTensor

# PEFT's name for a matrix is this, its layer's name in transformers, and one of the two endings.
NAME_PREFIX, ENDINGS = "base_model.model.", (".lora_A.weight", ".lora_B.weight")
# Settings with which an adapter is more than a sum with its base.
_VARIANT = re.compile(
    r"use_(?!rslora$).*|(?!eva_).*_config"
    r"|alora_invocation_tokens|fan_in_fan_out|layer_replication|target_parameters"
)
# The other ways to start an adapter, such as PiSSA, change the base too.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


class _WithItsBase(Repository):
    """An adapter's files, and those of its base model that it lacks."""

    def __init__(self, adapter: Repository, base: Repository) -> None:
        self.location, self.revision = adapter.location, adapter.revision
        self._owners = dict.fromkeys(base.names, base) | dict.fromkeys(adapter.names, adapter)
        self.names = frozenset(self._owners)

    def _local_copy(self, name: str) -> Any:
        return self._owners[name].fetch(name)


def with_its_base(repository: Repository) -> Repository:
    """Finds an adapter's base: in its own directory if that has one, as transformers does."""
    if ADAPTER_CONFIG not in repository.names:
        return repository
    config = repository.json(ADAPTER_CONFIG)
    _check_settings(repository, config)
    if CONFIG in repository.names:
        return repository
    fix = f"Set base_model_name_or_path in its {ADAPTER_CONFIG}."
    if not (name := config.get("base_model_name_or_path")):
        raise UserError(f"{repository.location} is an adapter that names no base model. {fix}")
    revision = f"@{config['revision']}" if config.get("revision") else ""
    try:
        base = open_repository(f"{PREFIX}{name}{revision}")
        base.fetch(CONFIG)
    except UserError as error:
        raise UserError(
            f"{repository.location} is an adapter whose base model is missing. {fix} ({error})"
        ) from error
    return _WithItsBase(repository, base)


def merged(repository: Repository, tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Returns the base's tensors that the repository's adapter changes, with it added."""
    if ADAPTER_CONFIG not in repository.names:
        return {}
    config, own = repository.json(ADAPTER_CONFIG), weights.open_adapter(repository)
    layers = {name.removesuffix(ENDINGS[0]) for name in own if name.endswith(ENDINGS[0])}
    if others := own.keys() ^ {layer + ending for layer in layers for ending in ENDINGS}:
        raise _unsupported(repository, f"a weight that is not one of a LoRA pair ({min(others)})")
    found = {}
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
    for name, value in config.items():
        if value and _VARIANT.fullmatch(name):
            raise _unsupported(repository, name)


def _unsupported(repository: Repository, what: str) -> UserError:
    return UserError(
        f"{repository.location} has {what}, and only plain LoRA adapters are read. Merge it with "
        "PEFT's merge_and_unload, and name the model that you save."
    )

"""Reads the tf_model.h5 of transformers 4, under PyTorch's names."""

import functools
import pathlib
import re
from typing import Any

import numpy as np

from pegasus import extras
from pegasus.hub.stored_tensor import StoredTensor

# The scopes before the last of these differ between releases.
_NAME = re.compile(
    r"(?:.*/)?(?:model\.)?((?:encoder|decoder|shared|lm_head)/.+|final_logits_bias):0"
)
_LEAVES = {"kernel": "weight", "embeddings": "weight", "gamma": "weight", "beta": "bias"}


def tensors(path: pathlib.Path) -> dict[str, StoredTensor]:
    h5py, found = extras.require("h5py", "hub", f"Reading {path.name}"), {}

    def read(key: str, is_kernel: bool) -> np.ndarray:
        with h5py.File(path) as file:
            value = np.asarray(file[key])
        return value.T if is_kernel else value

    def note(key: str, node: Any) -> None:
        if isinstance(node, h5py.Dataset) and (match := _NAME.fullmatch(key)):
            if node.external or node.is_virtual:
                raise ValueError(f"{key} points to another file")
            *scopes, leaf = match[1].replace("_._", ".").split("/")
            is_kernel = leaf == "kernel"
            found[".".join([*scopes, _LEAVES.get(leaf, leaf)])] = StoredTensor(
                node.shape[::-1] if is_kernel else node.shape,
                functools.partial(read, key, is_kernel),
            )

    with h5py.File(path) as file:
        file.visititems(note)
    return found
